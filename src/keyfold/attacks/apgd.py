"""PGD that sets its own step size."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from keyfold.attacks.base import Attack
from keyfold.attacks.giving_up import Patience
from keyfold.core.losses import LOSSES, Goal, LossName, lead
from keyfold.core.search import Search
from keyfold.support.images import per_image

_INERTIA = 0.25
_RISING_SHARE = 0.75
_PATIENCE = Patience(window=4, reserve=0.3)


@dataclass(frozen=True)
class APGD(Attack):
    """Auto-PGD (Croce and Hein, 2020). L∞ and L2.

    With `loss="ce"` it climbs cross-entropy. With `"dlr"` or `"margin"` it aims in turn at each of the `candidates`
    likeliest wrong classes, as AutoAttack's targeted APGD does. With `give_up`, a run stops once it is out of reach.

        kf.attack(model, x, y, kf.Linf(8 / 255), APGD(loss="dlr"))
    """

    steps: int = 100
    restarts: int = 1
    loss: LossName = "ce"
    candidates: int = 9
    give_up: bool = True

    norms = ("linf", "l2")

    def run(self, search: Search) -> None:
        targets = None if self.loss == "ce" else search.targets(self.candidates)
        for restart in range(self.restarts):
            for rows in search.in_turn(targets) if targets else [search.begin()]:
                if not len(search):
                    return
                start = search.threat.sample(search.origin, search.generator)
                if restart == 0 and (warm := search.start) is not None:
                    start = torch.where(per_image(rows.turn == 0, warm), warm, start) if targets else warm
                rows.point = rows.previous = rows.top_point = search.threat.project(search.origin, start)
                self._climb(search, rows)

    def _climb(self, search: Search, rows: SimpleNamespace) -> None:
        threat, checkpoints = search.threat, self._checkpoints()
        detour = hasattr(rows, "aim") and search.goal.targets is None
        loss = lead if detour and self.loss == "margin" else LOSSES[self.loss]
        rows.size, rows.rises = search.full(2 * threat.radius), search.full(0)
        rows.loss = rows.top_loss = rows.checked_loss = search.full(-math.inf)
        rows.top_gradient, rows.halved = torch.zeros_like(rows.point), search.full(0).bool()
        for step in range(self.steps + 1):
            aim = Goal(search.goal.labels, getattr(rows, "aim", search.goal.targets))
            probe = search.gradient(rows.point, loss, aim)
            hopeless = None
            if self.give_up:
                margin = probe.margin if self.loss == "ce" else -probe.loss
                hopeless = _PATIENCE.exhausted(search, rows, margin, step, self.steps, probe.gradient)
            gradient, higher = probe.gradient, per_image(probe.loss > rows.top_loss, rows.point)
            rows.rises, rows.loss = rows.rises + (probe.loss > rows.loss), probe.loss
            rows.top_loss = torch.fmax(rows.top_loss, probe.loss)
            rows.top_point = torch.where(higher, rows.point, rows.top_point)
            rows.top_gradient = torch.where(higher, gradient, rows.top_gradient)
            if step in checkpoints:
                oscillating = rows.rises <= _RISING_SHARE * checkpoints[step]
                rows.halved = oscillating | (~rows.halved & (rows.top_loss <= rows.checked_loss))
                rows.checked_loss, rows.rises = rows.top_loss, search.full(0)
                rows.size = torch.where(rows.halved, rows.size / 2, rows.size)
                back = per_image(rows.halved, gradient)
                rows.point = torch.where(back, rows.top_point, rows.point)
                gradient = torch.where(back, rows.top_gradient, gradient)
            moved = rows.point + per_image(rows.size, gradient) * threat.steepest(gradient, rows.point)
            moved = threat.project(search.origin, moved)
            if step:
                moved = threat.project(search.origin, moved.lerp(2 * rows.point - rows.previous, _INERTIA))
            rows.previous, rows.point = rows.point, moved
            if not search.retire(hopeless):
                return

    def _checkpoints(self) -> dict[int, int]:
        """Map each step at which the step size may halve to the number of steps since the last such."""
        checkpoints, step, share = {}, 0, 0.22
        while step < self.steps:
            gap = max(1, int(share * self.steps))
            step += gap
            checkpoints[step] = gap
            share = max(share - 0.03, 0.06)
        return checkpoints
