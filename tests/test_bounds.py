"""Certified bounds are sound: against exact solutions, against sampling, and against attacks."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from rigs.models import untrained
from rigs.victims import Wrapped, pictures, seeded
from scipy import optimize
from torch import nn

import keyfold as kf
from keyfold.bounds import prover
from keyfold.bounds.layers import Activation, Box
from keyfold.bounds.propagation import Bounds
from keyfold.bounds.tracing import Traced
from keyfold.defence import Layout
from keyfold.nets import ARCHITECTURES
from keyfold.nets.tiled import shallow

SHAPE = (2, 7, 6)
QUICK = {"attackers": "white_box", "effort": "quick", "certify": True}


def every_bound(network, images, labels, threat):
    """Return the margins by intervals, by CROWN, and with optimised slopes."""
    with torch.no_grad():
        bounds = Bounds(Traced(network, images).steps(), images, threat, None, rounding=True)
        found = [bounds.margins(labels, deep=False)]
        for ascent in (0, 10):
            bounds.tighten(ascent)
            found.append(bounds.margins(labels, ascent=ascent))
    return torch.stack(found)


def tiny(seed):
    layers = seeded(lambda: [nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2)], seed)
    network = nn.Sequential(nn.Flatten(), layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2]).requires_grad_(False)
    for layer in layers:
        layer.weight.mul_(3)
    return network, layers


def exact_margin(layers, image, label, other, radius):
    """Minimise the margin of a ReLU network with two hidden layers as a mixed-integer program."""
    (w1, b1), (w2, b2), (w3, b3) = ((one.weight.double().numpy(), one.bias.double().numpy()) for one in layers)
    n, h, big = len(image), len(b1), 50
    x, a1, a2, z1, z2 = np.split(np.eye(n + 4 * h), np.cumsum([n, h, h, h]))
    rules = []
    for after, on, before, bias in ((a1, z1, w1 @ x, b1), (a2, z2, w2 @ a1, b2)):
        rules += [
            (after - before, bias, np.inf),
            (after - before + big * on, -np.inf, bias + big),
            (after - big * on, -np.inf, 0),
        ]
    lower = np.r_[np.clip(image - radius, 0, 1), np.zeros(4 * h)]
    upper = np.r_[np.clip(image + radius, 0, 1), np.full(2 * h, big), np.ones(2 * h)]
    whole = np.r_[np.zeros(n + 2 * h), np.ones(2 * h)]
    solved = optimize.milp((w3[label] - w3[other]) @ a2, constraints=rules, integrality=whole, bounds=(lower, upper))
    return solved.fun + b3[label] - b3[other]


@pytest.mark.parametrize("seed", range(3))
def test_no_bound_exceeds_the_exact_margin_and_each_stage_comes_nearer(seed):
    network, layers = tiny(seed)
    images = pictures(6, (1, 2, 2), seed)
    exact = torch.tensor([exact_margin(layers, one.flatten().double().numpy(), 0, 1, 0.2) for one in images])
    gaps = exact - every_bound(network, images, torch.zeros(6, dtype=torch.long), kf.Linf(0.2))[..., 1]
    intervals, crown, optimised = gaps.mean(1)
    assert gaps.min() > 0 and optimised < crown < intervals and optimised < intervals / 4


@pytest.mark.parametrize("seed", range(3))
def test_branching_proves_what_is_true_and_nothing_else(seed):
    network, layers = tiny(seed)
    image, threat = pictures(1, (1, 2, 2), seed), kf.Linf(0.5)
    label, other = torch.tensor([[0], [1]])
    layers[2].bias[0] -= exact_margin(layers, image.flatten().double().numpy(), 0, 1, 0.5) + 0.001
    for change, truth in ((0, False), (0.1, True)):
        layers[2].bias[0] += change
        bounds = Bounds(Traced(network, image).steps(), image, threat, None, rounding=True)
        bounds.tighten()
        assert bounds.branch(label, other, 10, 300) == truth


class Mixed(nn.Module):
    """Normalisation, convolutions, batch norm, both pools, a residual sum and reshapes."""

    def __init__(self, activation):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), activation)
        self.body = nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.Conv2d(4, 4, 1, groups=2), activation)
        self.skip, self.head = nn.AvgPool2d(2, ceil_mode=True), nn.Linear(8, 3)
        self.first[1].weight.data.normal_()
        self.first[1].running_mean.normal_(0, 0.2)

    def forward(self, images):
        features = self.first((0.5 - images) / torch.tensor([0.2, -0.3]).view(2, 1, 1))
        joined = self.body(features)
        joined += self.skip(features)
        pooled = [F.adaptive_avg_pool2d(joined, 1).flatten(1), -joined.permute(0, 2, 3, 1)[:, 0].mean(1)]
        return self.head(torch.cat(pooled, 1))


ACTIVATIONS = [nn.ReLU(inplace=True), nn.SiLU(), nn.Hardswish(), nn.GELU(), nn.GELU("tanh"), nn.Tanh(), nn.Sigmoid()]
ACTIVATIONS += [nn.LeakyReLU(0.1), nn.ReLU6(), nn.ELU(), nn.Softplus(2), nn.Hardsigmoid()]


@pytest.mark.parametrize(("activation", "threat"), [(0, "linf:0.02"), (0, "l2:0.1"), (1, "l1:0.2"), (2, "linf:0.02")])
def test_no_attack_gets_below_a_bound(activation, threat):
    network = seeded(lambda: Mixed(ACTIVATIONS[activation]), activation).eval().requires_grad_(False)
    images, threat = pictures(8, SHAPE), kf.threats.parse_threat(threat)
    labels, clean = network(images).argmax(1), network(images)
    bounds = every_bound(network, images, labels, threat)
    attacked = network(kf.attack(network, images, labels, threat, "apgd", stop_early=False, seed=0).images)
    reached, usual = (logits.gather(1, labels[:, None]) - logits for logits in (attacked, clean))
    assert (bounds <= reached).all()
    assert (usual - bounds[2]).sum() < 0.7 * (usual - bounds[0]).sum()
    torch.testing.assert_close(every_bound(network, images, labels, threat.scaled(0))[2], usual, atol=2e-3, rtol=0)


@pytest.mark.parametrize("module", ACTIVATIONS[1:], ids=str)
def test_an_activation_stays_within_its_box_and_its_lines(module):
    network = nn.Sequential(nn.Flatten(), module)
    layer = Traced(network, torch.zeros(1, 1, 1, 500)).steps()[-1].layer
    ends = seeded(lambda: torch.randn(2, 1, 500) * torch.logspace(-3, 1.5, 500) + 2 * torch.randn(500))
    box = Box(*ends.double().sort(0).values)
    values = box.lower.lerp(box.upper, torch.linspace(0, 1, 301).double()[:, None])
    outputs, (least, most), lines = module(values), layer.interval(box), layer.lines(box)
    assert isinstance(layer, Activation) and ((least - 1e-9 <= outputs) & (outputs <= most + 1e-9)).all()
    assert (lines.lower_slope * values + lines.lower_offset <= outputs + 1e-9).all()
    assert (lines.upper_slope * values + lines.upper_offset >= outputs - 1e-9).all()


def test_a_frozen_network_with_parallel_branches_is_bounded():
    a, b, c = seeded(lambda: nn.ModuleList([nn.Linear(84, 8), nn.Linear(84, 8), nn.Linear(16, 3)])).requires_grad_(
        False
    )

    def network(images):
        return c(torch.cat([a(images.flatten(1)).relu(), b(images.flatten(1)).relu()], 1))

    intervals, _, optimised = every_bound(network, pictures(4, SHAPE), torch.zeros(4, dtype=torch.long), kf.Linf(0.1))
    assert optimised.sum() > intervals.sum()


def test_rounding_is_allowed_for():
    """In exact arithmetic the margin is 2⁻¹⁰. In float32 the large terms swallow it."""
    layer = nn.Linear(3, 2, bias=False).requires_grad_(False)
    layer.weight.copy_(torch.tensor([[0, 0, 0], [2.0**20, 2.0**-10, -(2.0**20)]]))
    margins = every_bound(nn.Sequential(nn.Flatten(), layer), torch.ones(1, 1, 1, 3), torch.tensor([1]), kf.Linf(0))
    assert (margins[..., 0] < -(2.0**-3)).all()


@pytest.mark.parametrize(("threat", "dual"), [("linf:0.01", 1), ("l2:0.07", 2)])
@pytest.mark.parametrize("outputs", [1, 2])
def test_on_a_linear_model_the_bracket_closes(threat, dual, outputs, tmp_path):
    model = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(84, outputs))).requires_grad_(False)
    images = 0.25 + pictures(60, SHAPE) / 2
    model[1].bias.sub_(model(images).mean(0))
    lead, weights = (one.diff(dim=0)[0] if outputs == 2 else one[0] for one in (model(images).T, model[1].weight))
    report = kf.audit(model, (images, (lead > 0).long()), threat, **QUICK)
    exact = lead.abs() > float(threat.partition(":")[2]) * weights.norm(p=dual)
    assert 10 < exact.sum() < 50 and report.per_image.status == ["proved" if one else "broken" for one in exact]
    assert report.certified_accuracy == pytest.approx(report.robust_accuracy["white_box"])
    # The proved images get the opening attack and no other. Only the open ones could get more.
    assert [run.tried for run in report.attacks] == [exact.sum(), (~exact).sum()]
    report.save(tmp_path)
    assert "that is proved" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("model", "threat", "reason"),
    [
        (Wrapped(Mixed(nn.ReLU()), before=torch.sqrt), "linf:0.01", "sqrt"),
        (Wrapped(Mixed(nn.ReLU()), before=lambda x: x * x), "linf:0.01", "mul"),
        (Wrapped(Mixed(nn.ReLU()), before=lambda x: x if x.max() > 0.1 else -x), "linf:0.01", "cannot be traced"),
        (Wrapped(Mixed(nn.ReLU()), before=lambda x: x + torch.tensor(x.tolist()) / 1e6), "linf:0.01", "cannot be"),
        (Wrapped(Mixed(nn.ReLU()), before=lambda x: torch.rsub(x, 1, alpha=2)), "linf:0.01", "rsub"),
        (untrained(Layout(reject=0.1), shape=SHAPE), "linf:0.01", "rejects"),
        (Mixed(nn.ReLU()), "patch:1", "none for patch:1"),
    ],
    ids=range(7),
)
def test_what_cannot_be_bounded_is_not_run_and_named(model, threat, reason):
    report = kf.audit(model, pictures(2, SHAPE), threat, unlabelled=True, **QUICK | {"attackers": "transfer"})
    assert report.certified_accuracy is None and reason in report.not_run["certified"]


def test_a_deep_network_is_given_up_at_once(monkeypatch):
    monkeypatch.setattr(prover, "_MOST_NEURONS", 100)
    model = untrained(Layout(), "resnet18", (3, 8, 8))
    report = kf.audit(model, pictures(1, (3, 8, 8)), "linf:0.1", unlabelled=True, **QUICK | {"attackers": "transfer"})
    assert "neurons" in report.not_run["certified"]


def test_an_image_that_is_proved_and_broken_is_an_error(monkeypatch, trained, small_data):
    monkeypatch.setattr(prover.Prover, "prove", lambda _, images, labels, *__, **___: (labels >= 0, labels < 0))
    with pytest.raises(kf.KeyfoldError, match="both proved and broken"):
        kf.audit(trained("plain"), small_data, limit=20, **QUICK)


def test_the_certified_recipe_makes_a_model_that_can_be_proved(keyfold, trained, tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "shallow", partial(shallow, width=16))
    kf.save(trained("certified", arch=None, epochs=2, batch_size=64), "model")
    finished = keyfold(
        "audit", "model", "sample", "--certify", "--attackers", "white_box", "--effort", "quick", "--limit", 40
    )
    report = kf.Report.model_validate_json((tmp_path / "audit/report.json").read_text())
    assert finished.status == 0 and f"{report.certified_accuracy:.1%}" in finished.out
    assert report.robust_accuracy["white_box"] - 0.1 < report.certified_accuracy > 0.45
