"""An L∞ attack for models with a tone curve, on whose flat parts steps in pixel values are wasted."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from keyfold.attacks.base import Attack
from keyfold.core.losses import lead, log_odds
from keyfold.core.search import Search, State
from keyfold.defence.tone import PIECES, mean_curve


class _ToneState(State):
    low: Tensor  # The least and the greatest tone that each value can reach.
    high: Tensor
    place: Tensor  # Where between them it is, from 0 to 1.


@dataclass(frozen=True)
class TonePGD(Attack):
    """PGD on the values behind the curve. The curve rises, so it maps the budget onto a box of tones."""

    steps: int = 50

    norms = ("linf",)

    def run(self, search: Search) -> None:
        curve, state, radius = mean_curve(search.oracle.victim), search.begin(_ToneState), search.threat.radius
        knots = curve(torch.linspace(0, 1, PIECES + 1, device=search.origin.device))
        state.low, state.high = (curve((search.origin + change).clamp(0, 1)) for change in (-radius, radius))
        state.place = search.rand(*search.origin.shape)
        for step in range(self.steps):
            points = search.threat.project(search.origin, _inverse(knots, state.low.lerp(state.high, state.place)))
            seen = search.gradient(points, log_odds if search.goal.targets is None else lead)
            size = (1 + math.cos(math.pi * step / self.steps)) / 4
            state.place = state.place.add(seen.gradient.sign(), alpha=size).clamp_(0, 1)
            if not search.retire():
                return


def _inverse(knots: Tensor, tones: Tensor) -> Tensor:
    """Return the values that a rising curve, linear between its equally spaced `knots`, maps to `tones`."""
    piece = torch.bucketize(tones.contiguous(), knots[1:-1])
    return (piece + (tones - knots[piece]) / knots.diff()[piece]) / PIECES
