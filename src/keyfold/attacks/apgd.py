"""PGD that sets its own step size."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from keyfold.attacks.base import GradientSteps
from keyfold.attacks.giving_up import Patience, Progress
from keyfold.core.losses import Goal, LossName, aimed_loss
from keyfold.core.search import Search, TargetedState
from keyfold.support.images import per_image

_INERTIA, _RISING_SHARE = 0.25, 0.75  # The paper's 1 − alpha and rho.
_PATIENCE = Patience(window=4, reserve=0.3)


class _APGDState(Progress, TargetedState):
    previous: Tensor
    step_size: Tensor
    loss: Tensor
    best_point: Tensor
    best_loss: Tensor
    best_gradient: Tensor
    rises: Tensor  # Steps since the last checkpoint that raised the loss.
    checked_loss: Tensor  # The best loss at the last checkpoint.
    halved: Tensor  # Whether the last checkpoint halved the step size.


@dataclass(frozen=True)
class APGD(GradientSteps):
    """Auto-PGD (Croce and Hein, 2020). L∞, L2, and L1 with the exact projection of their 2021 paper.

    With `loss="ce"` it climbs cross-entropy. With `"dlr"` or `"margin"` it aims in turn at each of the `candidates`
    likeliest wrong classes, as AutoAttack's targeted APGD does. With `give_up`, a run stops once it is out of reach.

        kf.attack(model, x, y, kf.Linf(8 / 255), APGD(loss="dlr"))
    """

    steps: int = 100
    restarts: int = 1
    loss: LossName = "ce"
    candidates: int = 9
    give_up: bool = True

    def run(self, search: Search) -> None:
        targets = None if self.loss == "ce" else search.targets(self.candidates)
        for restart in range(self.restarts):
            for state in search.in_turn(_APGDState, targets) if targets else [search.begin(_APGDState)]:
                if not len(search):
                    return
                start = search.threat.sample(search.origin, search.generator)
                if restart == 0 and (warm := search.start) is not None:
                    start = torch.where(per_image(state.turn == 0, warm), warm, start) if targets else warm
                state.point = state.previous = state.best_point = search.threat.project(search.origin, start)
                self._climb(search, state)

    def _climb(self, search: Search, state: _APGDState) -> None:
        threat, checkpoints, patience = search.threat, self._checkpoints(), _PATIENCE if self.give_up else None
        loss = aimed_loss(self.loss, search.goal)
        state.step_size, state.rises = search.full(2 * threat.radius), search.full(0)
        state.loss = state.best_loss = state.checked_loss = search.full(-math.inf)
        state.best_gradient, state.halved = torch.zeros_like(state.point), search.full(0).bool()
        for step in range(self.steps + 1):
            aim = Goal(search.goal.labels, search.goal.targets if self.loss == "ce" else state.target)
            seen = search.gradient(state.point, loss, aim)
            margin = seen.margin if self.loss == "ce" else -seen.loss
            hopeless = patience.exhausted(search, state, margin, step, self.steps, seen.gradient) if patience else None
            gradient, higher = seen.gradient, per_image(seen.loss > state.best_loss, state.point)
            state.rises, state.loss = state.rises + (seen.loss > state.loss), seen.loss
            state.best_loss = torch.fmax(state.best_loss, seen.loss)
            state.best_point = torch.where(higher, state.point, state.best_point)
            state.best_gradient = torch.where(higher, gradient, state.best_gradient)
            if step in checkpoints:
                oscillating = state.rises <= _RISING_SHARE * checkpoints[step]
                state.halved = oscillating | (~state.halved & (state.best_loss <= state.checked_loss))
                state.checked_loss, state.rises = state.best_loss, search.full(0)
                state.step_size = torch.where(state.halved, state.step_size / 2, state.step_size)
                back = per_image(state.halved, gradient)
                state.point = torch.where(back, state.best_point, state.point)
                gradient = torch.where(back, state.best_gradient, gradient)
            moved = state.point + per_image(state.step_size, gradient) * threat.ascent(gradient, state.point)
            moved = threat.project(search.origin, moved)
            if step:
                moved = threat.project(search.origin, moved.lerp(2 * state.point - state.previous, _INERTIA))
            state.previous, state.point = state.point, moved
            if not search.retire(hopeless):
                return

    def _checkpoints(self) -> dict[int, int]:
        """Map each step at which the step size may halve to the steps since the last one, on the paper's schedule."""
        checkpoints, step, share = {}, 0, 0.22
        while step < self.steps:
            gap = max(1, int(share * self.steps))
            step += gap
            checkpoints[step] = gap
            share = max(share - 0.03, 0.06)
        return checkpoints
