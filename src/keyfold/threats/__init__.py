"""Threats: how far, and in which norm, an attacker may move an image."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from keyfold.support.errors import SettingError, require
from keyfold.support.images import from_levels, per_image, shape_text

TINY = 1e-30

Radius = float | Tensor
"""One budget for all images, or N of them."""


def _spread(radius: Radius, like: Tensor) -> Radius:
    return per_image(radius, like) if isinstance(radius, Tensor) else radius


def l2_size(values: Tensor) -> Tensor:
    """Return the Euclidean length of each of N rows."""
    lengths: Tensor = torch.linalg.vector_norm(values.flatten(1), dim=1)
    return lengths


def unit(values: Tensor) -> Tensor:
    """Scale each row to Euclidean length 1. A zero row stays zero."""
    # Squares of a very small gradient underflow, so bring it near 1 first.
    values = values / per_image(values.flatten(1).abs().amax(1).clamp_min(TINY), values)
    return values / per_image(l2_size(values).clamp_min(TINY), values)


def feasible(direction: Tensor, points: Tensor) -> Tensor:
    """Zero the parts of `direction` that would push `points` out of [0, 1]."""
    return direction * torch.where(direction > 0, points < 1, points > 0)


@dataclass(frozen=True)
class Threat(ABC):
    """A norm and a budget, on pixels in [0, 1]. With no budget, an attack looks for the smallest change.

    Methods take N×C×H×W tensors and treat each image alone.
    """

    budget: float | None = None
    norm: ClassVar[str]

    def __post_init__(self) -> None:
        if self.budget is not None:
            valid = math.isfinite(self.budget) and self.budget >= 0
            require(valid, f"a budget must be a finite number, 0 or more, not {self.budget}")
            object.__setattr__(self, "budget", float(self.budget))

    def __str__(self) -> str:
        if self.budget is None:
            return self.norm
        levels = round(self.budget * 255)
        decimal = "1.0" if (self.norm, self.budget) == ("linf", 1) else f"{self.budget:g}"
        if float(decimal) == self.budget:
            return f"{self.norm}:{decimal}"
        return f"{self.norm}:{levels}/255" if levels / 255 == self.budget else f"{self.norm}:{self.budget!r}"

    @property
    def radius(self) -> float:
        """The budget, or infinity if there is none."""
        return math.inf if self.budget is None else self.budget

    @abstractmethod
    def size(self, change: Tensor) -> Tensor:
        """Return the norm of each change: N values."""

    @abstractmethod
    def slope(self, gradient: Tensor) -> Tensor:
        """Return the most that a change of size 1 gains on a linear function (the dual norm): N values."""

    @abstractmethod
    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        """Return the step of size 1 from `points` that gains the most on a linear function."""

    @abstractmethod
    def project(self, origin: Tensor, points: Tensor, radius: Radius | None = None) -> Tensor:
        """Return `points` moved into [0, 1] and to within `radius` (by default the budget) of `origin`."""

    @abstractmethod
    def sample(self, origin: Tensor, generator: torch.Generator) -> Tensor:
        """Return random images within the budget."""

    @abstractmethod
    def widest(self, shape: tuple[int, ...]) -> float:
        """Return the budget that reaches every C×H×W image from every other."""

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise `SettingError` if the budget is more than any two C×H×W images are apart."""
        widest = self.widest(shape)
        require(
            self.budget is None or self.budget <= widest,
            f"the budget of {self} covers every image: no two images of {shape_text(shape)} in [0, 1] are more than "
            f"{widest:.4g} apart. If it is in 8-bit levels, divide it by 255",
        )

    def confine(self, origin: Tensor, points: Tensor) -> Tensor:
        """Project so that the budget holds in float32 as well, where adding and subtracting round."""
        points = self.project(origin, points)
        over = self.size(points - origin) > self.radius
        inside = self.project(origin, points, self.radius * (1 - 1e-6))
        # The number next to 0 is subnormal, which would slow the model down many times over.
        inside = torch.where(inside > 0, torch.nextafter(inside, origin), inside)
        return torch.where(per_image(over, points), inside, points)

    def snap(self, origin: Tensor, points: Tensor, *, keep_budget: bool = True) -> Tensor:
        """Round `points` to 8-bit values, towards the 8-bit `origin` wherever the nearest would break the budget."""
        levels = (origin * 255).round()

        def shown(wanted: Tensor) -> Tensor:
            # A value that keeps its level keeps its bits, however its owner divided by 255.
            return torch.where(wanted == levels, origin, from_levels(wanted))

        nearest = shown((points * 255).round())
        if not keep_budget or self.budget is None:
            return nearest
        change = (points - origin) * 255
        inward = shown(levels + (change + 1e-3 * change.sign()).trunc())
        return torch.where(self._rounded_too_far(nearest - origin), inward, nearest)

    def _rounded_too_far(self, change: Tensor) -> Tensor:
        return per_image(~self.allows(self.size(change)), change)

    def allows(self, sizes: Tensor) -> Tensor:
        """Tell which sizes are within the budget. One exactly on it counts, however float32 rounded it."""
        return sizes <= self.radius * (1 + 1e-6) + (1e-7 if self.radius else 0)


class Linf(Threat):
    """Every value may change by at most `budget`, in units of the pixel range: `Linf(8 / 255)`."""

    norm = "linf"

    def __init__(self, budget: float | None = None) -> None:
        super().__init__(budget)
        require(
            budget is None or budget <= 1,
            f"an L∞ budget of {self.radius:g} exceeds the whole pixel range, [0, 1]: "
            f"did you mean linf:{self.radius:g}/255?",
        )

    def size(self, change: Tensor) -> Tensor:
        return change.flatten(1).abs().amax(1)

    def slope(self, gradient: Tensor) -> Tensor:
        return gradient.flatten(1).abs().sum(1)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, origin: Tensor, points: Tensor, radius: Radius | None = None) -> Tensor:
        reach = _spread(self.radius if radius is None else radius, origin)
        return points.clamp(origin - reach, origin + reach).clamp_(0, 1)

    def sample(self, origin: Tensor, generator: torch.Generator) -> Tensor:
        noise = origin.new_empty(origin.shape).uniform_(-self.radius, self.radius, generator=generator)
        return (origin + noise).clamp_(0, 1)

    def widest(self, shape: tuple[int, ...]) -> float:
        return 1.0

    def _rounded_too_far(self, change: Tensor) -> Tensor:
        return ~self.allows(change.abs())


class L2(Threat):
    """The Euclidean length of the change, over all planes and pixels, is at most `budget`: `L2(0.5)`."""

    norm = "l2"

    def size(self, change: Tensor) -> Tensor:
        return l2_size(change)

    def slope(self, gradient: Tensor) -> Tensor:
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


class L0(Threat):
    """At most `budget` pixels may change, each in all its planes and by any amount: `L0(3)`."""

    norm = "l0"

    def __init__(self, budget: float | None = None) -> None:
        super().__init__(budget)
        require(budget is None or budget == int(budget), f"an L0 budget counts pixels, so it cannot be {budget}")

    def size(self, change: Tensor) -> Tensor:
        return change.ne(0).any(1).flatten(1).sum(1).float()

    def slope(self, gradient: Tensor) -> Tensor:
        return gradient.abs().sum(1).flatten(1).amax(1)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        # Towards each value's best extreme, in proportion to what it gains: projection then keeps the best pixels.
        room = (gradient > 0).to(points.dtype) - points
        gain = (gradient * room).sum(1, keepdim=True)
        weight = gain / gain.amax((1, 2, 3), keepdim=True).clamp_min(TINY)
        return room * weight / room.square().sum(1, keepdim=True).sqrt().clamp_min(1e-6)

    def project(self, origin: Tensor, points: Tensor, radius: Radius | None = None) -> Tensor:
        points = points.clamp(0, 1)
        return torch.where(self.largest((points - origin).square().sum(1, keepdim=True), radius), points, origin)

    def best_corner(
        self, origin: Tensor, gradient: Tensor, held: Tensor, heat: Radius, radius: Radius | None = None
    ) -> Tensor:
        """Return the image that gains the most on a linear function: `radius` pixels, each plane at 0 or 1.

        As `heat` falls from 1 to 0, the pixels that are changed in `held` count for more, so that a search settles.
        """
        extreme = (gradient > 0).to(origin.dtype)
        gain = (gradient * (extreme - origin)).sum(1, keepdim=True)
        gain = gain * (1 + 0.3 * (1.05 - _spread(heat, gain)) * (held != origin).any(1, keepdim=True))
        return torch.where(self.largest(gain, radius) & (gain > 0), extreme, origin)

    def largest(self, weight: Tensor, radius: Radius | None = None) -> Tensor:
        """Mark the `radius` pixels of greatest `weight` (N×1×H×W) in each image."""
        count = self.radius if radius is None else radius
        flat = weight.flatten(1)
        most = int(min(float(count.max()) if isinstance(count, Tensor) else count, flat.shape[1]))
        chosen = flat.topk(most, dim=1).indices
        wanted = torch.arange(1, most + 1, device=flat.device) <= _spread(count, flat)
        return torch.zeros_like(flat, dtype=torch.bool).scatter_(1, chosen, wanted.expand_as(chosen)).view_as(weight)

    def sample(self, origin: Tensor, generator: torch.Generator) -> Tensor:
        colours = origin.new_empty(origin.shape).uniform_(generator=generator)
        return torch.where(
            self.largest(origin.new_empty(origin[:, :1].shape).uniform_(generator=generator)), colours, origin
        )

    def widest(self, shape: tuple[int, ...]) -> float:
        return shape[-2] * shape[-1]


NORMS: dict[str, type[Threat]] = {kind.norm: kind for kind in (Linf, L2, L0)}


def parse_threat(threat: str | Threat) -> Threat:
    """Read `linf:8/255`, `l2:0.5`, `l0:3`, or a norm alone for no budget. A `Threat` passes through."""
    if isinstance(threat, Threat):
        return threat
    norm, colon, amount = (part.strip() for part in str(threat).lower().replace("∞", "inf").partition(":"))
    hint = "write a threat as linf:8/255, l2:0.5 or l0:3"
    require(norm in NORMS, f"'{threat}' names no known norm: {hint}")
    try:
        above, slash, below = amount.partition("/")
        budget = float(above) / float(below if slash else 1) if colon else None
    except (ValueError, ArithmeticError):
        raise SettingError(f"'{amount}' is not a budget: {hint}") from None
    require(
        (norm, amount) != ("linf", "1"),
        "linf:1 allows any image at all: did you mean linf:1/255? If not, write linf:1.0",
    )
    return NORMS[norm](budget)
