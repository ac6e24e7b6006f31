"""Gradient steps on a patch, with a search over its places."""

import math
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from keyfold.attacks.base import Attack
from keyfold.core.losses import Goal, LossName, aimed_loss
from keyfold.core.search import Search, State
from keyfold.support.images import offsets_from, per_image
from keyfold.threats import Patch
from keyfold.threats.norm import TINY

_EXPLORED = 0.5  # The share of the places that are new. The others lie near the best so far.
_LAST_RUN = 5  # The best place gets this many times the steps at the end.


class _PatchState(State):
    corner: Tensor
    promise: Tensor  # For each place, the mean of what the gradients so far say that a patch would gain.
    fresh: Tensor  # For each place, the weight that is left after visits nearby.
    heading: Tensor  # The running mean of the gradient.
    best_point: Tensor
    best_corner: Tensor
    best_loss: Tensor
    best_gradient: Tensor
    target: Tensor


@dataclass(frozen=True)
class PatchPGD(Attack):
    """Takes `steps` of PGD at each of `places`: first where the gradients promise most, then around the best one.

    With `loss="ce"` it climbs cross-entropy. With another loss it aims in turn at each of the `candidates` likeliest
    wrong classes.

        kf.attack(model, x, y, kf.Patch(5), PatchPGD())
    """

    steps: int = 3
    places: int = 32
    loss: LossName = "ce"
    candidates: int = 3

    norms = ("patch",)

    def run(self, search: Search) -> None:
        for targets in [None] if self.loss == "ce" else search.targets(self.candidates):
            state = search.begin(_PatchState)
            if len(search):
                state.target = search.goal.labels if targets is None else search.active(targets)
                self._tour(search, state, cast(Patch, search.threat))

    def _tour(self, search: Search, state: _PatchState, patch: Patch) -> None:
        side, explored = patch.side(search.origin.shape), math.ceil(_EXPLORED * self.places)
        start = search.origin if search.start is None else patch.project(search.origin, search.start)
        state.point = state.best_point = start
        state.best_gradient, state.best_loss = torch.zeros_like(start), search.full(-math.inf)
        held = patch.window_sums((start - search.origin).abs().sum(1, keepdim=True))
        state.corner = state.best_corner = patch.best_corner(held)
        state.promise, state.fresh = torch.zeros_like(held), 1 + 0.1 * search.rand(*held.shape)
        if not self._climb(search, state, patch, 1, 0):
            return
        for visit in range(self.places):
            if visit < explored:
                state.corner = patch.best_corner((state.promise + TINY) * state.fresh)
                state.fresh = state.fresh * (1 - 0.9 * _overlap(state.fresh, state.corner, side).square())
                content = search.origin + state.best_gradient.sign()
            else:
                state.corner, content = self._nearby(search, state, side), state.best_point
                content = content + state.best_gradient.sign() * ~patch.covered(content, state.best_corner)
            state.point = torch.where(patch.covered(content, state.corner), content.clamp(0, 1), search.origin)
            if not self._climb(search, state, patch, self.steps, 1 if visit < explored else 0.6):
                return
        state.corner, state.point = state.best_corner, state.best_point
        self._climb(search, state, patch, _LAST_RUN * self.steps, 0.5)

    @staticmethod
    def _nearby(search: Search, state: _PatchState, side: int) -> Tensor:
        reach = max(1, side // 3)
        moved = state.best_corner + search.randint(2 * reach + 1, len(search), 2) - reach
        return moved.clamp_min(0).minimum(moved.new_tensor(state.fresh.shape[1:]) - 1)

    def _climb(self, search: Search, state: _PatchState, patch: Patch, steps: int, first_step: float) -> bool:
        """Take `steps` at `state.corner`, and tell whether any image remains."""
        loss = aimed_loss(self.loss, search.goal)
        state.heading = torch.zeros_like(state.point)
        for step in range(steps):
            aim = search.goal if self.loss == "ce" else Goal(search.goal.labels, state.target)
            seen = search.gradient(state.point, loss, aim)
            higher = seen.loss > state.best_loss
            state.best_loss = torch.fmax(state.best_loss, seen.loss)
            state.best_corner = torch.where(higher[:, None], state.corner, state.best_corner)
            state.best_point = torch.where(per_image(higher, state.point), state.point, state.best_point)
            state.best_gradient = torch.where(per_image(higher, state.point), seen.gradient, state.best_gradient)
            if not step:
                gains = patch.gains(search.origin, seen.gradient)
                state.promise = state.promise + gains / gains.amax((1, 2), keepdim=True).clamp_min(TINY)
            state.heading = state.heading.lerp(seen.gradient, 1 - patch.momentum)
            size = first_step * (1 + math.cos(math.pi * step / steps)) / 2
            moved = state.point.add(state.heading.sign(), alpha=size).clamp_(0, 1)
            state.point = torch.where(patch.covered(moved, state.corner), moved, search.origin)
            if not search.retire():
                return False
        return True


def _overlap(places: Tensor, corner: Tensor, side: int) -> Tensor:
    """Return, for each of N×H×W `places`, the share of its patch that the patch at `corner` also covers."""
    down, across = ((1 - gap.abs() / side).clamp_min(0) for gap in offsets_from(corner, places.shape[1:]))
    return (down * across)[:, 0]
