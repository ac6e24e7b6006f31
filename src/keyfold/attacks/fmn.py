"""Walks along the boundary while the ball around the image shrinks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from keyfold.attacks.base import Attack
from keyfold.core.losses import log_odds, margin
from keyfold.core.search import GradientPass, Search, State
from keyfold.support.images import per_image
from keyfold.threats.norm import TINY, feasible, unit

_OPENING = 0.16  # The share of the steps that use cross-entropy, before the margin loss takes over.
_HURRY = 4  # How many times as fast an image that has stopped improving goes through the schedule.


class _FMNState(State):
    radius: Tensor
    heading: Tensor  # The running mean of the gradient's direction.
    phase: Tensor  # The share of the schedule that is done.
    idle: Tensor  # Steps since the distance last fell.


@dataclass(frozen=True)
class FMN(Attack):
    """The fast minimum-norm attack (Pintor et al., 2021). L∞, L2, L1 and L0.

    `step_size` is the first step, as a share of the change so far, so one value suits every image size and model.
    L0 takes no steps: it sets the pixels that the recent gradients favour to 0 or 1.
    With `give_up`, an image that has stopped improving goes through the rest of the schedule faster.

        kf.attack(model, x, y, kf.L2(), FMN())
    """

    steps: int = 100
    step_size: float = 1.0
    give_up: bool = True

    norms = ("linf", "l2", "l1", "l0")
    minimal = True

    def run(self, search: Search) -> None:
        threat, state = search.norm, search.begin(_FMNState)
        sparse = threat.sparse
        state.point = search.origin if search.start is None else search.start
        state.radius, state.heading = threat.size(state.point - search.origin), torch.zeros_like(state.point)
        state.phase, state.idle = search.full(0), search.full(0)
        for step in range(self.steps):
            before = search.nearest
            # Cross-entropy draws on every wrong class, so it finds the nearest boundary more often than the margin.
            seen = search.gradient(state.point, log_odds if step < _OPENING * self.steps else margin)
            nearest, gradient = search.nearest, feasible(seen.gradient, state.point)
            decay = (1 + torch.cos(math.pi * state.phase)) / 2
            size = threat.size(state.point - search.origin)
            state.radius = self._radius(search, state.radius, size, seen, threat.dual(gradient), decay)
            direction = unit(seen.gradient if sparse else gradient)
            state.heading = state.heading.lerp(direction, 1 - threat.boundary_momentum)

            if sparse:
                state.point = threat.step(search.origin, state.point, state.heading, decay, state.radius)
            else:
                shortfall = 1.05 * (state.radius - size) * ~nearest.isfinite()
                length = threat.euclidean_step(self.step_size * (0.01 + decay) * state.radius, gradient, shortfall)
                moved = state.point + per_image(length, gradient) * unit(state.heading)
                state.point = threat.project(search.origin, moved, state.radius)

            state.idle = torch.where(nearest.isfinite() & (nearest > before * 0.98), state.idle + 1, 0)
            hurry = (state.idle > self.steps / 40) & self.give_up
            state.phase = state.phase + torch.where(hurry, _HURRY, 1) / self.steps
            if not search.retire((state.phase >= 1) | (nearest <= float(sparse))):
                return

    @staticmethod
    def _radius(
        search: Search, radius: Tensor, size: Tensor, seen: GradientPass, slope: Tensor, decay: Tensor
    ) -> Tensor:
        """Shrink the ball after a success and widen it after a failure, faster when the boundary is far away."""
        nearest, sparse = search.nearest, search.norm.sparse
        rate = 0.001 + (0.2 if sparse else 0.08) * decay
        to_boundary = seen.margin.abs() / slope.clamp_min(TINY)
        wider = torch.where(nearest.isfinite(), radius, torch.fmax(size + to_boundary, radius)) * (1 + rate)
        narrower = torch.minimum(radius * (1 - rate), nearest).fmin((size - to_boundary / 2).clamp_min(0.6 * size))
        if sparse:
            wider, narrower = torch.minimum(wider.ceil(), nearest - 1), narrower.ceil() - 1
        widest = search.norm.widest(search.origin.shape[1:])
        return torch.where(seen.fooled, narrower, wider).clamp(float(sparse), widest)
