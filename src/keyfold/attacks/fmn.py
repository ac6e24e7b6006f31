"""Walks along the boundary while the ball around the image shrinks."""

import math
from dataclasses import dataclass

import torch

from keyfold.attacks.base import Attack
from keyfold.core.images import per_image
from keyfold.core.losses import margin
from keyfold.core.search import Search
from keyfold.core.threats import TINY, feasible, l2_size, unit


@dataclass(frozen=True)
class FMN(Attack):
    """The fast minimum-norm attack (Pintor et al., 2021). L∞, L2 and L0.

    `step_size` is the first step, as a share of the change so far, so one value suits every image size and model.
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
        sparse, widest = threat.norm == "l0", threat.widest(search.origin.shape[1:])
        rows.point = search.origin if search.start is None else search.start
        rows.radius, rows.phase = threat.size(rows.point - search.origin), search.full(0)
        rows.idle = search.full(0)
        for _ in range(self.steps):
            before = search.nearest
            probe = search.gradient(rows.point, margin)
            nearest, gradient = search.nearest, feasible(probe.gradient, rows.point)
            cooling = (1 + torch.cos(math.pi * rows.phase)) / 2
            rate = 0.001 + (0.2 if sparse else 0.05) * cooling

            to_boundary = probe.margin.abs() / threat.slope(gradient).clamp_min(TINY)
            guess = threat.size(rows.point - search.origin) + to_boundary
            wider = torch.where(
                nearest.isfinite(), rows.radius * (1 + rate), torch.fmax(guess, rows.radius) * (1 + rate)
            )
            narrower = torch.minimum(rows.radius * (1 - rate), nearest)
            if sparse:
                wider = torch.where(nearest.isfinite(), torch.minimum(wider.ceil(), nearest - 1), wider.ceil())
                narrower = narrower.ceil() - 1
            rows.radius = torch.where(probe.fooled, narrower, wider).clamp(float(sparse), widest)

            size = self.step_size * (0.01 + cooling)
            if sparse:
                step = per_image(0.3 + 3 * size, gradient) * threat.steepest(gradient, rows.point)
            elif threat.norm == "l2":
                step = per_image(torch.fmax(size * rows.radius, to_boundary * ~nearest.isfinite() * 1.05), gradient)
                step = step * unit(gradient)
            else:
                step = per_image(size * rows.radius * l2_size(gradient.sign()), gradient) * unit(gradient)
            rows.point = threat.project(search.origin, rows.point + step, rows.radius)

            rows.idle = torch.where(nearest.isfinite() & (nearest > before * 0.99), rows.idle + 1, 0)
            hurry = (rows.idle > self.steps / 25) & (self.give_up and not sparse)
            rows.phase = rows.phase + torch.where(hurry, 3, 1) / self.steps
            if not search.retire((rows.phase >= 1) | (nearest <= float(sparse))):
                return
