"""Walks along the boundary, estimating its normal from labels."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from keyfold.attacks.base import Attack
from keyfold.core.oracle import Access
from keyfold.core.search import Search, State
from keyfold.support.images import per_image
from keyfold.threats.norm import feasible, l2_size, unit

_START_TRIES = 100  # The most queries that are spent on finding a starting point.
_IMAGE_TRIES = 12  # After so many, noise replaces any other image whose class would not meet the goal.
_BISECTIONS = 9  # For each return to the boundary.
_HALVINGS = 6  # How often a step that fails is halved.
_FIRST_PROBES = 30  # Queries for the first estimate of the normal. They grow with the square root of the step.


class _HopSkipJumpState(State):
    found: Tensor  # Whether a starting point is known.
    record: Tensor  # The distance at the last check for progress.
    low: Tensor  # The bisection's bounds, as shares of the way from the origin to the point.
    high: Tensor


@dataclass(frozen=True)
class HopSkipJump(Attack):
    """HopSkipJump (Chen et al., 2020), on labels alone. L2. No image costs more than `queries`.

    It starts from the caller's `start`, another image of the batch or noise, whichever first meets the goal; an image
    with no such start fails. With `give_up`, an image stops once its distance no longer falls.

        kf.attack(model, x, y, kf.L2(), HopSkipJump(queries=2000))
    """

    queries: int = 5000
    give_up: bool = True

    norms = ("l2",)
    minimal = True
    access = Access.LABELS

    def run(self, search: Search) -> None:
        state = search.begin(_HopSkipJumpState)
        if not self._find_start(search, state):
            return
        state.record = search.full(math.inf)
        for step in range(1, self.queries):
            if not self._bisect(search, state):
                return
            if self.give_up and step % 8 == 0:
                settled, state.record = search.nearest > 0.99 * state.record, search.nearest
                if not search.retire(settled):
                    return
            left = (self.queries - int(search.active(search.queries).max())) // search.repeats
            probes = max(_FIRST_PROBES // 3, min(int(_FIRST_PROBES * math.sqrt(step)), left - _HALVINGS - _BISECTIONS))
            if not search.afford(self.queries, probes + _HALVINGS + _BISECTIONS):
                return
            turn = self._normal(search, state.point, probes, step)
            length = l2_size(state.point - search.origin) / math.sqrt(step)
            direction, waiting = unit(feasible(turn, state.point)), search.full(1).bool()
            for halving in range(_HALVINGS):
                moved = (state.point + per_image(length / 2**halving, direction) * direction).clamp(0, 1)
                fooled = search.query(moved, where=waiting).fooled
                state.point, waiting = torch.where(per_image(fooled, moved), moved, state.point), waiting & ~fooled
                if not waiting.any():
                    break

    def _find_start(self, search: Search, state: _HopSkipJumpState) -> bool:
        state.point, state.found = search.origin, search.full(0).bool()
        others, labels = search.origin, search.goal.labels
        for attempt in range(_START_TRIES):
            if not search.afford(self.queries) or state.found.all():
                break
            start = search.start
            if start is not None and attempt < 4:
                # A transferred example that falls short often succeeds farther along the same line.
                points = search.origin.lerp(start, 2.0**attempt).clamp(0, 1)
            elif attempt % 4 != 3 and len(others) > 1:
                picked = search.randint(len(others), len(search))
                points = others[picked]
                if attempt >= _IMAGE_TRIES:
                    # The batch may hold no image of a useful class. Corners are the noise that strays farthest.
                    useful = per_image(search.goal.met(labels[picked]), points)
                    points = points.where(useful, search.rand(*points.shape).round())
            else:
                points = search.rand(*search.origin.shape)
            fooled = search.query(points, where=~state.found).fooled
            state.point, state.found = torch.where(per_image(fooled, points), points, state.point), state.found | fooled
        return search.retire(~state.found)

    def _bisect(self, search: Search, state: _HopSkipJumpState) -> bool:
        """Move each point towards its origin, up to the boundary. Return whether any image is still active."""
        state.low, state.high = search.full(0), search.full(1)
        for _ in range(_BISECTIONS):
            if not search.afford(self.queries):
                return False
            middle = (state.low + state.high) / 2
            fooled = search.query(search.origin.lerp(state.point, per_image(middle, state.point))).fooled
            state.low, state.high = torch.where(fooled, state.low, middle), torch.where(fooled, middle, state.high)
        state.point = search.origin.lerp(state.point, per_image(state.high, state.point))
        return search.retire()

    @staticmethod
    def _normal(search: Search, points: Tensor, probes: int, step: int) -> Tensor:
        """Estimate the part of the normal that is orthogonal to the change, from queries in random directions."""
        count, channels, height, width = points.shape
        reach = 0.1 * l2_size(points - search.origin)
        if search.eight_bit:
            reach = reach.clamp_min(math.sqrt(points[0].numel()) / 255)
        # Smooth directions find most of a normal with fewer probes; every third step looks for the fine detail.
        coarse = [side if step % 3 == 0 else min(32, math.ceil(side / 2)) for side in (height, width)]
        signed, total, votes = torch.zeros_like(points), torch.zeros_like(points), search.full(0)
        asked, outward = 0, unit(points - search.origin)[:, None]
        while asked < probes:
            fan = search.fan(probes - asked)
            noise = unit(F.interpolate(search.randn(count * fan, channels, *coarse), (height, width), mode="bilinear"))
            noise = noise.view(count, fan, channels, height, width)
            # Probe only sideways. Otherwise smooth probes would pull the change away from a normal that is rough.
            noise -= (noise * outward).sum((2, 3, 4), keepdim=True) * outward
            tried = (points[:, None] + per_image(reach, noise) * noise).clamp_(0, 1)
            side = search.query(tried, offer=False).fooled * 2.0 - 1
            moves = tried - points[:, None]
            signed += (side[..., None, None, None] * moves).sum(1)
            total += moves.sum(1)
            votes += side.sum(1)
            asked += fan
        baseline = (votes / probes).where(votes.abs() < probes, 0)
        return signed - per_image(baseline, total) * total
