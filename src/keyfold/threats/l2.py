"""The L2 threat."""

import math

import torch
from torch import Tensor

from keyfold.support.images import per_image
from keyfold.threats.base import Radius
from keyfold.threats.norm import TINY, Norm, feasible, l2_size, unit


class L2(Norm):
    """The Euclidean length of the change, over all channels and pixels, is at most `budget`: `L2(0.5)`."""

    name, order, moves_every_pixel, boundary_momentum = "l2", 2, True, 0.2

    def unit(self) -> tuple[str, float]:
        return "length of the change", 1

    def describe(self) -> str:
        return f"the whole change may have a Euclidean length of up to {self.radius:g}, with pixel values in [0, 1]"

    def typical_change(self, shape: tuple[int, ...]) -> float:
        return self.radius / self.widest(shape)

    def size(self, change: Tensor) -> Tensor:
        return l2_size(change)

    def dual(self, gradient: Tensor) -> Tensor:
        return l2_size(gradient)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        return unit(feasible(gradient, points))

    def project(self, origin: Tensor, points: Tensor, radius: Radius | None = None) -> Tensor:
        # Clipping first spends none of the budget outside [0, 1]; shrinking cannot leave it again.
        points = points.clamp(0, 1)
        scale = (self.radius if radius is None else radius) / l2_size(points - origin).clamp_min(TINY)
        return origin.lerp(points, per_image(scale.clamp(max=1), origin))

    def sample(self, origin: Tensor, generator: torch.Generator) -> Tensor:
        noise = unit(origin.new_empty(origin.shape).normal_(generator=generator))
        length = origin.new_empty(len(origin)).uniform_(0, self.radius, generator=generator)
        return (origin + noise * per_image(length, noise)).clamp_(0, 1)

    def widest(self, shape: tuple[int, ...]) -> float:
        return math.sqrt(math.prod(shape))
