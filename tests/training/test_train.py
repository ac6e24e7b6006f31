import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import keyfold as kf
from keyfold.attacks import PGD
from keyfold.threats import parse_threat
from keyfold.training import RECIPES, Adversarial, Diverse, Examples, loop, objectives
from keyfold.training.optimiser import Optimiser, orthogonalised


def accuracy(model, split, threat=None):
    if threat is None:
        return float((model.predict(split.images).labels == split.labels).float().mean())
    return 1 - float(kf.attack(model, *split, threat, PGD(20), seed=0).success.float().mean())


def weights(model):
    return torch.cat([tensor.flatten().float().cpu() for tensor in model.state_dict().values()])


@pytest.fixture(scope="module")
def few(small_data):
    return replace(small_data, train=small_data.train[:128], val=small_data.val[:32])


ONE_BUDGET = {"distort": 0, "examples": Adversarial()}


def quick(data, recipe="plain", **changes):
    return kf.train(data, recipe, **({"arch": "tiny", "epochs": 1, "device": "cpu"} | changes))


@pytest.mark.parametrize("recipe", ["plain", "kda", "robust"])
def test_a_recipe_learns(trained, small_data, recipe):
    model = trained(recipe)
    assert isinstance(model, nn.Module) and not model.training
    assert accuracy(model, small_data.test) > 0.65


def test_adversarial_training_withstands_what_breaks_plain_training(trained, small_data):
    plain = accuracy(trained("plain"), small_data.test, kf.Linf(0.1))
    assert accuracy(trained("robust"), small_data.test, kf.Linf(0.1)) > plain + 0.3
    assert accuracy(trained("pgd", epochs=1), small_data.test, kf.Linf(0.1)) > plain + 0.2


def test_dat_withstands_examples_from_another_model_better(trained, small_data):
    examples = Diverse(attacks=(Examples(method="fgsm", count=500), Examples(method="ifgsm", count=500)), mix=1)
    dat = kf.train(small_data, "dat", examples=examples, arch="tiny", epochs=3, threat="linf:0.1", seed=2, device="cpu")
    source = quick(small_data, epochs=3, seed=3)
    moved = kf.attack(source, *small_data.test, kf.Linf(0.1), "ifgsm", stop_early=False).images
    attacked = replace(small_data.test, images=moved)
    assert accuracy(dat, attacked) > accuracy(trained("plain"), attacked) + 0.05


def test_a_seed_repeats_a_run_and_no_seed_does_not(few):
    assert torch.equal(weights(quick(few, "robust", seed=5)), weights(quick(few, "robust", seed=5)))
    first, second = quick(few), quick(few)
    assert not first.seeded and not torch.equal(weights(first), weights(second))


def test_the_seed_of_a_keyed_model_decides_neither_its_key_nor_its_weights(few):
    first, second = (quick(few, "kda", channels=1, seed=0, learning_rate=1e-12, allow_chance=True) for _ in range(2))
    assert first.generated_key != second.generated_key
    assert not torch.allclose(next(first.parameters()), next(second.parameters()), atol=1e-3)


def test_the_global_generators_are_left_alone(few):
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    quick(few, "robust", arch="carlini-mnist", allow_chance=True)
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1]) and before[2] == random.getstate()


def test_training_works_under_no_grad(few):
    with torch.no_grad():
        inside = quick(few, seed=0)
    assert torch.equal(weights(inside), weights(quick(few, seed=0)))


def test_a_users_module_is_copied_gets_a_new_head_and_may_call_view(few):
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv2d(1, 4, 4, 4), nn.Linear(4 * 49, 1000)

        def forward(self, images):
            return {"logits": self.head(self.conv(images).relu().view(images.shape[0], -1))}

    own = Own()
    before = weights(own)
    model = quick(few, "robust", arch=own, epochs=6)
    assert model(few.test.images[:3]).shape == (3, 10)
    assert torch.equal(before, weights(own))


@pytest.mark.parametrize("threats", [["linf:0.1"], ["l2:1"], ["l0:3"], ["linf:0.1", "l2:1", "l0:3"]])
def test_training_examples_use_the_budget_and_stay_inside_it(few, monkeypatch, threats):
    seen, loss = [], objectives.Online.loss
    monkeypatch.setattr(objectives.Online, "loss", lambda *call: seen.append(call[2] - call[1].images) or loss(*call))
    quick(few, "robust", threat=threats, epochs=2, batch_size=24, **ONE_BUDGET)
    for threat, changes in zip(map(parse_threat, threats), seen[-1].chunk(len(threats)), strict=True):
        assert threat.radius * 0.6 < threat.size(changes).max() <= threat.radius * 1.0001


def test_a_collapse_is_undone_and_the_attack_grows_stronger(few, monkeypatch):
    held_out, snapshots, hardened = iter([0.6, 0.05, 0.1]), [], []

    def scripted(model, *call):
        if call[-1] < 10:
            return 0.8, 0.0
        snapshots.append(weights(model.members[0]))
        return 0.8, next(held_out)

    monkeypatch.setattr(loop, "held_out_accuracy", scripted)
    monkeypatch.setattr(loop, "_STEPS_BETWEEN_CHECKS", 1)
    monkeypatch.setattr(
        objectives.Online, "add_attack_steps", lambda self: hardened.append(weights(self.model.members[0]))
    )
    model = quick(few, "robust", epochs=3, averaging=0)
    assert len(hardened) == 1 and torch.equal(hardened[0], snapshots[0])
    assert torch.equal(weights(model.members[0]), snapshots[0]), "the last epoch was clearly worse than the first"


def test_clean_accuracy_does_not_hide_a_collapse(few, monkeypatch):
    figures, hardened = iter([(0.55, 0.3), (0.95, 0.0), (0.5, 0.32)]), []
    monkeypatch.setattr(loop, "held_out_accuracy", lambda *call: next(figures) if call[-1] == 10 else (0, 0))
    monkeypatch.setattr(objectives.Online, "add_attack_steps", lambda self: hardened.append(self))
    quick(few, "robust", epochs=3, allow_chance=True)
    assert len(hardened) == 1


@pytest.mark.parametrize(("short", "ramp", "added"), [(0.9, 0.15, 2), (0.25, 0.15, 0), (0.9, 0.5, 1)])
def test_the_attack_grows_stronger_if_only_a_short_one_is_withstood(few, monkeypatch, short, ramp, added):
    hardened = []
    monkeypatch.setattr(loop, "held_out_accuracy", lambda *call: (0.9, short if call[-1] < 10 else 0.2))
    monkeypatch.setattr(loop, "_STEPS_BETWEEN_CHECKS", 1)
    monkeypatch.setattr(objectives.Online, "add_attack_steps", lambda self: hardened.append(self))
    quick(few, "robust", epochs=3, examples=Adversarial(ramp=ramp))
    assert len(hardened) == added


@pytest.mark.parametrize(("strength", "attacked", "budget"), [(0.25, 6, 0.1), (1.5, 24, 0.15)])
def test_strength_attacks_fewer_images_or_scales_the_budget(few, monkeypatch, strength, attacked, budget):
    seen, loss = [], objectives.Online.loss
    monkeypatch.setattr(objectives.Online, "loss", lambda *call: seen.append(call[2] - call[1].images) or loss(*call))
    quick(few, "robust", threat="linf:0.1", batch_size=24, strength=strength, **ONE_BUDGET)
    sizes = kf.Linf().size(seen[-1])
    assert sizes[sizes > 0].tolist() == pytest.approx([budget] * attacked, abs=1e-6)


@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_the_optimiser_steps_as_pytorchs_own(name):
    generator = torch.Generator().manual_seed(0)
    ours = nn.Parameter(torch.randn(4, 3, 2, 2, generator=generator).contiguous(memory_format=torch.channels_last))
    theirs = nn.Parameter(ours.detach().contiguous())
    optimiser = Optimiser([ours], kf.Recipe(optimiser=name, learning_rate=0.1, weight_decay=0.2, schedule="constant"))
    reference = torch.optim.AdamW([theirs], 0.1, weight_decay=0.2)
    if name == "sgd":
        reference = torch.optim.SGD([theirs], 0.1, 0.9, weight_decay=0.2, nesterov=True)
    for _ in range(3):
        reference.zero_grad()
        (ours.sin().sum() + theirs.sin().sum()).backward()
        optimiser.schedule(0.5)
        optimiser.step()
        reference.step()
    torch.testing.assert_close(ours, theirs)


def test_muon_moves_every_singular_value_near_one():
    matrix = torch.randn(48, 20, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = (left.T @ orthogonalised(matrix).float() @ right.T).diagonal()
    assert values.min() > 0.6 and values.max() < 1.3


@pytest.mark.parametrize("rank", [1, 5, 32])
def test_muon_matches_the_plain_iteration_also_on_a_gradient_of_low_rank(rank):
    generator = torch.Generator().manual_seed(rank)
    matrix = torch.randn(32, rank, generator=generator) @ torch.randn(rank, 300, generator=generator)
    plain = matrix.double() / matrix.norm()
    for _ in range(4):
        gram = plain @ plain.T
        plain = 3.4445 * plain - 4.7750 * gram @ plain + 2.0315 * gram @ gram @ plain
    torch.testing.assert_close(orthogonalised(matrix), plain.float(), atol=1e-3, rtol=0)
    reduced = orthogonalised(matrix, reduced=True).double()
    assert torch.linalg.matrix_norm(reduced, 2) < 1.3 and (reduced - plain).norm() < 0.25 * plain.norm()


@pytest.mark.parametrize(
    "changes",
    [
        {"optimiser": "sgd", "weight_decay": 1e-4},
        {"optimiser": "adam"},
        {"averaging": 0.3},
        {"flip": True},
        {"examples": Adversarial(trades=3)},
    ],
)
def test_every_way_to_optimise_learns(small_data, changes):
    data = replace(small_data, train=small_data.train[:768])
    assert accuracy(quick(data, "robust", seed=0, batch_size=32, **changes), small_data.test) > 0.5


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"recipe": "kad"}, "no recipe 'kad'"),
        ({"arch": "resnet19"}, "no network 'resnet19'"),
        ({"threat": "linf:8"}, "8/255"),
        ({"threat": kf.L2()}, "needs a budget"),
        ({"epochs": 0}, "epochs"),
        ({"epoch": 3}, "epoch"),
        ({"channels": 0}, "channels"),
        ({"device": "gpu"}, "no device"),
        ({"recipe": "dat", "threat": "l0:3"}, "FGSM does not work in"),
        ({"learning_rate": 1e20, "optimiser": "sgd"}, "diverged"),
    ],
)
def test_a_wrong_setting_is_named(few, changes, cause):
    with pytest.raises(kf.KeyfoldError, match=cause):
        quick(few, **changes)


def test_one_class_is_refused(few):
    with pytest.raises(kf.KeyfoldError, match="two classes"):
        quick(replace(few, train=few.train[few.train.labels == 0]))


def test_a_small_data_set_gets_more_epochs_and_smaller_batches():
    large, small = (RECIPES["robust"].settled(count, (3, 32, 32)) for count in (50_000, 400))
    assert large.epochs == RECIPES["robust"].passes < small.epochs
    assert small.batch_size < large.batch_size


def test_only_a_long_run_on_small_images_has_a_shorter_tail_and_fewer_distortions():
    robust, grey = RECIPES["robust"], (1, 28, 28)
    long, short = robust.settled(58_000, grey), robust.but(epochs=2).settled(58_000, grey)
    photographs = robust.settled(58_000, (3, 32, 32))
    assert 0 < long.examples.tail < short.examples.tail == photographs.examples.tail
    assert 0 < long.distort < short.distort == photographs.distort


@pytest.mark.cuda
@pytest.mark.parametrize("recipe", ["kda", "robust", "dat"])
def test_training_on_a_gpu(small_data, tmp_path, recipe):
    model = kf.train(small_data, recipe, arch="tiny", epochs=3, threat="linf:0.1", device="cuda")
    assert model.device.type == "cuda" and accuracy(model, small_data.test) > 0.6
    kf.save(model, tmp_path / "model")
    images = small_data.test.images
    torch.testing.assert_close(kf.load(tmp_path / "model")(images), model(images).cpu(), atol=0.05, rtol=0)
