"""An L2 and L1 attack on a tone curve, where a small step gains nothing and a jump over a rise gains much."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from keyfold.attacks.base import Attack
from keyfold.core.bpda import Forward
from keyfold.core.losses import log_odds
from keyfold.core.search import Search, State
from keyfold.defence.tone import PIECES, mean_curve
from keyfold.support.images import per_image
from keyfold.threats.norm import unit

# The Lagrange multiplier of the budget is bisected so often, between these logarithms.
_HALVINGS, _LOG_PRICES = 9, (-12.0, 6.0)
_VALUES_AT_ONCE = 1 << 14  # Bounds the memory of the table of gains.
# With no budget, the first radius moves each value by about this much.
_FIRST_CHANGE = 0.03


class _JumpState(State):
    heading: Tensor  # The running mean of the gradient's direction.
    radius: Tensor


@dataclass(frozen=True)
class ToneJumps(Attack):
    """At each step, spends the budget on the jumps along the curve that recent gradients value most.

    It needs the gradient path `THROUGH_THE_CURVE`.
    """

    steps: int = 20

    norms = ("l2", "l1")

    def run(self, search: Search) -> None:
        curve = mean_curve(search.oracle.victim)
        state, budget, values = search.begin(_JumpState), search.threat.budget, search.images[0].numel()
        state.point, state.heading = search.origin, torch.zeros_like(search.origin)
        state.radius = search.full(budget or _FIRST_CHANGE * math.sqrt(values))
        for step in range(self.steps if budget else 2 * self.steps):
            seen = search.gradient(state.point, log_odds)
            state.heading = state.heading.lerp(unit(seen.gradient), 2 / (step + 2))
            if budget is None and step:
                change = 1 + 0.4 * (1 - step / (2 * self.steps)) ** 2
                state.radius = torch.where(seen.fooled, state.radius / change, state.radius * change)
            parts = (search.origin, unit(state.heading), state.radius)
            chunks = zip(*(part.split(max(1, _VALUES_AT_ONCE // values)) for part in parts), strict=True)
            state.point = torch.cat([_best(curve, search.norm.order, *chunk) for chunk in chunks])
            if not search.retire():
                return


class SmallestToneJumps(ToneJumps):
    """`ToneJumps` with no budget: the radius shrinks after a success, and grows after a failure."""

    minimal = True


def _best(curve: Forward, order: int, origin: Tensor, worth: Tensor, budget: Tensor) -> Tensor:
    """Maximise Σ worth·curve(point) within the budget, by bisecting on the price of each |change|^order."""
    levels = torch.linspace(0, 1, PIECES + 1, device=origin.device)
    gains = worth[..., None] * (curve(levels) - curve(origin)[..., None])
    costs, allowed = (levels - origin[..., None]).abs() ** order, budget**order

    def spent(point: Tensor) -> Tensor:
        return (point - origin).flatten(1).abs() ** order

    cheap, dear = (origin.new_full((len(origin),), price) for price in _LOG_PRICES)
    best = too_far = origin
    for _ in range(_HALVINGS):
        price = (cheap + dear) / 2
        profit, level = (gains - per_image(price.exp(), costs) * costs).max(-1)
        point = torch.where(profit > 0, levels[level], origin)
        fits = spent(point).sum(1) <= allowed
        best, too_far = point.where(per_image(fits, point), best), too_far.where(per_image(fits, point), point)
        cheap, dear = torch.where(fits, cheap, price), torch.where(fits, price, dear)
    # Values that pay alike all jump at one price, so what is left of the budget goes to as many as it covers.
    extra = (spent(too_far) - spent(best)).cumsum(1)
    covered = extra <= (allowed - spent(best).sum(1))[:, None]
    return too_far.where(covered.view_as(best), best)
