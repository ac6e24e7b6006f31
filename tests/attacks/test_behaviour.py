"""What single attacks promise beyond the shared contract, and how `attack` treats its arguments."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from rigs.victims import ATTACKS, Wrapped, decisions, network, pictures, seeded
from torch import nn

import keyfold as kf
from keyfold import attacks
from keyfold.attacks.run import run_attack, shard_size
from keyfold.core.losses import Goal
from keyfold.core.oracle import open_oracle
from keyfold.core.shortcuts import Interception
from keyfold.core.victim import Response, Victim

MODEL, IMAGES = network(), pictures()
LABELS = decisions(MODEL, IMAGES)


def run(threat, method, model=MODEL, images=IMAGES, labels=LABELS, **options):
    return kf.attack(model, images, labels, threat, method, **{"seed": 0} | options)


class LabelsOnly(Victim):
    def respond(self, images):
        return Response(decisions(MODEL, images), None)

    def gradient_paths(self, threat):
        return {}


@pytest.mark.parametrize("target", [None, (LABELS + 1) % 5])
@pytest.mark.parametrize(("method", "steps", "size"), [(attacks.FGSM(), 1, 0.05), (attacks.IFGSM(7, 0.01), 7, 0.01)])
def test_sign_methods_equal_their_textbook_form(method, steps, size, target):
    points = IMAGES
    for _ in range(steps):
        points = points.detach().requires_grad_()
        loss = F.cross_entropy(MODEL(points), LABELS) if target is None else -F.cross_entropy(MODEL(points), target)
        points = points + size * torch.autograd.grad(loss, points)[0].sign()
        points = points.clamp(IMAGES - 0.05, IMAGES + 0.05).clamp(0, 1)
    torch.testing.assert_close(run(kf.Linf(0.05), method, target=target, stop_early=False).images, points.detach())


@pytest.mark.parametrize("threat", ["linf:0.1", "l2:1.5"])
@pytest.mark.parametrize("method", [attacks.PGD(), attacks.APGD(steps=50)], ids=["pgd", "apgd"])
def test_giving_up_saves_passes_and_loses_nothing(trained, sample, method, threat):
    model, (images, labels) = trained("robust"), sample.val[:64]
    quick, full = (run(threat, replace(method, give_up=flag), model, images, labels) for flag in (True, False))
    assert torch.equal(quick.success, full.success) and 0 < full.success.sum() < 64
    assert quick.queries.sum() < 0.6 * full.queries.sum()


def test_onepixel_gives_up_only_on_what_it_would_not_break(trained, sample):
    model, (images, labels) = trained("plain"), sample.val[:6]
    quick, full = (run(kf.L0(3), attacks.OnePixel(give_up=flag), model, images, labels) for flag in (True, False))
    assert torch.equal(quick.success, full.success) and 0 < full.success.sum() < 6
    assert quick.queries.sum() < full.queries.sum() and full.queries.max() == 4400


@pytest.mark.parametrize("steepness", [30, 60, 200])
def test_a_saturated_unit_does_not_make_pgd_give_up(steepness):
    def threshold(images):
        lead = torch.tanh(steepness * (0.58 - images.mean((1, 2, 3))) / 2) + 0.01 * (0.58 - images.mean((1, 2, 3)))
        return torch.stack([lead, -lead], 1)

    method = attacks.PGD(step_size=0.005, random_start=False)
    assert run(kf.Linf(0.1), method, threshold, torch.full((2, 1, 3, 3), 0.5), [0, 0]).success.all()


def test_deepfool_costs_no_more_with_a_thousand_classes():
    backward = []

    def watch(logits):
        if logits.requires_grad:
            logits.register_hook(lambda gradient: backward.append(len(gradient)))
        return logits

    model = Wrapped(network(classes=1000), after=watch)
    assert run(kf.L2(), attacks.DeepFool(), model, labels=decisions(model, IMAGES)).success.all()
    assert 0 < sum(backward) <= 15 * len(IMAGES)


def test_gradients_of_a_randomised_model_are_averaged():
    layer = seeded(lambda: nn.Linear(105, 2))
    normal = (layer.weight[1] - layer.weight[0]).detach().view(IMAGES.shape[1:])
    noisy = Wrapped(layer, before=lambda images: (images * (1 + 2 * torch.randn_like(images))).flatten(1))
    grey = torch.full_like(IMAGES, 0.5)
    found = run(kf.Linf(0.1), attacks.FGSM(), noisy, grey, [0] * 12, stop_early=False).images
    # One draw has the right sign 69% of the time, and the mean of eight 92%.
    assert ((found - grey).sign() == normal.sign()).float().mean() > 0.85


def test_repeated_queries_to_a_randomised_model_count():
    noisy = Wrapped(MODEL, after=lambda logits: logits + 0.01 * torch.randn_like(logits))
    assert run(kf.Linf(1e-4), attacks.Square(queries=31), noisy).queries.max() == 30


@pytest.mark.parametrize("name", ATTACKS)
def test_an_attack_runs_on_labels_alone_or_names_those_that_do(name):
    method, threat = ATTACKS[name]
    able = {"linf": "RayS", "l2": "HopSkipJump", "l0": r"OnePixel\(labels_only=True\)"}.get(threat.name, "none")
    if name in ("rays-linf", "hopskipjump-l2", "onepixel-labels"):
        assert torch.equal(run(threat, method, LabelsOnly()).images, run(threat, method).images)
    else:
        with pytest.raises(kf.KeyfoldError, match=f"these can: {able}$"):
            run(threat, method, LabelsOnly())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run("l0:3", attacks.APGD()), "does not work in l0; in l0 these can: FMN, PGD, CarliniWagner"),
        (lambda: run("l2", attacks.PGD()), "without a budget; in l2 these can: FAB, FMN, CarliniWagner, DeepFool"),
        (lambda: run("l2", attacks.DeepFool(), target=1), "cannot aim"),
        (lambda: run("l2:1", "nothing"), "there is no attack 'nothing'"),
        (lambda: run("l2:1", attacks.PGD), "must be an attack"),
        (lambda: run("l2:1", "pgd", labels=LABELS + 5), "out of range"),
        (lambda: run("l2:1", "pgd", target=5), "targets are out of range"),
        (lambda: run("l2:1", "pgd", start=IMAGES[:2]), "same shape"),
        (lambda: run("l2:1", "pgd", images=IMAGES * 0.77, eight_bit=True), "8-bit images"),
        (lambda: run("l2:1", "pgd", images=IMAGES[:, :1]), "fails on images of 1×5×7"),
        (lambda: attacks.PGD(steps=0), "steps must be a whole number"),
        (lambda: attacks.PGD(step_size=float("nan")), "step_size must be a finite number"),
        (lambda: attacks.PGD(loss="hinge"), "ce, margin, dlr"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(kf.KeyfoldError, match=message):
        call()


def test_the_seed_decides_the_result():
    first, again, other = (run("linf:0.01", "pgd", seed=seed).images for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_many_images_go_in_bounded_shards_and_keep_their_order():
    images, sizes = pictures(1500), []
    model = Wrapped(MODEL, before=lambda part: sizes.append(len(part)) or part)
    labels = decisions(MODEL, images)
    whole = run("linf:0.02", "fgsm", model, images, labels)
    assert max(sizes) <= shard_size(images, images.device) < 1500
    assert torch.equal(whole.success, decisions(MODEL, whole.images) != labels)
    assert torch.equal(whole.images[-9:], run("linf:0.02", "fgsm", model, images[-9:], labels[-9:]).images)


def test_rays_ends_on_no_success_that_only_bfloat16_reports(monkeypatch):
    model, images, threat = network(), pictures(128), kf.Linf(0.08)
    goal, method = Goal(decisions(model, images)), kf.attacks.RayS(60)
    # A stand-in for bfloat16 that errs far more often, and only in the attacker's favour.
    errors = Interception({F.linear: lambda *given: flattering(F.linear(*given))})
    monkeypatch.setattr("keyfold.core.passes.Passes.in_bfloat16", lambda *_, **__: errors)

    def flattering(logits):
        asked.append(len(logits))
        return logits - 0.2 * F.one_hot(logits.argmax(1), 5)

    asked = []
    with open_oracle(model, images) as oracle:
        result = run_attack(oracle.with_rough_labels(), images, goal, threat, method, 0)
    assert asked and 10 < result.success.sum() < 118
    assert (result.queries[~result.success] == 60).all()
