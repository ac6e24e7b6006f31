"""A search over turns and shifts that needs no gradient."""

import itertools
import math
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from keyfold.attacks.base import Attack
from keyfold.core.oracle import Access
from keyfold.core.search import Search, State
from keyfold.threats import Spatial

_GRID_SHARE = 0.6  # With scores, this share of the queries goes to the grid, and the rest to its closest points.
_KEPT = 4  # How many of the closest points are searched around.
_AT_ONCE = 32  # The most points of one image in a pass.


class _GridState(State):
    closest: Tensor  # The `_KEPT` points of least margin.
    margin: Tensor


@dataclass(frozen=True)
class SpatialGrid(Attack):
    """Tries a grid of turns and shifts, from coarse to fine (Engstrom et al., 2019). It needs only labels.

    If it may see scores, it then searches around the points that came closest. No image costs more than `queries`.

        kf.attack(model, x, y, kf.Spatial(degrees=30, pixels=3), SpatialGrid())
    """

    queries: int = 400

    norms = ("spatial",)
    access, gains_from = Access.LABELS, Access.SCORES

    def run(self, search: Search) -> None:
        threat, state, left = cast(Spatial, search.threat), search.begin(_GridState), self.queries // search.repeats
        scores = search.oracle.access >= Access.SCORES and search.oracle.shows_scores
        grid, spacing = _grid(threat.reach(search.origin.shape), math.ceil(left * (_GRID_SHARE if scores else 1)))
        grid, spacing = (threat.radius * part.to(search.origin.device) for part in (grid, spacing))
        state.closest = search.origin.new_zeros(len(search), _KEPT, 3)
        state.margin = search.origin.new_full((len(search), _KEPT), math.inf)
        asked = 0
        while asked < left and search.retire():
            if asked < len(grid):
                points = grid[asked : asked + search.fan(_AT_ONCE)].expand(len(search), -1, -1)
            else:
                centres = state.closest[:, : left - asked].repeat(1, search.fan(_AT_ONCE) // _KEPT + 1, 1)
                centres, done = centres[:, : left - asked], (asked - len(grid)) / (left - len(grid))
                points = centres + search.randn(*centres.shape) * spacing * 0.15**done
                points = points.clamp_(-threat.radius, threat.radius)
            margin = torch.cat([state.margin, search.query(points).margin], 1)
            state.margin, best = margin.topk(_KEPT, largest=False)
            state.closest = torch.cat([state.closest, points], 1).gather(1, best[..., None].expand(-1, -1, 3))
            asked += points.shape[1]


def _grid(reach: tuple[float, ...], count: int) -> tuple[Tensor, Tensor]:
    """Return `count` points in [-1, 1] and their last spacing. Each level halves the axis whose gaps move pixels most.

    Within a level the outermost points come first, as they break the most images.
    """
    gaps = [int(length > 0) for length in reach]
    points: dict[tuple[float, ...], None] = {}
    while True:
        axes = [[2 * index / parts - 1 for index in range(parts + 1)] if parts else [0.0] for parts in gaps]
        points |= dict.fromkeys(
            sorted(itertools.product(*axes), key=lambda point: -max(map(abs, point)) - abs(point[0]))
        )
        if len(points) >= count:
            return torch.tensor(list(points)[:count]), torch.tensor([2 / parts if parts else 0.0 for parts in gaps])
        gaps[max(range(len(gaps)), key=lambda axis: reach[axis] / max(1, gaps[axis]))] *= 2
