import csv
import io
import json
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import keyfold as kf
from keyfold import data as data_module

TINY = ("--arch", "tiny", "--epochs", 2, "--device", "cpu")
QUICK = ("--effort", "quick", "--limit", 16, "--attackers", "white_box")


@pytest.fixture(scope="module")
def data(small_data, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "clothes.npz"
    (x_train, y_train), (x_test, y_test) = small_data.train[:600], small_data.test
    np.savez(path, x_train=x_train[:, 0], y_train=y_train, x_test=x_test[:, 0], y_test=y_test)
    return path


@pytest.fixture
def bundle(trained, keyfold):
    kf.save(trained("kda"), "model")
    kf.Key(bytes(range(32))).save("model.key")
    return "model"


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refused(result, cause):
    return result.status == 2 and cause in result.err and not result.out and result.err.count("\n") <= 3


def test_help_does_not_import_torch():
    code = "import sys\nfrom keyfold.cli.app import main\ntry: main(['train', '--help'])\n"
    code += "finally: assert 'torch' not in sys.modules"
    assert "--recipe" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_train_then_audit(keyfold, data):
    trained = keyfold("train", data, "--out", "model", "--recipe", "kda", "--channels", 2, *TINY)
    assert trained.status == 0 and "linf:8/255" in trained.err and "model.key" in trained.err
    assert stat.S_IMODE(Path("model.key").stat().st_mode) == 0o600
    assert len(kf.load("model").members) == 2

    audited = keyfold("audit", "model", data, "--out", "audit", *QUICK)
    report = json.loads(Path("audit/report.json").read_text())
    assert audited.status == 0 and report["threats"] == ["linf:8/255"] and report["images"] == 16
    assert f"{report['robust_accuracy']['white_box']:.1%}" in audited.out
    assert not Path("audit/.audits").exists() and Path("audit/report.html").stat().st_size > 5000
    secret = Path("model.key").read_text().split(":")[1]
    assert secret not in trained.out + trained.err + audited.out + audited.err


def test_blocks_are_chosen_by_options(keyfold, data):
    blocks = "--filter median --transform dwt --scramble flips:bands=VH,amount=0.5 --scramble permutation:bands=D "
    blocks += (
        "--classifiers 2 --select 3 --fresh --aggregation vote --reject 0.1 --set flip=true --epochs 1 --arch tiny"
    )
    assert keyfold("train", data, "--recipe", "plain", *blocks.split()).status == 0
    recipe, blocks = kf.load("model").recipe, kf.defence
    scramblers = blocks.SignFlips(bands="VH", amount=0.5), blocks.Permutation(bands="D")
    assert recipe.flip and recipe.layout == blocks.Layout(
        filter=blocks.Median(),
        channels=tuple(blocks.Channel(transform=blocks.DWT(), scrambler=one, classifiers=2) for one in scramblers),
        selection=blocks.Selection(count=3, fresh=True),
        aggregation="vote",
        reject=0.1,
    )


def test_fail_under_sets_the_status_and_still_writes_the_report(keyfold, bundle):
    assert keyfold("audit", bundle, "sample", *QUICK, "--threat", "linf:0", "--fail-under", 0.3).status == 0
    failed = keyfold("audit", bundle, "sample", *QUICK, "--out", "weak", "--fail-under", 0.7)
    assert failed.status == 1 and "white_box" in failed.err and Path("weak/report.json").exists()


def test_fail_under_fails_an_attacker_that_did_not_run(keyfold, bundle, small_data):
    np.savez("test.npz", x_test=small_data.test.images.numpy(), y_test=small_data.test.labels.numpy())
    options = ("--threat", "linf:0", "--effort", "quick", "--limit", 12, "--fail-under", 0.1)
    failed = keyfold("audit", bundle, "test.npz", "--attackers", "white_box,transfer", *options)
    assert failed.status == 1 and "transfer did not run" in failed.err


def test_an_audit_leaves_other_unfinished_work_alone(keyfold, bundle):
    for name in ("training/.checkpoints/work", "audit/.audits/another"):
        Path(name).mkdir(parents=True)
        finished = keyfold("audit", bundle, "sample", *QUICK, "--out", Path(name).parts[0])
        assert finished.status == (2 if "training" in name else 0) and Path(name).exists()


def test_several_models_share_one_report(keyfold, bundle, trained):
    kf.save(trained("robust"), "other")
    assert keyfold("audit", bundle, "other", "sample", *QUICK).status == 0
    report = json.loads(Path("audit/report.json").read_text())
    assert [report["model"], report["compared_with"][0]["model"]] == ["model", "other"]


def test_predict_agrees_with_the_model_in_every_format(keyfold, bundle, trained, small_data):
    images = small_data.test.images[:3]
    Path("more").mkdir()
    names = ["=1+1.png", "more/[bold]a.PNG", "more/b.png"]
    for name, image in zip(names, images, strict=True):
        Image.fromarray(image[0].numpy()).save(name, "PNG")
    expected = [small_data.classes[label] for label in trained("kda")(images).argmax(1)]
    rows = json.loads(keyfold("predict", bundle, names[0], "more", "--json").out)
    assert [(row["path"], row["label"]) for row in rows] == list(zip(names, expected, strict=True))
    rows = list(csv.DictReader(io.StringIO(keyfold("predict", bundle, names[0], "more", "--csv").out)))
    assert [row["label"] for row in rows] == expected and rows[0]["path"] == "'=1+1.png"
    table = keyfold("predict", bundle, "more").out
    assert names[1] in table and expected[1] in table


def test_keygen_never_overwrites(keyfold):
    assert keyfold("keygen", "secret.key").status == 0
    first = kf.Key.load("secret.key")
    assert refused(keyfold("keygen", "secret.key"), "never overwritten") and kf.Key.load("secret.key") == first


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train sample --out new --threat linf:8", "linf:8/255"),
        ("train sample --out work", "other work"),
        ("train sample --out model --recipe kda", "trained model already"),
        ("train nowhere --out new", "nowhere"),
        ("train sample --out new --recipe kda --key missing.key", "missing.key"),
        ("train sample --out new --filter gauss", "gauss"),
        ("train sample --out new --select 5", "selection"),
        ("train sample --out new --set speed=3", "speed"),
        ("train sample --out new --examples fgsm", "--recipe dat"),
        ("train sample --out new --arch resnet", "resnet18"),
        ("audit model sample --out work", "other work"),
        ("audit model sample --out model", "other work"),
        ("audit model sample --threat linf:8", "linf:8/255"),
        ("audit model sample --key other.key", "wrong key"),
        ("predict model work/a.png --key other.key", "wrong key"),
        ("predict model work/notes.txt", "notes.txt"),
        ("predict work work/a.png", "manifest"),
        ("demo --out work", "other work"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(keyfold, bundle, command, cause):
    Path("work").mkdir()
    Path("work/notes.txt").write_text("mine")
    Image.new("L", (28, 28)).save("work/a.png")
    kf.Key.generate().save("other.key")
    before = snapshot()
    result = keyfold(*command.split())
    assert refused(result, cause), result
    assert snapshot() == before


def test_the_demo_compares_four_recipes(keyfold, small_data, monkeypatch):
    few = type(small_data)(small_data.train[:384], *list(vars(small_data).values())[1:])
    monkeypatch.setattr(data_module, "load_data", lambda _: few)
    monkeypatch.setattr("keyfold.cli.demo._EXAMPLES_PER_ATTACK", 16)
    result = keyfold("demo", "--epochs", 1, "--limit", 8)
    report = json.loads(Path("demo/report.json").read_text())
    models = [report, *report["compared_with"]]
    assert result.status == 0 and [one["model"] for one in models] == ["plain", "kda", "dat", "robust"]
    assert all(one["robust_accuracy"]["white_box"] <= one["robust_accuracy"]["transfer"] for one in models)
    assert "plain" in result.out and "transfer" in result.out
