"""Runs stages on one shard of images under one threat, and records each attacker's results."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from keyfold.attacks.base import Stage
from keyfold.attacks.run import run_attack
from keyfold.core.losses import Goal
from keyfold.core.oracle import Access, Oracle
from keyfold.core.soft_relu import with_soft_relus
from keyfold.evaluation.efforts import Effort
from keyfold.evaluation.suites import MANY_BREAKS, Branch, Schedule, suite_for
from keyfold.support.errors import require
from keyfold.support.images import per_image
from keyfold.support.seeds import derive_seed, generator_for
from keyfold.threats import Norm, Threat

WHITE_BOX = "white_box"

Paths = Mapping[str, Oracle]
"""Oracles by the name of the gradient path, or of the surrogates, that each takes its gradients from."""

# A costly check samples one image in 32, and at least four of the whole audit.
_CHECKED_SHARE, _FEWEST_CHECKED = 32, 4


class Run(BaseModel):
    """One attack on some images of one shard, as `report.json` lists it."""

    attacker: str
    threat: str
    method: str
    settings: dict[str, Any]
    gradient_path: str
    seed: int
    tried: int
    broken: int
    passes: int


@dataclass(frozen=True)
class Earlier:
    """Marks on N images, from the attackers who have run."""

    resisted: Tensor
    """The white-box attacker failed."""
    suspect: Tensor
    """Its gradient may have misled it."""
    left_by_labels: Tensor
    """Label queries did not break the image, and have had their turn."""

    def rows(self) -> list[Tensor]:
        """Return the fields, in order."""
        return list(vars(self).values())

    def __getitem__(self, rows: slice) -> "Earlier":
        return Earlier(*(marks[rows].clone() for marks in self.rows()))


class AttackerResults:
    """What one attacker has achieved on each of N images."""

    def __init__(self, images: Tensor) -> None:
        self.examples = images.clone()
        """The example that fools the model most often, or else the best attempt."""
        self.fooled = images.new_full((len(images),), -1.0)
        """The share of draws on which that example fools the model; -1 before any attempt."""
        self.margin = images.new_full((len(images),), math.inf)
        """The least margin reached, for an attacker who can see it."""
        self.passes = torch.zeros(len(images), dtype=torch.long, device=images.device)
        self.method: list[str | None] = [None] * len(images)


class AuditShard:
    """N float images on the oracle's device. `right` is the share of draws on which each is classified rightly.

    `share` is the part of the whole audit that they make up.
    """

    def __init__(
        self,
        oracle: Oracle,
        images: Tensor,
        labels: Tensor,
        right: Tensor,
        threat: Threat,
        effort: Effort,
        seed: int,
        share: float,
    ) -> None:
        self.oracle, self.images, self.labels, self.right = oracle, images, labels, right
        self.threat, self.effort, self.seed, self.suite = threat, effort, seed, suite_for(threat, effort)
        self.results: defaultdict[str, AttackerResults] = defaultdict(lambda: AttackerResults(images))
        self.runs: list[Run] = []
        sampled = max(math.ceil(_FEWEST_CHECKED * share), len(images) // _CHECKED_SHARE)
        self._check_size = sampled if effort.shortcuts else len(images)
        self.findings: Counter[str] = Counter()
        """For each sign of masked gradients, how many images showed it. Any of them makes the audit escalate."""
        self.proved = torch.zeros_like(labels, dtype=torch.bool)
        """Marks the images that no attack can break, and that stages therefore leave out."""
        self.clean_logits = torch.empty(0)
        """Set by the white-box attacker, as is `suspects`."""
        self.suspects: Callable[[], Tensor] = lambda: torch.zeros_like(labels, dtype=torch.bool)
        """Marks the images on which the gradient may mislead."""

    def still_robust(self, *attackers: str) -> Tensor:
        """Mark the unproved images that the model gets right, and that none of `attackers` has broken on every draw."""
        marks = (self.right > 0) & ~self.proved
        for name in self.results.keys() & attackers:
            marks = marks & (self.results[name].fooled < 1)
        return marks

    def margin_taken(self) -> Tensor:
        """Return by how much the white-box attacks have lowered each image's margin."""
        return Goal(self.labels).margin(self.clean_logits) - self.results[WHITE_BOX].margin

    def _margin_left(self) -> Tensor:
        return (self.results[WHITE_BOX].margin / self.margin_taken().clamp_min(1e-12)).nan_to_num(math.inf)

    def sample(self, marks: Tensor) -> Tensor:
        """Narrow `marks` to the images for a costly check: every suspect, and a random sample."""
        rows = marks.nonzero()[:, 0]
        order = torch.randperm(len(rows), generator=generator_for(derive_seed(self.seed, "sample", len(self.runs))))
        return (marks & self.suspects()).index_fill_(0, rows[order[: self._check_size].to(rows.device)], True)

    def _selected(self, attacker: str, stage: Stage) -> Tensor:
        marks = self.still_robust(attacker)
        if stage.images == "often wrong":
            return marks & (self.right <= 0.5)
        if stage.images == "undecided":
            return marks & (self.results[attacker].margin < 0)
        if stage.images == "checked":
            closest = self._margin_left().masked_fill(~marks, math.inf).argsort()[: self._check_size]
            return self.sample(marks).index_fill(0, closest, True) & marks
        return marks & (self._margin_left() < stage.within) if stage.takes_close_calls else marks

    def run(self, attacker: str, schedule: Schedule, paths: Paths) -> int:
        """Run each stage of `schedule` on the images that it selects. Return how many images were broken."""
        total = 0
        for step in schedule:
            if isinstance(step, Branch):
                robust, broken = int(self.still_robust(attacker).sum()), self.run(attacker, step.stages, paths)
                then = step.if_many if broken > MANY_BREAKS * robust else step.if_some if broken else ()
                total += broken + self.run(attacker, then, paths)
            else:
                total += self.run_stage(attacker, step, self._selected(attacker, step), paths)
        return total

    def run_stage(self, attacker: str, stage: Stage, marks: Tensor, paths: Paths, start: Tensor | None = None) -> int:
        """Run `stage` on the marked images, through each of `paths`. Return how many images were broken."""
        if not self.effort.shortcuts and stage.attack.settings.get("give_up") is True:
            stage = replace(stage, attack=replace(stage.attack, give_up=False))  # type: ignore[call-arg]
        if stage.path is not None:
            require(stage.path in paths, f"the model has no gradient path '{stage.path}' under {self.threat}")
            paths = {stage.path: paths[stage.path]}
        elif attacker == WHITE_BOX and stage.attack.access < Access.GRADIENTS:
            paths = {"": self.oracle} if self.oracle.shows_scores or stage.attack.access == Access.LABELS else {}
        if stage.soft_relus:
            paths = self._softened(paths) if marks.any() else {}
        start = self.results[attacker].examples if stage.warm_start else start
        top_targets = Goal(self.labels).top_targets(self.clean_logits, stage.targets).T if stage.targets else [None]
        return sum(
            self._attack(attacker, stage, marks & self.still_robust(attacker), name, oracle, targets, start)
            for targets in top_targets
            for name, oracle in paths.items()
        )

    def _softened(self, paths: Paths) -> Paths:
        """Return the first of `paths` with soft ReLUs, if it has any."""
        name, oracle = next(iter(paths.items()))
        soft = with_soft_relus(oracle.granted_path, self.images[:1])
        return {f"{name}, soft ReLUs": oracle.through(soft, reduce=self.effort.shortcuts)} if soft else {}

    def _attack(
        self, attacker: str, stage: Stage, marks: Tensor, name: str, oracle: Oracle, targets: Any, start: Tensor | None
    ) -> int:
        results, rows, method = self.results[attacker], marks.nonzero()[:, 0], stage.attack
        if not len(rows):
            return 0
        goal = Goal(self.labels[rows], None if targets is None else targets[rows])
        start = start[rows] if start is not None and isinstance(self.threat, Norm) else None
        options: Any = {"start": start, "stop_early": stage.stop_early, "eight_bit": self.oracle.victim.eight_bit}
        result = run_attack(oracle, self.images[rows], goal, self.threat, method, self.next_seed(), **options)
        fooled, earlier = result.success.float(), results.fooled[rows]
        if oracle.victim is not self.oracle.victim or targets is not None or self.oracle.randomised:
            # What counts is how often the real model gives any wrong answer.
            legal = self.threat.allows(result.distance)
            fooled = self.oracle.hit_rate(result.images, Goal(goal.labels), plain=True) * legal
        better = fooled > earlier
        if attacker == WHITE_BOX:
            margin = Goal(goal.labels).margin(self.oracle.logits(result.images))
            better |= (fooled == earlier) & (margin < results.margin[rows])
            results.margin[rows] = torch.fmin(results.margin[rows], margin)
        results.examples[rows] = torch.where(per_image(better, result.images), result.images, results.examples[rows])
        results.fooled[rows] = torch.maximum(fooled, earlier)
        results.passes[rows] += result.queries
        for row in rows[better & (fooled > 0)].tolist():
            results.method[row] = f"{method.name} ({name})" if name else method.name
        broken = int(((fooled > 0.5) & (earlier <= 0.5)).sum())
        self.record(attacker, stage, name, tried=len(rows), broken=broken, passes=int(result.queries.sum()))
        return broken

    def record(self, attacker: str, stage: Stage, path: str, **counts: int) -> None:
        """Add a run to the report's list."""
        about: Any = {"method": stage.attack.name, "settings": stage.attack.settings, "seed": self.next_seed()}
        self.runs.append(Run(attacker=attacker, threat=str(self.threat), gradient_path=path, **about, **counts))

    def next_seed(self) -> int:
        """Return the next run's seed. It has 48 bits, so a reader that parses JSON numbers as doubles keeps it."""
        return derive_seed(self.seed, len(self.runs)) >> 15
