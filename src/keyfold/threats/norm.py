"""Threats that bound a norm of the change in the pixels."""

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from keyfold.support.images import from_levels, per_image
from keyfold.threats.base import Radius, Threat

TINY = 1e-30  # The floor of a divisor.


def broadcast(radius: Radius, like: Tensor) -> Radius:
    """Shape `radius` so that it broadcasts over the N rows of `like`."""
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


class Norm(Threat):
    """A ball around each image, in a norm or another size of the change. Its points are the changed images."""

    order: ClassVar[int]
    """For a norm that adds up a power of each value's change, that power."""
    boundary_momentum: ClassVar[float]
    """The share of the previous direction that FMN keeps as it walks along the decision boundary."""

    @abstractmethod
    def size(self, change: Tensor) -> Tensor:
        """Return the norm of each change: N values."""

    @abstractmethod
    def dual(self, gradient: Tensor) -> Tensor:
        """Return the dual norm: the most that a change of size 1 can raise a linear function. N values."""

    def extreme_pixels(self, shape: tuple[int, ...]) -> int:
        """Return about how many pixels of a …×C×H×W image the budget can set to black, white or a pure colour."""
        return int(min(self.radius, shape[-2] * shape[-1]))

    def direction(self, gradient: Tensor) -> Tensor:
        """Return the direction of steepest ascent, at any length and without regard to the pixel range."""
        return gradient

    def euclidean_step(self, size: Tensor, gradient: Tensor, shortfall: Tensor) -> Tensor:
        """Return the L2 length of a step along `gradient` that moves about `size` in this norm, or `shortfall`."""
        return torch.fmax(size, shortfall)

    def identity(self, origin: Tensor) -> Tensor:
        return origin

    def render(self, origin: Tensor, points: Tensor) -> Tensor:
        return points

    def render_eight_bit(self, origin: Tensor, points: Tensor) -> Tensor:
        return points

    def distance(self, origin: Tensor, points: Tensor) -> Tensor:
        return self.size(points - origin)

    def confine(self, origin: Tensor, points: Tensor) -> Tensor:
        """Project, and step inwards where float32 rounding leaves a point just over the budget."""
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
            # Unchanged values are copied, since the caller's division by 255 may have rounded differently.
            return torch.where(wanted == levels, origin, from_levels(wanted))

        nearest = shown((points * 255).round())
        if not keep_budget or self.budget is None:
            return nearest
        change = (points - origin) * 255
        inward = shown(levels + (change + 1e-3 * change.sign()).trunc())
        return torch.where(self._rounded_too_far(nearest - origin), inward, nearest)

    def _rounded_too_far(self, change: Tensor) -> Tensor:
        return per_image(~self.allows(self.size(change)), change)
