"""What every threat provides: the set of images that an attacker may turn an image into."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from keyfold.support.errors import require
from keyfold.support.images import from_levels, shape_text

Radius = float | Tensor
"""One budget for all images, or one for each."""


@dataclass(frozen=True)
class Threat(ABC):
    """A kind of change and a budget for it. With no budget, an attack looks for the smallest change.

    An attack searches over *points*: N rows of the threat's parameters, such as an angle for each image. `render`
    turns them into images. For a `Norm`, the points are the changed images themselves. `origin` is always the N×C×H×W
    clean images, in [0, 1].
    """

    budget: float | None = None

    name: ClassVar[str]
    """What stands before the colon in `linf:8/255`."""
    sparse: ClassVar[bool] = False
    """Whether the budget counts pixels. Small steps then mean little, so attacks jump between sets of pixels."""
    is_box: ClassVar[bool] = False
    """Whether each pixel value has its own budget. Only the signs of a gradient then matter."""
    moves_every_pixel: ClassVar[bool] = False
    """Whether an attack spreads the budget thinly over the whole image."""
    few_parameters: ClassVar[bool] = False
    """Whether a point is so few numbers that a short attack does better with random tries than with gradients."""
    training_steps: ClassVar[int | None] = None
    """If one step of the whole budget does not make good training examples: how many of PGD's own steps do."""
    first_step: ClassVar[float] = 1.0
    """The length of PGD's first step, as a share of the budget."""
    momentum: ClassVar[float] = 0.0
    """The share of the previous direction that `step` works best with."""

    def __post_init__(self) -> None:
        if self.budget is not None:
            valid = math.isfinite(self.budget) and self.budget >= 0
            require(valid, f"a budget must be a finite number, 0 or more, not {self.budget}")
            object.__setattr__(self, "budget", float(self.budget))

    @classmethod
    def parse(cls, amount: str) -> Self:
        """Read what follows the colon, such as `8/255`. Raise `ValueError` if it is no budget."""
        above, slash, below = amount.partition("/")
        return cls(float(above) / float(below if slash else 1))

    def __str__(self) -> str:
        if self.budget is None:
            return self.name
        levels = round(self.budget * 255)
        if float(f"{self.budget:g}") == self.budget:
            return f"{self.name}:{self.budget:g}"
        return f"{self.name}:{levels}/255" if levels / 255 == self.budget else f"{self.name}:{self.budget!r}"

    @property
    def radius(self) -> float:
        """The budget, or infinity if there is none."""
        return math.inf if self.budget is None else self.budget

    def unit(self) -> tuple[str, float]:
        """Return what a chart's axis measures the budget in, and how many of those make a budget of 1."""
        return "budget", 1

    @abstractmethod
    def describe(self) -> str:
        """Say in plain words what the attacker may do, for the report."""

    @abstractmethod
    def identity(self, origin: Tensor) -> Tensor:
        """Return the points that leave the images as they are."""

    @abstractmethod
    def render(self, origin: Tensor, points: Tensor) -> Tensor:
        """Return the images in [0, 1] that `points` stand for. Gradient attacks need it to be differentiable."""

    @abstractmethod
    def distance(self, origin: Tensor, points: Tensor) -> Tensor:
        """Return how much of the budget each point uses: N values."""

    @abstractmethod
    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        """Return the step of length 1 from `points` that raises a linear function the most."""

    @abstractmethod
    def project(self, origin: Tensor, points: Tensor, radius: Radius | None = None) -> Tensor:
        """Return the nearest valid points within `radius`, which by default is the budget."""

    @abstractmethod
    def sample(self, origin: Tensor, generator: torch.Generator) -> Tensor:
        """Return random points within the budget."""

    @abstractmethod
    def widest(self, shape: tuple[int, ...]) -> float:
        """Return the largest budget that makes sense for C×H×W images."""

    def ascent(self, gradient: Tensor, points: Tensor) -> Tensor:
        """Return the step that an attack of many steps takes, for a step size of 1."""
        return self.steepest(gradient, points)

    def step(
        self, origin: Tensor, points: Tensor, direction: Tensor, decay: Radius, radius: Radius | None = None
    ) -> Tensor:
        """Return the points after PGD's default step along `direction`. `decay` falls from 1 to 0 over the attack."""
        moved = points.add(self.ascent(direction, points), alpha=self.radius * self.first_step * float(decay))
        return self.project(origin, moved, radius)

    def scaled(self, share: float) -> Self:
        """Return the same threat with `share` times the budget."""
        return type(self)(self.radius * share)

    def charted(self) -> list[Self]:
        """Return the threat at the other budgets that a report charts, from the smallest up."""
        return list(dict.fromkeys(one for one in map(self.scaled, (0.25, 0.5, 0.75, 1.5, 2.0)) if one != self))

    def typical_change(self, shape: tuple[int, ...]) -> float:
        """Return about how far an attack moves one value of a C×H×W image, which sets the scale of smoothing noise."""
        return 0.1

    def allows(self, distances: Tensor) -> Tensor:
        """Tell which distances are within the budget. One exactly on it counts, however float32 rounded it."""
        return distances <= self.radius * (1 + 1e-6) + (1e-7 if self.radius else 0)

    def confine(self, origin: Tensor, points: Tensor) -> Tensor:
        """Project an attack's final points, so that they are sure to pass `allows`."""
        return self.project(origin, points)

    def snap(self, origin: Tensor, points: Tensor, *, keep_budget: bool = True) -> Tensor:
        """Round `points` as 8-bit examples need. By default the points stay, and `render_eight_bit` rounds."""
        return points

    def render_eight_bit(self, origin: Tensor, points: Tensor) -> Tensor:
        """Return the 8-bit images, as floats, that snapped `points` stand for."""
        return from_levels((self.render(origin, points) * 255).round())

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise `SettingError` if the budget is more than makes sense for C×H×W images."""
        require(
            self.budget is None or self.budget <= self.widest(shape),
            f"the budget of {self} covers every image: for images of {shape_text(shape)} in [0, 1] it can be at most "
            f"{self.widest(shape):.4g}. If it is in 8-bit levels, divide it by 255",
        )
