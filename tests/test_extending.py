"""What users and contributors add: a threat that is no norm, a defence, attacks of their own, and checkpoints."""

from dataclasses import dataclass

import pytest
import torch
from rigs.victims import seeded
from torch import nn

import keyfold as kf
from keyfold.attacks import APGD, PGD, Attack
from keyfold.core.oracle import Access
from keyfold.evaluation.suites import SUITES, Suite
from keyfold.threats import THREATS
from keyfold.training import loop

QUICK = {"effort": "quick"}


class Brightness(kf.Threat):
    """One number an image, which is added to every pixel."""

    name = "brightness"

    def describe(self):
        return f"all pixels may move together by {self.budget}"

    def identity(self, origin):
        return origin.new_zeros(len(origin), 1)

    def render(self, origin, points):
        return (origin + points[..., None, None]).clamp(0, 1)

    def distance(self, origin, points):
        return points.abs()[:, 0]

    def steepest(self, gradient, points):
        return gradient.sign()

    def project(self, origin, points, radius=None):
        return points.clamp(-self.radius, self.radius)

    def sample(self, origin, generator):
        return self.identity(origin).uniform_(-self.radius, self.radius, generator=generator)

    def widest(self, shape):
        return 1.0


@pytest.fixture
def brightness(monkeypatch):
    monkeypatch.setitem(THREATS, "brightness", Brightness)
    monkeypatch.setitem(SUITES, Brightness, lambda effort: Suite(APGD(effort.short), (kf.Stage(PGD(effort.long)),)))


@pytest.fixture(scope="module")
def linear():
    """A linear model of two classes, 8-bit images, their labels, their margins, and the margin's weights."""
    model = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(30, 2))).requires_grad_(False)
    model[1].bias.copy_(-0.5 * model[1].weight.sum(1))
    images = torch.randint(77, 178, (60, 1, 5, 6), generator=torch.Generator().manual_seed(0)) / 255
    logits = model(images)
    return model, images, logits.argmax(1), logits.diff().abs()[:, 0], model[1].weight.diff(dim=0)[0]


@pytest.mark.parametrize("method", ["fgsm", "pgd", "apgd"])
@pytest.mark.parametrize("eight_bit", [False, True])
def test_gradient_attacks_work_in_a_threat_that_is_no_norm(linear, method, eight_bit):
    model, images, labels, margins, weights = linear
    result = kf.attack(model, images, labels, Brightness(40 / 255), method, eight_bit=eight_bit, seed=0)
    assert torch.equal(result.success, margins < 40 / 255 * weights.sum().abs()) and 0 < result.success.sum() < 60
    change = (result.images - images).flatten(1)
    assert (change.std(1) < 1e-6).all() and torch.allclose(change[:, 0].abs(), result.distance, atol=0.002)


def test_the_audit_runs_the_suite_of_a_new_threat(linear, brightness, tmp_path):
    model, images, labels, margins, weights = linear
    report = kf.audit(model, (images, labels), "brightness:0.15", surrogates=model, **QUICK)
    assert report.per_image.robust["white_box"] == (margins > 0.15 * weights.sum().abs()).tolist()
    assert report.robust_accuracy["transfer"] == report.robust_accuracy["white_box"]
    assert "no such attack" in report.not_run["label_queries"]
    report.save(tmp_path)
    assert "all pixels may move together by 0.15" in (tmp_path / "report.html").read_text()


def test_a_threat_without_a_suite_gets_no_figure(linear):
    with pytest.raises(kf.KeyfoldError, match="no suite"):
        kf.audit(linear[0], linear[1:3], Brightness(0.1))


def test_training_hardens_against_a_new_threat(brightness, small_data, trained):
    hardened = kf.train(small_data, threat="brightness:0.4", arch="tiny", epochs=3, seed=0, device="cpu")
    plain, robust = (
        kf.attack(one, *small_data.test, "brightness:0.4", seed=0) for one in (trained("plain", distort=0), hardened)
    )
    assert robust.success.float().mean() < plain.success.float().mean() - 0.1


@dataclass(frozen=True)
class Backdoor(Attack):
    """Sets the first pixel to an exact value, which no other attack would find."""

    note: str = "mine"
    access = Access.LABELS

    def run(self, search):
        search.begin()
        points = search.origin.clone()
        points[:, 0, 0, 0] = 0.5
        search.query(search.threat.project(search.origin, points))


class Flawed(kf.Victim):
    def __init__(self, network, stages=()):
        super().__init__()
        self.network, self.stages = network, stages

    def forward(self, images):
        return self.network(images) * torch.where(images[:, 0, 0, :1] == 0.5, -1, 1)

    def adaptive_stages(self, threat, steps):
        return self.stages


@pytest.mark.parametrize("attackers", ["white_box", "white_box,label_queries"])
def test_an_extra_attack_runs_on_the_survivors_and_is_listed(linear, attackers):
    model, images, labels, *_ = linear
    options = {"threat": "linf:0.01", "attackers": attackers, **QUICK}
    images = images.index_fill(3, torch.tensor(0), 0.503)
    data = images, model(images).argmax(1)
    before = kf.audit(Flawed(model), data, **options).robust_accuracy[owner := attackers.split(",")[-1]]
    after = kf.audit(Flawed(model), data, extra_attacks=[Backdoor()], **options)
    (run,) = (run for run in after.attacks if run.method == "Backdoor")
    assert (run.attacker, run.settings, run.tried) == (owner, {"note": "mine"}, round(before * len(labels)))
    assert before > 0.5 and after.robust_accuracy["white_box"] == after.robust_accuracy[owner] == 0


def test_an_extra_attack_that_cannot_run_is_refused(linear):
    model, images, labels, *_ = linear
    for threat, attackers, cause in (("l0:1", "white_box", "none of these"), ("l2:1", "label_queries", "gradients")):
        with pytest.raises(kf.KeyfoldError, match=cause):
            kf.audit(model, (images, labels), threat, attackers=attackers, extra_attacks=[APGD()])


def test_a_defence_supplies_its_own_stages(linear):
    model, images, *_ = linear
    images = images.index_fill(3, torch.tensor(0), 0.503)
    labels, defended = model(images).argmax(1), Flawed(model, [kf.Stage(Backdoor())])
    assert kf.audit(defended, (images, labels), "linf:0.01", attackers="white_box").robust_accuracy["white_box"] == 0
    result = kf.attack(nn.Sequential(defended), images, labels, "linf:0.01", "pgd")
    assert result.success.all() and "Backdoor" in result.method


def test_a_stage_runs_through_every_path_and_only_in_its_own_threats(linear):
    model, images, labels, *_ = linear
    defended = Flawed(model, [kf.Stage(kf.attacks.SparseRS()), kf.Stage(PGD(20))])
    paths = {"reversed": kf.GradientPath(lambda x: model(2 * x.detach() - x), False), "true": kf.GradientPath(model)}
    defended.gradient_paths = lambda threat: paths
    truth = kf.attack(model, images, labels, "linf:0.03", seed=0).success
    assert truth.any() and torch.equal(kf.attack(defended, images, labels, "linf:0.03", seed=0).success, truth)
    report = kf.audit(defended, (images, labels), "linf:0.03", attackers="white_box", **QUICK)
    assert report.robust_accuracy["white_box"] == pytest.approx(1 - float(truth.float().mean()))


def test_the_old_name_of_gradient_paths_is_refused():
    with pytest.raises(TypeError, match="gradient_paths"):
        type("Old", (kf.Victim,), {"views": lambda self: {}})


@pytest.mark.parametrize("recipe", ["robust", "kda"])
def test_train_goes_on_from_its_checkpoints(small_data, tmp_path, monkeypatch, recipe):
    options = {"threat": "linf:0.1", "arch": "tiny", "epochs": 2, "device": "cpu", "checkpoints": tmp_path / "run"}
    epochs, usual = [], loop._Loop._epoch

    def counted(self, epoch, *rest):
        epochs.append(epoch)
        if epochs == [0, 1]:
            raise KeyboardInterrupt
        return usual(self, epoch, *rest)

    monkeypatch.setattr(loop._Loop, "_epoch", counted)
    with pytest.raises(KeyboardInterrupt):
        kf.train(small_data, recipe, seed=1, **options)
    resumed = kf.train(small_data, recipe, seed=1, **options)
    assert epochs[:3] == [0, 1, 1]
    unbroken = kf.train(small_data, recipe, seed=1, key=resumed.generated_key, **options | {"checkpoints": None})
    assert all(map(torch.equal, resumed.state_dict().values(), unbroken.state_dict().values()))
    assert (tmp_path / "run.key").exists() == (recipe == "kda")
