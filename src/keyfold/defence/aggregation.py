"""Block 6: from the classifiers' logits, M×N×K, to one N×K. An M×N×1 `weight` is 0 where a classifier did not run."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

AggregationName = Literal["probabilities", "logits", "vote", "learned"]

_HIDDEN = 64  # The width of the learned aggregation's hidden layer.


def mean_logits(logits: Tensor, weight: Tensor) -> Tensor:
    """The sum of logits, scaled to a mean."""
    return (logits * weight).sum(0)


def mean_probabilities(logits: Tensor, weight: Tensor) -> Tensor:
    """The sum of probabilities, as the logarithm of their mean."""
    if len(logits) == 1:
        return logits[0].log_softmax(1)
    return (logits.log_softmax(2) + weight.log()).logsumexp(0)


def vote(logits: Tensor, weight: Tensor) -> Tensor:
    """The logarithm of each class's votes. Half its mean probability is added, which can only settle a tie."""
    votes = (F.one_hot(logits.argmax(2), logits.shape[2]) * (weight > 0)).sum(0)
    return torch.logaddexp(votes.float().log(), mean_probabilities(logits, weight) - 0.7)


class Aggregation(nn.Module):
    """One of the rules above, or a small network on all the probabilities that corrects their sum."""

    def __init__(self, name: AggregationName, members: int, classes: int) -> None:
        super().__init__()
        self.rule = {"logits": mean_logits, "vote": vote}.get(name, mean_probabilities)
        self.correction = None
        if name == "learned":
            last = nn.Linear(_HIDDEN, classes, bias=False)
            nn.init.zeros_(last.weight)
            self.correction = nn.Sequential(nn.Linear(members * classes, _HIDDEN), nn.SiLU(), last)

    def forward(self, logits: Tensor, weight: Tensor, *, smooth: bool = False) -> Tensor:
        """Aggregate. With `smooth`, a vote gives way to the sum of probabilities, which has a gradient."""
        scores = (mean_probabilities if smooth and self.rule is vote else self.rule)(logits, weight)
        if self.correction is None:
            return scores
        corrected: Tensor = scores + self.correction((logits.softmax(2) * (weight > 0)).transpose(0, 1).flatten(1))
        return corrected
