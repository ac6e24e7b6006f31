"""`AdversarialLoss`, in loops of the user's own."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from rigs.victims import network, pictures, seeded
from torch import nn

import keyfold as kf

IMAGES, LABELS = pictures(16), torch.arange(16) % 5


def test_on_a_linear_model_enough_steps_give_the_worst_loss():
    model, images = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(105, 2))), 0.2 + 0.6 * IMAGES
    push = 0.1 * model[1].weight.diff(dim=0).sign().view(1, 3, 5, 7) * (1 - 2 * (LABELS % 2)).view(-1, 1, 1, 1)
    worst = F.cross_entropy(model(images + push.detach()), LABELS % 2)
    torch.testing.assert_close(kf.AdversarialLoss("linf:0.1", steps=4)(model, images, LABELS % 2), worst)


@pytest.mark.parametrize("threat", ["linf:0.1", "l2:1", "patch:2", "spatial:20,1", ["l1:3", "l0:2"]])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_attack_raises_the_loss_and_leaves_the_network_alone(threat, autocast):
    model, criterion = network(), kf.AdversarialLoss(threat)
    labels = model(IMAGES).argmax(1)
    before = copy.deepcopy(model.train().state_dict())
    with torch.autocast("cpu", torch.bfloat16, autocast):
        examples = seeded(lambda: criterion.examples(model, IMAGES, labels))
    assert all(part.training for part in model.modules()) and all(one.grad is None for one in model.parameters())
    assert all(map(torch.equal, before.values(), model.state_dict().values()))
    assert F.cross_entropy(model.eval()(examples), labels) > 1.2 * F.cross_entropy(model(IMAGES), labels)
    with torch.autocast("cpu", torch.bfloat16, autocast):
        criterion(model.train(), IMAGES, labels).backward()
    assert model[1].num_batches_tracked == 1 and model[0].weight.grad.any()


def test_the_budget_ramps_up_in_training_and_validation_works_in_inference_mode():
    model, criterion = network().train(), kf.AdversarialLoss("linf:0.1", ramp=4)
    sizes = [float((criterion.examples(model, IMAGES, LABELS) - IMAGES).abs().max()) for _ in range(2)]
    (resumed := kf.AdversarialLoss("linf:0.1", ramp=4)).load_state_dict(criterion.state_dict())
    with torch.inference_mode():
        sizes.append(float((resumed.examples(model.eval(), IMAGES.clone(), LABELS.clone()) - IMAGES).abs().max()))
    assert sizes == pytest.approx([0.025, 0.05, 0.05], abs=1e-6)


def test_standardised_images_are_refused():
    with pytest.raises(kf.KeyfoldError, match="move normalisation into the model"):
        kf.AdversarialLoss("linf:0.1")(network(), IMAGES * 4 - 2, LABELS)


def test_compiling_the_network_or_the_step_changes_nothing():
    model, criterion = network(), kf.AdversarialLoss("linf:0.1")
    steps = [
        lambda: criterion(model, IMAGES, LABELS),
        lambda: criterion(torch.compile(model, backend="aot_eager"), IMAGES, LABELS),
        torch.compile(lambda: criterion(model, IMAGES, LABELS), backend="aot_eager"),
    ]
    eager, *compiled = (torch.autograd.grad(seeded(step), model[0].weight)[0] for step in steps)
    torch.testing.assert_close(compiled, [eager] * 2)


def gradient_of(model, rank):
    for _ in range(2):
        model.zero_grad()
        rows = slice(rank, None, 2)
        seeded(lambda rows=rows: kf.AdversarialLoss("linf:0.1")(model, IMAGES[rows], LABELS[rows]), rank).backward()
    return next(model.parameters()).grad


WORKER = """
import runpy, sys, torch, torch.distributed as dist
rank, own = int(sys.argv[1]), runpy.run_path(sys.argv[2])
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
wrapped = torch.nn.parallel.DistributedDataParallel(own["network"]().train())
torch.save(own["gradient_of"](torch.nn.Sequential(torch.nn.Tanh(), wrapped) if rank else wrapped, rank), f"{rank}.pt")
dist.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_data_parallel_processes_average_their_gradients(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, rank, __file__], cwd=tmp_path, env=environment) for rank in "01"
    ]
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    expected = (gradient_of(network().train(), 0) + gradient_of(nn.Sequential(nn.Tanh(), network().train()), 1)) / 2
    torch.testing.assert_close(
        [torch.load(tmp_path / f"{rank}.pt") for rank in "01"], [expected] * 2, atol=1e-3, rtol=0.05
    )
