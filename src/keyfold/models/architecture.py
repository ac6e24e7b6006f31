"""A network that `--arch` names, as a callable that makes fresh copies of it."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from keyfold.models import factory, timm_models, transformers_models
from keyfold.models.network import Found, Standardised, Statistics
from keyfold.nets import Shape
from keyfold.nets.heads import fit_head


def is_architecture(spec: str) -> bool:
    """Tell whether `spec` has the form of a factory, `timm:NAME` or `hf:NAME`."""
    return spec.startswith(("timm:", "hf:")) or bool(factory.NAME.fullmatch(spec))


@dataclass(frozen=True)
class Architecture:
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

    def __call__(self, shape: Shape, classes: int) -> nn.Module:
        model = self.wrap(self.find(shape, classes))
        fit_head(model, shape, classes, self.spec)
        return model.train()

    def find(self, shape: Shape | None = None, classes: int | None = None) -> Found:
        """Make the bare network. Without `classes` it keeps the head that its weights have."""
        source, _, name = self.spec.partition(":")
        published = self.pretrained and not self.weights
        if source == "timm":
            return timm_models.build(name, shape, classes, self.weights, pretrained=published)
        if source == "hf":
            return transformers_models.build(name, self.weights, pretrained=published, needs_head=classes is None)
        return factory.build(self.spec, shape, classes, self.weights)

    def wrap(self, found: Found) -> nn.Module:
        """Put the normalisation, if there is any, in front of a bare network."""
        statistics = self.statistics or found.statistics
        return Standardised(found.network, *statistics) if statistics else found.network
