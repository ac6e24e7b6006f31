"""Networks by name, and users' own. A released name is part of the bundle format: its layers never change."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from keyfold.core.logits import Outputs, output_rows, unsquashed
from keyfold.core.oracle import SAMPLE, open_oracle
from keyfold.nets.classic import POOL, resnet18, stack
from keyfold.nets.compact import compact
from keyfold.nets.heads import fit_head
from keyfold.nets.imagenet import IMAGENET_STAGES, imagenet_resnet
from keyfold.nets.layers import Shape
from keyfold.nets.tiled import shallow, tiled
from keyfold.support.errors import ModelError, SettingError, no_such
from keyfold.support.seeds import fork_rng

Factory = Callable[..., nn.Module]
"""Makes a network, from no arguments or from the images' shape (C, H, W) and the number of classes."""


def _vgg(depth: int) -> tuple[int, ...]:
    return (64, 64, POOL, 128, 128, POOL, *[256] * depth, POOL, *[512] * depth, POOL, *[512] * depth, POOL)


ARCHITECTURES: dict[str, Factory] = {
    "tiny": partial(compact, width=16, depth=1),
    "compact": partial(compact, width=32, depth=2),
    "wide": partial(compact, width=64, depth=2),
    "tiled": tiled,
    "tiled-16": partial(tiled, width=16),
    "tiled-32": partial(tiled, width=32),
    "tiled-64": partial(tiled, width=64),
    "shallow": shallow,
    "carlini-mnist": partial(stack, widths=(32, 32, POOL, 64, 64, POOL), dense=(200, 200), padded=False),
    "carlini-cifar": partial(stack, widths=(64, 64, POOL, 128, 128, POOL), dense=(256, 256), padded=False),
    "dat-holdout": partial(stack, widths=(128, 64, POOL, 64, 64, POOL), dense=(128,), padded=False),
    "dat-target": partial(stack, widths=(64, 64, POOL, 64, POOL), dense=(128,), side=5, padded=False),
    "dat-cifar": partial(stack, widths=_vgg(4), dense=(4096, 4096), batch_norm=True),
    "vgg16": partial(stack, widths=_vgg(3), dense=(), batch_norm=True),
    "resnet18": resnet18,
    "resnet18-silu": partial(resnet18, activation=nn.SiLU),
    **{name: partial(imagenet_resnet, stages=stages) for name, stages in IMAGENET_STAGES.items()},
}


@dataclass(frozen=True)
class Architecture:
    """A way to make networks, and the name under which a bundle records it."""

    name: str
    source: Factory
    outputs: Outputs = "logits"
    """What its networks return. For training, probabilities are turned back into logits."""

    @property
    def built_in(self) -> bool:
        """Whether the name alone is enough to make it again."""
        return self.name in ARCHITECTURES


def architecture_for(arch: "str | Factory | Architecture") -> Architecture:
    """Take a built-in name, a module to start from, or a factory."""
    if isinstance(arch, Architecture):
        return arch
    if isinstance(arch, str) and arch in ARCHITECTURES:
        return Architecture(arch, ARCHITECTURES[arch])
    if not callable(arch):
        raise SettingError(no_such("network", arch, ARCHITECTURES) + ", or pass your own")
    if isinstance(arch, nn.Module):
        return Architecture(f"custom:{type(arch).__name__}", copy.deepcopy(arch).cpu())
    if not inspect.isclass(arch) and str(arch) != repr(arch):
        return Architecture(str(arch), arch)
    return Architecture(f"custom:{getattr(arch, '__name__', type(arch).__name__)}", arch)


class _Logits(nn.Module):
    """Returns the logits of a user's network, which may give a tuple, a dict or probabilities."""

    def __init__(self, inner: nn.Module, outputs: Outputs) -> None:
        super().__init__()
        self.inner, self.outputs = inner, outputs

    def rows(self, images: Tensor) -> Tensor:
        return output_rows(self.inner(images.clone(memory_format=torch.contiguous_format)), images.shape[0])

    def forward(self, images: Tensor) -> Tensor:
        return unsquashed(self.rows, self.outputs)(images)


def build_network(architecture: Architecture, shape: Shape, classes: int) -> nn.Module:
    """Return a new network for C×H×W images. Its initial weights come from the global generator."""
    source = architecture.source
    if architecture.built_in:
        return _channels_last(source(shape, classes))
    if isinstance(source, nn.Module):
        made = copy.deepcopy(source)
    else:
        parameters = inspect.signature(source).parameters.values()
        needed = sum(p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
        if needed not in (0, 2):
            raise ModelError(f"the factory {architecture.name} must take no arguments, or (shape, classes)")
        made = source(shape, classes) if needed else source()
    if not isinstance(made, nn.Module):
        raise ModelError(f"the factory {architecture.name} must return an nn.Module, not {type(made).__name__}")
    fit_head(made.cpu(), shape, classes, architecture.name)
    network = _Logits(made, architecture.outputs).eval()
    try:
        faster = _channels_last(copy.deepcopy(network))
        with torch.no_grad():
            faster(torch.zeros(2, *shape))
    except RuntimeError:  # it calls .view, which channels-last activations do not allow
        return network
    return faster


def network_outputs(architecture: Architecture, shape: Shape, classes: int) -> Outputs:
    """Probe a new network of a user's architecture for what it returns."""
    if architecture.built_in:
        return "logits"
    with fork_rng(0, torch.device("cpu")):
        network, images = build_network(architecture, shape, classes), torch.rand(SAMPLE, *shape)
    with open_oracle(network.get_submodule("inner"), images, tune=False, gradients=False) as oracle:
        return oracle.traits.outputs


def _channels_last(network: nn.Module) -> nn.Module:
    converted: nn.Module = network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return converted
