"""A network that `--arch` names, as a callable that makes fresh copies of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from keyfold.data import Preprocessing
from keyfold.models import factory, timm_models, transformers_models
from keyfold.models.network import Found, Standardised, Statistics, check_statistics
from keyfold.models.weights import read_weights
from keyfold.nets import Shape
from keyfold.nets.heads import fit_head
from keyfold.support.errors import ModelError, require
from keyfold.support.files import PathLike
from keyfold.support.seeds import fork_rng
from keyfold.training.starting_weights import PUBLISHED, weights_digest

NETWORKS = "package.module:factory, file.py:factory, timm:NAME or hf:NAME"
LIBRARIES = ("timm:", "hf:")


def is_architecture(spec: str) -> bool:
    """Tell whether `spec` has the form of a factory, `timm:NAME` or `hf:NAME`."""
    return spec.startswith(LIBRARIES) or bool(factory.NAME.fullmatch(spec))


@dataclass(frozen=True)
class NamedNetwork:
    """Call it with an image shape (C×H×W) and a number of classes for a new network that takes images in [0, 1].

    The network starts from `weights`, or else from the published ones if `pretrained`. It gets a new head if theirs
    has another number of classes. `statistics` is a mean and std to use in place of the source's own.
    """

    spec: str
    weights: Path | None = None
    statistics: Statistics | None = None
    pretrained: bool = True

    def __str__(self) -> str:
        return self.spec

    @cached_property
    def starting_weights(self) -> str | None:
        """What a bundle records of the weights that training starts from."""
        if self.weights:
            return weights_digest(read_weights(self.weights))
        return PUBLISHED if self.pretrained and self.spec.startswith(LIBRARIES) else None

    def __call__(self, shape: Shape, classes: int) -> nn.Module:
        model = self.wrap(self.find(shape, classes))
        fit_head(model, shape, classes, self.spec)
        return model.train()

    def find(self, shape: Shape | None = None, classes: int | None = None) -> Found:
        """Make the network, without its normalisation. Without `classes` it keeps the head that its weights have."""
        source, _, name = self.spec.partition(":")
        published = self.pretrained and not self.weights
        if source == "timm":
            return timm_models.build(name, shape, classes, self.weights, pretrained=published)
        if source == "hf":
            return transformers_models.build(name, self.weights, pretrained=published, needs_head=classes is None)
        return factory.build(self.spec, shape, classes, self.weights)

    def wrap(self, found: Found) -> nn.Module:
        """Put the normalisation, if there is any, in front of the network."""
        statistics = self.statistics or found.statistics
        return Standardised(found.network, *statistics) if statistics else found.network


def open_architecture(
    spec: str,
    *,
    weights: PathLike | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    pretrained: bool = True,
) -> tuple[Callable[[tuple[int, int, int], int], nn.Module], Preprocessing | None]:
    """Return an `arch` for `keyfold.train`, and the preprocessing that it was made for if that is known.

    `spec` is `package.module:factory`, `file.py:factory`, `timm:NAME` or `hf:NAME`. Each network starts from `weights`,
    or from the published ones if `pretrained`, with a new head where the number of classes differs.
    """
    architecture = replace(named_architecture(spec, weights, mean, std), pretrained=pretrained)
    if not spec.startswith(LIBRARIES):
        factory.find(spec)
        return architecture, None
    with fork_rng(0, torch.device("cpu")):
        return architecture, NamedNetwork(spec, pretrained=False).find(classes=2).preprocessing


def named_architecture(
    spec: str, weights: PathLike | None, mean: Sequence[float] | None, std: Sequence[float] | None
) -> NamedNetwork:
    """Return the network that `spec` names, after checking the options."""
    require(is_architecture(spec), f"{spec!r} names no network; give {NETWORKS}")
    file = None if weights is None else Path(weights).expanduser()
    if file and not file.is_file():
        raise ModelError(f"the weights {file} {'are not a file' if file.exists() else 'do not exist'}")
    return NamedNetwork(spec, file and file.resolve(), check_statistics(mean, std))
