"""A tone curve that a network learns with its weights. It holds no secret.

Adversarial training flattens it over the values whose small changes only help an attacker, such as a dark background.
"""

import torch
from torch import Tensor, nn

PIECES = 50
THROUGH_THE_CURVE = "through the curve"
"""The name of a model's view whose gradient ignores the curve's slope, and so sees past its flat parts."""

_LEAST_SLOPE = 0.02
_PACE = 3.0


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
