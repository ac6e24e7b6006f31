"""Walks along the boundary while the ball around the image shrinks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from keyfold.attacks.base import Attack
from keyfold.core.losses import log_odds, margin
from keyfold.core.search import GradientPass, Search
from keyfold.support.images import per_image
from keyfold.threats import L0, TINY, feasible, l2_size, unit

_MOMENTUM = {"linf": 0.4, "l2": 0.2, "l0": 0.9}
_OPENING = 0.16
_HURRY = 4


@dataclass(frozen=True)
class FMN(Attack):
    """The fast minimum-norm attack (Pintor et al., 2021). L∞, L2 and L0.

    `step_size` is the first step, as a share of the change so far, so one value suits every image size and model.
    L0 takes no steps: it sets the pixels that the recent gradients favour to 0 or 1.
    With `give_up`, an image that has stopped improving goes through the rest of the schedule faster.

        kf.attack(model, x, y, kf.L2(), FMN())
    """

    steps: int = 100
    step_size: float = 1.0
    give_up: bool = True

    norms = ("linf", "l2", "l0")
    minimal = True

    def run(self, search: Search) -> None:
        threat, rows = search.threat, search.begin()
        sparse = threat.norm == "l0"
        rows.point = search.origin if search.start is None else search.start
        rows.radius, rows.heading = threat.size(rows.point - search.origin), torch.zeros_like(rows.point)
        rows.phase, rows.idle = search.full(0), search.full(0)
        for step in range(self.steps):
            before = search.nearest
            # Cross-entropy draws on every wrong class, so it finds the nearest boundary more often than the margin.
            probe = search.gradient(rows.point, log_odds if step < _OPENING * self.steps else margin)
            nearest, gradient = search.nearest, feasible(probe.gradient, rows.point)
            cooling = (1 + torch.cos(math.pi * rows.phase)) / 2
            size = threat.size(rows.point - search.origin)
            rows.radius = self._radius(search, rows.radius, size, probe, threat.slope(gradient), cooling)
            rows.heading = rows.heading.lerp(unit(probe.gradient if sparse else gradient), 1 - _MOMENTUM[threat.norm])

            if isinstance(threat, L0):
                rows.point = threat.best_corner(search.origin, rows.heading, rows.point, cooling, rows.radius)
            else:
                length = self.step_size * (0.01 + cooling) * rows.radius
                if threat.norm == "l2":
                    length = torch.fmax(length, 1.05 * (rows.radius - size) * ~nearest.isfinite())
                else:
                    length = 2 * length * l2_size(gradient.sign())
                moved = rows.point + per_image(length, gradient) * unit(rows.heading)
                rows.point = threat.project(search.origin, moved, rows.radius)

            rows.idle = torch.where(nearest.isfinite() & (nearest > before * 0.98), rows.idle + 1, 0)
            hurry = (rows.idle > self.steps / 40) & self.give_up
            rows.phase = rows.phase + torch.where(hurry, _HURRY, 1) / self.steps
            if not search.retire((rows.phase >= 1) | (nearest <= float(sparse))):
                return

    @staticmethod
    def _radius(
        search: Search, radius: Tensor, size: Tensor, probe: GradientPass, slope: Tensor, cooling: Tensor
    ) -> Tensor:
        """Shrink the ball after a success and widen it after a failure, faster when the boundary is far away."""
        nearest, sparse = search.nearest, search.threat.norm == "l0"
        rate = 0.001 + (0.2 if sparse else 0.08) * cooling
        to_boundary = probe.margin.abs() / slope.clamp_min(TINY)
        wider = torch.where(nearest.isfinite(), radius, torch.fmax(size + to_boundary, radius)) * (1 + rate)
        narrower = torch.minimum(radius * (1 - rate), nearest).fmin((size - to_boundary / 2).clamp_min(0.6 * size))
        if sparse:
            wider, narrower = torch.minimum(wider.ceil(), nearest - 1), narrower.ceil() - 1
        widest = search.threat.widest(search.origin.shape[1:])
        return torch.where(probe.fooled, narrower, wider).clamp(float(sparse), widest)
