"""The path of a user who brings a folder of photos and a network."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from data.writers import folders

import keyfold as kf

SOURCE = """
import torch
from torch import nn

class Brightness(nn.Module):
    '''Tells dark from light, once the images are standardised around 0.'''

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(1, 2, bias=False)
        self.head.weight.data = torch.tensor([[-5.0], [5.0]])

    def forward(self, images):
        return self.head(images.mean((1, 2, 3))[:, None])
"""
NETWORK, STATISTICS = "net.py:Brightness", ("--mean", "0.5", "--std", "0.25")
QUICK = ("--threat", "linf:0.01", "--attackers", "white_box", "--effort", "quick")


@pytest.fixture(autouse=True)
def photos(keyfold):
    labels = (np.arange(30) < 6).astype(int)
    images = np.random.default_rng(0).integers(0, 100, (30, 8, 8, 3)) + 150 * labels[:, None, None, None]
    folders(Path("photos"), images.astype(np.uint8), labels, ("dark", "light"))
    Path("net.py").write_text(SOURCE)


def report():
    return json.loads(Path("audit/report.json").read_text())


def test_a_forgotten_mean_stops_the_audit(keyfold):
    stopped = keyfold("audit", NETWORK, "photos", *QUICK)
    assert stopped.status and "--mean" in stopped.err
    assert keyfold("audit", NETWORK, "photos", *QUICK, *STATISTICS).status == 0
    assert report()["clean_accuracy"] == 1


def test_one_answer_for_all_stops_the_audit_on_unbalanced_data():
    with pytest.raises(kf.KeyfoldError, match=r"80\.0% on 30 images, with one answer"):
        kf.audit(lambda images: torch.tensor([1.0, 0.0]).expand(len(images), 2), "photos", kf.Linf(0.01))


def test_a_missing_class_folder_does_not_shift_a_foreign_models_labels(keyfold):
    Path("only").mkdir()
    Path("photos/light").rename("only/light")
    assert "cannot be matched" in keyfold("audit", NETWORK, "only", *QUICK, *STATISTICS).err


def test_hardening_then_auditing_scores_no_training_image_with_or_without_labels(keyfold):
    assert keyfold("train", "photos", "--arch", NETWORK, *STATISTICS, "--epochs", "1", "--size", "6").status == 0
    for extra in ((), ("--unlabelled",)):
        assert keyfold("audit", "model", "photos", "--arch", NETWORK, *QUICK, *extra).status == 0
        assert (report()["images"], report()["clean_accuracy"]) == (6, 1)
        assert ("own predictions" in Path("audit/report.html").read_text()) == bool(extra)
    assert "leave out --size" in keyfold("audit", "model", "photos", "--arch", NETWORK, "--size", "8").err
