"""An L2 attack for models with a tone curve, where a small step gains nothing and a jump over a rise gains much."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from keyfold.attacks import Attack
from keyfold.core.images import per_image
from keyfold.core.losses import log_odds
from keyfold.core.search import Search
from keyfold.core.threats import l2_size, unit
from keyfold.core.tuning import Forward
from keyfold.core.victim import Victim
from keyfold.defence.tone import PIECES, ToneCurve

_HALVINGS = 9
_LOG_PRICES = (-12.0, 6.0)
_VALUES_AT_ONCE = 1 << 14


def curve_of(victim: Victim) -> Forward | None:
    """Return the mean of a model's tone curves, if it has any."""
    curves = [module for module in victim.modules() if isinstance(module, ToneCurve)]
    return (lambda values: torch.stack([curve(values) for curve in curves]).mean(0)) if curves else None


@dataclass(frozen=True)
class ToneJumps(Attack):
    """At each step, spends the budget on the jumps along `curve` that the recent gradients pay best for."""

    curve: Forward = field(repr=False)
    steps: int = 40

    norms = ("l2",)

    @property
    def settings(self) -> dict[str, Any]:
        return {"steps": self.steps}

    def run(self, search: Search) -> None:
        rows = search.begin()
        rows.point, rows.heading = search.origin, torch.zeros_like(search.origin)
        count = max(1, _VALUES_AT_ONCE // search.images[0].numel())
        for step in range(self.steps if len(search) else 0):
            gradient = search.gradient(rows.point, log_odds).gradient / self._slope(rows.point)
            rows.heading = rows.heading.lerp(unit(gradient), 2 / (step + 2))
            parts = zip(search.origin.split(count), unit(rows.heading).split(count), strict=True)
            rows.point = torch.cat([self._best(origin, worth, search.threat.radius) for origin, worth in parts])
            if not search.retire():
                return

    def _slope(self, points: Tensor) -> Tensor:
        points = points.detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(self.curve(points).sum(), points)[0]

    def _best(self, origin: Tensor, worth: Tensor, budget: float) -> Tensor:
        """Maximise Σ worth·curve(point) within the budget, by bisecting on the price of squared distance."""
        levels = torch.linspace(0, 1, PIECES + 1, device=origin.device)
        gains = worth[..., None] * (self.curve(levels) - self.curve(origin)[..., None])
        costs = (levels - origin[..., None]).square()
        cheap, dear = (origin.new_full((len(origin),), price) for price in _LOG_PRICES)
        best = too_far = origin
        for _ in range(_HALVINGS):
            price = (cheap + dear) / 2
            profit, level = (gains - per_image(price.exp(), costs) * costs).max(-1)
            point = torch.where(profit > 0, levels[level], origin)
            fits = l2_size(point - origin) <= budget
            best, too_far = point.where(per_image(fits, point), best), too_far.where(per_image(fits, point), point)
            cheap, dear = torch.where(fits, cheap, price), torch.where(fits, price, dear)
        # Values that pay alike all jump at one price, so what is left of the budget goes to as many as it covers.
        extra = ((too_far - origin).square() - (best - origin).square()).flatten(1).cumsum(1)
        covered = extra <= budget**2 - l2_size(best - origin)[:, None].square()
        return too_far.where(covered.view_as(best), best)
