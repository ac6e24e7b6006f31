"""PGD on a loss that starts blurred, within a budget that starts wide."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from keyfold.attacks.base import Attack
from keyfold.core.losses import log_odds
from keyfold.core.search import Search, State
from keyfold.threats.norm import feasible, unit

_ANNEALING = 0.7  # The share of the steps over which the noise and the extra budget fall to 0.
_MOMENTUM = 0.75  # It averages the noise over steps, so one pass a step is enough.


class _AnnealedState(State):
    heading: Tensor


@dataclass(frozen=True)
class AnnealedPGD(Attack):
    """Graduated optimisation (Hazan et al., 2016), with the shrinking budget of Croce and Hein (2021). L2 and L1.

    Gradients are first taken under Gaussian `noise`, with `widening` times the budget. That shows what lies beyond the
    plateaus which training in L∞ leaves around each image. `step_size` is the first step, as a share of the budget.

        kf.attack(model, x, y, kf.L1(12), AnnealedPGD())
    """

    steps: int = 40
    noise: float = 0.2
    widening: float = 1.75
    step_size: float = 0.4

    norms = ("l2", "l1")

    def run(self, search: Search) -> None:
        threat, state = search.norm, search.begin(_AnnealedState)
        state.point = search.origin if search.start is None else search.start
        if search.start is not None:
            search.query(threat.project(search.origin, search.start))
        state.heading, blurred = torch.zeros_like(state.point), math.ceil(_ANNEALING * self.steps)
        for step in range(self.steps):
            if step < blurred:
                noisy = search.randn(*state.point.shape).mul_(self.noise * (1 - step / blurred)).add_(state.point)
                gradient = search.differentiate(noisy.clamp_(0, 1), log_odds).gradient
            else:
                gradient = search.gradient(state.point, log_odds).gradient
            state.heading = state.heading.lerp(unit(feasible(gradient, state.point)), 1 - _MOMENTUM)
            decay = self.step_size * (0.05 + (1 + math.cos(math.pi * step / self.steps)) / 2)
            radius = threat.radius * (1 + (self.widening - 1) * max(0, 1 - (step + 1) / blurred))
            state.point = threat.step(search.origin, state.point, state.heading, decay, radius)
            if not search.retire():
                return
        search.conclude(state.point)
