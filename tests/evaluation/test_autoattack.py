"""The audit beside standard AutoAttack's stored outcomes, which `python -m bench.frozen` makes."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import keyfold as kf
from keyfold.nets import architecture_for, build_network

FOLDER = Path(__file__).parents[1] / "fixtures/autoattack"


@pytest.mark.parametrize("threat", ["linf:0.1", "l2:1"])
def test_the_audit_breaks_every_image_that_autoattack_does(sample, threat):
    network = build_network(architecture_for("tiny"), (1, 28, 28), 10)
    network.load_state_dict(safetensors.torch.load_file(FOLDER / "tiny.safetensors"))
    theirs = json.loads((FOLDER / "survivors.json").read_text())[threat]
    report = kf.audit(network, sample.test[: len(theirs)], threat, attackers="white_box")
    assert theirs.count("1") < 100 * report.clean_accuracy - 10
    assert [row for row, ours in enumerate(report.per_image.robust["white_box"]) if ours > int(theirs[row])] == []


@pytest.mark.parametrize("binarise", [torch.sign, lambda x: (x > 0).float(), lambda x: torch.where(x < 0, -1.0, 1.0)])
def test_a_binarised_network_gets_a_gradient_attack(binarise):
    """A majority of 101 pixels decides, and each is within the budget of its threshold."""
    weights = nn.Linear(101, 2, bias=False).requires_grad_(False)
    weights.weight.copy_(torch.stack([torch.ones(101), -torch.ones(101)]))
    middle = binarise(torch.tensor([-1.0, 1.0])).mean()
    images = torch.full((3, 1, 1, 101), 0.52)
    result = kf.attack(lambda x: weights(binarise(x.flatten(1) - 0.5) - middle), images, [0] * 3, "linf:0.03", "fgsm")
    assert result.success.all()
