"""Minimises distance plus a constant times the margin, and searches for the constant."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from keyfold.attacks.base import Attack
from keyfold.core.losses import floored, margin
from keyfold.core.search import GradientPass, Search, State
from keyfold.support.images import per_image
from keyfold.threats.l0 import top_pixels
from keyfold.threats.norm import TINY, feasible, l2_size

_BETAS = (0.8, 0.99)  # Adam's.
_MOST_TIGHTENINGS = 10  # In L∞ and L0, the step budget allows for this many solves beyond `searches`.


class _CWState(State):
    constant: Tensor
    mean: Tensor  # Adam's first moment.
    square: Tensor  # Adam's second moment.
    clock: Tensor  # Steps in all.
    age: Tensor  # Steps with this constant or bound.
    solves: Tensor  # Constants or bounds tried.
    reach: Tensor  # L2: the distance that is expected, until one is found.
    low: Tensor  # L2: the largest constant that failed.
    high: Tensor  # L2: the smallest that succeeded.
    won: Tensor  # L2: whether this one has.
    record: Tensor  # L2: the best distance before this constant.
    objective: Tensor  # L2: its value at the last check for progress.
    bound: Tensor  # L∞: the paper's τ.
    shrink: Tensor  # L∞: the factor by which a success lowers it.
    free: Tensor  # L0: the pixels that may change.


@dataclass(frozen=True)
class CarliniWagner(Attack):
    """The attacks of Carlini and Wagner (2017). L2, L∞ and L0.

    Each of up to `searches` values of the constant gets up to `steps` steps of Adam, kept in [0, 1] by projection.
    An example must win by `confidence`, in logits. The first constant and the default `step_size` (in pixel values)
    come from each image's linearised distance. `abort_early` ends a solve, or the search, that has stopped improving.

        kf.attack(model, x, y, kf.L2(), CarliniWagner(steps=100, searches=5))
    """

    steps: int = 100
    searches: int = 5
    confidence: float = 0.0
    step_size: float | None = None
    abort_early: bool = True

    norms = ("l2", "linf", "l0")
    minimal = True

    def run(self, search: Search) -> None:
        search.confidence = self.confidence
        state = search.begin(_CWState)
        state.point = search.origin
        state.mean, state.square = torch.zeros_like(state.point), torch.zeros_like(state.point)
        state.clock, state.age, state.solves = search.full(0), search.full(0), search.full(0)
        first = search.gradient(state.point, margin, offer=False)
        gradient = feasible(first.gradient, state.point)
        gap = first.margin.abs() + 0.05 * floored(first.logits).std(1)
        solve = self._fix_pixels if search.norm.sparse else self._lower_bound if search.norm.is_box else self._penalise
        solve(search, state, gradient, gap)

    def _descend(self, state: _CWState, seen: GradientPass, penalty: Tensor, size: Tensor) -> None:
        """Take one Adam step on the penalty plus the constant times the hinged margin. `size` falls over a solve."""
        gradient = penalty - per_image(state.constant * ~seen.fooled, penalty) * seen.gradient
        state.clock, state.age = state.clock + 1, state.age + 1
        state.mean = state.mean.lerp(gradient, 1 - _BETAS[0])
        state.square = state.square.lerp(gradient.square(), 1 - _BETAS[1])
        decay = 0.02 + (1 + torch.cos(math.pi * (state.age / self.steps).clamp(max=1))) / 2
        unbiased = (1 - _BETAS[1] ** state.clock).sqrt() / (1 - _BETAS[0] ** state.clock)
        rate = (size if self.step_size is None else self.step_size) * decay * unbiased
        state.point = (state.point - per_image(rate, gradient) * state.mean / (state.square.sqrt() + TINY)).clamp(0, 1)

    def _penalise(self, search: Search, state: _CWState, gradient: Tensor, gap: Tensor) -> None:
        slope = l2_size(gradient).clamp_min(1e-12)
        pixels = math.sqrt(gradient[0].numel())
        state.reach = (gap / slope).clamp(max=pixels / 4)
        # On a linear model the least constant that crosses the boundary is 2·distance/slope.
        state.constant = 4 * state.reach / slope
        state.low, state.high = search.full(0), search.full(math.inf)
        state.record = state.objective = search.full(math.inf)
        state.won = search.full(0).bool()
        window = max(1, self.steps // 10)
        for step in range(1, self.searches * self.steps + 1):
            seen = search.gradient(state.point, margin)
            change, nearest = state.point - search.origin, search.nearest
            state.won = state.won | seen.fooled
            self._descend(state, seen, 2 * change, torch.where(nearest.isfinite(), nearest, state.reach) * 0.5 / pixels)
            over = state.age >= self.steps
            if self.abort_early and step % window == 0:
                objective = l2_size(change).square() + state.constant * seen.margin.clamp_min(0)
                over = over | (~state.won & (objective > 0.98 * state.objective))
                state.objective = torch.where(over, math.inf, objective)
            state.high = torch.where(over & state.won, state.constant, state.high)
            state.low = torch.where(over & ~state.won, state.constant, state.low)
            following = torch.where(state.high.isfinite(), (state.low + state.high) / 2, state.constant * 4)
            state.constant = torch.where(over, following, state.constant)
            state.reach = torch.where(over & ~state.won, (state.reach * 2).clamp(max=pixels / 4), state.reach)
            settled = over & nearest.isfinite() & (nearest > 0.98 * state.record) & self.abort_early
            state.record = torch.where(over, nearest, state.record)
            state.solves, state.age, state.won = state.solves + over, state.age * ~over, state.won & ~over
            if not search.retire(settled | (state.solves >= self.searches)):
                return

    def _lower_bound(self, search: Search, state: _CWState, gradient: Tensor, gap: Tensor) -> None:
        """Penalise what exceeds a bound τ. Lower τ after each success, and more finely after each failure."""
        state.bound = (1.2 * gap / search.norm.dual(gradient).clamp_min(TINY)).clamp(max=0.25)
        state.constant = 0.1 / gradient.flatten(1).abs().amax(1).clamp_min(1e-12)
        state.shrink = search.full(0.9)
        for _ in range((self.searches + _MOST_TIGHTENINGS) * self.steps):
            # Judged inside the bound, a solve ends as soon as it can, not when the penalty has pulled in every pixel.
            inside = search.norm.project(search.origin, state.point, state.bound)
            seen = search.gradient(inside, margin)
            excess = (state.point - inside) / per_image(state.bound.clamp_min(TINY), inside)
            self._descend(state, seen, excess, 0.3 * state.bound)
            nearest = search.nearest
            found = nearest.isfinite()
            failed = ~seen.fooled & (state.age >= self._patience)
            state.shrink = torch.where(failed & found, state.shrink.sqrt(), state.shrink)
            after_failure = torch.where(found, nearest * state.shrink, 2 * state.bound)
            following = torch.where(seen.fooled, state.bound * state.shrink, after_failure)
            state.bound = torch.where(seen.fooled | failed, following, state.bound).clamp(max=1)
            state.solves = state.solves + (failed & (found | (state.bound >= 1)))
            state.age = state.age * ~(failed | seen.fooled)
            if not search.retire(state.solves >= self.searches):
                return

    @property
    def _patience(self) -> int:
        """How many steps a solve in L∞ or L0, which starts from the last one's answer, may take."""
        return max(1, self.steps // 5) if self.abort_early else self.steps

    def _fix_pixels(self, search: Search, state: _CWState, gradient: Tensor, gap: Tensor) -> None:
        """Solve in L2 over the free pixels. After each success, fix the pixels that did least for it."""
        state.constant = 10 * gap / l2_size(gradient).square().clamp_min(1e-24)
        state.free = torch.ones_like(state.point[:, :1], dtype=torch.bool)
        for _ in range((self.searches + _MOST_TIGHTENINGS) * self.steps):
            seen = search.gradient(state.point, margin)
            change, count = state.point - search.origin, state.free.flatten(1).sum(1)
            self._descend(state, seen, 2 * change, (1 / count.sqrt()).clamp(0.02, 0.3))
            worth = (change * seen.gradient).sum(1, keepdim=True).masked_fill(~state.free, -math.inf)
            fewer = torch.minimum(count - 1, (count * torch.where(count > 50, 0.8, 0.93)).floor())
            state.free = top_pixels(worth, torch.where(seen.fooled, fewer, count))
            state.point = torch.where(state.free, state.point, search.origin)
            failed = ~seen.fooled & (state.age >= self._patience)
            state.constant = torch.where(failed, state.constant * 4, state.constant)
            state.solves, state.age = (state.solves + failed) * ~seen.fooled, state.age * ~(failed | seen.fooled)
            if not search.retire((state.solves >= self.searches) | (seen.fooled & (count <= 1))):
                return
