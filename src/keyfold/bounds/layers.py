"""The layers that bounds pass through. Tensors hold a batch of B images in front of the shape that was traced."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from keyfold.threats.norm import TINY

ROUNDING = 2.0**-17
"""A sum may be wrong by this share of its terms' absolute values: 128 times float32's unit roundoff."""

_POINTS = 17  # A smooth activation is compared with its chord at so many points.


class Box(NamedTuple):
    """The least and the greatest value of each neuron."""

    lower: Tensor
    upper: Tensor

    @property
    def largest(self) -> Tensor:
        """The greatest absolute value of each neuron."""
        return torch.maximum(-self.lower, self.upper)

    def take(self, rows: Tensor | slice) -> "Box":
        """Return the box of some images."""
        return Box(self.lower[rows], self.upper[rows])


class Lines(NamedTuple):
    """For each of B×S outputs, a line below and a line above it, as functions of one input."""

    lower_slope: Tensor
    lower_offset: Tensor
    upper_slope: Tensor
    upper_offset: Tensor


@dataclass(frozen=True, eq=False)
class Affine:
    """An affine `function` of one image's tensors, which have the shapes of `examples`.

    `magnitude` is its linear part with every weight made positive. It is `None` if the function only moves values.
    """

    function: Callable[..., Tensor]
    magnitude: Callable[..., Tensor] | None
    examples: Callable[[], list[Tensor]]
    """Makes zeros for each input."""
    transpose: Callable[[Tensor], tuple[Tensor, ...]] | None = None
    """The linear part's transpose, on a batch, where that is faster than what autograd derives."""

    def interval(self, *boxes: Box) -> Box:
        """Return the box of the outputs."""
        if self.magnitude is None:
            return Box(*(torch.vmap(self.function)(*ends) for ends in zip(*boxes, strict=True)))
        centre = torch.vmap(self.function)(*(box.lower.lerp(box.upper, 0.5) for box in boxes))
        radius = torch.vmap(self.magnitude)(*((box.upper - box.lower) / 2 for box in boxes))
        return Box(centre - radius, centre + radius)

    def error(self, output: Box, *boxes: Box) -> Tensor | None:
        """Return how far rounding can move each output."""
        if self.magnitude is None:
            return None
        return ROUNDING * (torch.vmap(self.magnitude)(*(box.largest for box in boxes)) + self.offset.abs())

    @cached_property
    def _linearised(self) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, ...]]]:
        offset, transposed = torch.func.vjp(self.function, *self.examples())[:2]
        return offset, self.transpose or torch.vmap(transposed)

    @property
    def offset(self) -> Tensor:
        """The output at zero."""
        return self._linearised[0]

    def backward(self, weights: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        """Turn B×R×S weights on the outputs into weights on each input, and B×R constants."""
        parts = self._linearised[1](weights.reshape(-1, *self.offset.shape))
        return [part.reshape(*weights.shape[:2], -1) for part in parts], weights @ self.offset.flatten()


class Nonlinear(ABC):
    """A layer that is bounded by lines."""

    optimised = False
    """Whether any lower slope from 0 to 1 is sound for a loose neuron, so that it can be chosen for each bound."""

    @abstractmethod
    def interval(self, box: Box) -> Box:
        """Return the box of the outputs."""

    @abstractmethod
    def lines(self, box: Box) -> Lines:
        """Return lines that hold within `box`."""

    def loose(self, box: Box) -> Tensor:
        """Mark the B×S inputs whose tighter bounds would give tighter lines."""
        return (box.upper > box.lower).flatten(1)

    def error(self, output: Box, box: Box) -> Tensor:
        """Return how far rounding can move each output, or its lines."""
        return ROUNDING / 8 * (output.largest + box.largest)

    def routed(self, weights: Tensor, box: Box) -> Tensor:
        """Move B×R×S weights from each output to the input that its lines are functions of."""
        return weights


class Rectifier(Nonlinear):
    """ReLU, with the lines of CROWN (Zhang et al., 2018)."""

    optimised = True

    def interval(self, box: Box) -> Box:
        return Box(box.lower.relu(), box.upper.relu())

    def loose(self, box: Box) -> Tensor:
        return ((box.lower < 0) & (box.upper > 0)).flatten(1)

    def lines(self, box: Box) -> Lines:
        lower, upper = box.lower.flatten(1), box.upper.flatten(1)
        slope, offset = _chord(lower, upper, torch.zeros_like(lower))
        return Lines((upper > -lower).to(lower.dtype), torch.zeros_like(lower), slope, offset)


def _chord(lower: Tensor, upper: Tensor, floor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the slope and offset of the lowest line above max(x, `floor`), for x from `lower` to `upper`."""
    slope = torch.where(lower >= floor, 1, (upper - floor).relu() / (upper - lower).clamp_min(TINY))
    return slope, lower.maximum(floor) - slope * lower


@dataclass(frozen=True)
class Activation(Nonlinear):
    """A `function` of each value that falls until `lowest` and then rises.

    Between its `kinks`, its second derivative is at most `curvature` in size.
    """

    function: Callable[[Tensor], Tensor]
    curvature: float = 0.0
    kinks: tuple[float, ...] = ()
    lowest: float = -math.inf

    def interval(self, box: Box) -> Box:
        ends = self.function(box.lower).maximum(self.function(box.upper))
        return Box(self.function(box.upper.clamp_max(self.lowest).maximum(box.lower)), ends)

    def lines(self, box: Box) -> Lines:
        """Move the chord down and up until it clears the function."""
        lower, upper = box.lower.flatten(1), box.upper.flatten(1)
        slope = (self.function(upper) - self.function(lower)) / (upper - lower).clamp_min(1e-4)
        count = _POINTS if self.curvature else 2
        points = [lower.lerp(upper, index / (count - 1)) for index in range(count)]
        stacked = torch.stack(points + [upper.clamp_max(kink).maximum(lower) for kink in self.kinks])
        least, most = (self.function(stacked) - slope * stacked).aminmax(dim=0)
        between = self.curvature * ((upper - lower) / (count - 1)).square() / 8
        return Lines(slope, least - between, slope, most + between)


@dataclass(frozen=True, eq=False)
class MaxPool(Nonlinear):
    """The greatest of each of S `windows`, which are S×K indices into the flattened input."""

    windows: Tensor
    shape: tuple[int, ...]

    def interval(self, box: Box) -> Box:
        return Box(*(end.flatten(1)[:, self.windows].amax(2).view(-1, *self.shape) for end in box))

    def error(self, output: Box, box: Box) -> Tensor:
        return ROUNDING / 8 * self.interval(Box(box.largest, box.largest)).upper

    def _leaders(self, box: Box) -> Tensor:
        """Return for each window the index of the input with the greatest lower bound: B×S."""
        best = box.lower.flatten(1)[:, self.windows].argmax(2, keepdim=True)
        return self.windows.expand(len(best), -1, -1).gather(2, best)[..., 0]

    def lines(self, box: Box) -> Lines:
        """The output is at least its leader, and at most the greater of that and what the others can reach."""
        leaders, lower, upper = self._leaders(box), box.lower.flatten(1), box.upper.flatten(1)
        own = lower.gather(1, leaders)
        others = upper[:, self.windows].where(self.windows != leaders[..., None], own[..., None]).amax(2)
        return Lines(torch.ones_like(own), torch.zeros_like(own), *_chord(own, upper.gather(1, leaders), others))

    def routed(self, weights: Tensor, box: Box) -> Tensor:
        inputs = weights.new_zeros(*weights.shape[:2], box.lower[0].numel())
        return inputs.scatter_add(2, self._leaders(box)[:, None].expand_as(weights), weights)
