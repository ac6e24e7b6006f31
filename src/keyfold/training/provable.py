"""Training for proofs: the loss under attack, mixed with its interval bound (De Palma et al., 2024)."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from keyfold.bounds.propagation import Bounds, interval_loss
from keyfold.bounds.tracing import Traced
from keyfold.core.victim import evaluating
from keyfold.defence import Ensemble
from keyfold.support.errors import Unprovable
from keyfold.threats import Norm
from keyfold.training.batches import Batch
from keyfold.training.objectives import Online, StepState
from keyfold.training.recipe import Recipe


@contextmanager
def _batch_statistics(model: nn.Module) -> Iterator[dict[Tensor, Tensor]]:
    """Yield a map from each batch norm's running mean and variance to those of the batch that passes in the block."""
    statistics: dict[Tensor, Tensor] = {}

    def record(norm: Any, inputs: tuple[Tensor]) -> None:
        values = inputs[0].float()
        axes = [axis for axis in range(values.ndim) if axis != 1]
        # The backward pass of a sum is free, where that of a mean divides every value.
        count = values.numel() // values.shape[1]
        statistics[norm.running_mean] = mean = values.sum(axes) / count
        statistics[norm.running_var] = ((values * values).sum(axes) / count - mean.square()).clamp_min(0)

    with ExitStack() as stack:
        for part in model.modules():
            if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d) and part.training:
                stack.enter_context(part.register_forward_pre_hook(record))
        yield statistics


class Provable(Online):
    """The share `interval` of the loss on the attacked images is its interval bound.

    Batch norm gives the bound the statistics of the attacked batch (Shi et al., 2021). Without it most ReLUs die.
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
        with _batch_statistics(self.model) as statistics:
            attacked = super().loss(batch, examples)
        with torch.autocast(examples.device.type, enabled=False):
            bounded, steps, count = [], self._traced.steps(statistics), len(self.threats)
            for number, threat in enumerate(self.threats):
                own = batch[slice(number, max(self.attacked, count), count)]
                ball = cast(Norm, threat.scaled(self._share**2))
                bounded.append(interval_loss(Bounds(steps, own.images, ball, self._rising, rounding=False), own.labels))
        # A geometric mean, as the bound starts so large that in a sum it would switch every ReLU off.
        return attacked.float().log().lerp(torch.stack(bounded).mean().log(), self.settings.interval).exp()
