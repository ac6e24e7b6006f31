"""Ways to get a useful gradient out of a model that hides it. Each keeps the model's values as they are."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from keyfold.core.tuning import Forward, Interception

_STEPS = ("round", "floor", "ceil", "trunc", "round_", "floor_", "ceil_", "trunc_", "byte", "short", "int", "long")


def straight_through(value: Tensor, smooth: Tensor) -> Tensor:
    """Return `value`, with the gradient of `smooth`."""
    return value.detach() + (smooth - smooth.detach())


def are_probabilities(scores: Tensor) -> bool:
    """Tell whether N×K scores look like the output of a softmax."""
    return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-3).all())


def log_of(probabilities: Tensor) -> Tensor:
    """Return logits that give these probabilities, finite even where one is 0."""
    return probabilities.clamp_min(1e-37).log()


def before_softmax(forward: Forward) -> Forward:
    """Turn a function that ends in softmax into one that returns logits, exact even where the softmax saturates."""

    def logits(images: Tensor) -> Tensor:
        calls: list[tuple[Tensor, Tensor]] = []

        def watch(softmax: Any) -> Any:
            def watched(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
                calls[:] = [(input, softmax(input, *args, **kwargs))]
                return calls[0][1]

            return watched

        with Interception({softmax: watch(softmax) for softmax in (F.softmax, torch.softmax, Tensor.softmax)}):
            output = forward(images)
        if calls and calls[0][1].shape == output.shape and torch.equal(calls[0][1].float(), output):
            return calls[0][0].float()
        return log_of(output)

    return logits


def through_rounding(forward: Forward) -> Forward:
    """Let gradients pass rounding, and casts to integers, as if they were not there."""

    def smoothed(step: Any) -> Any:
        def stepped(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if not input.requires_grad:
                return step(input, *args, **kwargs)  # type: ignore[no-any-return]
            return straight_through(step(input.detach().clone(), *args, **kwargs).to(input.dtype), input)

        return stepped

    steps = [getattr(owner, name, None) for owner in (torch, Tensor) for name in _STEPS]
    mode = Interception({step: smoothed(step) for step in steps if callable(step)})

    def logits(images: Tensor) -> Tensor:
        with mode:
            return forward(images)

    return logits


def past_preprocessing(forward: Forward) -> Forward:
    """Treat all that comes before the first layer as the identity in the backward pass (BPDA, Athalye et al.).

    This passes what autograd cannot follow at all, such as a trip through NumPy or JPEG, or `torch.no_grad`.
    """

    def logits(images: Tensor) -> Tensor:
        def joined(layer: Any) -> Any:
            def first_layer(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
                if images.requires_grad and not input.requires_grad:
                    if math.prod(input.shape) == images.numel():
                        input = straight_through(input, images.reshape(input.shape))
                    elif input.ndim == 4 and input.shape[:2] == images.shape[:2]:
                        input = straight_through(input, F.interpolate(images, input.shape[2:], mode="bilinear"))
                return layer(input, *args, **kwargs)  # type: ignore[no-any-return]

            return first_layer

        handlers = {layer: joined(layer) for layer in (F.conv2d, F.linear)}
        detached = images.detach()
        with Interception(handlers | {torch._C._set_grad_enabled: lambda _: None}):
            return forward(detached)

    return logits
