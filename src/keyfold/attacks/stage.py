"""A stage of an audit: an attack, the images that it gets, and a gradient path."""

import math
from dataclasses import dataclass
from typing import Literal

from keyfold.attacks.base import Attack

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
