"""L1, patches, and turns and shifts, against closed forms, SciPy and dense grids."""

import csv
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from rigs.victims import Wrapped, pictures, seeded
from scipy import ndimage, optimize
from torch import nn

import keyfold as kf
from keyfold.core.losses import Goal

SHAPE = (3, 8, 10)


@pytest.fixture(scope="module")
def linear():
    """A linear model of four classes, images, their labels, and the N×K gaps and N×K×C×H×W slopes to each class."""
    model = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(240, 4))).requires_grad_(False)
    images = pictures(200, SHAPE)
    model[1].bias.sub_(model(images).mean(0))
    logits, labels = model(images), model(images).argmax(1)
    gaps = (logits.amax(1, keepdim=True) - logits).scatter(1, labels[:, None], torch.inf)
    return model, images, labels, gaps, (model[1].weight - model[1].weight[labels][:, None]).view(200, 4, *SHAPE)


def robust(model, images, labels, threat):
    return (
        torch.tensor(kf.audit(model, (images, labels), threat, attackers="white_box").per_image.robust["white_box"]) > 0
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_l1_projection_is_the_nearest_point_of_the_ball_within_the_box(seed):
    origin = pictures(1, (1, 3, 4), seed)
    wanted = origin + seeded(lambda: torch.randn_like(origin), seed)
    x, y = origin.flatten().double().numpy(), wanted.flatten().double().numpy()
    solved = optimize.minimize(
        lambda parts: np.square(x + parts[:12] - parts[12:] - y).sum(),
        np.zeros(24),
        bounds=[(0, room) for room in (*(1 - x), *x)],
        constraints=optimize.LinearConstraint(np.ones(24), ub=1.5),
        tol=1e-12,
    ).x
    np.testing.assert_allclose(kf.L1(1.5).project(origin, wanted).flatten(), x + solved[:12] - solved[12:], atol=1e-4)


def test_the_audit_finds_the_exact_figure_in_l1(linear):
    model, images, labels, gaps, slopes = linear
    pull, order = slopes.flatten(2).abs().sort(descending=True)
    room = ((slopes > 0).float() - images[:, None]).abs().flatten(2).gather(2, order)
    gains = (pull * (1.5 - room.cumsum(2) + room).clamp_min(0).minimum(room)).sum(2)
    exact = (gains < gaps).all(1)
    assert 40 < exact.sum() < 160 and torch.equal(robust(model, images, labels, "l1:1.5"), exact)


@pytest.mark.parametrize(("threat", "side"), [("patch:1", 1), ("patch:6%", 2)])
def test_the_audit_finds_the_exact_figure_for_a_patch(linear, threat, side):
    model, images, labels, gaps, slopes = linear
    gains = (slopes * ((slopes > 0).float() - images[:, None])).sum(2)
    exact = (F.unfold(gains, side).view(200, 4, side * side, -1).sum(2).amax(2) * 1.0 < gaps).all(1)
    assert 0 < exact.sum() < 160 and torch.equal(robust(model, images, labels, threat), exact)


def test_turns_and_shifts_are_those_of_scipy():
    images, threat = pictures(1, (1, 9, 14)), kf.Spatial(degrees=30, pixels=3)
    turned = ndimage.rotate(images[0, 0].numpy(), 20, reshape=False, order=1, mode="grid-constant")
    shifted = ndimage.shift(images[0, 0].numpy(), (1.5, -3), order=1, mode="grid-constant")
    found = threat.render(images.expand(2, -1, -1, -1), torch.tensor([[20.0, 0, 0], [0, 15, -30]]))
    np.testing.assert_allclose(found[:, 0], np.stack([turned, shifted]), atol=1e-5)


def test_the_audit_leaves_no_image_that_a_dense_grid_breaks(trained, small_data):
    model, threat = trained("plain"), kf.Spatial(degrees=4, pixels=0.5)
    images, labels = small_data.test.images[:60] / 255, small_data.test.labels[:60]
    held = torch.ones(60, dtype=torch.bool)
    for point in itertools.product(range(-4, 5), *[range(-4, 5, 2)] * 2):
        moved = threat.render(images[held], torch.tensor(point).float().expand(int(held.sum()), -1))
        held[held.clone()] = model(moved).argmax(1) == labels[held]
    assert 10 < held.sum() < 50 and not (robust(model, images, labels, threat) & ~held).any()


def test_a_grid_that_goes_on_keeps_its_worst_point(linear):
    model, images, labels, *_ = linear
    seen = []
    watched = Wrapped(model, after=lambda logits: seen.append(logits) or logits)
    result = kf.attack(
        watched, images[:1], labels[:1], "spatial:30,3", kf.attacks.SpatialGrid(32), stop_early=False, seed=0
    )
    margins = Goal(labels[:1].expand(sum(map(len, seen[-3:])))).margin(torch.cat(seen[-3:]))
    assert (margins < 0).sum() > 3 and Goal(labels[:1]).margin(model(result.images)) < margins.min() + 1e-5


def test_the_grid_needs_only_labels_and_keeps_its_budget(trained, small_data):
    model, (images, labels) = trained("plain"), small_data.test[:20]
    result = kf.attack(
        lambda x: model(x).argmax(1), images, labels, "spatial:30,3", kf.attacks.SpatialGrid(50), eight_bit=True
    )
    assert result.success.sum() > 15 and result.queries.max() <= 50 and result.distance.max() <= 30
    assert torch.equal(model(result.images).argmax(1) != labels, result.success)


@pytest.mark.parametrize("threat", ["patch:11", "patch:90%", "patch:1%", "spatial:0,8", "l1:241"])
def test_a_budget_that_makes_no_sense_for_the_image_is_refused(linear, threat):
    with pytest.raises(kf.KeyfoldError, match="3×8×10"):
        kf.attack(*linear[:3], threat)


def test_a_union_is_audited_by_every_attacker_that_makes_sense(linear, tmp_path):
    model, images, labels, *_ = linear
    threats = ["l1:0.5", "patch:1", "spatial:2,0.1"]
    report = kf.audit(model, (images[:24], labels[:24]), threats, effort="quick", surrogates=model)
    assert report.not_run.keys() == {"label_queries", "without_key"}
    alone = [report.by_threat[threat]["white_box"] for threat in threats]
    assert 0 < report.robust_accuracy["white_box"] <= min(alone) and max(alone) < 1
    assert max(report.robust_accuracy["transfer"], report.robust_accuracy["score_queries"]) < min(alone) + 0.1
    report.save(tmp_path)
    assert "one square of 1×1 pixels" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("threat", ["l1:8", "patch:5", "spatial:20,2"])
def test_training_hardens_against_each(trained, small_data, threat):
    plain, hardened = (
        kf.attack(model, *small_data.test[:100], threat, seed=0).success.float().mean()
        for model in (trained("plain"), trained("robust", threat=threat))
    )
    assert hardened < plain - 0.1


def test_a_universal_patch_works_on_images_that_it_was_not_made_on(keyfold, trained, tmp_path):
    kf.save(trained("plain"), "model")
    options = ["--threat", "patch:16", "--target", "Bag", "--steps", "60", "--limit", "60", "--universal"]
    assert keyfold("attack", "model", "sample", *options).status == 0
    rows = list(csv.DictReader((tmp_path / "adv/attack.csv").open()))
    assert Image.open("adv/patch.png").size == (16, 16) and max(float(row["distance"]) for row in rows) == 16
    assert sum(row["after"] == "Bag" for row in rows) > 15 + sum(row["before"] == "Bag" for row in rows)
    assert "patch:2%" in keyfold("attack", "model", "sample", "--threat", "l2:1", "--universal").err
