"""Searches the corners of the L∞ ball for the direction in which the boundary is nearest."""

from dataclasses import dataclass

import torch

from keyfold.attacks.base import Attack
from keyfold.core.oracle import Access
from keyfold.core.search import Search
from keyfold.support.images import per_image

_TOLERANCE = 5e-4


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

    @property
    def access(self) -> Access:
        return Access.LABELS

    def run(self, search: Search) -> None:
        rows = search.begin()
        values = search.origin[0].numel()
        place = torch.arange(values, device=search.origin.device, dtype=torch.float32)
        rows.signs = torch.ones_like(search.origin)
        if search.start is not None:
            rows.signs = torch.where(search.start < search.origin, -1.0, 1.0)
        rows.radius = search.full(1)
        # `block` of `blocks` is the next to flip; -1 tries the first pattern as it is.
        rows.blocks, rows.block = search.full(1).long(), search.full(-1).long()
        # While `stride` is above 0, an image is not flipping but feeling inwards for the boundary.
        rows.stride, rows.striding_out = search.full(0), search.full(0).bool()
        least = 1 / 255 if search.eight_bit else _TOLERANCE
        while search.afford(self.queries):
            flipping = rows.stride == 0
            first, last = ((block * values // rows.blocks)[:, None] for block in (rows.block, rows.block + flipping))
            flips = (place - first).add_(0.5).mul_((place - last).add_(0.5)).sign_()  # -1 inside the block
            signs = rows.signs * flips.view_as(rows.signs)
            radius = (rows.radius - rows.stride).clamp_min(0)
            fooled = search.query(search.origin.addcmul(per_image(radius, signs), signs).clamp_(0, 1)).fooled

            rows.signs = rows.signs.lerp_(signs, per_image(fooled, signs).float())
            rows.radius = torch.where(fooled, radius, rows.radius)
            rows.striding_out = fooled & (flipping | rows.striding_out)
            stride = torch.where(rows.striding_out, rows.stride * 2, rows.stride / 2).minimum(rows.radius / 2)
            stride = torch.where(flipping, fooled * (rows.radius / 128).clamp_min(least), stride)
            rows.stride = stride * (stride >= least)

            rows.block = rows.block + flipping
            swept = rows.block >= rows.blocks
            finer = torch.where(rows.blocks >= values, 2, (rows.blocks * 2).clamp(max=values))
            rows.blocks, rows.block = torch.where(swept, finer, rows.blocks), rows.block * ~swept
