"""An L2 attack for models with a tone curve, where a small step gains nothing and a jump over a rise gains much."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from keyfold.attacks.apgd import APGD
from keyfold.attacks.base import Attack
from keyfold.attacks.pgd import PGD
from keyfold.core.bpda import Forward
from keyfold.core.losses import log_odds
from keyfold.core.oracle import Oracle
from keyfold.core.search import Search
from keyfold.core.victim import Victim
from keyfold.defence.tone import PIECES, THROUGH_THE_CURVE, ToneCurve
from keyfold.support.images import per_image
from keyfold.threats import Threat, l2_size, unit

_HALVINGS = 9
_LOG_PRICES = (-12.0, 6.0)
_VALUES_AT_ONCE = 1 << 14


def curve_of(victim: Victim) -> Forward | None:
    """Return the mean of a model's tone curves, if it has any."""
    curves = [module for module in victim.modules() if isinstance(module, ToneCurve)]
    return (lambda values: torch.stack([curve(values) for curve in curves]).mean(0)) if curves else None


@dataclass(frozen=True)
class ToneJumps(Attack):
    """At each step, spends the budget on the jumps along the curve that the recent gradients pay best for."""

    steps: int = 20

    norms = ("l2",)

    def run(self, search: Search) -> None:
        rows, curve = search.begin(), curve_of(search.oracle.victim)
        assert curve is not None
        rows.point, rows.heading = search.origin, torch.zeros_like(search.origin)
        count = max(1, _VALUES_AT_ONCE // search.images[0].numel())
        for step in range(self.steps if len(search) else 0):
            gradient = search.gradient(rows.point, log_odds).gradient / _slope(curve, rows.point)
            rows.heading = rows.heading.lerp(unit(gradient), 2 / (step + 2))
            parts = zip(search.origin.split(count), unit(rows.heading).split(count), strict=True)
            rows.point = torch.cat([_best(curve, origin, worth, search.threat.radius) for origin, worth in parts])
            if not search.retire():
                return


@dataclass(frozen=True)
class JumpsFirst(Attack):
    """Runs `method` on the images that jumps leave standing."""

    method: Attack

    norms = ("l2",)

    @property
    def name(self) -> str:
        return self.method.name

    @property
    def settings(self) -> dict[str, Any]:
        return self.method.settings

    def run(self, search: Search) -> None:
        ToneJumps().run(search)
        self.method.run(search)


def past_the_flats(oracle: Oracle, threat: Threat, method: Attack, *, stop_early: bool = True) -> tuple[Oracle, Attack]:
    """Return the oracle and the attack to use so that a tone curve does not stall PGD or APGD in L0 or L2."""
    if not isinstance(method, PGD | APGD) or threat.norm not in method.norms or threat.budget is None:
        return oracle, method
    if threat.norm == "l0" and (view := oracle.victim.gradient_paths().get(THROUGH_THE_CURVE)):
        return oracle.through(view), method
    if threat.norm == "l2" and stop_early and oracle.path and curve_of(oracle.victim):
        return oracle, JumpsFirst(method)
    return oracle, method


def _slope(curve: Forward, points: Tensor) -> Tensor:
    points = points.detach().requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(curve(points).sum(), points)[0]


def _best(curve: Forward, origin: Tensor, worth: Tensor, budget: float) -> Tensor:
    """Maximise Σ worth·curve(point) within the budget, by bisecting on the price of squared distance."""
    levels = torch.linspace(0, 1, PIECES + 1, device=origin.device)
    gains = worth[..., None] * (curve(levels) - curve(origin)[..., None])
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
