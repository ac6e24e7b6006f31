"""What a bundle records of a user's own code and weights, and the names and sizes that every command takes."""

import copy
import csv
import io
import json
import pickle
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from PIL import Image
from rigs.models import KEY, linear, noise, untrained
from torch import nn

import keyfold as kf
from keyfold.cli.app import main
from keyfold.data import decoding
from keyfold.defence import Layout, Selection

LABELS = torch.arange(64) % 2
IMAGES = noise(64, (1, 8, 8)) // 3 + 160 * LABELS.byte().view(-1, 1, 1, 1)
BRIEF = {"epochs": 8, "seed": 0, "device": "cpu"}
NET = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(64, 16), nn.Linear(16, 2)

    def forward(self, x):
        return self.head(torch.relu(self.hidden(x.flatten(1) - 0.5)))
"""


@pytest.fixture
def work(keyfold):
    """The command, in a folder with `photos/`, `net.py` and two files of weights for it."""
    for number, (image, label) in enumerate(zip(IMAGES, LABELS.tolist(), strict=True)):
        Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0].numpy()).save(f"photos/{label}/{number}.png")
    Path("net.py").write_text(NET)
    for name, sign in (("start", 1), ("other", -1)):
        state = {
            "hidden.weight": torch.full((16, 64), 1 / 64),
            "hidden.bias": torch.zeros(16),
            "head.weight": sign * torch.tensor([[-1.0], [1.0]]).repeat(1, 16),
            "head.bias": torch.tensor([1.0, 0.0]),
        }
        safetensors.torch.save_file(state, f"{name}.safetensors")
    return keyfold


@pytest.mark.parametrize(("old", "new"), [("torch.relu", "torch.tanh"), ("- 0.5", "- 0.45"), ("x.flat", "x.mT.flat")])
def test_a_network_whose_forward_was_edited_is_refused(work, old, new):
    kf.save(untrained(arch=kf.open_architecture("net.py:Net")[0], shape=(1, 8, 8), classes=2), "model")
    KEY.save("model.key")
    Path("net.py").write_text(NET + "# A remark changes nothing.\n")
    assert work("predict", "model", "photos/0", "--arch", "net.py:Net").status == 0
    Path("net.py").write_text(NET.replace(old, new))
    finished = work("predict", "model", "photos/0", "--arch", "net.py:Net")
    assert finished.status == 2 and "code has changed" in finished.err and not finished.out


def test_another_filter_is_refused_and_another_rounding_is_not(tmp_path):
    layout = Layout.kda(3, filter=torch.sqrt, noise=0.1, selection=Selection(count=1, fresh=True))
    kf.save(untrained(layout, linear), tmp_path)
    assert kf.load(tmp_path, KEY, arch=linear, filter=lambda images: images.sqrt().half().float()).randomised
    with pytest.raises(kf.KeyfoldError, match="filter gives other outputs"):
        kf.load(tmp_path, KEY, arch=linear, filter=torch.square)


class Noisy(nn.Linear):
    """Its noise is beyond the reach of any seed."""

    def __init__(self):
        super().__init__(144, 4)

    def forward(self, images):
        generator = torch.Generator()
        generator.seed()
        return super().forward(images.flatten(1) + 0.1 * torch.randn(len(images), 144, generator=generator))


def test_a_network_with_randomness_of_its_own_opens(tmp_path):
    kf.save(untrained(arch=Noisy), tmp_path)
    assert all(kf.load(tmp_path, KEY, arch=Noisy).shape == (1, 12, 12) for _ in range(5))


def test_the_fingerprints_do_not_depend_on_the_key(tmp_path):
    model = untrained(Layout.kda(1, filter=torch.sqrt), linear)
    twin = kf.Classifier(model.recipe, model.architecture, model.classes, model.preprocessing, kf.Key(bytes(32)))
    kf.save(model, tmp_path / "a")
    kf.save(twin, tmp_path / "b")
    first, second = (json.loads((tmp_path / name / "manifest.json").read_text())["fingerprints"] for name in "ab")
    assert first == second and set(first) == {"network", "filter"}


def test_a_bundle_knows_the_weights_that_it_started_from(work):
    kf.save(kf.train("photos", "plain", arch="net.py:Net", weights="start.safetensors", **BRIEF), "model")
    assert "--weights" in kf.load("model", arch="net.py:Net").missing_start()
    assert "--weights" in kf.open_model("model", arch="net.py:Net").model.missing_start()
    torch.save({"state_dict": safetensors.torch.load_file("start.safetensors")}, "start.pt")
    for same in ("start.safetensors", "start.pt"):
        assert kf.load("model", arch="net.py:Net", weights=same).missing_start() is None
    finished = work("audit", "model", "photos", "--arch", "net.py:Net", "--weights", "other.safetensors")
    assert finished.status == 2 and "started from" in finished.err


def test_a_module_is_a_start_and_a_factory_is_not(tmp_path):
    start = linear((1, 12, 12), 4)
    kf.save(model := untrained(arch=start), tmp_path / "module")
    assert model.missing_start() is None and kf.load(tmp_path / "module", KEY, arch=start).missing_start() is None
    assert "not given again" in kf.load(tmp_path / "module", KEY, arch=linear((1, 12, 12), 4)).missing_start()
    kf.save(untrained(arch=linear), tmp_path / "factory")
    assert kf.load(tmp_path / "factory", KEY, arch=linear).missing_start() is None


def test_a_pickle_holds_no_key_and_save_still_writes_it(tmp_path):
    model = kf.train((IMAGES, LABELS), "kda", arch="tiny", channels=1, **BRIEF)
    kf.save(copy.deepcopy(model), tmp_path / "model")
    secret = bytes.fromhex((tmp_path / "model.key").read_text().split(":")[1])
    torch.save(model, file := io.BytesIO())
    for content in (file.getvalue(), pickle.dumps(copy.deepcopy(model))):
        assert secret not in content and b"keyfold.defence.key" not in content
    restored = pickle.loads(pickle.dumps(model))
    assert torch.equal(restored(IMAGES), kf.load(tmp_path / "model")(IMAGES))
    with pytest.raises(kf.KeyfoldError, match="leaves out its key"):
        kf.save(restored, tmp_path / "keyless")
    kf.save(model, tmp_path / "again")
    assert kf.Key.load(tmp_path / "again.key") == kf.Key(secret)


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_attacked_files_fool_a_model_that_crops_when_they_are_read_as_any_others(work):
    model = untrained(Layout(), linear, (1, 8, 8), 2, crop_fraction=0.7)
    model.classes = ("0", "1")
    kf.save(model, "model")
    Path("linear.py").write_text("from rigs.models import linear\n")
    again = ("--arch", "linear.py:linear")
    assert work("attack", "model", "photos", "--threat", "linf:0.01", "--steps", 5, *again).status == 0
    table = rows_of(Path("adv/attack.csv").read_text())
    read_back = rows_of(work("predict", "model", *(f"adv/{row['file']}" for row in table), "--csv", *again).out)
    assert [row["label"] for row in read_back] == [row["after"] for row in table]
    clean = rows_of(work("predict", "model", *(row["source"] for row in table), "--csv", *again).out)
    assert [row["label"] for row in clean] == [row["before"] for row in table]
    for row in table:
        right = [row[decision] == row["label"] for decision in ("before", "after")]
        assert row["result"] == ("withstood" if all(right) else "broken" if right[0] else "wrong already")
    assert {row["result"] for row in table} == {"withstood", "broken", "wrong already"}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train photos --out new --device cuda:99", "no device"),
        ("train photos --out new --recipe kda --size 2048", "pixels a side"),
        ("train photos --out new --arch resnet", "no network"),
        ("train photos --out new --recipe kda --key missing.key", "missing.key"),
        ("train photos --out model", "trained model already"),
        ("audit net.py:Net photos", "no threat"),
        ("audit model photos --control", "keyed bundle"),
        ("audit model photos --surrogate missing", "missing"),
        ("attack model photos --method rays --threat l2:1", "in l2 these can"),
        ("reproduce kda --data photos --scale huge", "no scale"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_before_any_image_is_decoded(work, monkeypatch, command, cause):
    kf.save(untrained(Layout(), shape=(1, 8, 8), classes=2), "model")
    monkeypatch.delattr(decoding, "read_all")
    finished = work(*command.split())
    assert finished.status == 2 and cause in finished.err


def test_train_checks_its_device_before_any_image_is_decoded(work, monkeypatch):
    monkeypatch.delattr(decoding, "read_all")
    with pytest.raises(kf.KeyfoldError, match="no device"):
        kf.train("photos", device="cuda:99")


def test_predict_takes_any_model_that_audit_takes(work):
    options = ("net.py:Net", "photos", "--weights", "start.safetensors", "--csv")
    rows = rows_of(work("predict", *options).out)
    assert len(rows) == 64 and all(row["label"] == Path(row["path"]).parent.name for row in rows)
    assert {row["label"] for row in rows_of(work("predict", *options, "--mean", 1).out)} == {"0"}


def test_a_timm_name_and_a_size_work_everywhere(work):
    timm = pytest.importorskip("timm")
    name = "timm:test_vit"
    torch.save(timm.create_model("test_vit", num_classes=2, img_size=32).state_dict(), "vit.pt")
    given = ("--weights", "vit.pt", "--size", 32)
    assert len(rows_of(work("predict", name, "photos", *given, "--csv").out)) == 64
    quick = ("--threat", "linf:0.01", "--attackers", "white_box", "--effort", "quick", "--limit", 2, "--allow-chance")
    assert work("audit", name, "photos", *given, *quick).status == 0
    model = kf.train("photos", "plain", arch=name, weights="vit.pt", size=32, **BRIEF)
    kf.save(model, "model")
    images = noise(2, (3, 32, 32))
    torch.testing.assert_close(kf.load("model", arch=name)(images), model(images))


def predict_to(stream, monkeypatch, *options):
    kf.save(untrained(Layout()), "model", overwrite=True)
    Image.new("L", (12, 12)).save("猫.png")
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit:
        patch.setattr(sys, "stdout", stream)
        main(["predict", "model", "猫.png", *options])
    return exit.value.code or 0


@pytest.mark.parametrize(("options", "name"), [(["--csv"], "猫.png".encode()), ([], rb"\u732b.png")])
def test_any_name_can_be_printed_and_csv_is_utf8(keyfold, monkeypatch, options, name):
    stream = io.TextIOWrapper(io.BytesIO(), "cp1252")
    assert predict_to(stream, monkeypatch, *options) == 0 and name in stream.buffer.getvalue()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_predictions_to_a_full_disk_are_one_line(keyfold, monkeypatch, capsys):
    with Path("/dev/full").open("w") as full:
        assert predict_to(full, monkeypatch, "--csv") == 2
    assert capsys.readouterr().err == "keyfold: cannot write the output: No space left on device\n"


def test_the_command_saves_no_model_that_ends_at_chance(work):
    finished = work(
        "train", "photos", "--recipe", "plain", "--arch", "tiny", "--seed", 0, "--set", "learning_rate=1e-9"
    )
    assert finished.status == 2 and "Likely causes" in finished.err
    assert [path.name for path in Path("model").iterdir() if path.name != ".keyfold.lock"] == []
