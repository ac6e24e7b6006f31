"""The shards' results, joined: what each attacker did to each image."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from keyfold.evaluation.corruptions import Unattacked
from keyfold.evaluation.efforts import CARRIED
from keyfold.evaluation.runner import WHITE_BOX, Earlier
from keyfold.evaluation.shards import ShardResult
from keyfold.threats import Threat

Floats = NDArray[np.float64]

_QUERY_POINTS = 24  # On the chart of success against queries.
_UNTRIED = {"fooled": 0.0, "method": None, "passes": 0, "suspect": False}


class Outcomes:
    """Arrays over the images, for each threat and attacker. An attacker may have had only the first images."""

    def __init__(self, threats: Sequence[Threat], unattacked: Unattacked, *, copyable: bool) -> None:
        self.threats, self.unattacked, self.copyable = [str(threat) for threat in threats], unattacked, copyable
        self.right: Floats = unattacked.right.double().numpy().round(4)
        self.shards: dict[str, list[ShardResult]] = {}
        """For each attacker that has run, the results of its first shards."""
        self.wins = Counter[str]()
        """By the kind of finding, how often another attacker broke what the white-box one had not."""

    @property
    def all_shards(self) -> list[ShardResult]:
        """Each result once. `without_key` shares those of `transfer`."""
        return [one for attacker, shards in self.shards.items() if attacker != "without_key" for one in shards]

    def _counted(self, figure: str) -> tuple[str, ...]:
        return CARRIED[figure] + ((WHITE_BOX,) if self.copyable and "transfer" in CARRIED[figure] else ())

    def count(self, figure: str) -> int:
        """Return how many of the first images `figure` is measured on."""
        parts = self._counted(figure) if figure in ("transfer", "without_key") else (figure,)
        return min(sum(one.count for one in self.shards.get(attacker, ())) for attacker in parts)

    def _row(self, field: str, threat: str, attacker: str) -> NDArray[Any]:
        """Return a field of `Outcome` for every image."""
        shards = self.shards.get(attacker, ())
        values = [value for one in shards for value in getattr(one.outcomes[threat][attacker], field)]
        return np.array(values + [_UNTRIED[field]] * (len(self.right) - len(values)))

    def _joined(self, field: str, figure: str, threats: Sequence[str]) -> NDArray[Any]:
        """Return a row for each threat and attacker that counts against `figure`, and a column for each image."""
        rows = [self._row(field, threat, attacker) for threat in threats for attacker in self._counted(figure)]
        return np.stack(rows)[:, : self.count(figure)]

    def held(self, figure: str, threats: Sequence[str]) -> Floats:
        """Return the share of draws on which each image is right and withstands the worst attack that counts."""
        worst = self._joined("fooled", figure, threats).max(0)
        held: Floats = np.minimum(self.right[: len(worst)], 1 - worst).round(4)
        return held

    def broken(self) -> torch.Tensor:
        """Mark the images that are wrong already, or that any attacker has broken."""
        fooled = [self._row("fooled", threat, attacker) for threat in self.threats for attacker in self.shards]
        return torch.from_numpy(np.max([1 - self.right, *fooled], 0) > 0.5)

    def broken_by(self, figure: str) -> list[str | None]:
        """Name the attack and the threat that did each image the most harm."""
        worst, methods = (
            self._joined("fooled", figure, self.threats).argmax(0),
            self._joined("method", figure, self.threats),
        )
        names = [
            (self.threats[best // len(self._counted(figure))], methods[best, row]) for row, best in enumerate(worst)
        ]
        return [method and f"{method}, {threat}" for threat, method in names]

    def success_by_queries(self, attacker: str, budget: int) -> list[tuple[int, float]]:
        """Return query counts, and the share of rightly classified images that the attacker had broken by each."""
        fooled, passes = (self._joined(field, attacker, self.threats) for field in ("fooled", "passes"))
        cost = np.where(fooled > 0.5, passes, np.inf).min(0)[self.right[: self.count(attacker)] > 0.5]
        counts = np.unique(np.geomspace(1, budget, _QUERY_POINTS).round().astype(int))
        return [(int(count), float((cost <= count).sum() / max(1, len(cost)))) for count in counts]

    def _tried(self, attacker: str) -> NDArray[np.bool_]:
        return np.arange(len(self.right)) < self.count(attacker)

    def _resisted(self, threat: str) -> NDArray[np.bool_]:
        marks: NDArray[np.bool_] = (self.right > 0.5) & (self._row("fooled", threat, WHITE_BOX) <= 0.5)
        return marks & self._tried(WHITE_BOX)

    def earlier(self) -> dict[str, Earlier]:
        """Return for each threat what the next attacker needs to know of those before it."""
        return {
            threat: Earlier(
                torch.from_numpy(self._resisted(threat)),
                torch.from_numpy(self._row("suspect", threat, WHITE_BOX)),
                torch.from_numpy(self._tried("label_queries") & (self._row("fooled", threat, "label_queries") < 1)),
            )
            for threat in self.threats
        }

    def share_to_query(self) -> float:
        """Return about what share of the right images a query attacker gets: those that the white-box one broke."""
        right = (self.right > 0.5) & self._tried(WHITE_BOX)
        return 1 - float(np.mean([self._resisted(one)[right] for one in self.threats])) if right.any() else 0.5

    def overtaken(self, attacker: str) -> set[tuple[str, int]]:
        """Return the threats and images that resisted the white-box attacker, and not `attacker`."""
        return {
            (threat, int(row))
            for threat in self.threats
            for row in np.flatnonzero(self._resisted(threat) & (self._row("fooled", threat, attacker) > 0.5))
        }

    def accuracy_by_budget(self, threat: Threat) -> list[tuple[float, float]]:
        """Return budgets and the accuracy at each. The line passes through the clean and the white-box figure.

        The first images were attacked at other budgets too. Below the threat's own they tell what share of the broken
        images holds, and above it what share of the robust ones.
        """
        held, shards = self.held(WHITE_BOX, [str(threat)]), self.shards[WHITE_BOX]
        reach = np.array([value for one in shards for value in one.withstood.get(str(threat), ())])
        clean, robust = float(self.right[: len(held)].mean()), float(held.mean())
        survivors = held[: len(reach)] > 0.5
        broken = (self.right[: len(reach)] > 0.5) & ~survivors
        points = {0.0: clean, threat.radius: robust}
        for budget in {one.radius for one in threat.charted()} - points.keys():
            lower = budget < threat.radius
            share = (reach[broken if lower else survivors] >= budget).sum() / max(
                1, (broken if lower else survivors).sum()
            )
            points[budget] = float(robust + (clean - robust) * share if lower else robust * share)
        return sorted(points.items())
