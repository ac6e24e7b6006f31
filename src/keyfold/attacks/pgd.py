"""Projected gradient ascent in any norm, and its two classic presets."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import Tensor

from keyfold.attacks.base import Attack
from keyfold.attacks.giving_up import Patience
from keyfold.core.losses import LOSSES, LossName
from keyfold.core.search import Search
from keyfold.support.images import per_image
from keyfold.threats import L0, TINY

_PATIENCE = Patience(window=2, reserve=0.15)
_SPARSE_MOMENTUM = 0.9


@dataclass(frozen=True)
class PGD(Attack):
    """Projected gradient descent (Madry et al., 2018), with optional momentum (Dong et al., 2018). L∞, L2 and L0.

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

    norms = ("linf", "l2", "l0")

    def run(self, search: Search) -> None:
        threat, loss = search.threat, LOSSES[self.loss]
        give_up = self.give_up and threat.norm != "l0"
        for restart in range(self.restarts):
            rows = search.begin()
            if not len(search):
                return
            if restart == 0 and search.start is not None:
                rows.point = threat.project(search.origin, search.start)
            elif self.random_start or restart:
                rows.point = threat.sample(search.origin, search.generator)
            else:
                rows.point = search.origin
            rows.velocity = torch.zeros_like(rows.point)
            for step in range(self.steps):
                # In training, a single step's result is the step, so its starting point is no candidate.
                probe = search.gradient(rows.point, loss, offer=self.steps > 1 or search.stop_early)
                hopeless = None
                if give_up:
                    margin = probe.margin if self.loss == "ce" else -probe.loss
                    hopeless = _PATIENCE.exhausted(search, rows, margin, step, self.steps, probe.gradient)
                rows.point = self._moved(search, rows, probe.gradient, step)
                if not search.retire(hopeless):
                    break
            else:
                if restart + 1 < self.restarts or (restart and not search.stop_early):
                    search.query(rows.point)
                else:
                    search.conclude(rows.point)

    def _moved(self, search: Search, rows: SimpleNamespace, direction: Tensor, step: int) -> Tensor:
        threat, cooling = search.threat, (1 + math.cos(math.pi * step / self.steps)) / 2
        jumps = threat.norm == "l0" and self.step_size is None
        if momentum := self.momentum or (_SPARSE_MOMENTUM if jumps else 0):
            scale = per_image(direction.abs().mean((1, 2, 3)).clamp_min(TINY), direction)
            direction = rows.velocity = momentum * rows.velocity + direction / scale
        if jumps and isinstance(threat, L0):
            return threat.best_corner(search.origin, direction, rows.point, cooling)
        size = self.step_size
        if size is None:
            size = threat.radius * (0.5 if threat.norm == "linf" else 1) * max(cooling, 2 / self.steps**2)
        return threat.project(search.origin, rows.point.add(threat.steepest(direction, rows.point), alpha=size))


@dataclass(frozen=True)
class IFGSM(Attack):
    """The iterative fast gradient method (Kurakin et al., 2017): equal steps from the clean image. L∞ and L2.

    `step_size` is in the threat's units; by default the steps add up to 1.25 times the budget.
    """

    steps: int = 10
    step_size: float | None = None

    norms = ("linf", "l2")
    starts_clean = True

    def run(self, search: Search) -> None:
        size = 1.25 * search.threat.radius / self.steps if self.step_size is None else self.step_size
        PGD(self.steps, size, random_start=False, give_up=False).run(search)


@dataclass(frozen=True)
class FGSM(Attack):
    """The fast gradient method (Goodfellow et al., 2015): one step of the whole budget. L∞ and L2."""

    norms = ("linf", "l2")
    starts_clean = True

    def run(self, search: Search) -> None:
        IFGSM(1, search.threat.radius).run(search)
