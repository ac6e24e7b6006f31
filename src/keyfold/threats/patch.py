"""The patch threat."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from keyfold.support.errors import require
from keyfold.support.images import in_square, offsets_from, per_image, shape_text
from keyfold.threats.base import Radius
from keyfold.threats.norm import TINY, Norm, broadcast


def _extent(marks: Tensor) -> Tensor:
    """Return how many of L places lie from the first to the last mark, for N×L marks."""
    return ((marks.cumsum(1) > 0) & (marks.flip(1).cumsum(1).flip(1) > 0)).sum(1)


@dataclass(frozen=True, init=False)
class Patch(Norm):
    """One square, anywhere in the image, may take any content: `Patch(5)` for its side in pixels.

    `Patch(percent=2)` is the largest square that covers at most 2% of the image. A change is measured by the smallest
    square that holds it.
    """

    relative: bool = False
    """Whether the budget is a percentage of the area."""

    name, sparse, momentum, boundary_momentum, training_steps = "patch", True, 0.5, 0.5, 5

    def __init__(self, side: float | None = None, *, percent: float | None = None) -> None:
        require(side is None or percent is None, "give a patch either a side or a percentage")
        super().__init__(side if percent is None else percent)
        require(side is None or side == int(side), f"a patch's side is whole pixels, not {side}: or write patch:2%")
        object.__setattr__(self, "relative", percent is not None)

    @classmethod
    def parse(cls, amount: str) -> Self:
        return cls(percent=float(amount[:-1])) if amount.endswith("%") else super().parse(amount)

    def __str__(self) -> str:
        return f"{self.name}:{self.budget!r}".removesuffix(".0") + "%" if self.relative else super().__str__()

    def unit(self) -> tuple[str, float]:
        return "area of the patch, in % of the image" if self.relative else "side of the patch, in pixels", 1

    def describe(self) -> str:
        size = f"{self.radius:g}% of the image" if self.relative else f"{self.radius:g}×{self.radius:g} pixels"
        return f"one square of {size}, at any place, may take any content"

    def scaled(self, share: float) -> Self:
        scaled = self.radius * share
        return type(self)(percent=min(100, scaled)) if self.relative else type(self)(math.ceil(scaled))

    def side(self, shape: tuple[int, ...]) -> int:
        """Return the side of the patch on …×H×W images, in pixels."""
        side = math.sqrt(self.radius / 100 * shape[-2] * shape[-1]) if self.relative else self.radius
        return max(1, int(min(side + 1e-9, *shape[-2:])))

    def window_sums(self, weight: Tensor) -> Tensor:
        """Add up N×1×H×W `weight` under the patch at each of its places: N×(H − side + 1)×(W − side + 1)."""
        side = self.side(weight.shape)
        rows = F.avg_pool2d(weight, (side, 1), 1, divisor_override=1)
        return F.avg_pool2d(rows, (1, side), 1, divisor_override=1)[:, 0]

    def best_corner(self, worth: Tensor) -> Tensor:
        """Return the N×2 row and column of the greatest of `window_sums`."""
        best = worth.flatten(1).argmax(1)
        return torch.stack([best // worth.shape[2], best % worth.shape[2]], 1)

    def random_corner(self, origin: Tensor, generator: torch.Generator) -> Tensor:
        """Return the N×2 top row and left column of patches at random places."""
        draw = partial(torch.randint, size=(len(origin),), generator=generator, device=origin.device)
        return torch.stack([draw(length - self.side(origin.shape) + 1) for length in origin.shape[2:]], 1)

    def covered(self, origin: Tensor, corner: Tensor) -> Tensor:
        """Mark the N×1×H×W pixels under the patches whose top left is `corner`."""
        return in_square(offsets_from(corner, origin.shape[2:]), self.side(origin.shape))

    def gains(self, origin: Tensor, gradient: Tensor) -> Tensor:
        """Return the most that a patch at each place adds to a linear function, as `window_sums` does."""
        return self.window_sums((gradient * ((gradient > 0).to(origin.dtype) - origin)).sum(1, keepdim=True))

    def size(self, change: Tensor) -> Tensor:
        changed = change.ne(0).any(1)
        side = torch.maximum(_extent(changed.any(2)), _extent(changed.any(1))).float()
        return side.square() * (100 / changed[0].numel()) if self.relative else side

    def dual(self, gradient: Tensor) -> Tensor:
        return self.window_sums(gradient.abs().sum(1, keepdim=True)).flatten(1).amax(1)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        return gradient.sign() * self.covered(points, self.best_corner(self.gains(points, gradient)))

    def project(self, origin: Tensor, points: Tensor, radius: Radius | None = None) -> Tensor:
        points = points.clamp(0, 1)
        if not self.radius:
            return origin.clone()
        held = self.window_sums((points - origin).square().sum(1, keepdim=True))
        inside = per_image(self.allows(self.size(points - origin)), points)
        return torch.where(inside | self.covered(origin, self.best_corner(held)), points, origin)

    def confine(self, origin: Tensor, points: Tensor) -> Tensor:
        return self.project(origin, points)

    def step(
        self, origin: Tensor, points: Tensor, direction: Tensor, decay: Radius, radius: Radius | None = None
    ) -> Tensor:
        """Step within the place that gains the most. As `decay` falls, the present place is favoured."""
        gains, held = self.gains(origin, direction), self.window_sums((points != origin).any(1, keepdim=True).float())
        present = (held / held.amax((1, 2), keepdim=True).clamp_min(TINY)).pow(8)
        corner = self.best_corner(gains * (1 + 2 * (1 - broadcast(decay, gains)) * present))
        moved = (points + broadcast(decay, points) * direction.sign()).clamp_(0, 1)
        return torch.where(self.covered(origin, corner), moved, origin)

    def sample(self, origin: Tensor, generator: torch.Generator) -> Tensor:
        colours = origin.new_empty(origin.shape).uniform_(generator=generator)
        inside = self.covered(origin, self.random_corner(origin, generator))
        return torch.where(inside, colours, origin) if self.radius else origin.clone()

    def widest(self, shape: tuple[int, ...]) -> float:
        return 100 * min(shape[-2:]) / max(shape[-2:]) if self.relative else min(shape[-2:])

    def check_shape(self, shape: tuple[int, ...]) -> None:
        images = f"images of {shape_text(shape)}"
        require(self.budget is None or self.budget <= self.widest(shape), f"the square of {self} does not fit {images}")
        if self.relative and self.budget:
            require(self.budget * shape[-2] * shape[-1] >= 100, f"{self} is less than one pixel of {images}")
