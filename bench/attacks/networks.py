"""The networks under attack, and a wrapper that counts what an attack asks of one."""

import functools
from dataclasses import dataclass, replace

import torch
from torch import nn

import keyfold as kf
from bench.common import UNDEFENDED, UNTONED, cached_model, clock

TRAINING_IMAGES = 30_000


@dataclass(frozen=True)
class Setting:
    """How a network is trained, and the budgets at which it is neither safe nor wholly broken."""

    data: str
    recipe: kf.Recipe | str
    arch: str
    epochs: int
    linf: float
    l2: float


SETTINGS = {
    "grey": Setting("fashion", UNDEFENDED, "carlini-mnist", 2, 0.03, 0.5),
    "grey-robust": Setting("fashion", UNTONED, "carlini-mnist", 3, 0.1, 1.0),
    "colour": Setting("cifar", UNDEFENDED, "compact", 3, 2 / 255, 0.25),
    "colour-robust": Setting("cifar", UNTONED, "compact", 3, 8 / 255, 0.5),
    "resnet-robust": Setting("cifar", UNTONED, "resnet18", 5, 8 / 255, 0.5),  # for a GPU
}


@functools.cache
def prepared(setting, source, device, channels_last):
    """Return the bare, frozen network, as any user might bring it, and the test split."""
    data = kf.load_data(source)
    data = replace(data, train=data.train[:TRAINING_IMAGES])
    options = {"arch": setting.arch, "epochs": setting.epochs, "threats": kf.Linf(setting.linf)}
    network = cached_model(data, setting.recipe, device, **options).members[0].network
    for weight in network.parameters():
        if weight.ndim == 4 and not channels_last:
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    return network, data.test


class OutOfTime(Exception):
    """Ends a trial run."""


class Counted(nn.Module):
    """Counts the images that go forward and backward. If `clocked`, it also adds up the seconds spent inside."""

    def __init__(self, network, device, *, clocked=False, deadline=None):
        super().__init__()
        self.network, self.place, self.clocked, self.deadline = network, device, clocked, deadline
        self.forwards = self.backwards = self.inside = 0
        self.eval()

    def forward(self, images):
        if self.deadline and clock(self.place) > self.deadline:
            raise OutOfTime
        self.forwards += len(images)
        self._mark(-1)
        logits = self.network(images)
        self._mark(+1)
        if logits.requires_grad:
            logits.register_hook(self._backward)
            if self.clocked:
                images.register_hook(lambda _: self._mark(+1))
        return logits

    def _backward(self, gradient):
        self.backwards += len(gradient)
        self._mark(-1)

    def _mark(self, sign):
        if self.clocked:
            self.inside += sign * clock(self.place)
