"""The fast convolutions against PyTorch's own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from rigs.victims import Wrapped, pictures, seeded
from torch import nn

from keyfold.core.convolution import FixedConvolution
from keyfold.core.losses import Goal, log_odds
from keyfold.core.oracle import open_oracle
from keyfold.training.classifier import predict_in_batches


@pytest.fixture(autouse=True, scope="module")
def winograd_on_any_processor():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("keyfold.core.convolution.WINOGRAD_PAYS", True)
        yield


def check(shape, kernel, stride, padding):
    generator = torch.Generator().manual_seed(0)
    maps, weight, bias = (torch.randn(size, generator=generator) for size in (shape, kernel, kernel[0]))
    found = FixedConvolution(weight, bias, stride, padding)(maps.requires_grad_())
    expected = F.conv2d(maps.double(), weight.double(), bias.double(), stride, padding).float()
    assert "Linear" in found.grad_fn.name()
    upstream = torch.randn(expected.shape, generator=generator)
    for ours, theirs in ((found, expected), [torch.autograd.grad(one, maps, upstream)[0] for one in (found, expected)]):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5 * float(theirs.detach().abs().max()) + 1e-6)


@pytest.mark.parametrize(("shape", "outputs"), [((1, 64, 16, 19), 72), ((5, 80, 7, 8), 64), ((11, 64, 15, 14), 64)])
def test_winograd_equals_the_direct_convolution(shape, outputs):
    check(shape, (outputs, shape[1], 3, 3), (1, 1), (1, 1))


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(1, 3), pairs(1, 21), pairs(1, 7), st.integers(1, 5), pairs(0, 4))
def test_the_tiled_backward_pass_equals_the_direct_one(colours, size, kernel, stride, padding):
    assume(colours == 1 or stride > 1)
    assume(all(side + 2 * pad >= taps for side, pad, taps in zip(size, padding, kernel, strict=True)))
    check((2, colours, *size), (5, colours, *kernel), (stride, stride), padding)


def test_an_empty_batch_has_an_empty_gradient():
    maps = torch.zeros(0, 1, 8, 8, requires_grad=True)
    FixedConvolution(torch.ones(4, 1, 3, 3), None, (1, 1), (1, 1))(maps).sum().backward()
    assert maps.grad.shape == maps.shape


def build():
    layers = nn.Conv2d(3, 64, 5, 2, 2), nn.ReLU(True), nn.Conv2d(64, 64, 3, 1, 1), nn.BatchNorm2d(64), nn.ReLU(True)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 64, 4))


def test_bpda_passes_through_a_wide_convolution():
    model, images, goal = seeded(build).eval(), pictures(24, (3, 16, 16)), Goal(torch.arange(24) % 4)
    (expected,) = torch.autograd.grad(log_odds(model(images.requires_grad_()), goal).sum(), images)
    with open_oracle(Wrapped(model, before=lambda x: (x * 255).round() / 255), images.detach()) as oracle:
        found = oracle.gradient(images, goal, log_odds).gradient
    assert F.cosine_similarity(found.flatten(1), expected.flatten(1)).min() > 0.999


def test_predictions_have_the_bits_of_the_direct_convolution():
    model, images = seeded(build).eval(), pictures(72, (3, 16, 16))
    del model[3]
    with torch.no_grad():
        expected = copy.deepcopy(model).to(memory_format=torch.channels_last)(images)
    assert torch.equal(predict_in_batches(model, images).scores, expected)


def test_an_oracle_uses_them_before_an_in_place_relu():
    model, images = seeded(build).eval(), pictures(24, (3, 16, 16))
    goal, kinds = Goal(torch.arange(24) % 4), []
    (expected,) = torch.autograd.grad(log_odds(model(images.requires_grad_()), goal).sum(), images)
    for layer in (model[0], model[2]):
        layer.register_forward_hook(lambda _, __, output: kinds.append(type(output.grad_fn).__name__))
    with open_oracle(model, images.detach()) as oracle:
        found = oracle.through(oracle.path, reduce=False).gradient(images, goal, log_odds).gradient
    assert kinds[-2:] == ["_LinearBackward"] * 2
    # A ReLU whose input is within rounding of 0 may go either way.
    assert F.cosine_similarity(found.flatten(1), expected.flatten(1)).min() > 0.999
