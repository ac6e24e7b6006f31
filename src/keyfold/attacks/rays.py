"""Searches the corners of the L∞ ball for the direction in which the boundary is nearest."""

from dataclasses import dataclass

import torch
from torch import Tensor

from keyfold.attacks.base import Attack
from keyfold.core.oracle import Access
from keyfold.core.search import Search, State
from keyfold.support.images import per_image

_TOLERANCE = 5e-4  # The search for the boundary's radius stops at this precision.


class _RaySState(State):
    signs: Tensor
    radius: Tensor
    blocks: Tensor  # Into how many blocks the values are cut.
    block: Tensor  # The next to flip; -1 tries the first pattern as it is.
    stride: Tensor  # While above 0, the image does not flip, but searches inwards for the boundary.
    striding_out: Tensor  # Whether that stride is still doubling.


@dataclass(frozen=True)
class RayS(Attack):
    """RayS (Chen and Gu, 2020), on labels alone. L∞, untargeted. No image costs more than `queries`.

    It flips ever smaller blocks of a sign pattern, and keeps a flip if the boundary is then no farther away.

        kf.attack(model, x, y, kf.Linf(0.1), RayS(queries=2000))
    """

    queries: int = 5000

    norms = ("linf",)
    minimal = True
    targeted = False
    takes_rough_labels = True
    access = Access.LABELS

    def run(self, search: Search) -> None:
        state = search.begin(_RaySState)
        values = search.origin[0].numel()
        place = torch.arange(values, device=search.origin.device, dtype=torch.float32)
        state.signs = torch.ones_like(search.origin)
        if search.start is not None:
            state.signs = torch.where(search.start < search.origin, -1.0, 1.0)
        state.radius = search.full(1)
        state.blocks, state.block = search.full(1).long(), search.full(-1).long()
        state.stride, state.striding_out = search.full(0), search.full(0).bool()
        least = 1 / 255 if search.eight_bit else _TOLERANCE
        while search.afford(self.queries):
            flipping = state.stride == 0
            first, last = ((block * values // state.blocks)[:, None] for block in (state.block, state.block + flipping))
            flips = (place - first).add_(0.5).mul_((place - last).add_(0.5)).sign_()  # -1 inside the block
            signs = state.signs * flips.view_as(state.signs)
            radius = (state.radius - state.stride).clamp_min(0)
            fooled = search.query(search.origin.addcmul(per_image(radius, signs), signs).clamp_(0, 1)).fooled

            state.signs = state.signs.lerp_(signs, per_image(fooled, signs).float())
            state.radius = torch.where(fooled, radius, state.radius)
            state.striding_out = fooled & (flipping | state.striding_out)
            stride = torch.where(state.striding_out, state.stride * 2, state.stride / 2).minimum(state.radius / 2)
            stride = torch.where(flipping, fooled * (state.radius / 128).clamp_min(least), stride)
            state.stride = stride * (stride >= least)

            state.block = state.block + flipping
            swept = state.block >= state.blocks
            finer = torch.where(state.blocks >= values, 2, (state.blocks * 2).clamp(max=values))
            state.blocks, state.block = torch.where(swept, finer, state.blocks), state.block * ~swept
