"""Validation under a many-step attack, which shows the catastrophic overfitting of one-step training."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from keyfold.attacks.run import run_adaptively
from keyfold.core.losses import Goal
from keyfold.core.oracle import open_oracle
from keyfold.core.victim import Victim
from keyfold.data import Split
from keyfold.support.checkpoints import Tensors, nested
from keyfold.support.images import to_float
from keyfold.threats import Threat
from keyfold.training.attack_steps import short_attack

# The attack takes one validation image for every 16 training images, within these bounds: about a tenth of the time.
_TRAINING_SHARE, _FEWEST, _MOST = 16, 64, 256
_CLEAN_IMAGES = 1000
# Training has collapsed if robust accuracy falls below this share of its best.
_COLLAPSE = 0.7
# Two epochs differ clearly if their scores are this far apart, over the root of the number of images.
_CLEARLY = 0.3


def attacked_count(train: Split, val: Split) -> int:
    """Return how many validation images are attacked after each epoch."""
    return min(len(val), _MOST, max(_FEWEST, len(train) // _TRAINING_SHARE))


def held_out_accuracy(
    model: Victim, val: Split, count: int, threats: Sequence[Threat], steps: int = 10
) -> tuple[float, float]:
    """Return the clean accuracy, and the share of `count` images that `steps` of PGD break under none of `threats`."""
    (clean, truth), (images, labels) = val.sample(_CLEAN_IMAGES), val.sample(count)
    with open_oracle(model, images) as oracle:
        right = oracle.respond(to_float(clean.to(oracle.device))).labels == truth.to(oracle.device)
        for threat in threats:
            result = run_adaptively(oracle.under(threat), images, Goal(labels), threat, short_attack(threat, steps), 0)
            images, labels = images[~result.success], labels[~result.success]
    return float(right.float().mean()), len(labels) / count


class BestWeights:
    """Keeps the `weights` of the epoch that scored best, with `count` images under attack."""

    def __init__(self, weights: Tensors, count: int) -> None:
        self.count = count
        self.weights = {name: tensor.clone() for name, tensor in weights.items()}
        self.record = torch.full((3,), -1.0)
        """That epoch's score, robust accuracy and number."""

    def offer(self, weights: Tensors, score: float, robust: float, epoch: int) -> None:
        """Keep `weights` if their score is the best so far."""
        if score >= self.record[0]:
            self.record.copy_(torch.tensor([score, robust, epoch]))
            copy_into(self.weights, weights)

    def clearly_beats(self, score: float) -> bool:
        """Tell whether the best score is above `score` by more than the choice of images explains."""
        return score < float(self.record[0]) - _CLEARLY / math.sqrt(self.count)

    def collapsed(self, robust: float) -> bool:
        """Tell whether much of the best epoch's robust accuracy is gone, and more than two standard errors."""
        best = float(self.record[1])
        return robust < min(_COLLAPSE * best, best - 1 / math.sqrt(self.count))

    def state(self) -> Tensors:
        """Return the live tensors that a checkpoint must hold."""
        return nested(weights=self.weights) | {"record": self.record}


def copy_into(live: dict[str, Tensor], values: dict[str, Tensor]) -> None:
    """Overwrite each of the `live` tensors with the value of the same name."""
    with torch.no_grad():
        for name, tensor in live.items():
            tensor.copy_(values[name])
