"""What every attack declares, and the stage in which an audit runs one."""

import inspect
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal

from keyfold.core.losses import LOSSES
from keyfold.core.oracle import Access
from keyfold.core.search import Search
from keyfold.core.victim import Victim
from keyfold.support.errors import did_you_mean, require
from keyfold.threats import Threat

_AT_LEAST = {"steps": 1, "restarts": 1, "queries": 1, "searches": 1, "candidates": 1, "places": 1, "population": 4}

Images = Literal["robust", "often wrong", "undecided", "checked"]
"""Which of the images that are still robust a stage gets.

`robust`: all of them. `often wrong`: those that a randomised model gets wrong at least half the time. `undecided`:
those on which the logits are fooled but the decision is not, because of a vote or a rejection. `checked`: those on
which the gradient may mislead, those with the least margin left, and a random sample.
"""


def _for_json(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_for_json, value))
    plain = math.isfinite(value) if isinstance(value, float) else isinstance(value, int | str | None)
    return value if plain else repr(value)


@dataclass(frozen=True)
class Attack(ABC):
    """Base of all attacks: settings in a frozen dataclass, and one loop over a `Search`."""

    access: ClassVar[Access] = Access.GRADIENTS
    """What it must see of the model."""

    gains_from: ClassVar[Access] = Access.LABELS
    """What it also uses if the attacker has it, where that is more than `access`."""

    norms: ClassVar[tuple[str, ...] | None] = None
    """The names of the threats that it works in, or `None` if it works in any."""

    minimal: ClassVar[bool] = False
    """Whether it looks for the smallest change. If not, it needs a budget."""

    targeted: ClassVar[bool] = True
    """Whether it can aim at a chosen class."""

    takes_rough_labels: ClassVar[bool] = False
    """Whether it stays as strong if labels very near the boundary are wrong, so that bfloat16 may answer it."""

    starts_clean: ClassVar[bool] = False
    """Whether its first pass is on the clean image, so that no separate pass need check that image."""

    def __post_init__(self) -> None:
        """Check the fields that keyfold's own attacks declare. A user's field may hold anything."""
        modules = {name: kind.__module__ for kind in type(self).__mro__[::-1] for name in inspect.get_annotations(kind)}
        for name in (field.name for field in fields(self) if modules[field.name].startswith("keyfold.")):
            value, where = getattr(self, name), f"{self.name}: {name}"
            if name == "loss":
                near = did_you_mean(value, LOSSES)
                require(value in LOSSES, f"{where} must be one of {', '.join(LOSSES)}, not '{value}'{near}")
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
    def settings(self) -> dict[str, Any]:
        """Its fields by name, for a report. A value that JSON cannot hold is given as its `repr`."""
        return {field.name: _for_json(getattr(self, field.name)) for field in fields(self)}

    def supports(self, threat: Threat) -> bool:
        """Tell whether it works in `threat`."""
        return self.norms is None or threat.name in self.norms

    @abstractmethod
    def run(self, search: Search) -> None:
        """Offer candidates to `search` until its images are finished or the attack's steps are spent."""


class GradientSteps(Attack):
    """Base of attacks that take many small steps, which work in any threat but a sparse one."""

    def supports(self, threat: Threat) -> bool:
        return not threat.sparse


@dataclass(frozen=True)
class Stage:
    """An attack to run on the `images` that earlier stages left robust, through one gradient `path` or all."""

    attack: Attack
    images: Images = "robust"
    path: str | None = None
    within: float = math.inf
    """Take only images whose remaining margin is below this share of the margin that attacks have removed."""
    targets: int = 0
    """If above 0, aim the attack at each of this many likeliest wrong classes in turn."""
    stop_early: bool = True
    warm_start: bool = False
    """Start from the best attempt so far."""
    soft_relus: bool = False
    """Take gradients as if each ReLU rose smoothly. A model with no ReLU skips the stage."""

    @property
    def takes_close_calls(self) -> bool:
        """Whether it chooses its images by the margins that earlier stages have left, as only an audit can."""
        return self.within < math.inf

    def path_names(self, victim: Victim, threat: Threat) -> list[str | None]:
        """Return the gradient paths to run the attack through. A query attack needs none, and runs once."""
        return (
            [*victim.gradient_paths(threat)]
            if self.path is None and self.attack.access == Access.GRADIENTS
            else [self.path]
        )


def stages_of(victim: Victim, threat: Threat, steps: int) -> list[Stage]:
    """Return those of a defence's adaptive stages that work in `threat`."""
    return [stage for stage in victim.adaptive_stages(threat, steps) if stage.attack.supports(threat)]
