"""One shard of images under one threat, and the books that each attacker's results go into."""

import math
from collections import Counter, defaultdict
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from keyfold.attacks import Attack
from keyfold.attacks.run import AttackResult, run_attack
from keyfold.core.losses import Goal
from keyfold.core.oracle import Oracle
from keyfold.evaluation.efforts import Effort
from keyfold.support.images import per_image
from keyfold.support.seeds import derive_seed, generator_for
from keyfold.threats import Threat


class Run(BaseModel):
    """One attack on some images of one shard, as `report.json` lists it."""

    attacker: str
    threat: str
    method: str
    settings: dict[str, Any]
    via: str
    seed: int
    tried: int
    broken: int
    passes: int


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
    """N float images on the oracle's device, with `right`, the share of draws on which each is classified rightly."""

    def __init__(
        self, oracle: Oracle, images: Tensor, labels: Tensor, right: Tensor, threat: Threat, effort: Effort, seed: int
    ) -> None:
        self.oracle, self.images, self.labels, self.right = oracle, images, labels, right
        self.threat, self.effort, self.seed = threat, effort, seed
        self.ledgers: defaultdict[str, AttackerResults] = defaultdict(lambda: AttackerResults(images))
        self.runs: list[Run] = []
        self.doubts: Counter[str] = Counter()
        """For each kind of finding, how many images gave cause for it."""
        self.suspects = torch.zeros_like(labels, dtype=torch.bool)
        """The images on which the white-box attacker's gradients may mislead."""
        self.check_size = max(4, len(images) // 32)

    def still_robust(self, *attackers: str) -> Tensor:
        """Mark the images that the model gets right and that none of `attackers` has broken for good."""
        marks = self.right > 0
        for name in attackers:
            if name in self.ledgers:
                marks = marks & (self.ledgers[name].fooled < 1)
        return marks

    def checked(self, marks: Tensor) -> Tensor:
        """Mark those of the marked images that a costly check takes: every suspect, and a random sample."""
        rows = marks.nonzero()[:, 0]
        order = torch.randperm(len(rows), generator=generator_for(derive_seed(self.seed, "sample", len(self.runs))))
        return (marks & self.suspects).index_fill_(0, rows[order[: self.check_size].to(rows.device)], True)

    def attempt(
        self,
        method: Attack,
        marks: Tensor,
        oracle: Oracle,
        *,
        threat: Threat | None = None,
        targets: Tensor | None = None,
        start: Tensor | None = None,
        stop_early: bool = True,
    ) -> tuple[AttackResult, Tensor]:
        """Attack the marked images through `oracle`. Return the result, and how often each fools the real model."""
        labels = self.labels[marks]
        result = run_attack(
            oracle,
            self.images[marks],
            Goal(labels, None if targets is None else targets[marks]),
            threat or self.threat,
            method,
            self._next_seed(),
            start=None if start is None else start[marks],
            stop_early=stop_early,
            eight_bit=self.oracle.victim.eight_bit,
        )
        if oracle.victim is self.oracle.victim and targets is None and not self.oracle.randomised:
            return result, result.success.float()
        legal = (threat or self.threat).allows(result.distance)
        return result, self.oracle.hit_rate(result.images, Goal(labels), plain=True) * legal

    def run_stage(
        self, attacker: str, method: Attack, marks: Tensor, oracle: Oracle, via: str = "", **options: Any
    ) -> int:
        """Make an `attempt`, enter it in the attacker's ledger, and return how many images it newly broke."""
        ledger, rows = self.ledgers[attacker], marks.nonzero()[:, 0]
        if not len(rows):
            return 0
        result, fooled = self.attempt(method, marks, oracle, **options)
        earlier = ledger.fooled[rows]
        better = fooled > earlier
        if attacker == "white_box" and oracle.path:
            margin = Goal(self.labels[rows]).margin(self.oracle.logits(result.images))
            better |= (fooled == earlier) & (margin < ledger.margin[rows])
            ledger.margin[rows] = torch.fmin(ledger.margin[rows], margin)
        ledger.examples[rows] = torch.where(per_image(better, result.images), result.images, ledger.examples[rows])
        ledger.fooled[rows] = torch.maximum(fooled, earlier)
        ledger.passes[rows] += result.queries
        for row in rows[better & (fooled > 0)].tolist():
            ledger.method[row] = f"{method.name} ({via})" if via else method.name
        broken = int(((fooled > 0.5) & (earlier <= 0.5)).sum())
        self.runs.append(
            Run(
                attacker=attacker,
                threat=str(self.threat),
                method=method.name,
                settings=method.settings,
                via=via,
                seed=self._next_seed(),
                tried=len(rows),
                broken=broken,
                passes=int(result.queries.sum()),
            )
        )
        return broken

    def _next_seed(self) -> int:
        # 48 bits, so that a reader that parses JSON numbers as doubles keeps it whole.
        return derive_seed(self.seed, len(self.runs)) >> 15
