"""Gradients for a model that hides its own: backward pass differentiable approximation (Athalye et al., 2018).

The model runs as it always does. Beside each tensor that depends on the images runs a differentiable shadow, which
passes rounding, quantisation, `detach` and `no_grad` as if they were not there.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from keyfold.core.dispatch import LAYERS, OperatorWatcher, operator_name, tensors_in

Forward = Callable[[Tensor], Tensor]

_STEPS = frozenset(
    {"round", "floor", "ceil", "trunc", "detach", "to", "to_copy", "type_as", "dequantize", "quantize_per_tensor"}
)
_THRESHOLDS = {"sign": 1, "sgn": 1, "gt": 1, "ge": 1, "heaviside": 1, "lt": -1, "le": -1}
_QUANTISATION_ARGUMENTS = frozenset(
    {"scale", "zero_point", "output_scale", "output_zero_point", "Y_scale_i", "Y_zero_point_i", "inplace"}
)


def straight_through(value: Tensor, smooth: Tensor) -> Tensor:
    """Return `value`, with the gradient of `smooth`."""
    return value.detach() + (smooth - smooth.detach())


class _WithValue(torch.autograd.Function):
    """`straight_through` for any real tensor: also a quantised one, integers, and infinite values."""

    @staticmethod
    def forward(ctx: Any, shadow: Tensor, value: Tensor) -> Tensor:
        value = value.dequantize() if value.is_quantized else value
        return value.to(value.dtype if value.is_floating_point() else torch.float32, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


_with_value: Callable[[Tensor, Tensor], Tensor] = _WithValue.apply


def _dequantised(operator: Any, args: tuple[Any, ...]) -> Tensor:
    """Return what one of PyTorch's quantised operators computes, in floats."""
    name = operator_name(operator).removeprefix("quantized_")
    kind = name.replace("_relu", "") if name != "leaky_relu" else name
    names = (argument.name for argument in operator._schema.arguments)
    args = tuple(value for value, name in zip(args, names, strict=False) if name not in _QUANTISATION_ARGUMENTS)
    output: Tensor
    if kind.startswith(("conv2d", "linear")):
        packed = args[1]
        weight, bias = packed.unpack()
        weight = weight.dequantize() if weight.is_quantized else weight
        if kind.startswith("linear"):
            output = F.linear(args[0], weight, bias)
        else:
            geometry = packed.stride(), packed.padding(), packed.dilation(), packed.groups()
            output = F.conv2d(args[0], weight, bias, *geometry)
    elif kind.startswith("batch_norm"):
        input, weight, bias, mean, variance, eps = args
        output = F.batch_norm(input, mean, variance, weight, bias, eps=eps)
    else:
        output = getattr(torch.ops.aten, kind.removesuffix("_scalar"))(*args)
    return output if kind == name else output.relu()


class _Shadows(OperatorWatcher):
    """Keeps a shadow for each tensor that depends on `images`. Shadows carry gradients; values are the real ones."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.images = images
        self.shadows = WeakIdKeyDictionary()

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, smooth = operator_name(operator), None
        # Autograd is switched off where operators are dispatched, and leaving inference mode switches it on again.
        with torch.inference_mode(False):
            if name in LAYERS or (operator.namespace == "quantized" and name.startswith(("conv", "linear"))):
                self._bridge_to_images(args[name == "addmm"])
            if any(tensor in self.shadows for tensor in tensors_in((args, *kwargs.values()))):
                smooth = self._shadow(operator, name.rstrip("_"), args, kwargs)
        result = operator(*args, **kwargs)
        for real, shadow in zip(tensors_in(result), tensors_in(smooth), strict=False):
            if shadow.requires_grad and shadow.shape == real.shape:
                self.shadows[real] = shadow
        return result

    def _bridge_to_images(self, input: Any) -> None:
        """If a layer's input has no shadow, as after a trip through NumPy, treat its preprocessing as the identity."""
        if not isinstance(input, Tensor) or input in self.shadows or isinstance(input, torch.nn.Parameter):
            return
        if input.numel() == self.images.numel():
            self.shadows[input] = self.images.reshape(input.shape)
        elif input.ndim == 4 and input.shape[:2] == self.images.shape[:2]:
            self.shadows[input] = F.interpolate(self.images, input.shape[2:], mode="bilinear")

    def _shadow(self, operator: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in _STEPS:
            return self.shadows.get(args[0])
        # An integer tensor is either a rounded value or an index, and an operator refuses floats for an index.
        for integers in (True, False):

            def with_shadow(value: Any, integers: bool = integers) -> Any:
                if not isinstance(value, Tensor):
                    return list(map(with_shadow, value)) if isinstance(value, list | tuple) else value
                if value in self.shadows and (integers or value.is_floating_point()):
                    return _with_value(self.shadows[value], value.detach())
                return value.dequantize() if value.is_quantized else value.detach().clone()

            with suppress(RuntimeError, IndexError, TypeError, AttributeError):
                given, named = tuple(map(with_shadow, args)), {key: with_shadow(one) for key, one in kwargs.items()}
                if name in _THRESHOLDS:
                    gap = given[0] - (given[1] if name in ("gt", "ge", "lt", "le") else 0)
                    return _THRESHOLDS[name] * (gap / gap.detach().abs().mean().clamp_min(1e-12)).tanh()
                if name == "floor_divide" or named.get("rounding_mode"):
                    return given[0] / given[1]
                if operator.namespace == "quantized" or name.startswith("quantized_"):
                    return _dequantised(operator, given)
                return None if torch.Tag.nondeterministic_seeded in operator.tags else operator(*given, **named)
        return None


def bpda(forward: Forward, *, skip_preprocessing: bool = False) -> Forward:
    """Return `forward` with the same values, and a gradient that passes its non-differentiable steps.

    With `skip_preprocessing`, all that comes before the first layer counts as the identity in the backward pass.
    """

    def logits(images: Tensor) -> Tensor:
        if not images.requires_grad:
            return forward(images)
        watcher, detached = _Shadows(images), images.detach()
        if not skip_preprocessing:
            watcher.shadows[detached] = images
        with torch.no_grad(), warnings.catch_warnings(action="ignore"), watcher:
            output = forward(detached)
        shadow = watcher.shadows.get(output)
        return output if shadow is None else _with_value(shadow, output.detach())

    return logits
