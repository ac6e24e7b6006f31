"""Gradient descent on a smooth count of the changed pixels."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from keyfold.attacks.base import Attack
from keyfold.core.losses import margin
from keyfold.core.search import Search, State
from keyfold.support.images import per_image
from keyfold.threats.norm import TINY

_SIGMA, _FIRST_THRESHOLD = 1e-3, 0.3  # The paper's sigma and tau_0.
_THRESHOLD_TRAVEL = 10  # The paper's t times its steps: how far the threshold can move in a run, in steps.
_BETAS = (0.9, 0.999)  # Adam's.


class _SigmaZeroState(State):
    mean: Tensor
    square: Tensor
    threshold: Tensor


@dataclass(frozen=True)
class SigmaZero(Attack):
    """σ-zero (Cinà et al., 2025). L0.

    Changes below a threshold are dropped. It rises after a success and falls after a failure. A pixel counts once,
    however many of its colour channels change.

        kf.attack(model, x, y, kf.L0(), SigmaZero())
    """

    steps: int = 200

    norms = ("l0",)
    minimal = True

    def run(self, search: Search) -> None:
        state = search.begin(_SigmaZeroState)
        state.point = search.origin if search.start is None else search.start
        state.mean, state.square = torch.zeros_like(state.point), torch.zeros_like(state.point)
        state.threshold, pace = search.full(_FIRST_THRESHOLD), min(0.05, _THRESHOLD_TRAVEL / self.steps)
        for step in range(1, self.steps + 1):
            seen, change = search.gradient(state.point, margin), state.point - search.origin
            counting = 2 * _SIGMA * change / (change.square().sum(1, keepdim=True) + _SIGMA).square()
            ascent = seen.gradient * per_image(~seen.fooled, change) - counting / change[0, 0].numel()
            ascent /= per_image(ascent.flatten(1).abs().amax(1).clamp_min(TINY), ascent)
            state.mean.lerp_(ascent, 1 - _BETAS[0])
            state.square.lerp_(ascent.square(), 1 - _BETAS[1])
            size = 0.1 + 0.45 * (1 + math.cos(math.pi * (step - 1) / self.steps))
            spread = (state.square / (1 - _BETAS[1] ** step)).sqrt_().add_(1e-8)
            moved = state.point.addcdiv(state.mean, spread, value=size / (1 - _BETAS[0] ** step)).clamp_(0, 1)
            state.threshold = (state.threshold + torch.where(seen.fooled, 1, -1) * pace * size).clamp(0, 1)
            kept = (moved - search.origin).abs().mean(1, keepdim=True) >= per_image(state.threshold, moved)
            state.point = torch.where(kept, moved, search.origin)
            if not search.retire(search.nearest <= 1):
                return
