"""Training does what its settings say, and refuses a model that has learned nothing."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import keyfold as kf
from keyfold.attacks import PGD
from keyfold.core.oracle import Access
from keyfold.data import Split
from keyfold.evaluation.runner import Run
from keyfold.models.manifest import read_manifest
from keyfold.support.errors import ModelError, SettingError
from keyfold.training import Adversarial, loop, objectives

THREATS = ["linf:0.05", "l2:2", "l0:3"]


@pytest.fixture(scope="module")
def few(small_data):
    return replace(small_data, train=small_data.train[:256], val=small_data.val[:32])


def linear(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(torch.Size(shape).numel(), classes))


def quick(data, recipe="plain", **changes):
    return kf.train(data, recipe, **({"arch": "tiny", "epochs": 2, "seed": 0, "device": "cpu", "distort": 0} | changes))


def test_a_head_that_starts_at_zero_is_trained_adversarially(few):
    network = linear((1, 28, 28), 10)
    nn.init.zeros_(network[1].weight)
    model = quick(few, "robust", arch=network, threat="linf:0.05", tone=False)
    assert (model.predict(few.train.images).labels == few.train.labels).float().mean() > 0.5


@pytest.mark.parametrize(("strength", "batch_size", "attacked"), [(0.25, 16, 4), (0.05, 16, 1), (1, 4, 4), (1, 8, 8)])
def test_every_threat_has_its_share(few, monkeypatch, strength, batch_size, attacked):
    seen, loss = [], objectives.Online.loss
    monkeypatch.setattr(objectives.Online, "loss", lambda *call: seen.append(call[2] - call[1].images) or loss(*call))
    settings = {"strength": strength, "batch_size": batch_size, "epochs": max(1, batch_size // 4), "arch": linear}
    quick(few, "robust", threat=THREATS, examples=Adversarial(ramp=0), tone=False, **settings)
    changes = torch.cat(seen).flatten(1)
    pixels, largest = (changes != 0).sum(1), changes.abs().amax(1)
    sparse, flat = (pixels > 0) & (pixels <= 3), (pixels > 3) & (largest <= 0.0501)
    round_ = (pixels > 3) & ~flat
    assert (changes[round_].norm(dim=1) <= 2.001).all()
    for threat in (sparse, flat, round_):
        # Only one image a batch is dealt at random, or two, so this is three standard deviations.
        assert abs(int(threat.sum()) - attacked * len(seen) / 3) < 3 * (len(seen) * 2 / 9) ** 0.5


def test_a_remembered_perturbation_stays_with_its_threat(few, monkeypatch):
    seen, loss = [], objectives.Online.loss
    monkeypatch.setattr(objectives.Online, "loss", lambda *call: seen.append(call) or loss(*call))
    quick(few, "robust", threat=THREATS, examples=Adversarial(ramp=0), strength=0.25, batch_size=16, arch=linear)
    objective, batch, examples = seen[-1]
    units = zip(objective.memories, (0.05, 2, 1), strict=True)
    remembered = torch.stack([memory.recall(batch) * unit for memory, unit in units])
    assert (remembered[2] != 0).flatten(1).sum(1).max() <= 3
    owners = (remembered - (examples - batch.images)).flatten(2).abs().amax(2)[:, :4].min(0)
    assert owners.values.max() < 0.01 and set(owners.indices.tolist()) == {0, 1, 2}


@pytest.mark.parametrize("batch_size", [16, 28])
def test_the_attack_of_trades_climbs_the_kl_divergence(few, monkeypatch, batch_size):
    agreement, examples = [], objectives.Online.examples

    def checked(objective, batch, state):
        """One step of a whole budget from a point in the ball leaves each pixel on the side of its gradient."""
        starts, sample = [], kf.Linf.sample
        with monkeypatch.context() as patch:
            patch.setattr(kf.Linf, "sample", lambda *call: starts.append(sample(*call)) or starts[-1])
            made = examples(objective, batch, state)
        start = starts[0].clone().requires_grad_()
        with torch.enable_grad():
            clean = objective.model(batch.images).detach().softmax(1)
            divergence = F.kl_div(objective.model(start).log_softmax(1), clean, reduction="sum")
        [gradient] = torch.autograd.grad(divergence, start)
        expected = (start + 0.1 * gradient.sign()).clamp(batch.images - 0.1, batch.images + 0.1).clamp(0, 1)
        agreement.append(float(((made - expected).abs() < 1e-5).float().mean()))
        return made

    monkeypatch.setattr(objectives.Online, "examples", checked)
    monkeypatch.setattr(loop, "has_fast_bfloat16", lambda _: False)
    trades = Adversarial(trades=3, ramp=0, warm=False)
    quick(few, "robust", examples=trades, threat="linf:0.1", batch_size=batch_size, arch=linear, tone=False)
    assert min(agreement) > 0.99


def test_trades_attacks_an_image_that_has_no_remembered_perturbation(few, monkeypatch):
    seen, loss = [], objectives.Online.loss
    monkeypatch.setattr(objectives.Online, "loss", lambda *call: seen.append(call[2] - call[1].images) or loss(*call))
    quick(few, "robust", examples=Adversarial(trades=3), threat="linf:0.1", strength=0.25, arch=linear, tone=False)
    assert kf.Linf().size(seen[-1][:4]).min() > 0.09


@pytest.mark.parametrize(
    ("changes", "decay"),
    [({"optimiser": "sgd"}, 5e-4), ({"optimiser": "adam"}, 0.05), ({"optimiser": "sgd", "weight_decay": 0}, 0)],
)
def test_the_weight_decay_suits_the_optimiser(few, changes, decay):
    assert quick(few, **changes).recipe.weight_decay == decay


def test_an_old_bundle_keeps_its_recorded_weight_decay():
    recipe = read_manifest(Path(__file__).parents[1] / "fixtures/v2/toned").recipe
    assert recipe.but(optimiser="sgd").settled(1000, (1, 28, 28)).weight_decay == 0.05


def two_classes(count, val, agreement):
    """Return images that are dark or bright, with labels that say so for the share `agreement` of them."""
    generator = torch.Generator().manual_seed(0)
    bright = torch.arange(count + val) % 2
    images = torch.randint(5, (count + val, 1, 8, 8), generator=generator) + 150 * bright.view(-1, 1, 1, 1)
    split = Split(
        images.byte(), torch.where(torch.rand(count + val, generator=generator) < agreement, bright, 1 - bright)
    )
    shape = kf.data.Preprocessing(channels=1, height=8, width=8)
    return kf.Data(split[:count], split[count:], split[:0], ("dark", "bright"), shape)


def test_training_that_ends_at_chance_is_an_error(small_data):
    labels = small_data.train.labels[torch.randperm(1536, generator=torch.Generator().manual_seed(0))]
    shuffled = Split(small_data.train.images, labels)
    data = replace(small_data, train=shuffled[:768], val=shuffled[768:])
    with pytest.raises(ModelError, match=r"at chance.*labels that do not belong"):
        quick(data, arch=linear, epochs=20, batch_size=128, learning_rate=0.05)


def test_training_that_ends_with_one_answer_is_an_error_even_if_it_is_mostly_right():
    data = two_classes(200, 20, 1)
    blank = Split(torch.zeros_like(data.train.images), (torch.arange(200) % 10 == 0).long())
    with pytest.raises(ModelError, match="one answer, 'dark'"):
        quick(replace(data, train=blank, val=blank[:20]))


@pytest.mark.parametrize(("count", "val", "agreement"), [(1000, 0, 0.58), (1000, 6, 0.58), (1000, 500, 0.6), (8, 2, 1)])
def test_a_weak_model_or_a_tiny_data_set_is_no_error(count, val, agreement):
    data = two_classes(count, val, agreement)
    clean = two_classes(100, 0, 1).train
    assert (quick(data, epochs=8).predict(clean.images).labels == clean.labels).float().mean() > 0.75


def test_the_command_can_be_run_again_after_it_ended_at_chance(keyfold):
    images, labels = two_classes(200, 0, 1).train
    np.savez("data.npz", x_train=images[:, 0].numpy(), y_train=labels.numpy())
    command = ("train", "data.npz", "--recipe", "plain", "--arch", "tiny", "--epochs", 2, "--seed", 0)
    for _ in range(2):
        failed = keyfold(*command, "--set", "learning_rate=1e-12")
        assert failed.status == 2 and "Likely causes" in failed.err
    assert keyfold(*command).status == 0


def test_an_audit_outlives_a_surrogate_at_chance(trained, small_data):
    blank = Split(torch.zeros_like(small_data.train.images[:800]), small_data.train.labels[:800])
    data = replace(small_data, train=blank, val=blank[:0])
    report = kf.audit(
        trained("plain"), data, kf.Linf(0.1), attackers=["transfer", "white_box"], effort="quick", limit=20
    )
    assert "surrogate" in report.not_run["transfer"]


@dataclass(frozen=True)
class Tinted(kf.attacks.Attack):
    loss: str = "hinge"
    planes: tuple = (0, "all")
    shift: float = -0.05
    steps: int = 0
    rule: object = abs

    norms = ("linf",)
    access = Access.LABELS

    def run(self, search):
        search.begin()
        search.query((search.origin + self.shift).clamp(0, 1))


def test_a_users_attack_may_have_any_fields():
    def darker_than_half(images):
        return torch.stack([0.5 - images.mean((1, 2, 3)), images.mean((1, 2, 3)) - 0.5], 1)

    images, labels = torch.tensor([0.52, 0.9]).view(2, 1, 1, 1).repeat(1, 1, 4, 4), torch.ones(2, dtype=torch.long)
    assert kf.attack(darker_than_half, images, labels, kf.Linf(0.1), Tinted()).success.tolist() == [True, False]
    run = Run.model_construct(settings=Tinted().settings)
    assert run.model_dump(mode="json")["settings"] == {
        "loss": "hinge",
        "planes": [0, "all"],
        "shift": -0.05,
        "steps": 0,
        "rule": repr(abs),
    }


def test_a_subclass_keeps_the_checks_of_the_fields_that_it_inherits():
    @dataclass(frozen=True)
    class Scheduled(PGD):
        schedule: str = "cosine"

    assert Scheduled().settings["schedule"] == "cosine"
    with pytest.raises(SettingError, match="step_size must be a finite number"):
        Scheduled(step_size=-1)
