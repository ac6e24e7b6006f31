"""An audit's figures against closed forms, and against models that try to flatter it."""

import json

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn

import keyfold as kf
from keyfold.core.victim import Response
from keyfold.defence import Layout, Selection
from keyfold.evaluation import phases
from keyfold.evaluation.tally import interval
from keyfold.evaluation.white_box import WhiteBox

WHITE = {"attackers": ["white_box"]}


def kinds(report):
    return {finding.kind for finding in report.findings}


def linear(classes, count=120):
    """A linear model, images far from 0 and 1, and each image's margin and weight gap to every other class."""
    generator = torch.Generator().manual_seed(classes)
    model = nn.Sequential(nn.Flatten(), nn.Linear(30, classes)).requires_grad_(False)
    weight = model[1].weight.copy_(torch.randn(classes, 30, generator=generator))
    model[1].bias.copy_(-0.5 * weight.sum(1))
    images = 0.3 + 0.4 * torch.rand(count, 1, 5, 6, generator=generator)
    logits = model(images)
    labels = logits.argmax(1)
    return model, images, labels, logits.amax(1, keepdim=True) - logits, weight - weight[labels, None]


def exact(threat, images, margins, gaps):
    """Mark the images that no perturbation breaks."""
    pixels = images.flatten(1)[:, None]
    reach = {
        "linf": lambda: threat.budget * gaps.abs().sum(2),
        "l2": lambda: threat.budget * gaps.norm(dim=2),
        "l0": lambda: (gaps * ((gaps > 0).float() - pixels)).topk(int(threat.budget), dim=2).values.sum(2),
    }[threat.name]()
    return (margins >= reach).all(1)


@pytest.mark.parametrize("classes", [2, 3, 10])
@pytest.mark.parametrize("threat", [kf.Linf(0.015), kf.L2(0.07), kf.L0(1)], ids=str)
def test_white_box_finds_the_exact_figure_of_a_linear_model(classes, threat):
    model, images, labels, margins, gaps = linear(classes)
    truth = exact(threat, images, margins, gaps)
    report = kf.audit(model, (images, labels), threat, effort="quick" if threat.name == "l0" else "standard", **WHITE)
    assert report.per_image.robust["white_box"] == truth.tolist()
    assert report.robust_accuracy == {"white_box": pytest.approx(truth.float().mean())}


def test_several_threats_count_each_images_worst_and_wrong_images_count_as_lost():
    model, images, labels, margins, gaps = linear(10, count=480)
    threats = [kf.Linf(0.015), kf.L2(0.0655)]
    each = [exact(threat, images, margins, gaps) & (torch.arange(480) >= 20) for threat in threats]
    assert (each[0] & ~each[1]).any() and (each[1] & ~each[0]).any()
    labels[:20] = (labels[:20] + 1) % 10
    report = kf.audit(model, (images, labels), threats, **WHITE)
    assert report.clean_accuracy == pytest.approx(460 / 480)
    assert report.per_image.robust["white_box"] == (each[0] & each[1]).tolist()
    assert report.by_threat[str(threats[1])]["white_box"] == pytest.approx(each[1].float().mean())


def test_accuracy_against_budget_is_that_of_the_linear_model():
    model, images, labels, margins, gaps = linear(2, count=60)
    curve = kf.audit(model, (images, labels), kf.Linf(0.02), **WHITE).accuracy_by_budget["linf:0.02"]
    assert len(curve) == 7
    for budget, accuracy in curve:
        assert accuracy == pytest.approx(exact(kf.Linf(budget), images, margins, gaps).float().mean())


@pytest.mark.parametrize("threat", [kf.Linf(0.03), kf.L2(0.15), kf.L0(1)], ids=str)
def test_breaks_carry_upward_and_queries_keep_their_budget(threat):
    model, images, labels, *_ = linear(3, count=40)
    report = kf.audit(model, (images, labels), threat, effort="quick", surrogates=[model])
    held = {name: np.array(values) for name, values in report.per_image.robust.items()}
    assert (held["white_box"] <= held["score_queries"]).all() and (held["score_queries"] <= held["label_queries"]).all()
    assert (held["white_box"] <= held["without_key"]).all()
    assert (held["without_key"] <= np.minimum(held["transfer"], held["label_queries"])).all()
    assert held["label_queries"].mean() < 0.9
    assert all(run.passes <= 200 * run.tried for run in report.attacks if run.attacker.endswith("queries"))


@pytest.mark.parametrize(("hits", "count"), [(0, 10), (7, 10), (10, 10), (731, 1000)])
def test_intervals_agree_with_scipy(hits, count):
    assert interval(hits / count, count) == pytest.approx(scipy.stats.binomtest(hits, count).proportion_ci())


MASKS = {
    "rounded input": (lambda model: lambda x: model((x * 255).round() / 255), "dead_gradients"),
    "coarsely rounded input": (lambda model: lambda x: model((x * 32).round() / 32), "dead_gradients"),
    "through NumPy": (lambda model: lambda x: model(torch.from_numpy(x.detach().numpy())), "dead_gradients"),
    "NaN gradients": (lambda model: lambda x: model(x + 0 * (x - x.detach()).abs().sqrt()), "dead_gradients"),
    "logits times 1,000": (lambda model: lambda x: 1000 * model(x), None),
    "saturated softmax": (lambda model: lambda x: (1000 * model(x)).softmax(1), "softmax"),
    "added noise": (lambda model: lambda x: model(x + 0.02 * torch.randn_like(x)), "randomised"),
    "rough gradients": (lambda model: lambda x: model(x + 0.002 * (5000 * x).sin()), "rough_gradients"),
    "reversed gradients": (lambda model: lambda x: model(2 * x.detach() - x), "escalated"),
}


@pytest.fixture(scope="module")
def unmasked(trained, small_data):
    model, test = trained("plain"), small_data.test[:64]
    return model, test, kf.audit(model, test, kf.Linf(0.06), **WHITE)


@pytest.mark.parametrize("name", MASKS)
def test_a_masked_model_audits_no_higher_than_the_unmasked(unmasked, name):
    model, test, honest = unmasked
    mask, finding = MASKS[name]
    report = kf.audit(mask(model), test, kf.Linf(0.06), effort="quick", **WHITE)
    assert honest.robust_accuracy["white_box"] < honest.clean_accuracy - 0.3
    assert report.robust_accuracy["white_box"] <= honest.robust_accuracy["white_box"] + 0.05
    assert finding is None or finding in kinds(report)


def test_masking_in_one_shard_makes_the_others_escalate(monkeypatch):
    monkeypatch.setitem(phases._LARGEST_SHARD, "cpu", 20)
    network, images, labels, *_ = linear(2, count=40)
    images[:20, 0, 0, 0] = 0.1
    labels = network(images).argmax(1)

    def partly_masked(x):
        return network(torch.where(x[:, :1, :1, :1] < 0.2, x.detach(), x))

    report = kf.audit(partly_masked, (images, labels), kf.Linf(0.02), effort="quick", **WHITE)
    assert len({run.seed for run in report.attacks if run.settings.get("queries") == 500}) == 2


def test_a_shard_that_escalated_under_another_threat_escalates_under_the_masked_one_too(monkeypatch):
    monkeypatch.setitem(phases._LARGEST_SHARD, "cpu", 20)
    network, images, *_ = linear(2, count=40)
    reruns, real = [], phases.audit_shard

    def masked_under_one_threat(config, job, device):
        result = json.loads(real(config, job, device)["json"].numpy().tobytes())
        result["escalation_breaks"] = {"l2:0.1": 0} if job.first else {"linf:0.02": 20}
        reruns.extend([job.first] * config.escalate)
        return {"json": torch.frombuffer(bytearray(json.dumps(result).encode()), dtype=torch.uint8)}

    monkeypatch.setattr(phases, "audit_shard", masked_under_one_threat)
    kf.audit(network, (images, network(images).argmax(1)), ["linf:0.02", "l2:0.1"], effort="quick", **WHITE)
    assert reruns == [20]


class ReversedGradient(kf.Victim):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        return self.network(2 * images.detach() - images)


def test_a_break_by_a_lesser_attacker_makes_the_audit_escalate(monkeypatch):
    for check in ("_unbounded_fails", "_other_paths_win", "_queries_win"):
        monkeypatch.setattr(WhiteBox, check, lambda _: False)
    network, images, labels, *_ = linear(2, count=40)
    options = {"attackers": "white_box,transfer", "effort": "quick", "surrogates": network}
    report = kf.audit(ReversedGradient(network), (images, labels), kf.Linf(0.02), **options)
    assert {"transfer_wins", "escalated"} <= kinds(report)
    assert dict(report.accuracy_by_budget["linf:0.02"])[0.02] == pytest.approx(report.robust_accuracy["white_box"])


def test_an_honest_model_raises_no_doubt_but_its_few_images(unmasked):
    assert kinds(unmasked[2]) == {"few_images"}


def test_a_randomised_model_gets_its_expected_accuracy_and_the_worst_draw():
    # Right on three draws in four, whatever the image.
    def coin(images):
        return torch.stack([torch.rand(len(images)) - 0.25, 1e-6 * images.sum((1, 2, 3))], 1)

    images = torch.rand(100, 1, 2, 2, generator=torch.Generator().manual_seed(0))
    report = kf.audit(coin, (images, torch.zeros(100, dtype=torch.long)), kf.Linf(0), effort="quick", **WHITE)
    assert report.clean_accuracy == pytest.approx(0.75, abs=0.03)
    assert 0.65 < report.robust_accuracy["white_box"] <= report.clean_accuracy
    assert report.worst_draw["white_box"] < 0.05


def test_a_rejected_clean_image_is_a_miss_and_a_rejected_example_is_a_defence():
    network, images, labels, margins, gaps = linear(2)

    class Cautious(kf.Victim):
        def forward(self, points):
            return network(points)

        def respond(self, points):
            logits = self(points)
            return Response(torch.where(logits.diff().abs()[:, 0] < 0.3, kf.REJECTED, logits.argmax(1)), logits)

        def gradient_paths(self, threat):
            return {"logits": kf.core.victim.GradientPath(self, faithful=False)}

    report = kf.audit(Cautious(), (images, labels), kf.Linf(0.03), effort="quick", **WHITE)
    accepted = margins.amax(1) >= 0.3
    assert report.per_image.clean == accepted.tolist() and not accepted.all()
    truth = accepted & exact(kf.Linf(0.03), images, margins + 0.3, gaps)
    assert report.per_image.robust["white_box"] == truth.tolist()


@pytest.mark.parametrize(
    "blocks", [{}, {"aggregation": "vote"}, {"selection": Selection(count=1, fresh=True)}, {"reject": 0.05}], ids=str
)
def test_white_box_sees_through_the_blocks_of_kda(trained, small_data, blocks):
    base = trained("kda")
    recipe = base.recipe.but(layout=Layout.kda(3, **blocks))
    model = kf.Classifier(recipe, base.architecture, base.classes, base.preprocessing, kf.Key(bytes(range(32))))
    model.load_state_dict(base.state_dict())
    if "reject" in blocks:
        model.threshold.copy_(model.support(small_data.val.images).detach().quantile(0.05))
    report = kf.audit(model, small_data.test[:32], kf.Linf(0.2), effort="quick", **WHITE)
    assert report.clean_accuracy > 0.6 and report.robust_accuracy["white_box"] < 0.07


@pytest.mark.cuda
def test_an_audit_on_a_gpu_agrees_with_the_cpu(small_data):
    model = kf.train(small_data, "kda", arch="tiny", epochs=2, threat="linf:0.05", device="cuda")
    on_gpu = kf.audit(model, small_data, effort="quick").robust_accuracy
    on_cpu = kf.audit(model.cpu(), small_data, effort="quick", **WHITE).robust_accuracy
    assert on_gpu["white_box"] == pytest.approx(on_cpu["white_box"], abs=0.02)
    assert on_gpu["white_box"] <= on_gpu["without_key"] < 0.75


@pytest.mark.parametrize("threat", [kf.L2(1.0), kf.L1(2.0)], ids=str)
def test_the_audit_crosses_a_plateau_that_no_relu_makes(threat):
    """Two black pixels count only above 0.15. The grey ones give a gradient, but can never decide."""

    def model(images):
        pixels = images.flatten(1)
        lead = (pixels[:, :2] - 0.15).clamp_min(0).sum(1) + 0.01 * (pixels[:, 2:] - 0.5).sum(1) - 0.8
        return torch.stack([torch.zeros_like(lead), lead], 1)

    images, labels = torch.full((12, 1, 20, 20), 0.5), torch.zeros(12, dtype=torch.long)
    images[..., 0, :2] = 0
    assert kf.attack(model, images, labels, threat, "apgd", seed=0).success.sum() < 6
    report = kf.audit(model, (images, labels), threat, **WHITE)
    assert sum(run.broken for run in report.attacks if run.method == "AnnealedPGD") >= 6
    assert report.robust_accuracy["white_box"] == 0
