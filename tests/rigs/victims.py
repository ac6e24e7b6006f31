"""Small models to attack, and every attack in every norm at a small size."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import keyfold as kf
from keyfold.attacks.catalogue import METHODS
from keyfold.support.seeds import fork_rng
from keyfold.threats import THREATS
from rigs.models import noise

SHAPE = (3, 5, 7)
BUDGETS = {"linf": 0.1, "l2": 0.8, "l1": 4, "l0": 4, "patch": 3}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
_SMALL = {"steps": 8, "queries": 60, "searches": 2, "places": 2, "population": 16, "candidates": 2}


def _small(kind):
    method = kind()
    return replace(method, **{name: value for name, value in _SMALL.items() if name in method.settings})


ATTACKS = {
    f"{name}-{norm}": (_small(kind), THREATS[norm](BUDGETS[norm]))
    for name, kind in METHODS.items()
    for norm in BUDGETS
    # In L1, the attacks that only wrap PGD would repeat its cases.
    if kind().supports(THREATS[norm]()) and (norm != "l1" or name not in ("fgsm", "ifgsm", "pgd"))
}
ATTACKS["apgd-dlr"] = (replace(_small(kf.attacks.APGD), loss="dlr"), kf.Linf(BUDGETS["linf"]))
ATTACKS["pgd-dlr"] = (kf.attacks.PGD(4, restarts=2, momentum=0.5, loss="dlr"), kf.L2(BUDGETS["l2"]))
ATTACKS["onepixel-labels"] = (replace(_small(kf.attacks.OnePixel), labels_only=True), kf.L0(BUDGETS["l0"]))


def seeded(build, seed=0):
    """Return `build()`, with weights that depend on `seed` alone."""
    with fork_rng(seed, torch.device("cpu")):
        return build()


def pictures(count=12, shape=SHAPE, seed=0):
    """Return 8-bit images as floats, with many values at 0 and 1."""
    return ((noise(count, shape, seed).float() - 40) * 1.5).round().clamp(0, 255) / 255


def network(shape=SHAPE, classes=5):
    """Return a net with batch norm and dropout, in evaluation mode, that spreads `pictures` over its classes."""
    features = 4 * shape[1] * shape[2]
    net = seeded(
        lambda: nn.Sequential(
            nn.Conv2d(shape[0], 4, 3, padding=1),
            nn.BatchNorm2d(4),
            nn.Softplus(2),
            nn.Dropout(),
            nn.Flatten(),
            nn.Linear(features, classes),
        )
    ).eval()
    with torch.no_grad():
        net[1].running_mean.fill_(0.1)
        net[1].running_var.fill_(0.2)
        net[-1].weight.mul_(4)
        net[-1].bias.sub_(net(pictures(64, shape)).mean(0))
    return net


class Wrapped(nn.Module):
    """`after(inner(before(images)))`, counting the images that it is given."""

    def __init__(self, inner, before=lambda images: images, after=lambda logits: logits):
        super().__init__()
        self.inner, self.before, self.after, self.seen = inner, before, after, 0

    def forward(self, images):
        self.seen += len(images)
        return self.after(self.inner(self.before(images)))


def decisions(model, images):
    """Return the model's top classes."""
    with torch.no_grad():
        return model(images).argmax(1)
