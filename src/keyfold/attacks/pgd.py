"""Projected gradient ascent in any norm, and its two classic presets."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from keyfold.attacks.base import Attack, GradientSteps
from keyfold.attacks.giving_up import Patience, Progress
from keyfold.core.losses import LOSSES, LossName
from keyfold.core.search import Search
from keyfold.support.images import per_image
from keyfold.threats.norm import TINY

_PATIENCE = Patience(window=2, reserve=0.15)


class _PGDState(Progress):
    velocity: Tensor


@dataclass(frozen=True)
class PGD(Attack):
    """Projected gradient descent (Madry et al., 2018), with optional momentum (Dong et al., 2018). Any threat.

    `step_size` is in the threat's units; by default it falls from about the budget towards 0, and in L0 each step
    sets the most promising pixels to 0 or 1. `momentum` is the share of the past direction that is kept.
    With `give_up`, an image stops once its margin is out of reach.

        kf.attack(model, x, y, kf.Linf(0.1), PGD(steps=40, step_size=0.01))
    """

    steps: int = 40
    step_size: float | None = None
    restarts: int = 1
    momentum: float = 0.0
    random_start: bool = True
    loss: LossName = "ce"
    give_up: bool = True

    def run(self, search: Search) -> None:
        threat, loss = search.threat, LOSSES[self.loss]
        give_up = self.give_up and not threat.sparse
        # When no image can finish and no runs are compared, the points on the way need no judging.
        only_the_last = not search.stop_early and (self.restarts == 1 or self.steps == 1)
        for restart in range(self.restarts):
            state = search.begin(_PGDState)
            if not len(search):
                return
            if restart == 0 and search.start is not None:
                state.point = threat.project(search.origin, search.start)
            elif self.random_start or restart:
                state.point = threat.sample(search.origin, search.generator)
            else:
                state.point = threat.identity(search.origin)
            state.velocity = torch.zeros_like(state.point)
            for step in range(self.steps):
                if only_the_last:
                    state.point = self._moved(search, state, search.differentiate(state.point, loss).gradient, step)
                    continue
                seen = search.gradient(state.point, loss)
                hopeless = None
                if give_up:
                    margin = seen.margin if self.loss == "ce" else -seen.loss
                    hopeless = _PATIENCE.exhausted(search, state, margin, step, self.steps, seen.gradient)
                state.point = self._moved(search, state, seen.gradient, step)
                if not search.retire(hopeless):
                    break
            else:
                if restart + 1 < self.restarts or (restart and not search.stop_early):
                    search.query(state.point)
                else:
                    search.conclude(state.point)

    def _moved(self, search: Search, state: _PGDState, direction: Tensor, step: int) -> Tensor:
        threat, point = search.threat, state.point
        if momentum := self.momentum or (threat.momentum if self.step_size is None else 0):
            scale = per_image(direction.abs().flatten(1).mean(1).clamp_min(TINY), direction)
            direction = state.velocity = momentum * state.velocity + direction / scale
        if self.step_size is None:
            decay = max((1 + math.cos(math.pi * step / self.steps)) / 2, 2 / self.steps**2)
            return threat.step(search.origin, point, direction, decay)
        along = threat.steepest if self.steps == 1 else threat.ascent
        return threat.project(search.origin, point.add(along(direction, point), alpha=self.step_size))


@dataclass(frozen=True)
class IFGSM(GradientSteps):
    """The iterative fast gradient method (Kurakin et al., 2017): equal steps from the clean image. L∞ and L2.

    `step_size` is in the threat's units; by default the steps add up to 1.25 times the budget.
    """

    steps: int = 10
    step_size: float | None = None

    starts_clean = True

    def run(self, search: Search) -> None:
        size = 1.25 * search.threat.radius / self.steps if self.step_size is None else self.step_size
        PGD(self.steps, size, random_start=False, give_up=False).run(search)


@dataclass(frozen=True)
class FGSM(GradientSteps):
    """The fast gradient method (Goodfellow et al., 2015): one step of the whole budget. L∞ and L2."""

    starts_clean = True

    def run(self, search: Search) -> None:
        IFGSM(1, search.threat.radius).run(search)
