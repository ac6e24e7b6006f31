"""What every attack declares, and the rule for giving up on an image."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor

from keyfold.core.errors import require
from keyfold.core.losses import LOSSES
from keyfold.core.oracle import Access
from keyfold.core.search import Search

_AT_LEAST = {"steps": 1, "restarts": 1, "queries": 1, "searches": 1, "candidates": 1, "population": 4}


@dataclass(frozen=True)
class Attack(ABC):
    """Base of all attacks: settings in a frozen dataclass, and one loop over a `Search`."""

    norms: ClassVar[tuple[str, ...]]
    """The norms that it works in."""

    minimal: ClassVar[bool] = False
    """Whether it looks for the smallest change. If not, it needs a budget."""

    targeted: ClassVar[bool] = True
    """Whether it can aim at a chosen class."""

    def __post_init__(self) -> None:
        for name, value in self.settings.items():
            where = f"{type(self).__name__}: {name}"
            if name == "loss":
                require(value in LOSSES, f"{where} must be one of {', '.join(LOSSES)}, not '{value}'")
            elif name in _AT_LEAST and value is not None:
                valid = isinstance(value, int) and value >= _AT_LEAST[name]
                require(valid, f"{where} must be a whole number, {_AT_LEAST[name]} or more, not {value!r}")
            elif value is not None:
                valid = isinstance(value, int | float) and 0 <= value < float("inf")
                require(valid, f"{where} must be a finite number, 0 or more, not {value!r}")

    @property
    def access(self) -> Access:
        """What it must see of the model."""
        return Access.GRADIENTS

    @property
    def settings(self) -> dict[str, Any]:
        """Its fields by name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @abstractmethod
    def run(self, search: Search) -> None:
        """Offer candidates to `search` until its images are finished or the attack's steps are spent."""


def out_of_reach(rows: SimpleNamespace, margin: Tensor, step: int, steps: int, window: int, reserve: float) -> Tensor:
    """Mark the images whose margin cannot reach 0 in the steps that are left. Call it at every step.

    Progress slows as an attack goes on, so its pace over the last `window` steps overrates what is to come. On top of
    that, `reserve` times all the progress so far is allowed for a late find.
    """
    if step == 0:
        rows.first_margin = rows.least_margin = rows.earlier_margin = margin
    rows.least_margin = torch.minimum(rows.least_margin, margin)
    if step == 0 or step % window:
        return torch.zeros_like(margin, dtype=torch.bool)
    pace = (rows.earlier_margin - rows.least_margin) / window
    rows.earlier_margin = rows.least_margin
    hopeless: Tensor = rows.least_margin > pace * (steps - step) + reserve * (rows.first_margin - rows.least_margin)
    return hopeless
