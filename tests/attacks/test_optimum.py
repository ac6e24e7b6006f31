"""On a linear model the nearest adversarial example is known in closed form, in each norm."""

import pytest
import torch
from rigs.victims import DEVICES, seeded
from torch import nn

import keyfold as kf
from keyfold import attacks

SHAPE = (2, 6, 6)
COUNT = 16


def problem(device, classes):
    """Return a linear model and images near mid-grey, so that [0, 1] binds in L0 alone."""
    model = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(72, classes))).requires_grad_(False)
    images = seeded(lambda: 0.35 + 0.3 * torch.rand(COUNT, *SHAPE), 1)
    model[1].bias.sub_(model(torch.full((1, *SHAPE), 0.5))[0])
    model[1].bias[0] += 0.3
    return model.to(device), images.to(device), model(images.to(device)).argmax(1)


def optimum(model, images, labels, norm, confidence=0):
    weight, logits = model[1].weight.double(), model(images).double()
    gaps = logits.gather(1, labels[:, None]) - logits + confidence
    normals = weight - weight[labels][:, None]
    if norm == "l0":
        pixels = images.flatten(1)[:, None]
        gains = torch.maximum(normals * (1 - pixels), -normals * pixels).unflatten(2, (2, 36)).sum(2)
        distances = 1.0 + (gains.sort(descending=True).values.cumsum(2) <= gaps[..., None]).sum(2)
    elif norm == "l1":
        slopes, order = normals.abs().sort(descending=True)
        room = ((normals > 0).double() - images.flatten(1)[:, None]).abs().gather(2, order)
        needed = gaps[..., None] - (slopes * room).cumsum(2) + slopes * room
        distances = (needed.clamp_min(0) / slopes).minimum(room).sum(2)
    else:
        distances = gaps / normals.norm(p=1 if norm == "linf" else 2, dim=2)
    return distances.scatter(1, labels[:, None], torch.inf).amin(1).float()


# The last figure is how far above the optimum the median may be.
NEAREST = [
    (attacks.DeepFool(), "l2", 1.03),
    (attacks.DeepFool(), "linf", 1.03),
    (attacks.FAB(), "l2", 1.01),
    (attacks.FAB(), "linf", 1.01),
    (attacks.FMN(), "l2", 1.01),
    (attacks.FMN(), "linf", 1.02),
    (attacks.FMN(), "l1", 1.06),
    (attacks.FMN(), "l0", 1),
    (attacks.SigmaZero(), "l0", 1),
    (attacks.CarliniWagner(), "l2", 1.01),
    (attacks.CarliniWagner(), "linf", 1.02),
    (attacks.CarliniWagner(), "l0", 1),
    (attacks.RayS(queries=600), "linf", 1.05),
    (attacks.HopSkipJump(queries=3000), "l2", 1.03),
]


def named(value):
    return type(value).__name__ if isinstance(value, attacks.Attack) else None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(("method", "norm", "slack"), NEAREST, ids=named)
def test_the_nearest_example_is_found(method, norm, slack, classes, device):
    if classes > 2 and "queries" in method.settings:
        slack *= 1.3  # labels lead to one boundary, which need not be the nearest
    model, images, labels = problem(device, classes)
    result = kf.attack(model, images, labels, norm, method, seed=0)
    ratio = result.distance / optimum(model, images, labels, norm)
    assert result.success.all()
    assert ratio.min() > 0.999
    assert ratio.median() <= slack


# The last figure is the budget that it needs, as a multiple of the optimum.
BOUNDED = [
    (attacks.FGSM(), "linf", 1.001),
    (attacks.FGSM(), "l2", 1.001),
    (attacks.IFGSM(), "linf", 1.001),
    (attacks.IFGSM(), "l2", 1.001),
    (attacks.PGD(), "linf", 1.001),
    (attacks.PGD(), "l2", 1.001),
    (attacks.PGD(momentum=0.9, loss="margin"), "linf", 1.001),
    (attacks.FGSM(), "l1", 1.001),
    (attacks.PGD(), "l1", 1.005),
    (attacks.APGD(), "l1", 1.005),
    (attacks.PGD(), "l0", 1),
    (attacks.APGD(), "linf", 1.001),
    (attacks.APGD(), "l2", 1.001),
    (attacks.APGD(loss="dlr"), "linf", 1.001),
    (attacks.Square(queries=1000), "linf", 1.1),
    (attacks.Square(queries=1000), "l2", 1.8),  # its bumps fit a rough normal badly
    (attacks.SparseRS(queries=1000), "l0", 1),
    (attacks.OnePixel(), "l0", 1),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("method", "norm", "slack"), BOUNDED, ids=named)
def test_an_image_falls_just_above_its_optimum_and_not_below(method, norm, slack, device):
    model, images, labels = problem(device, 2)
    least = optimum(model, images, labels, norm)
    middle = float(least.median())
    budget = middle * slack
    result = kf.attack(model, images, labels, f"{norm}:{budget}", method, seed=0)
    assert result.success[least <= middle].all()
    assert not result.success[least > budget].any()
    assert (least > budget).any() or slack > 1.4


@pytest.mark.parametrize("norm", ["l2", "linf", "l0"])
def test_confidence_is_won_at_the_least_cost(norm):
    model, images, labels = problem("cpu", 2)
    result = kf.attack(model, images, labels, norm, attacks.CarliniWagner(confidence=0.2), seed=0)
    logits = model(result.images)
    assert result.success.all() and (logits[:, 0] - logits[:, 1]).abs().min() >= 0.2
    assert (result.distance / optimum(model, images, labels, norm, confidence=0.2)).median() <= 1.02


@pytest.mark.parametrize("seed", range(5))
def test_hop_skip_jump_finds_a_start_in_a_batch_of_one_class(seed):
    model, images, labels = problem("cpu", 2)
    assert not labels.any()
    assert kf.attack(model, images, labels, "l2", attacks.HopSkipJump(queries=150), seed=seed).success.all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["fmn", "fab", "deepfool", "cw"])
def test_a_class_that_is_ruled_out_changes_nothing(method, device):
    model, images, labels = problem(device, 4)
    model[1].bias[3] = -1e6
    labels = model(images).argmax(1)
    result = kf.attack(model, images, labels, "l2", method, seed=0)
    assert result.success.all() and (result.distance / optimum(model, images, labels, "l2")).median() < 1.03


def test_a_success_too_thin_to_end_the_search_is_kept(monkeypatch):
    def bump(images):
        """Only the first of two steps lands on it."""
        height = 0.01 - (images.mean((1, 2, 3)) - 0.6).abs()
        return torch.stack([torch.zeros_like(height), height], 1)

    monkeypatch.setattr("keyfold.core.search.Search.margin_tolerance", lambda *_: 1.0)
    images = torch.full((2, *SHAPE), 0.495)
    assert kf.attack(bump, images, [0, 0], "linf:0.5", attacks.IFGSM(2, 0.1)).success.all()
