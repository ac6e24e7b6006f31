import csv
import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from rigs.victims import decisions

import keyfold as kf
from keyfold.attacks.catalogue import FIELDS
from keyfold.cli.attack import attack
from keyfold.data.decoding import shape_of
from keyfold.evaluation.examples import AttackedImages, ExampleRow, ExamplesFolder


@pytest.fixture
def command(keyfold, trained):
    kf.save(trained("plain"), "model")
    return lambda *options: keyfold("attack", "model", "sample", "--device", "cpu", *options)


def table(folder="adv"):
    with Path(folder, "attack.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_table_describes_the_files(command, trained, sample):
    finished = command("--threat", "linf:0.03", "--limit", 24, "--steps", 5)
    assert finished.status == 0, finished.err
    rows, model, (images, labels) = table(), trained("plain"), sample.test[:24]
    files = torch.stack([torch.tensor(np.array(Image.open(Path("adv", row["file"]))))[None] for row in rows])
    after, change = decisions(model, files / 255), (files.int() - images.int()).abs().flatten(1).amax(1)
    assert change.max() == 7  # 0.03 is 7.65 levels
    assert [row["label"] for row in rows] == [model.classes[index] for index in labels]
    assert [row["after"] for row in rows] == [model.classes[index] for index in after]
    assert [row["success"] == "true" for row in rows] == (after != labels).tolist()
    assert [float(row["distance"]) for row in rows] == pytest.approx((change / 255).tolist(), rel=1e-5)
    assert max(int(row["queries"]) for row in rows) == 5
    assert f"{(after == labels).float().mean():.1%} under this attack" in finished.out
    assert Image.open("adv/attack.png").format == "PNG"


def test_a_second_run_replaces_the_first(command, trained):
    wanted = trained("plain").classes[2]
    assert command("--limit", 4).status == 0
    assert command("--limit", 2, "--threat", "l2", "--target", wanted).status == 0
    assert [row["after"] for row in table()] == [wanted] * 2
    assert len(list(Path("adv").glob("adversarial-*"))) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--method", "rays", "--threat", "l2:1"], "in l2 these can"),
        (["--method", "fgsm", "--steps", "3"], "FGSM has no setting 'steps'"),
        (["--threat", "linf:8"], "8/255"),
        (["--threat", "linf:0.1", "--threat", "l2:1"], "once"),
        (["--target", "zebra"], "no class 'zebra'"),
        (["--out", "model"], "holds other work"),
    ],
)
def test_a_mistake_is_named_and_costs_no_earlier_result(command, options, message):
    Path("adv").mkdir()
    ExamplesFolder("adv").replace([("attack.csv", b"earlier")])
    finished = command("--limit", 2, *options)
    assert finished.status == 2 and message in finished.err
    assert Path("adv/attack.csv").read_text() == "earlier"


def test_examples_made_with_a_key_are_private(keyfold, trained):
    kf.save(trained("kda"), "model")
    kf.Key(bytes(range(32))).save("model.key")
    assert keyfold("attack", "model", "sample", "--limit", 1, "--method", "fgsm").status == 0
    assert Path("adv").stat().st_mode & 0o077 == 0


def test_class_names_stay_text(tmp_path):
    images = torch.zeros(1, 3, 4, 5, dtype=torch.uint8)
    made = AttackedImages(images, images + 1, [ExampleRow(0, 1, -1, False, 1, 1, "PGD")], ["=1+1", '$\\x$,"猫"'])
    ExamplesFolder(tmp_path).replace(made.files(shape_of(images)))
    (row,) = table(tmp_path)
    assert (row["label"], row["before"], row["after"]) == ("'=1+1", '$\\x$,"猫"', "(rejected)")


def test_every_setting_has_an_option():
    assert set(inspect.signature(attack).parameters) >= FIELDS
