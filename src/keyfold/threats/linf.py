"""The L∞ threat."""

from typing import Self

import torch
from torch import Tensor

from keyfold.support.errors import require
from keyfold.threats.base import Radius
from keyfold.threats.norm import Norm, broadcast, l2_size


class Linf(Norm):
    """Every value may change by at most `budget`, in units of the pixel range: `Linf(8 / 255)`."""

    name, is_box, moves_every_pixel, first_step, boundary_momentum = "linf", True, True, 0.5, 0.4

    def __init__(self, budget: float | None = None) -> None:
        super().__init__(budget)
        require(
            budget is None or budget <= 1,
            f"an L∞ budget of {self.radius:g} exceeds the whole pixel range, [0, 1]: "
            f"did you mean linf:{self.radius:g}/255?",
        )

    @classmethod
    def parse(cls, amount: str) -> Self:
        require(amount != "1", "linf:1 allows any image at all: did you mean linf:1/255? If not, write linf:1.0")
        return super().parse(amount)

    def __str__(self) -> str:
        return "linf:1.0" if self.budget == 1 else super().__str__()

    def unit(self) -> tuple[str, float]:
        return "largest change of a value, in levels of 255", 255

    def describe(self) -> str:
        return f"each pixel value may change by up to {self.radius * 255:.3g} of its 255 levels"

    def scaled(self, share: float) -> Self:
        return type(self)(min(self.radius * share, 1.0))

    def typical_change(self, shape: tuple[int, ...]) -> float:
        return self.radius

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def euclidean_step(self, size: Tensor, gradient: Tensor, shortfall: Tensor) -> Tensor:
        return 2 * size * l2_size(gradient.sign())

    def size(self, change: Tensor) -> Tensor:
        return change.flatten(1).abs().amax(1)

    def dual(self, gradient: Tensor) -> Tensor:
        return gradient.flatten(1).abs().sum(1)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, origin: Tensor, points: Tensor, radius: Radius | None = None) -> Tensor:
        reach = broadcast(self.radius if radius is None else radius, origin)
        return points.clamp(origin - reach, origin + reach).clamp_(0, 1)

    def sample(self, origin: Tensor, generator: torch.Generator) -> Tensor:
        noise = origin.new_empty(origin.shape).uniform_(-self.radius, self.radius, generator=generator)
        return (origin + noise).clamp_(0, 1)

    def widest(self, shape: tuple[int, ...]) -> float:
        return 1.0

    def _rounded_too_far(self, change: Tensor) -> Tensor:
        return ~self.allows(change.abs())
