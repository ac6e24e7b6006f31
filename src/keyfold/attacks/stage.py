"""A stage of an audit: an attack, the images that it gets, and a gradient path."""

import math
from dataclasses import dataclass
from typing import Literal

from keyfold.attacks.base import Attack
from keyfold.core.oracle import Access
from keyfold.core.victim import Victim
from keyfold.threats import Threat

Images = Literal["robust", "often wrong", "undecided", "checked"]
"""Which of the images that are still robust a stage gets.

`robust`: all of them. `often wrong`: those that a randomised model gets wrong at least half the time. `undecided`:
those on which the logits are fooled but the decision is not, because of a vote or a rejection. `checked`: those on
which the gradient may mislead, those with the least margin left, and a random sample.
"""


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
