"""The attackers, and how hard each tries."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from keyfold.support.errors import no_such, require

ATTACKERS = {
    "white_box": "has the weights",
    "transfer": "knows the network, recipe and data, but not the weights",
    "score_queries": "can ask for scores",
    "label_queries": "can ask for labels",
}
FIGURES = ATTACKERS | {"without_key": "knows the recipe and data and can ask for labels, as of a served model"}
WITH_A_KEY = {"white_box": "has the weights and the key", "transfer": f"{ATTACKERS['transfer']} or the key"}
CERTIFIED = "certified"
"""The name of the lower bound, wherever it stands beside those figures."""

CARRIED = {
    "white_box": ("white_box", "transfer", "score_queries", "label_queries", "without_key"),
    "transfer": ("transfer",),
    "score_queries": ("score_queries", "label_queries"),
    "label_queries": ("label_queries",),
    "without_key": ("transfer", "label_queries", "without_key"),
}
"""For each figure, the attackers whose examples count against it: its own, and those who know less."""


@dataclass(frozen=True)
class Effort:
    """The audit's whole schedule follows from these numbers."""

    name: str
    queries: int
    """What a query attacker may spend on one image."""
    short: int
    """The steps of a gradient attack that every image gets."""
    long: int
    """The steps of one that only close calls get (see `close`)."""
    transfer: int
    """The steps of an attack on surrogates."""
    targets: int
    """The wrong classes that every image is aimed at. Close calls get three times as many."""
    close: float
    """An image is a close call if its remaining margin is below this share of the margin that attacks removed."""
    rounds: int
    """How often the close calls are tried, as long as each round breaks some."""
    surrogates: int
    """The fewest networks that are trained with the model's own recipe."""
    shortcuts: bool = True
    """Whether attacks may use bfloat16 and give up on an image, and costly checks may take a sample."""


EFFORTS = {
    effort.name: effort
    for effort in (
        Effort("quick", 200, short=10, long=30, transfer=20, targets=2, close=0.15, rounds=1, surrogates=2),
        Effort("standard", 2000, short=20, long=100, transfer=40, targets=3, close=0.25, rounds=4, surrogates=3),
        Effort(
            "thorough",
            10000,
            short=100,
            long=200,
            transfer=100,
            targets=9,
            close=math.inf,
            rounds=8,
            surrogates=6,
            shortcuts=False,
        ),
    )
}


def effort_named(name: str) -> Effort:
    """Return the effort called `name`."""
    require(name in EFFORTS, no_such("effort", name, EFFORTS))
    return EFFORTS[name]


def attackers_named(names: str | Sequence[str] | None) -> tuple[str, ...]:
    """Read a list or comma-separated string of attackers. `without_key` means both its parts, and `None` all."""
    if names is None:
        return tuple(ATTACKERS)
    wanted = {
        name.strip().lower().replace("-", "_") for name in (names.split(",") if isinstance(names, str) else names)
    }
    for name in sorted(wanted):
        require(name in FIGURES, no_such("attacker", name, FIGURES))
    require(wanted, f"at least one attacker is needed: {', '.join(FIGURES)}")
    wanted |= set(CARRIED["without_key"]) if "without_key" in wanted else set()
    return tuple(name for name in ATTACKERS if name in wanted)
