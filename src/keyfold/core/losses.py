"""What an attacker wants, and the losses that lead there. Attacks maximise the loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from keyfold.support.images import REJECTED

_RULED_OUT = 50  # A class this far below the top logit has no probability worth counting.


def floored(logits: Tensor) -> Tensor:
    """Return N×K logits with none far below the top one, so that a class masked with -10,000 sets no scale."""
    return logits.maximum(logits.amax(1, keepdim=True) - _RULED_OUT)


def _pick(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def _without(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -math.inf)


@dataclass(frozen=True)
class Goal:
    """To leave the N true `labels`, or, with `targets`, to reach those classes."""

    labels: Tensor
    targets: Tensor | None = None

    def __getitem__(self, rows: Tensor | slice) -> "Goal":
        return Goal(self.labels[rows], None if self.targets is None else self.targets[rows])

    def to(self, device: torch.device) -> "Goal":
        """Return the same goal on `device`."""
        return Goal(self.labels.to(device), None if self.targets is None else self.targets.to(device))

    def met(self, decisions: Tensor) -> Tensor:
        """Tell which decisions (…×N) are what the attacker wants. A rejection never is."""
        if self.targets is None:
            return (decisions != self.labels) & (decisions != REJECTED)
        return decisions == self.targets

    def margin(self, logits: Tensor) -> Tensor:
        """Return how far N×K logits are from the goal: N values, negative once it is met."""
        if self.targets is None:
            return _pick(logits, self.labels) - _without(logits, self.labels).amax(1)
        return _without(logits, self.targets).amax(1) - _pick(logits, self.targets)

    def top_targets(self, logits: Tensor, count: int) -> Tensor:
        """Return the likeliest classes but the label (or the target): N×`count`, fewer if K is small."""
        held = self.labels if self.targets is None else self.targets
        return _without(logits, held).topk(min(count, logits.shape[1] - 1), dim=1).indices


Loss = Callable[[Tensor, Goal], Tensor]
"""From N×K logits to N values, or to N×J where J gradients are wanted."""


def log_odds(logits: Tensor, goal: Goal) -> Tensor:
    """Cross-entropy, as log-odds: its gradient points the same way, but does not vanish on a confident model."""
    if goal.targets is None:
        return _without(logits, goal.labels).logsumexp(1) - _pick(logits, goal.labels)
    return _pick(logits, goal.targets) - _without(logits, goal.targets).logsumexp(1)


def margin(logits: Tensor, goal: Goal) -> Tensor:
    """The lead of the wanted class over the unwanted one (Carlini and Wagner)."""
    return -goal.margin(logits)


def lead(logits: Tensor, goal: Goal) -> Tensor:
    """The lead of the target over the true class, whatever the other classes do."""
    if goal.targets is None:
        return margin(logits, goal)
    return _pick(logits, goal.targets) - _pick(logits, goal.labels)


def dlr(logits: Tensor, goal: Goal) -> Tensor:
    """The difference-of-logits ratio (Croce and Hein). Under four classes it has no scale, and is the plain lead."""
    if logits.shape[1] < 4:
        return lead(logits, goal)
    top = logits.topk(4, dim=1).values
    floor = top[:, 2] if goal.targets is None else top[:, 2:].mean(1)
    return lead(logits, goal) / (top[:, 0] - floor + 1e-12)


LossName = Literal["ce", "margin", "dlr"]
LOSSES: dict[str, Loss] = {"ce": log_odds, "margin": margin, "dlr": dlr}


def aimed_loss(name: LossName, goal: Goal) -> Loss:
    """Return the loss of an attack that aims at classes in turn. If any wrong class will do, a lead is enough."""
    return lead if name == "margin" and goal.targets is None else LOSSES[name]
