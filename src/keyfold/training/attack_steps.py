"""The short attack that makes training examples, for keyfold's loop and for a user's own."""

from dataclasses import dataclass

import torch

from keyfold.attacks import PGD, Attack
from keyfold.core.oracle import Access
from keyfold.core.search import Search
from keyfold.threats import Threat

STEP_FROM_RANDOM = 1.25
"""One step from a random start must be longer than the budget to reach the corners (Wong et al., 2020)."""

_USUAL_STEPS = 2  # Steps beyond these are added to what a threat needs in any case.
_TRIES, _TRIES_PER_STEP = 8, 2


@dataclass(frozen=True)
class WorstOf(Attack):
    """Keeps the worst of some random points (Engstrom et al., 2019)."""

    queries: int

    access = Access.SCORES

    def run(self, search: Search) -> None:
        search.begin()
        points = [search.threat.sample(search.origin, search.generator) for _ in range(self.queries)]
        search.query(torch.stack(points, 1))


def short_attack(threat: Threat, steps: int, step_size: float | None = None) -> Attack:
    """Return `steps` of PGD, each the share `step_size` of the budget, or what `threat` needs in their place."""
    extra = max(0, steps - _USUAL_STEPS)
    if threat.few_parameters:
        return WorstOf(_TRIES + _TRIES_PER_STEP * extra)
    if threat.training_steps:
        return PGD(threat.training_steps + extra)
    return PGD(steps, step_size and step_size * threat.radius)
