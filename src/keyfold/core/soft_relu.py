"""A gradient that sees past ReLUs which are off. Training in L∞ leaves many far below 0, where they make plateaus."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from keyfold.core.shortcuts import Handlers, Interception
from keyfold.core.victim import GradientPath
from keyfold.support.images import per_image

# The width of the step, as a share of the deviation of the layer's values. The best lies anywhere between these.
_NARROWEST, _WIDEST = 0.08, 0.5


class _SoftBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        share = _NARROWEST * (torch.rand(len(values), device=values.device) * math.log(_WIDEST / _NARROWEST)).exp()
        width = share * values.std(tuple(range(1, values.ndim)), correction=0).float()
        ctx.save_for_backward((values / per_image(width.clamp_min(1e-12), values).to(values.dtype)).sigmoid_())
        return activation(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient * ctx.saved_tensors[0], None


class _SoftReLUs(Interception):
    """Counts the ReLUs and hardswishes of a pass, and gives each the slope of a sigmoid in the backward pass."""

    def __init__(self) -> None:
        handlers: Handlers = {kind: partial(self._soft, kind) for kind in (F.relu, F.hardswish)}
        handlers |= dict.fromkeys((torch.relu, Tensor.relu), handlers[F.relu])
        super().__init__(handlers | dict.fromkeys((torch.relu_, Tensor.relu_), partial(handlers[F.relu], inplace=True)))
        self.count = 0

    def _soft(self, activation: Callable[..., Tensor], input: Tensor, inplace: bool = False) -> Tensor:
        self.count += 1
        soft = input.requires_grad and input.ndim > 1
        output: Tensor = _SoftBackward.apply(input, activation) if soft else activation(input)  # type: ignore[no-untyped-call]
        return input.copy_(output) if inplace else output


def with_soft_relus(path: GradientPath, sample: Tensor) -> GradientPath | None:
    """Return a path with the same logits and the softer gradient, or `None` if a pass on `sample` meets no ReLU."""
    mode = _SoftReLUs()

    def logits(images: Tensor) -> Tensor:
        with mode:
            return path.logits(images)

    logits(sample)
    return GradientPath(logits, path.faithful) if mode.count else None
