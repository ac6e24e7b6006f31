"""Fits an audit into the time that the user has. An attacker is never weakened: it gets fewer images, or none."""

import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from keyfold.evaluation.efforts import CERTIFIED
from keyfold.support.progress import duration_text

FEWEST_IMAGES = 50
"""A figure on fewer images says too little to be worth waiting for."""

# With no budget given, an audit gets a second for each image of the data set, within these minutes.
_LEAST_MINUTES, _MOST_MINUTES = 2.5, 9
# The white-box attacker may take all the time, or on more images than this, this share of it.
_MANY_IMAGES, _WHITE_BOX_SHARE = 1000, 0.6


def usual_minutes(images: int) -> float:
    """Return the default budget for one model under one threat, on a data set of so many images."""
    return min(_MOST_MINUTES, max(_LEAST_MINUTES, images / 60))


@dataclass(frozen=True)
class Price:
    """The expected seconds of an attacker: once, as for training surrogates, and for each image."""

    each: float
    once: float = 0.0

    def of(self, images: int) -> float:
        """Return the seconds that `images` take."""
        return self.once + self.each * images


@dataclass(frozen=True)
class Timetable:
    """The `seconds` from its making that an audit of `images` may take.

    The `needed` attackers always run, and the `unhurried` ones on every image.
    """

    seconds: float
    images: int
    needed: Collection[str]
    unhurried: Collection[str]
    mixed: bool = True
    """Whether the first images stand for all. If they are sorted by class, an attacker gets every image or none."""
    started: float = field(default_factory=lambda: time.monotonic())

    @property
    def fewest(self) -> int:
        """The fewest images that an attacker runs on."""
        return min(self.images, FEWEST_IMAGES) if self.mixed else self.images

    @property
    def left(self) -> float:
        """The seconds that remain."""
        return self.started + self.seconds - time.monotonic()

    def refusal(self, attacker: str, price: Price) -> str | None:
        """Say why `attacker` is not to run, if even a few images do not fit."""
        if attacker in self.needed or price.of(self.fewest) <= self.left:
            return None
        return (
            f"it would take up to {duration_text(price.of(self.images))}, which does not fit the time. "
            f"To run it, pass --attackers {attacker} or more --minutes"
        )

    def deadline(self, attacker: str, following: int) -> float:
        """Return the time on `time.monotonic` by which `attacker` should end, with so many others to follow it."""
        # Proofs that are cut short still bound the accuracy on all images.
        if attacker in self.unhurried or not (self.mixed or attacker == CERTIFIED):
            return math.inf
        share = 1 / (1 + following)
        if attacker == "white_box":
            share = _WHITE_BOX_SHARE if following and self.images > _MANY_IMAGES else 1
        return time.monotonic() + share * self.left

    def describe(self, name: str, prices: Mapping[str, Price]) -> str:
        """Return the plan, with each attacker's price and one estimate for all."""
        lines, spent = [], 0.0
        for attacker, price in prices.items():
            whole, least = price.of(self.images), price.of(self.fewest)
            room = math.inf if attacker in self.unhurried else self.seconds - spent
            runs = attacker in self.needed or least <= room
            fate = "" if whole <= room else "; it gets as many images as fit" if runs else "; that does not fit"
            lines.append(f"  {attacker}: about {duration_text(whole)}{fate}")
            spent += min(whole, max(room, least)) * runs
        limit = (
            "" if self.seconds == math.inf else f", with a budget of {round(self.seconds / 60, 1):g} min (--minutes)"
        )
        title = f"Plan: {name} on {self.images:,} images{limit}."
        return "\n".join([title, *lines, f"Expected time: about {duration_text(spent)}."])
