"""What every attack declares."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar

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

    starts_clean: ClassVar[bool] = False
    """Whether its first pass offers the clean image, which then needs no check of its own."""

    def __post_init__(self) -> None:
        for name, value in self.settings.items():
            where = f"{self.name}: {name}"
            if name == "loss":
                require(value in LOSSES, f"{where} must be one of {', '.join(LOSSES)}, not '{value}'")
            elif name in _AT_LEAST and value is not None:
                valid = isinstance(value, int) and value >= _AT_LEAST[name]
                require(valid, f"{where} must be a whole number, {_AT_LEAST[name]} or more, not {value!r}")
            elif value is not None:
                valid = isinstance(value, int | float) and 0 <= value < float("inf")
                require(valid, f"{where} must be a finite number, 0 or more, not {value!r}")

    @property
    def name(self) -> str:
        """What reports and messages call it."""
        return type(self).__name__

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
