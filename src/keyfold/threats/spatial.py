"""The threat of turns and shifts."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from keyfold.support.errors import require
from keyfold.support.images import shape_text, warped
from keyfold.threats.base import Radius, Threat
from keyfold.threats.norm import broadcast


@dataclass(frozen=True, init=False)
class Spatial(Threat):
    """The image may turn about its centre by up to `degrees`, then shift by up to `pixels` along each axis.

    It is resampled bilinearly, with black fill: `Spatial(degrees=30, pixels=3)`. A point is the turn and the two
    shifts, each scaled so that its limit is the budget: `degrees`, or `pixels` if the image may not turn.
    """

    degrees: float = 0.0
    pixels: float = 0.0

    name, first_step, few_parameters = "spatial", 0.5, True

    def __init__(self, degrees: float | None = None, pixels: float | None = None) -> None:
        for name, limit in (("degrees", degrees or 0.0), ("pixels", pixels or 0.0)):
            require(0 <= limit < math.inf, f"{name} must be a finite number, 0 or more, not {limit}")
            object.__setattr__(self, name, float(limit))
        require(self.degrees <= 180, f"a turn of 180° either way reaches every angle, so {degrees}° is too much")
        super().__init__(None if degrees is None and pixels is None else self.degrees or self.pixels)

    @classmethod
    def parse(cls, amount: str) -> Self:
        require(amount.count(",") == 1, "a spatial threat takes degrees and pixels: write spatial:30,3 or spatial:30,0")
        return cls(*map(float, amount.split(",")))

    def __str__(self) -> str:
        limits = ",".join(repr(limit).removesuffix(".0") for limit in (self.degrees, self.pixels))
        return self.name if self.budget is None else f"{self.name}:{limits}"

    def unit(self) -> tuple[str, float]:
        return "degrees, with shifts in proportion" if self.degrees else "shift, in pixels", 1

    def describe(self) -> str:
        return f"the image may turn by up to {self.degrees:g}° and shift by up to {self.pixels:g} pixels each way"

    def scaled(self, share: float) -> Self:
        share = min(share, 180 / self.degrees) if self.degrees else share
        return type(self)(min(180, self.degrees * share), self.pixels * share)

    def reach(self, shape: tuple[int, ...]) -> tuple[float, float, float]:
        """Return how many pixels each parameter can move the image by. A turn is measured halfway to the edge."""
        return math.radians(self.degrees) * max(shape[-2:]) / 4, self.pixels, self.pixels

    def identity(self, origin: Tensor) -> Tensor:
        return origin.new_zeros(len(origin), 3)

    def render(self, origin: Tensor, points: Tensor) -> Tensor:
        shares = points / (self.budget or 1)
        angle, (down, across) = shares[:, 0] * math.radians(self.degrees), (shares[:, 1:] * self.pixels).unbind(1)
        cos, sin, (height, width) = angle.cos(), angle.sin(), origin.shape[2:]
        columns = cos, -sin * height / width, (sin * down - cos * across) * 2 / width
        rows = sin * width / height, cos, -(sin * across + cos * down) * 2 / height
        return warped(origin, *columns, *rows, fill="zeros").clamp(0, 1)

    def distance(self, origin: Tensor, points: Tensor) -> Tensor:
        return points.abs().amax(1)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, origin: Tensor, points: Tensor, radius: Radius | None = None) -> Tensor:
        reach = broadcast(self.radius if radius is None else radius, points)
        return points.clamp_min(-reach).clamp_max(reach)

    def sample(self, origin: Tensor, generator: torch.Generator) -> Tensor:
        return self.identity(origin).uniform_(-self.radius, self.radius, generator=generator)

    def widest(self, shape: tuple[int, ...]) -> float:
        return 180 if self.degrees else min(shape[-2:]) - 1

    def check_shape(self, shape: tuple[int, ...]) -> None:
        require(self.pixels < min(shape[-2:]), f"{self} can shift all of an image of {shape_text(shape)} out of view")
