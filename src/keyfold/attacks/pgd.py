"""Projected gradient ascent in any norm, and its two classic presets."""

import math
from dataclasses import dataclass

import torch

from keyfold.attacks.base import Attack
from keyfold.attacks.giving_up import Patience
from keyfold.core.images import per_image
from keyfold.core.losses import LOSSES, LossName
from keyfold.core.search import Search
from keyfold.core.threats import TINY

_PATIENCE = Patience(window=2, reserve=0.15)


@dataclass(frozen=True)
class PGD(Attack):
    """Projected gradient descent (Madry et al., 2018), with optional momentum (Dong et al., 2018). L∞, L2 and L0.

    `step_size` is in the threat's units; by default it falls from half the budget towards 0. `momentum` is the share
    of the past direction that is kept. With `give_up`, an image stops once its margin is out of reach.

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
                direction, hopeless = probe.gradient, None
                if give_up:
                    margin = probe.margin if self.loss == "ce" else -probe.loss
                    hopeless = _PATIENCE.exhausted(search, rows, margin, step, self.steps, probe.gradient)
                if self.momentum:
                    scale = per_image(direction.abs().mean((1, 2, 3)).clamp_min(TINY), direction)
                    direction = rows.velocity = self.momentum * rows.velocity + direction / scale
                moved = rows.point.add(threat.steepest(direction, rows.point), alpha=self._size(search, step))
                rows.point = threat.project(search.origin, moved)
                if not search.retire(hopeless):
                    break
            else:
                if restart + 1 < self.restarts or (restart and not search.stop_early):
                    search.query(rows.point)
                else:
                    search.conclude(rows.point)

    def _size(self, search: Search, step: int) -> float:
        if self.step_size is not None:
            return self.step_size
        # An L0 step is in pixel values, and must be long enough for a new pixel to displace one that is held.
        first = {"linf": 0.5 * search.threat.radius, "l2": search.threat.radius, "l0": 3.0}[search.threat.norm]
        return max(first * (1 + math.cos(math.pi * step / self.steps)) / 2, 2 * first / self.steps**2)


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
