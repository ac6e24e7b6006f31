"""The L1 threat."""

import math

import torch
from torch import Tensor

from keyfold.support.images import per_image
from keyfold.threats.base import Radius
from keyfold.threats.norm import TINY, Norm, broadcast

_HALVINGS = 16  # Of the projection's threshold. The last interval is then interpolated.
# A steepest step looks at so many values for each unit of the budget, since each has room for only a part of one.
_VALUES_PER_UNIT, _FEWEST_VALUES = 8, 32
_STRIDE = 2  # How far a step of the whole budget moves the steepest values, before the projection.


class L1(Norm):
    """The changes of all values, in all channels, add up to at most `budget`: `L1(12)`."""

    name, order, boundary_momentum, training_steps = "l1", 1, 0.7, 4

    def unit(self) -> tuple[str, float]:
        return "sum of the changes", 1

    def describe(self) -> str:
        return f"the changes of all pixel values, which lie in [0, 1], may add up to {self.radius:g}"

    def typical_change(self, shape: tuple[int, ...]) -> float:
        return math.sqrt(self.radius / self.widest(shape))

    def extreme_pixels(self, shape: tuple[int, ...]) -> int:
        return min(shape[-2] * shape[-1], math.ceil(self.radius / shape[-3] ** 0.5))

    def size(self, change: Tensor) -> Tensor:
        return change.flatten(1).abs().sum(1)

    def dual(self, gradient: Tensor) -> Tensor:
        return gradient.flatten(1).abs().amax(1)

    def ascent(self, gradient: Tensor, points: Tensor) -> Tensor:
        """Follow the gradient itself, and leave the choice of values to the projection, which finds better ones."""
        radius = self.budget or 1.0
        steepest = gradient.flatten(1).abs().topk(min(int(radius) + 1, gradient[0].numel())).values.mean(1)
        return gradient / per_image(steepest.clamp_min(TINY), gradient) * (_STRIDE / max(1, radius))

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        """Move the values of greatest slope to the end of [0, 1], until the budget is spent (Croce and Hein, 2021)."""
        slopes, radius = gradient.flatten(1), self.budget or 1.0
        room = (slopes > 0).to(points.dtype) - points.flatten(1)
        count = min(slopes.shape[1], int(_VALUES_PER_UNIT * radius) + _FEWEST_VALUES)
        pull, chosen = (slopes.abs() * (room != 0)).topk(count)
        room = room.gather(1, chosen) * (pull > 0)
        moves = (radius - room.abs().cumsum(1) + room.abs()).clamp_min(0).minimum(room.abs())
        return torch.zeros_like(slopes).scatter_(1, chosen, moves * room.sign() / radius).view_as(gradient)

    def project(self, origin: Tensor, points: Tensor, radius: Radius | None = None) -> Tensor:
        """Shrink every change by one threshold and clip it: the nearest point of the ball within [0, 1]."""
        change = (points - origin).flatten(1)
        wanted, room = change.abs(), ((change > 0).to(change.dtype) - origin.flatten(1)).abs()
        zero, budget = torch.zeros_like(room[:1, :1]), broadcast(self.radius if radius is None else radius, change)

        def shrunk(threshold: Tensor) -> Tensor:
            return (wanted - threshold).clamp_(zero, room)

        width = wanted.amax(1, keepdim=True)
        low = torch.zeros_like(width)
        for _ in range(_HALVINGS):
            width = width / 2
            low = low.addcmul(width, shrunk(low + width).sum(1, keepdim=True) > budget)
        inside, outside = shrunk(low + width), shrunk(low)
        least, most = inside.sum(1, keepdim=True), outside.sum(1, keepdim=True)
        sizes = inside.lerp(outside, ((budget - least) / (most - least).clamp_min(TINY)).clamp(0, 1))
        return origin.addcmul(sizes.view_as(origin), change.sign().view_as(origin)).clamp_(0, 1)

    def sample(self, origin: Tensor, generator: torch.Generator) -> Tensor:
        return self.project(origin, origin + origin.new_empty(origin.shape).normal_(generator=generator))

    def widest(self, shape: tuple[int, ...]) -> float:
        return math.prod(shape)
