"""Steps to the nearest linearised boundary."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from keyfold.attacks.base import Attack
from keyfold.core.losses import Goal, Loss
from keyfold.core.search import Answer, Search, State
from keyfold.support.images import per_image
from keyfold.threats.norm import TINY, feasible

_CAUTIOUS = 3  # So many first steps are kept short.
_BACK_OFFS = 3  # The most queries that are spent on cutting back a step that went too far.


@dataclass(frozen=True)
class DeepFool(Attack):
    """DeepFool (Moosavi-Dezfooli et al., 2016): a small change in few steps. L2 and L∞, untargeted.

    Each step is stretched by the share `overshoot`, and the last is cut back if it goes farther than that. The first
    step weighs the `candidates` likeliest wrong classes, at one backward pass each, and later steps half as many.

        kf.attack(model, x, y, kf.L2(), DeepFool())
    """

    steps: int = 50
    overshoot: float = 0.02
    candidates: int = 4

    norms = ("l2", "linf")
    minimal = True
    targeted = False

    def run(self, search: Search) -> None:
        threat, state = search.norm, search.begin(State)
        state.point = search.origin
        for step in range(self.steps):
            count = -(-self.candidates // 2) if step else self.candidates
            seen = search.gradient(state.point, _leads(count), offer=False)
            gradients = feasible(seen.gradient, state.point[:, None])
            # Counting values that are stuck at 0 or 1 overstates the slope. The shorter steps follow a curved boundary.
            slopes = threat.dual((seen.gradient if step < _CAUTIOUS else gradients).flatten(0, 1)).view(len(search), -1)
            # The overshoot grows with each step, so that an image stuck just short of the boundary gets across.
            gaps = seen.loss.abs() + search.overshoot(seen.logits, 1.3**step)[:, None]
            distance, nearest = torch.where(slopes > TINY, gaps / slopes, math.inf).min(1)
            gradient = gradients[torch.arange(len(search), device=nearest.device), nearest]
            if step < _CAUTIOUS:
                whole = seen.gradient[torch.arange(len(search), device=nearest.device), nearest]
                distance = distance * threat.size(threat.direction(gradient)) / threat.size(threat.direction(whole))
            length = per_image(distance.nan_to_num(0, 0), gradient) * (1 + self.overshoot)
            before = state.point
            state.point = (before + length * threat.steepest(gradient, before)).clamp(0, 1)
            answer = search.query(state.point)
            self._back_off(search, before, seen.margin, state.point, answer)
            if not search.retire(answer.fooled | ~distance.isfinite()):
                return

    def _back_off(self, search: Search, before: Tensor, margin: Tensor, after: Tensor, answer: Answer) -> None:
        """Where a step went well past the boundary, look back along it for the crossing, by false position."""
        low, high, high_margin = search.full(0), search.full(1), answer.margin
        whole = search.norm.size(after - search.origin) / search.norm.size(after - before).clamp_min(TINY)
        for _ in range(_BACK_OFFS):
            share = low.lerp(high, (margin / (margin - high_margin)).nan_to_num(1).clamp(0, 1))
            share = share * (1 + self.overshoot)
            worthwhile = answer.fooled & (high - share > 0.01 * whole)
            if not worthwhile.any():
                return
            fooled, found = search.query(before.lerp(after, per_image(share, after)), where=worthwhile)
            short = worthwhile & ~fooled
            low, margin = torch.where(short, share, low), torch.where(short, found, margin)
            high, high_margin = torch.where(fooled, share, high), torch.where(fooled, found, high_margin)


@cache  # A GPU replays a pass only for the same loss.
def _leads(count: int) -> Loss:
    def leads(logits: Tensor, goal: Goal) -> Tensor:
        return logits.gather(1, goal.top_targets(logits.detach(), count)) - logits.gather(1, goal.labels[:, None])

    return leads
