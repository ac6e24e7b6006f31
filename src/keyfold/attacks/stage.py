"""A stage of an audit: an attack, the images that it gets, and a gradient path."""

import math
from dataclasses import dataclass
from typing import Literal

from keyfold.attacks.base import Attack

Images = Literal["robust", "often wrong", "undecided", "checked"]
"""Which of the images that are still robust a stage gets.

`robust`: all of them. `often wrong`: those that a randomised model gets wrong on most draws. `undecided`: those whose
logits are fooled while a vote or a rejection holds. `checked`: those on which the gradient may mislead, the closest
calls, and a random sample.
"""


@dataclass(frozen=True)
class Stage:
    """An attack to run on the `images` that earlier stages left robust, through the gradient `path` or else each."""

    attack: Attack
    images: Images = "robust"
    path: str | None = None
    within: float = math.inf
    """Take only close calls: images whose margin is below this share of the margin that attacks have taken away."""
    targets: int = 0
    """If above 0, aim the attack at each of so many likeliest wrong classes in turn."""
    stop_early: bool = True
    warm_start: bool = False
    """Start from the best attempt so far."""
