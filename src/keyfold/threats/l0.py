"""The L0 threat."""

import math
from typing import Self

import torch
from torch import Tensor

from keyfold.support.errors import require
from keyfold.threats.base import Radius
from keyfold.threats.norm import TINY, Norm, broadcast


def top_pixels(weight: Tensor, count: Radius) -> Tensor:
    """Mark the `count` pixels of greatest `weight` (N×1×H×W) in each image."""
    flat = weight.flatten(1)
    most = int(min(float(count.max()) if isinstance(count, Tensor) else count, flat.shape[1]))
    chosen = flat.topk(most, dim=1).indices
    wanted = torch.arange(1, most + 1, device=flat.device) <= broadcast(count, flat)
    return torch.zeros_like(flat, dtype=torch.bool).scatter_(1, chosen, wanted.expand_as(chosen)).view_as(weight)


class L0(Norm):
    """At most `budget` pixels may change, each in all its colour channels and by any amount: `L0(3)`."""

    name, sparse, momentum, boundary_momentum = "l0", True, 0.9, 0.9
    training_steps = 2  # One step cannot both choose pixels and correct the choice.

    def __init__(self, budget: float | None = None) -> None:
        super().__init__(budget)
        require(budget is None or budget == int(budget), f"an L0 budget counts pixels, so it cannot be {budget}")

    def unit(self) -> tuple[str, float]:
        return "pixels changed", 1

    def describe(self) -> str:
        return f"up to {self.radius:g} pixels may take any colour"

    def scaled(self, share: float) -> Self:
        return type(self)(math.ceil(self.radius * share))

    def size(self, change: Tensor) -> Tensor:
        return change.ne(0).any(1).flatten(1).sum(1).float()

    def dual(self, gradient: Tensor) -> Tensor:
        return gradient.abs().sum(1).flatten(1).amax(1)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        # Towards each value's best extreme, in proportion to what it gains: projection then keeps the best pixels.
        room = (gradient > 0).to(points.dtype) - points
        gain = (gradient * room).sum(1, keepdim=True)
        weight = gain / gain.amax((1, 2, 3), keepdim=True).clamp_min(TINY)
        return room * weight / room.square().sum(1, keepdim=True).sqrt().clamp_min(1e-6)

    def project(self, origin: Tensor, points: Tensor, radius: Radius | None = None) -> Tensor:
        points, count = points.clamp(0, 1), self.radius if radius is None else radius
        return torch.where(top_pixels((points - origin).square().sum(1, keepdim=True), count), points, origin)

    def step(
        self, origin: Tensor, points: Tensor, direction: Tensor, decay: Radius, radius: Radius | None = None
    ) -> Tensor:
        """Set to 0 or 1 the pixels that gain the most. As `decay` falls, those changed in `points` are favoured."""
        extreme = (direction > 0).to(origin.dtype)
        gain = (direction * (extreme - origin)).sum(1, keepdim=True)
        gain = gain * (1 + 0.3 * (1.05 - broadcast(decay, gain)) * (points != origin).any(1, keepdim=True))
        return torch.where(top_pixels(gain, self.radius if radius is None else radius) & (gain > 0), extreme, origin)

    def sample(self, origin: Tensor, generator: torch.Generator) -> Tensor:
        colours = origin.new_empty(origin.shape).uniform_(generator=generator)
        order = origin.new_empty(origin[:, :1].shape).uniform_(generator=generator)
        return torch.where(top_pixels(order, self.radius), colours, origin)

    def widest(self, shape: tuple[int, ...]) -> float:
        return shape[-2] * shape[-1]
