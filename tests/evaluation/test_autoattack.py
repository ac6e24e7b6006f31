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


@pytest.mark.parametrize("inplace", [False, True])
def test_soft_relus_cross_a_plateau(inplace):
    """Only pixels above 0.5 count, and the images are black where it matters."""
    threshold, total = nn.Conv2d(1, 1, 1), nn.Linear(64, 2)
    network = nn.Sequential(threshold, nn.ReLU(inplace), nn.Flatten(), total).requires_grad_(False)
    threshold.weight[:], threshold.bias[:], total.weight[:], total.bias[:] = 1, -0.5, 0, torch.tensor([1, 0])
    total.weight[1, :3], total.weight[0, 40:] = 1, 0.001
    images = (torch.arange(64) >= 40).float().view(1, 1, 8, 8).repeat(4, 1, 1, 1)
    assert not kf.attack(network, images, [0] * 4, "l2:1.6", "apgd", seed=0).success.any()
    report = kf.audit(network, (images, torch.zeros(4, dtype=torch.long)), "l2:1.6", attackers="white_box")
    assert all("soft ReLUs" in name for name in report.per_image.broken_by["white_box"])
    assert report.robust_accuracy["white_box"] == 0
