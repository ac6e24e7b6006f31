"""Training for proofs: the loss under attack, mixed with its interval bound (De Palma et al., 2024)."""

from typing import cast

import torch
from torch import Tensor

from keyfold.bounds.propagation import Bounds, interval_loss
from keyfold.bounds.tracing import Traced
from keyfold.core.victim import evaluating
from keyfold.defence import Ensemble
from keyfold.support.errors import Unprovable
from keyfold.threats import Norm
from keyfold.training.batches import Batch
from keyfold.training.objectives import Online, StepState
from keyfold.training.recipe import Recipe


class Provable(Online):
    """The share `interval` of the loss on the attacked images is its interval bound.

    The network stays in evaluation mode, since that is the function to be proved.
    """

    def __init__(self, model: Ensemble, recipe: Recipe, count: int, device: torch.device) -> None:
        super().__init__(model, recipe, count, device)
        try:
            with evaluating(model):
                self._rising, forward = model.provable_parts()
                self._traced = Traced(forward, torch.zeros(1, *model.shape, device=device))
            self._traced.steps()
        except Unprovable as error:
            raise Unprovable(f"this network cannot be trained for proofs: {error}") from None

    def examples(self, batch: Batch, state: StepState) -> Tensor:
        self._share = state.share
        return super().examples(batch, state)

    def loss(self, batch: Batch, examples: Tensor) -> Tensor:
        with evaluating(self.model):
            attacked = super().loss(batch, examples)
        bounded, steps, count = [], self._traced.steps(), len(self.threats)
        with torch.autocast(examples.device.type, enabled=False):
            for number, threat in enumerate(self.threats):
                own = batch[slice(number, max(self.attacked, count), count)]
                ball = cast(Norm, threat.scaled(self._share**2))
                bounded.append(interval_loss(Bounds(steps, own.images, ball, self._rising, rounding=False), own.labels))
        # A geometric mean, as the bound starts so large that in a sum it would switch every ReLU off.
        return attacked.float().log().lerp(torch.stack(bounded).mean().log(), self.settings.interval).exp()
