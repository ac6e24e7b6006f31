import itertools

import numpy as np
import pytest
import torch
from torch import nn

import keyfold as kf
from keyfold.attacks.catalogue import method_named
from keyfold.defence import Ensemble, Layout
from keyfold.defence.tone import PIECES, THROUGH_THE_CURVE, ToneCurve
from keyfold.defence.tone_jumps import ToneJumps
from keyfold.defence.tone_pgd import TonePGD
from keyfold.nets import architecture_for, build_network
from keyfold.training import recipe_for


def bent(curve, seed):
    curve.steepness.data = torch.randn(PIECES, generator=torch.Generator().manual_seed(seed))
    return curve


def linear_model(weights, lead, rise):
    """Two classes. The first leads by `lead` less `weights`·tones, and the curve rises only in its piece `rise`."""
    head = nn.Linear(len(weights), 2)
    head.weight.data, head.bias.data = torch.stack([0 * weights, weights]), torch.tensor([lead, 0.0])
    model = Ensemble(Layout(tone=True), (1, 1, len(weights)), 2, [nn.Sequential(nn.Flatten(), head)])
    model.members[0].tone.steepness.data[rise] = 10
    return model.eval()


def test_a_new_curve_changes_nothing():
    values = torch.linspace(-0.1, 1.1, 307)
    torch.testing.assert_close(ToneCurve()(values), values)


@pytest.mark.parametrize("seed", range(3))
def test_a_curve_rises_from_0_to_1_in_straight_pieces(seed):
    curve, values = bent(ToneCurve(), seed).requires_grad_(False), torch.linspace(0, 1, 1001)
    knots = torch.linspace(0, 1, PIECES + 1)
    np.testing.assert_allclose(curve(values), np.interp(values, knots, curve(knots)), atol=1e-5)
    assert (curve(values).diff() > 0).all() and curve(knots[[0, -1]]).tolist() == pytest.approx([0, 1], abs=1e-5)


def test_the_view_through_the_curve_keeps_the_logits_and_the_gradients_signs():
    model = linear_model(torch.tensor([1.0, -2.0, 3.0]), 1.0, rise=10)
    images = torch.tensor([0.05, 0.21, 0.9]).view(1, 1, 1, 3).requires_grad_()
    own, through = model(images), model.gradient_paths(None)[THROUGH_THE_CURVE].logits(images)
    true, straight = (torch.autograd.grad(logits.diff().sum(), images)[0].flatten() for logits in (own, through))
    assert torch.equal(own, through) and torch.equal(true.sign(), straight.sign())
    torch.testing.assert_close(straight, torch.tensor([1.0, -2.0, 3.0]))


@pytest.mark.parametrize("seed", range(3))
def test_jumps_come_near_the_best_choice_of_pixels(seed):
    generator = torch.Generator().manual_seed(seed)
    weights, origin = torch.rand(12, generator=generator), 0.15 * torch.rand(1, 1, 1, 12, generator=generator)
    model, budget = linear_model(weights, 100.0, rise=10), 0.4
    choices = torch.tensor(list(itertools.product([False, True], repeat=12))).view(-1, 1, 1, 12)
    points = torch.where(choices, 11 / PIECES, origin)
    legal = points[(points - origin).flatten(1).norm(dim=1) <= budget]
    found = kf.attack(model, origin, [0], kf.L2(budget), ToneJumps(3), stop_early=False)
    gains = model(torch.cat([found.images, legal])).diff() - model(origin).diff()
    assert found.distance <= budget and gains[0] > 0.85 * gains[1:].max()


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda images: model(images)])
def test_attacks_are_not_held_up_where_the_curve_is_flat(wrap):
    # 22 black pixels must cross the rise, at a distance of 1.03. Spread over all 100, the budget does nothing.
    model, images = linear_model(torch.linspace(1, 1.01, 100), 21.0, rise=10), torch.zeros(4, 1, 1, 100)
    labels = torch.zeros(4, dtype=torch.long)
    assert not kf.attack(model, images, labels, kf.L2(1.05), "ifgsm", adaptive=False).success.any()
    assert kf.attack(wrap(model), images, labels, kf.L2(1.05)).success.all()
    for attacker in ("white_box", "transfer"):
        options = {"attackers": [attacker], "effort": "quick", "surrogates": [wrap(model)]}
        assert kf.audit(wrap(model), (images, labels), kf.L2(1.05), **options).robust_accuracy[attacker] == 0
    held = kf.audit(wrap(model), (images, labels), kf.L2(0.85), attackers=["white_box"], effort="quick")
    assert held.robust_accuracy["white_box"] == 1


@pytest.mark.parametrize("method", ["fgsm", "ifgsm", "pgd", "apgd", "deepfool", "fmn", "fab", "cw"])
def test_every_gradient_attack_gets_past_the_flat_part_and_each_example_names_its_maker(method):
    model, images = linear_model(torch.linspace(1, 1.01, 100), 21.0, rise=10), torch.zeros(2, 1, 1, 100)
    result, alone = (kf.attack(model, images, [0, 0], "l2:1.05", method, adaptive=on, seed=0) for on in (True, False))
    assert result.success.all() and set(alone.method) == {type(method_named(method)).__name__}
    assert result.method == [own if won else "ToneJumps" for own, won in zip(alone.method, alone.success, strict=True)]


def test_the_smallest_change_on_a_curve_is_near_the_closed_form():
    model, images = linear_model(torch.linspace(1, 1.01, 100), 21.0, rise=10), torch.zeros(2, 1, 1, 100)
    result = kf.attack(model, images, [0, 0], "l2", "deepfool", seed=0)
    assert result.success.all() and result.distance.max() < 1.03 * 1.05


@pytest.mark.parametrize(
    ("threats", "asked", "expected"),
    [
        (["linf:0.1", "l0:3"], None, True),
        (["linf:0.1", "l2:1"], None, False),
        ("l2:1", True, True),
        ("l0:1", False, False),
    ],
)
def test_the_robust_recipe_has_a_curve_except_in_l2(threats, asked, expected):
    recipe = recipe_for("robust", threats=threats, tone=asked)
    assert recipe.settled(1000, (1, 28, 28)).layout.tone is expected


def test_an_l0_attack_takes_the_pixel_that_gains_most_and_not_the_one_on_the_rise():
    model, image = linear_model(torch.tensor([1.0, 3.0]), 3.0, rise=10), torch.tensor([0.21, 0.0]).view(1, 1, 1, 2)
    assert kf.attack(model, image, [0], kf.L0(1), kf.attacks.PGD(3, random_start=False)).success.all()


def test_training_flattens_the_curve_over_the_background(trained):
    tone = trained("robust", distort=0, averaging=0).members[0].tone
    assert tone(torch.tensor(0.1)) < 0.05 and tone(torch.tensor(0.5)) > 0.6


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 7, 30), (4, 65, 64)])
def test_the_default_network_takes_any_size_and_sees_every_pixel(shape):
    network = build_network(architecture_for("tiled"), shape, 5)
    images = torch.rand(4, *shape, requires_grad=True)
    logits = network(images)
    assert logits.shape == (4, 5) and torch.autograd.grad(logits.sum(), images)[0].any(0).all()


def test_pgd_behind_the_curve_reaches_the_best_corner_and_joins_the_audit():
    weights = torch.tensor([1.0, -2.0, 3.0, -1.0])
    model, images = linear_model(weights, 100.0, rise=10), torch.tensor([0.15, 0.27, 0.05, 0.9]).view(1, 1, 1, 4)
    bent(model.members[0].tone, 0)
    found = kf.attack(model, images, [0], kf.Linf(0.1), TonePGD(10), stop_early=False)
    torch.testing.assert_close(found.images, (images + 0.1 * weights.sign()).clamp(0, 1), atol=1e-4, rtol=0)
    lead = 100 + float(model(found.images).diff().detach())
    model.members[0].network[1].bias.data[0] = lead + 1e-3
    report = kf.audit(model, (images, [0]), kf.Linf(0.1), attackers="white_box", effort="quick")
    assert report.robust_accuracy["white_box"] == 1 and "TonePGD" in {run.method for run in report.attacks}
