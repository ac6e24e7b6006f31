"""Jumps onto the linearised boundary, leaning towards the original image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from keyfold.attacks.base import Attack
from keyfold.core.losses import Goal, lead, margin
from keyfold.core.search import Search, TargetedState
from keyfold.support.images import per_image
from keyfold.threats import Norm
from keyfold.threats.norm import TINY

_LEAN = 0.1  # The paper's alpha_max: the most weight that the step from the original image gets.
_OVERSHOOT = 1.05  # The paper's eta: each step goes this many times as far as the linearised boundary.
_BACK = 0.9  # The paper's beta: after a success, the change shrinks to this share.
_NEWTON_STEPS = 8  # For each projection onto the linearised boundary within [0, 1].


@dataclass(frozen=True)
class FAB(Attack):
    """The fast adaptive boundary attack (Croce and Hein, 2020). L2 and L∞.

    It aims in turn at each of the `candidates` likeliest wrong classes. Its steps grow where the gradient is small,
    so it crosses plateaus on which other attacks stay put.

        kf.attack(model, x, y, kf.L2(), FAB())
    """

    steps: int = 100
    candidates: int = 3

    norms = ("l2", "linf")
    minimal = True

    def run(self, search: Search) -> None:
        threat, targets = search.norm, search.goal.targets
        for state in search.in_turn(TargetedState, search.targets(self.candidates)):
            state.point = search.origin
            for step in range(self.steps):
                goal = Goal(search.goal.labels, state.target)
                seen = search.gradient(state.point, lead if targets is None else margin, goal, offer=False)
                # The goal lies just past the boundary, and farther each time if the real decision has not yet changed.
                growth = torch.where(search.nearest.isfinite(), 1, 1.2 ** min(step, 50))
                gap = search.overshoot(seen.logits, growth) - seen.loss
                home_gap = gap + (seen.gradient * (state.point - search.origin)).flatten(1).sum(1)
                here = _onto_plane(threat, state.point, seen.gradient, gap)
                home = _onto_plane(threat, search.origin, seen.gradient, home_gap)
                lean = (threat.size(here) / (threat.size(here) + threat.size(home)).clamp_min(TINY)).clamp(max=_LEAN)
                moved = state.point.add(here, alpha=_OVERSHOOT)
                moved = moved.lerp(search.origin.add(home, alpha=_OVERSHOOT), per_image(lean, moved)).clamp_(0, 1)
                fooled = search.query(moved).fooled
                state.point = search.origin.lerp(moved, per_image(torch.where(fooled, _BACK, 1.0), moved))
                if not search.retire():
                    break


def _onto_plane(threat: Norm, points: Tensor, gradient: Tensor, gap: Tensor) -> Tensor:
    """Return the least change within [0, 1] that raises a linear function by `gap`, or else gets nearest to that."""
    scale = gradient.flatten(1).abs().amax(1).clamp_min(TINY)
    slopes = gradient.flatten(1) * (gap.sign() / scale)[:, None]
    wanted, pull = (gap.abs() / scale)[:, None], slopes.abs()
    room = torch.where(slopes > 0, 1 - points.flatten(1), points.flatten(1))
    pace = threat.direction(pull)
    # The rise is concave in the length of the move, so Newton's method approaches that length from below.
    length, change, rates = torch.zeros_like(wanted), torch.zeros_like(room), pull * pace
    for _ in range(_NEWTON_STEPS):
        rate = (rates * (change < room)).sum(1, keepdim=True)
        length = (length + (wanted - (pull * change).sum(1, keepdim=True)) / rate.clamp_min(TINY)).nan_to_num(0)
        change = room.minimum(length * pace)
    return (change * slopes.sign()).view_as(points)
