"""A tone curve that a network learns with its weights. It holds no secret.

Adversarial training flattens it over the values whose small changes only help an attacker, such as a dark background.
"""

from typing import Any

import torch
from torch import Tensor, nn

from keyfold.core.bpda import Forward, straight_through
from keyfold.threats import Threat

PIECES = 50  # The curve is linear on each of so many equal parts of [0, 1].
THROUGH_THE_CURVE = "through the curve"
"""The name of the gradient path that treats the curve as the identity, and so sees past its flat parts."""
ACROSS_THE_CURVE = "across the curve"
"""The name of the gradient path that takes, for each value, the steepest secant in the direction of the gradient."""

_LEAST_SLOPE = 0.02  # Keeps the gradient from vanishing on the flat parts.
# The curve's parameters are multiplied by this, so that it learns faster than the weights.
_PACE = 3.0
_LEVELS = 256  # Secants are taken between the 8-bit levels.


def tone_curve_suits(threat: Threat) -> bool:
    """Tell whether a curve helps. Where values share one budget, its steep parts are cheap to cross."""
    return threat.is_box or threat.sparse


class _Secants(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, curve: nn.Module) -> Any:
        levels = torch.linspace(0, 1, _LEVELS, device=images.device)
        tones = curve(levels)
        slopes = ((tones[:, None] - tones) / (levels[:, None] - levels)).nan_to_num(0)
        level = (images * (_LEVELS - 1)).round().long().clamp_(0, _LEVELS - 1)
        ctx.save_for_backward(slopes.triu().amax(1)[level], slopes.tril().amax(1)[level])
        return curve(images)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        upward, downward = ctx.saved_tensors
        return gradient * torch.where(gradient > 0, upward, downward), None


def toned(curve: nn.Module, images: Tensor, path: str | None) -> Tensor:
    """Return `curve(images)`, with the gradient of the `path` that is named, or else the true one."""
    if path == THROUGH_THE_CURVE:
        return straight_through(curve(images.detach()), images)
    result: Tensor = _Secants.apply(images, curve) if path == ACROSS_THE_CURVE else curve(images)  # type: ignore[no-untyped-call]
    return result


class ToneCurve(nn.Module):
    """Maps each value through one rising, piecewise-linear curve from (0, 0) to (1, 1). It starts as the identity.

    Its slope is never 0, so it keeps the sign of every gradient, which is all that an L∞ attack uses.
    """

    def __init__(self) -> None:
        super().__init__()
        self.steepness = nn.Parameter(torch.zeros(PIECES))

    def forward(self, images: Tensor) -> Tensor:
        slopes = _LEAST_SLOPE + (1 - _LEAST_SLOPE) * PIECES * (_PACE * self.steepness).softmax(0)
        offsets = (slopes.cumsum(0) - slopes * torch.arange(1, PIECES + 1, device=slopes.device)) / PIECES
        pieces = (torch.atleast_2d(images.detach()).flatten(1) * PIECES).long().clamp_(0, PIECES - 1)
        # With a table for each image, threads do not queue to add their gradients to the same few numbers.
        tables = (table.expand(pieces.shape[0], -1) for table in (offsets, slopes))
        offset, slope = (table.gather(1, pieces).view(images.shape) for table in tables)
        return offset.addcmul(slope, images)


def mean_curve(model: nn.Module) -> Forward:
    """Return the mean of the tone curves in `model`."""
    curves = [module for module in model.modules() if isinstance(module, ToneCurve)]
    return lambda values: torch.stack([curve(values) for curve in curves]).mean(0)
