"""keyfold replaces and removes only what it wrote, and writes nothing inside its inputs."""

import csv
import itertools
import os
import shutil
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
from filelock import FileLock
from PIL import Image
from rigs.faults import Child, run
from rigs.models import KEY, noise, untrained

import keyfold as kf
from keyfold.data import decoding
from keyfold.defence import Layout
from keyfold.papers import reproduce

NET = "from torch import nn\ndef Net():\n    return nn.Sequential(nn.Flatten(), nn.Linear(64, 2))\n"
TRAIN = ("--recipe", "plain", "--epochs", 8, "--seed", 0, "--device", "cpu")
TINY = (*TRAIN, "--arch", "tiny")
ATTACK = ("--method", "fgsm", "--threat", "linf:0.1", "--limit", 3)
AUDIT = ("--attackers", "white_box", "--effort", "quick", "--threat", "linf:0.01", "--limit", 4, "--allow-chance")


def write_photos(folder, count=40, seed=0):
    for number, image in enumerate(noise(count, (1, 8, 8), seed)):
        (place := Path(folder, f"class {number % 2}")).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image[0] // 3 + 160 * (number % 2)).numpy()).save(place / f"{number}.png")


def write_table(path, folder):
    rows = [f"{file.relative_to(Path(path).parent)},{file.parent.name}\n" for file in Path(folder).glob("*/*.png")]
    Path(path).write_text("path,label\n" + "".join(rows))


def put(path, content=b"mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def work(keyfold):
    """The command, in a folder with `photos/` and the bundle `model/`."""
    write_photos("photos")
    kf.save(untrained(Layout(), shape=(1, 8, 8), classes=2), "model")
    return keyfold


def refused(work, *command):
    before, finished = contents(), work(*command)
    assert finished.status == 2 and contents() == before, finished.err
    return finished.err


@pytest.fixture(scope="module")
def report():
    model, images = untrained(Layout(), shape=(1, 8, 8), classes=2), noise(4, (1, 8, 8))
    return kf.audit(model, images, "linf:0.01", attackers="white_box", effort="quick", unlabelled=True)


def test_the_weights_that_training_starts_from_are_not_deleted(work):
    put("net.py", NET.encode())
    put(
        "run/weights-best.safetensors",
        safetensors.torch.save({"1.weight": torch.zeros(2, 64), "1.bias": torch.zeros(2)}),
    )
    options = ("--arch", "net.py:Net", "--weights", "run/weights-best.safetensors", "--out", "run", *TRAIN)
    assert "weights-best" in refused(work, "train", "photos", *options)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (("train", "photos", *TINY), ".checkpoints/epoch9.pt"),
        (("train", "photos", *TINY), ".checkpoints/best/epoch9.checkpoint"),
        (("train", "photos", *TINY), "weights-0123456789abcdef.safetensors"),
        (("train", "photos", *TINY), ".keyfold-partial-notes"),
        (("attack", "model", "photos", *ATTACK), "attack.csv"),
        (("attack", "model", "photos", *ATTACK), "attack.png"),
        (("attack", "model", "photos", *ATTACK), "adversarial-1-mine.png"),
        (("attack", "model", "photos", *ATTACK), "adversarial-00000.png"),
        (("audit", "model", "photos", *AUDIT), "report.json"),
    ],
)
def test_a_users_file_with_a_name_like_keyfolds_is_left_alone(work, command, name):
    put(f"out/{name}", b'{"report_format": "mine"}')
    assert "other work" in refused(work, *command, "--out", "out")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (("train", "photos", *TINY, "--overwrite"), "weights-*"),
        (("attack", "model", "photos", *ATTACK), "attack.csv"),
        (("attack", "model", "photos", *ATTACK), "adversarial-00001.png"),
        (("audit", "model", "photos", *AUDIT), "report.html"),
    ],
)
def test_a_file_that_was_edited_is_the_users(work, command, name):
    assert work(*command, "--out", "out").status == 0
    file = next(Path("out").glob(name))
    file.write_bytes(file.read_bytes() + b"my remark")
    assert file.name in refused(work, *command, "--out", "out")


def test_a_file_that_appears_among_the_checkpoints_outlives_them(work, tmp_path):
    command = f"train photos --out out {' '.join(map(str, TINY))}"
    assert run(tmp_path, command, place="/network 1", step=1).status == -9
    put(mine := next(Path("out/.checkpoints").iterdir()) / "mine.checkpoint")
    assert run(tmp_path, command).status == 0
    assert contents("out/.checkpoints") == {mine: b"mine"} and kf.load("out").classes


def test_folders_from_before_the_record_can_be_written_again(work, report):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v1/kda", "old")
    kf.save(untrained(), "old", overwrite=True)
    assert len(list(Path("old").glob("weights-*"))) == 1 and kf.load("old", KEY).shape == (1, 12, 12)
    report.save("audit")
    assert work("attack", "model", "photos", *ATTACK).status == 0
    with Path("adv/attack.csv").open() as file:
        Path("adv/attack.csv").write_text("".join([",".join(row[:7]) + "\n" for row in csv.reader(file)]))
    for record in Path().glob("*/.keyfold-files.json"):
        record.unlink()
    report.save("audit")
    assert work("attack", "model", "photos", *ATTACK, "--limit", 1).status == 0
    assert len(list(Path("adv").glob("adversarial-*"))) == 1


@pytest.mark.parametrize(
    "command",
    [
        ("attack", "model", "photos", *ATTACK, "--out", "photos/adv"),
        ("attack", "model", "photos", *ATTACK, "--out", "model/adv"),
        ("attack", "model", "photos", *ATTACK, "--out", "shortcut/adv"),
        ("attack", "model", "photos", *ATTACK, "--out", "elsewhere/adv"),
        ("attack", "model", "data.csv", *ATTACK, "--out", "photos/adv"),
        ("audit", "model", "photos", *AUDIT, "--out", "photos/class 0/audit"),
        ("audit", "model", "photos", *AUDIT, "--out", "model/audit"),
        ("train", "photos", *TINY, "--out", "photos/model"),
        ("train", "data.csv", *TINY, "--out", "photos/model"),
    ],
)
def test_no_command_writes_inside_its_input(work, command):
    write_table("data.csv", "photos")
    Path("shortcut").symlink_to("photos")
    Path("photos/class 1").rename("elsewhere")
    Path("photos/class 1").symlink_to("../elsewhere")
    assert "inside the input" in refused(work, *command)


def test_training_in_the_datas_own_folder_is_refused_and_beside_it_is_not(work, monkeypatch):
    write_table("data.csv", "photos")
    assert work("train", "data.csv", "--out", "first", *TINY).status == 0
    monkeypatch.chdir("photos")
    assert "inside the input" in refused(work, "train", ".", "--out", "model", *TINY)
    write_table("data.csv", ".")
    assert work("train", "data.csv", "--out", "model", *TINY).status == 0
    with pytest.raises(kf.KeyfoldError, match="inside the input"):
        reproduce("dat", ".", "results", arch="tiny", epochs=1, limit=1)


def shown(folder):
    return {name: (folder / name).read_bytes() for name in ("report.json", "report.html") if (folder / name).exists()}


def test_a_full_disk_leaves_both_old_files(report, tmp_path):
    report.save(tmp_path)
    old, newer = shown(tmp_path), report.model_copy(update={"model": "newer"})
    full = Child(tmp_path, newer.save, ".", largest_file=2 * len(old["report.json"])).wait()
    assert "cannot write" in full.output and shown(tmp_path) == old


def test_an_error_while_files_are_moved_brings_the_old_ones_back(report, tmp_path, monkeypatch):
    report.save(tmp_path)
    old, replace, failures = shown(tmp_path), os.replace, [OSError(28, "No space left on device")]

    def failing(source, target):
        if Path(target) == tmp_path / "report.html" and failures:
            raise failures.pop()
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(kf.KeyfoldError, match="No space"):
        report.model_copy(update={"model": "newer"}).save(tmp_path)
    assert shown(tmp_path) == old


def test_a_kill_never_leaves_a_new_file_beside_an_old_one(report, tmp_path):
    report.save(folder := tmp_path / "first")
    old, newer = shown(folder), report.model_copy(update={"model": "newer"})
    for step in itertools.count(1):
        place = shutil.copytree(folder, tmp_path / str(step))
        child = Child(tmp_path, newer.save, place, place=rf"{step}/report\.", step=step).wait()
        assert len({content == old[name] for name, content in shown(place).items()}) <= 1
        if child.status != -9:
            break
        newer.save(place)
    assert child.status == 0 and step > 2


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache with room for the pixels of two of the folders a, b and c."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KEYFOLD_CACHE", "cache")
    monkeypatch.setenv("KEYFOLD_CACHE_GB", str(2.5 * 20 * 72 / 1e9))
    monkeypatch.setattr(decoding, "MIN_CACHED_BYTES", 0)
    for seed, name in enumerate("abc"):
        write_photos(name, 20, seed)

    def use(name):
        before = set(Path("cache").rglob("*.pixels"))
        kf.load_data(name)
        return set(Path("cache").rglob("*.pixels")) - before

    return use


def test_the_cache_drops_what_was_used_longest_ago_and_only_its_own_files(cache):
    put("cache/images/mine/old.pixels", bytes(10_000))
    (a,), (b,) = cache("a"), cache("b")
    put(b.with_name("notes.partial"))
    assert not cache("a")
    (c,) = cache("c")
    assert (a.exists(), b.exists(), c.exists()) == (True, False, True)
    assert cache("b") == {b}
    assert Path("cache/images/mine/old.pixels").exists() and b.with_name("notes.partial").exists()


def test_the_cache_keeps_what_another_run_holds(cache):
    (a,), (b,) = cache("a"), cache("b")
    with FileLock(a.with_name(".keyfold.lock")):
        (other := threading.Thread(target=cache, args=("c",))).start()
        other.join()
    assert (a.exists(), b.exists()) == (True, False)


def test_surrogates_count_towards_the_cap(cache):
    write_photos("photos", 80)
    model = kf.train("photos", "plain", arch="tiny", epochs=8, seed=0, device="cpu")
    kf.audit(model, "photos", "linf:0.01", attackers="transfer", effort="quick", limit=2, allow_chance=True)
    assert list(Path("cache").rglob("*.safetensors"))
    cache("a")
    assert not list(Path("cache").rglob("*.safetensors"))
