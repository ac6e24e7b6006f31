"""Validation under a many-step attack, which shows the catastrophic overfitting of one-step training."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from keyfold.attacks import PGD
from keyfold.attacks.run import run_adaptively
from keyfold.core.losses import Goal
from keyfold.core.oracle import open_oracle
from keyfold.core.victim import Victim
from keyfold.data import Split
from keyfold.support.checkpoints import Tensors, nested
from keyfold.threats import Threat

_IMAGES = 256
# Training has collapsed if robust accuracy falls below this share of its best.
_COLLAPSE = 0.7


def held_out_accuracy(model: Victim, held_out: Split, threats: Sequence[Threat], steps: int = 10) -> float:
    """Return the share of some held-out images that `steps` of PGD break under none of `threats`."""
    images, labels = held_out.sample(_IMAGES)
    with open_oracle(model, images) as oracle:
        for threat in threats:
            result = run_adaptively(oracle.under(threat), images, Goal(labels), threat, PGD(steps), 0)
            images, labels = images[~result.success], labels[~result.success]
    return len(labels) / min(len(held_out), _IMAGES)


class BestWeights:
    """Keeps the `weights` that did best on `count` held-out images, and tells when later ones are truly worse."""

    def __init__(self, weights: Tensors, count: int) -> None:
        self.count = min(count, _IMAGES)
        self.weights = {name: tensor.clone() for name, tensor in weights.items()}
        self.record = torch.tensor(-1.0)

    def offer(self, weights: Tensors, accuracy: float) -> None:
        """Keep `weights` if their accuracy is the best so far."""
        if accuracy >= self.record:
            self.record.fill_(accuracy)
            copy_into(self.weights, weights)

    def worse(self, accuracy: float) -> bool:
        """Tell whether `accuracy` is below the best by more than two standard errors."""
        return accuracy < float(self.record) - 1 / math.sqrt(self.count)

    def collapsed(self, accuracy: float) -> bool:
        """Tell whether much of the best accuracy is gone."""
        return self.worse(accuracy) and accuracy < _COLLAPSE * float(self.record)

    def state(self) -> Tensors:
        """Return the live tensors that a checkpoint must hold."""
        return nested(weights=self.weights) | {"record": self.record}


def copy_into(live: dict[str, Tensor], values: dict[str, Tensor]) -> None:
    """Overwrite each of the `live` tensors with the value of the same name."""
    with torch.no_grad():
        for name, tensor in live.items():
            tensor.copy_(values[name])
