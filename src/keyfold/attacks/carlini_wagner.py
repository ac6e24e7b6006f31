"""Minimises distance plus a constant times the margin, and searches for the constant."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import Tensor

from keyfold.attacks.base import Attack
from keyfold.core.losses import floored, margin
from keyfold.core.search import GradientPass, Search
from keyfold.support.images import per_image
from keyfold.threats import L0, TINY, feasible, l2_size

_BETAS = (0.8, 0.99)
_MOST_TIGHTENINGS = 10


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
        rows = search.begin()
        rows.point = search.origin
        rows.mean, rows.square = torch.zeros_like(rows.point), torch.zeros_like(rows.point)
        rows.clock, rows.age, rows.solves = search.full(0), search.full(0), search.full(0)
        first = search.gradient(rows.point, margin, offer=False)
        gradient = feasible(first.gradient, rows.point)
        gap = first.margin.abs() + 0.05 * floored(first.logits).std(1)
        {"l2": self._l2, "linf": self._linf, "l0": self._l0}[search.threat.norm](search, rows, gradient, gap)

    def _descend(self, rows: SimpleNamespace, probe: GradientPass, penalty: Tensor, size: Tensor) -> None:
        """Take one Adam step on the penalty plus the constant times the hinged margin. `size` falls over a solve."""
        gradient = penalty - per_image(rows.constant * ~probe.fooled, penalty) * probe.gradient
        rows.clock, rows.age = rows.clock + 1, rows.age + 1
        rows.mean = rows.mean.lerp(gradient, 1 - _BETAS[0])
        rows.square = rows.square.lerp(gradient.square(), 1 - _BETAS[1])
        cooling = 0.02 + (1 + torch.cos(math.pi * (rows.age / self.steps).clamp(max=1))) / 2
        unbiased = (1 - _BETAS[1] ** rows.clock).sqrt() / (1 - _BETAS[0] ** rows.clock)
        rate = (size if self.step_size is None else self.step_size) * cooling * unbiased
        rows.point = (rows.point - per_image(rate, gradient) * rows.mean / (rows.square.sqrt() + TINY)).clamp(0, 1)

    def _l2(self, search: Search, rows: SimpleNamespace, gradient: Tensor, gap: Tensor) -> None:
        slope = l2_size(gradient).clamp_min(1e-12)
        pixels = math.sqrt(gradient[0].numel())
        rows.reach = (gap / slope).clamp(max=pixels / 4)
        # On a linear model the least constant that crosses the boundary is 2·distance/slope.
        rows.constant = 4 * rows.reach / slope
        rows.low, rows.high = search.full(0), search.full(math.inf)
        rows.record = rows.objective = search.full(math.inf)
        rows.won = search.full(0).bool()
        window = max(1, self.steps // 10)
        for step in range(1, self.searches * self.steps + 1):
            probe = search.gradient(rows.point, margin)
            change, nearest = rows.point - search.origin, search.nearest
            rows.won = rows.won | probe.fooled
            self._descend(rows, probe, 2 * change, torch.where(nearest.isfinite(), nearest, rows.reach) * 0.5 / pixels)
            over = rows.age >= self.steps
            if self.abort_early and step % window == 0:
                objective = l2_size(change).square() + rows.constant * probe.margin.clamp_min(0)
                over = over | (~rows.won & (objective > 0.98 * rows.objective))
                rows.objective = torch.where(over, math.inf, objective)
            rows.high = torch.where(over & rows.won, rows.constant, rows.high)
            rows.low = torch.where(over & ~rows.won, rows.constant, rows.low)
            following = torch.where(rows.high.isfinite(), (rows.low + rows.high) / 2, rows.constant * 4)
            rows.constant = torch.where(over, following, rows.constant)
            rows.reach = torch.where(over & ~rows.won, (rows.reach * 2).clamp(max=pixels / 4), rows.reach)
            settled = over & nearest.isfinite() & (nearest > 0.98 * rows.record) & self.abort_early
            rows.record = torch.where(over, nearest, rows.record)
            rows.solves, rows.age, rows.won = rows.solves + over, rows.age * ~over, rows.won & ~over
            if not search.retire(settled | (rows.solves >= self.searches)):
                return

    def _linf(self, search: Search, rows: SimpleNamespace, gradient: Tensor, gap: Tensor) -> None:
        """Penalise what exceeds a bound τ. Lower τ after each success, and more finely after each failure."""
        rows.bound = (1.2 * gap / search.threat.slope(gradient).clamp_min(TINY)).clamp(max=0.25)
        rows.constant = 0.1 / gradient.flatten(1).abs().amax(1).clamp_min(1e-12)
        rows.shrink = search.full(0.9)
        for _ in range((self.searches + _MOST_TIGHTENINGS) * self.steps):
            # Judged inside the bound, a solve ends as soon as it can, not when the penalty has pulled in every pixel.
            inside = search.threat.project(search.origin, rows.point, rows.bound)
            probe = search.gradient(inside, margin)
            excess = (rows.point - inside) / per_image(rows.bound.clamp_min(TINY), inside)
            self._descend(rows, probe, excess, 0.3 * rows.bound)
            nearest = search.nearest
            found = nearest.isfinite()
            failed = ~probe.fooled & (rows.age >= self._patience)
            rows.shrink = torch.where(failed & found, rows.shrink.sqrt(), rows.shrink)
            after_failure = torch.where(found, nearest * rows.shrink, 2 * rows.bound)
            following = torch.where(probe.fooled, rows.bound * rows.shrink, after_failure)
            rows.bound = torch.where(probe.fooled | failed, following, rows.bound).clamp(max=1)
            rows.solves, rows.age = (
                rows.solves + (failed & (found | (rows.bound >= 1))),
                rows.age * ~(failed | probe.fooled),
            )
            if not search.retire(rows.solves >= self.searches):
                return

    @property
    def _patience(self) -> int:
        """How many steps a solve in L∞ or L0, which starts from the last one's answer, may take."""
        return max(1, self.steps // 5) if self.abort_early else self.steps

    def _l0(self, search: Search, rows: SimpleNamespace, gradient: Tensor, gap: Tensor) -> None:
        """Solve in L2 over the free pixels. After each success, fix the pixels that did least for it."""
        rows.constant = 10 * gap / l2_size(gradient).square().clamp_min(1e-24)
        rows.free = torch.ones_like(rows.point[:, :1], dtype=torch.bool)
        for _ in range((self.searches + _MOST_TIGHTENINGS) * self.steps):
            probe = search.gradient(rows.point, margin)
            change, count = rows.point - search.origin, rows.free.flatten(1).sum(1)
            self._descend(rows, probe, 2 * change, (1 / count.sqrt()).clamp(0.02, 0.3))
            worth = (change * probe.gradient).sum(1, keepdim=True).masked_fill(~rows.free, -math.inf)
            fewer = torch.minimum(count - 1, (count * torch.where(count > 50, 0.8, 0.93)).floor())
            rows.free = L0().largest(worth, torch.where(probe.fooled, fewer, count))
            rows.point = torch.where(rows.free, rows.point, search.origin)
            failed = ~probe.fooled & (rows.age >= self._patience)
            rows.constant = torch.where(failed, rows.constant * 4, rows.constant)
            rows.solves, rows.age = (rows.solves + failed) * ~probe.fooled, rows.age * ~(failed | probe.fooled)
            if not search.retire((rows.solves >= self.searches) | (probe.fooled & (count <= 1))):
                return
