import gc
from types import SimpleNamespace

import pytest
import torch
from rigs.models import EVERY_TRANSFORM, untrained
from rigs.victims import Wrapped, decisions, network, pictures
from torch import nn

import keyfold as kf
from keyfold.core.adapter import Adapter
from keyfold.core.losses import Goal, log_odds, margin
from keyfold.core.oracle import open_oracle
from keyfold.core.replay import replayable
from keyfold.defence import Autoencoder, Custom, Layout, LocalMean, Median, Outliers
from keyfold.nets import ARCHITECTURES
from keyfold.nets.tiled import tiled
from keyfold.training import Adversarial, loop
from keyfold.training.optimiser import Optimiser


def hooked():
    model = network()
    model[0].register_forward_hook(lambda *_: None)
    return model


def patched():
    model = network()
    model[2].forward = torch.relu
    return model


@pytest.fixture
def replays(monkeypatch):
    seen, usual = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(1) or usual(graph))
    return seen


def test_only_code_that_is_known_is_replayed(trained):
    kda = trained("kda")
    assert all(map(replayable, (kda, trained("robust"), Adapter(network(), pictures()))))
    blocks = Layout(channels=EVERY_TRANSFORM, tone=True, aggregation="learned")
    layouts = [blocks.but(filter=block) for block in (Outliers(), Median(), LocalMean(), Autoencoder())]
    assert all(replayable(Adapter(untrained(layout), pictures())) for layout in layouts)
    with torch.device("meta"):
        assert all(replayable(build((3, 32, 32), 10)) for build in ARCHITECTURES.values())
    users = hooked(), patched(), nn.BatchNorm2d(3, momentum=None), Wrapped(network()), network().forward
    assert not any(replayable(Adapter(model, pictures())) for model in users)
    for layout in (Layout(noise=0.1), Layout(filter=Custom(function=torch.clone))):
        assert not replayable(kf.defence.Ensemble(layout, kda.shape, 10, [kda.members[0].network]))


@pytest.mark.cuda
def test_replayed_passes_equal_plain_ones(replays):
    model = network().cuda()
    with open_oracle(model, pictures()) as replaying, open_oracle(Wrapped(model), pictures()) as plain:
        results = []
        for seed in range(60):
            images = pictures((12, 40)[seed % 2], seed=seed).cuda()
            goal, loss = Goal(decisions(model, images).roll(seed)), (margin, log_odds)[seed % 4 // 2]
            results.append([(*one.gradient(images, goal, loss), *one.respond(images)) for one in (replaying, plain)])
    assert len(replays) > 40
    torch.testing.assert_close(*zip(*results, strict=True), atol=1e-3, rtol=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("optimiser", ["muon", "adam", "sgd"])
def test_replayed_training_equals_plain_training(small_data, monkeypatch, replays, optimiser):
    recipe = kf.Recipe(examples=Adversarial(ramp=0), arch="tiled", optimiser=optimiser, shift=2, batch_size=256)
    recipe = recipe.but(learning_rate=0.003)

    def trained_weights():
        model = kf.train(small_data, recipe, epochs=2, seed=0, device="cuda")
        return nn.utils.parameters_to_vector(weight.contiguous() for weight in model.parameters())

    replayed = trained_weights()
    assert len(replays) >= 10
    monkeypatch.setattr("keyfold.training.loop.replayable", lambda _: False)
    plain = trained_weights()
    monkeypatch.setattr(Optimiser, "schedule", lambda *_: None)
    assert (replayed - plain).norm() < 0.1 * (plain - trained_weights()).norm()


@pytest.mark.cuda
@pytest.mark.parametrize("threat", ["linf:0.1", "l2:1", "l0:3"])
def test_a_training_step_never_waits_for_the_gpu(small_data, monkeypatch, threat):
    def strictly(*call, usual=loop._Loop._step):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return usual(*call)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(loop._Loop, "_step", strictly)
    model = kf.train(small_data, arch=lambda shape, count: Wrapped(tiled(shape, count)), threat=threat, epochs=2)
    assert (model.predict(small_data.test.images).labels == small_data.test.labels).float().mean() > 0.4


@pytest.mark.cuda
def test_a_recording_outlives_the_route_that_made_it(monkeypatch, replays):
    monkeypatch.setattr("keyfold.core.shortcuts._GPU_BUSY_BYTES", 0)
    model, images = network().cuda(), pictures().cuda()
    goal, gradients = Goal(decisions(model, images)), []
    with open_oracle(model, images) as oracle:
        for _ in range(2):
            path = oracle.through(oracle.path)
            gradients += [path.gradient(images, goal, margin).gradient for _ in range(15)]
            del path
            gc.collect()
            litter = [torch.full((64,), torch.nan, device="cuda") for _ in range(2000)]
    assert replays and litter
    torch.testing.assert_close(gradients, gradients[:1] * 30, atol=1e-3, rtol=1e-2)


def test_a_loss_of_the_users_own_is_never_replayed(monkeypatch):
    images, recorded = pictures(4), []
    goal = Goal(decisions(network(), images))
    with open_oracle(network(), images) as oracle:
        spy = SimpleNamespace(run=lambda name, work, *inputs: recorded.append(name) or work(*inputs))
        monkeypatch.setattr(oracle.passes, "_replays", spy)
        oracle.gradient(images, goal, lambda logits, goal: margin(logits, goal) / logits.std().item())
        assert not recorded
        oracle.gradient(images, goal, margin)
        assert len(recorded) == 1
