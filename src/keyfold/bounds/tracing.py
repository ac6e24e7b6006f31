"""Traces a model into PyTorch's own operators, and turns those into layers that can be bounded."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_map

from keyfold.bounds.layers import Activation, Affine, MaxPool, Nonlinear, Rectifier
from keyfold.core.bpda import Forward
from keyfold.core.convolution import TiledTranspose
from keyfold.core.dispatch import operator_name
from keyfold.support.errors import Unprovable, first_line

_SAME = {"alias", "clone", "detach", "to_copy", "lift_fresh_copy"}
_RESHAPES = {"view", "unsafe_view", "squeeze", "unsqueeze"}
_MOVES = {"permute", "transpose", "t", "expand", "slice", "select", "cat", "stack", "constant_pad_nd", "flip", "repeat"}
_MOVES |= {"pixel_shuffle", "pixel_unshuffle", "reflection_pad2d", "replication_pad2d"}
_AVERAGES = {"mean", "sum", "avg_pool2d", "adaptive_avg_pool2d", "upsample_bilinear2d", "upsample_nearest2d"}
_SHAPE_ONLY = {"full_like", "zeros_like", "ones_like", "new_zeros", "new_ones", "new_full"}
_ORDER_KEEPING = {"softmax", "log_softmax"}

# For each activation, from its further arguments: its greatest curvature, its kinks, and where it is lowest.
_ACTIVATIONS: dict[str, Any] = {
    "silu": lambda: (0.5, (), -1.278464542761074),
    "hardswish": lambda: (1 / 3, (-3.0, 3.0), -1.5),
    "gelu": lambda approximate="none": (0.8, (), -0.7517915246935645 if approximate == "none" else -0.7524614),
    "sigmoid": lambda: (0.1,),
    "hardsigmoid": lambda: (0.0, (-3.0, 3.0)),
    "tanh": lambda: (0.77,),
    "softplus": lambda beta=1, threshold=20: (beta / 4,) if beta > 0 and threshold >= 20 else (),
    "elu": lambda alpha=1, scale=1, rate=1: (alpha * scale * rate**2, (0.0,)) if min(alpha, scale, rate) > 0 else (),
    "leaky_relu": lambda slope=0.01: (0.0, (0.0,)) if slope >= 0 else (),
    "hardtanh": lambda low=-1, high=1: (0.0, (low, high)),
    "clamp": lambda min=None, max=None: (0.0, tuple(end for end in (min, max) if end is not None)),
}


@dataclass(frozen=True)
class Step:
    """A layer, and the numbers of the steps that feed it. Number 0 is the image."""

    layer: Affine | Nonlinear
    inputs: tuple[int, ...]
    per_value: bool
    """Whether each output depends on one input value alone."""


@dataclass(frozen=True)
class _Variable:
    """A tensor that depends on the image."""

    number: int
    shape: tuple[int, ...]


class Traced:
    """The operators by which `forward` turns one image like `sample` into 1×K logits."""

    def __init__(self, forward: Forward, sample: Tensor) -> None:
        from torch.fx.experimental.proxy_tensor import make_fx  # It loads the compiler, which takes seconds.

        # Fake tensors hold no values, so a branch on the image, or a trip through NumPy, cannot pass for a constant.
        trace = make_fx(torch.func.functionalize(forward), tracing_mode="fake", _allow_non_fake_inputs=True)
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                self._module = trace(sample[:1].clone())
        except Exception as error:  # The model's own code may raise anything when it is given a fake tensor.
            cause = first_line(error)
            raise Unprovable(f"it cannot be traced ({type(error).__name__}: {cause})") from None
        self._module.graph.eliminate_dead_code()
        self._device = sample.device

    def steps(self, replaced: Mapping[Tensor, Tensor] | None = None) -> list[Step]:
        """Return the layers, of which the last gives the logits, before any final softmax.

        They use the model's present weights and buffers, or what those are `replaced` with.
        """
        steps: list[Step] = []
        values: dict[fx.Node, Any] = {}
        *nodes, output = self._module.graph.nodes
        last = output.args[0]
        while _name(last) in _SAME | _ORDER_KEEPING and (_name(last) in _SAME or last.args[1] in (1, -1)):
            last = last.args[0]
        for node in nodes[: nodes.index(last) + 1]:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "placeholder":
                values[node] = _Variable(0, tuple(node.meta["val"].shape))
            elif node.op == "get_attr":
                own = getattr(self._module, node.target)
                values[node] = (replaced or {}).get(own, own)
            elif _name(node) in _SHAPE_ONLY or not _variables((args, kwargs)):
                if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                    raise Unprovable(f"it draws random numbers ({_name(node)})")
                values[node] = node.target(*tree_map(self._zeros, args), **kwargs)
            else:
                values[node] = self._add_step(steps, node, args, kwargs)
        if not isinstance(values[last], _Variable) or values[last].number != len(steps) or not steps:
            raise Unprovable("its logits do not come from the image by PyTorch's operators")
        return steps

    def _zeros(self, value: Any) -> Any:
        return torch.zeros(value.shape, device=self._device) if isinstance(value, _Variable) else value

    def _add_step(self, steps: list[Step], node: fx.Node, args: Any, kwargs: Any) -> _Variable:
        name, variables, value = _name(node), _variables((args, kwargs)), node.meta["val"]
        value = value[0] if isinstance(value, tuple | list) else value
        if not isinstance(value, Tensor) or value.dtype != torch.float32:
            raise Unprovable(f"its operation {name} does not give float32")
        shape, first = tuple(value.shape), variables[0]
        restrided = name in ("as_strided", "as_strided_") and shape == first.shape and max(shape) == value.numel()
        if name in _SAME or restrided or (name == "getitem" and args[1] == 0):
            return first

        def bound(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
            """Return `function` of the operator's arguments, as a function of those that depend on the image."""

            def call(*tensors: Tensor) -> Tensor:
                given = iter(tensors)
                filled = tree_map(lambda one: next(given) if isinstance(one, _Variable) else one, (args, kwargs))
                return function(*filled[0], **filled[1])

            return call

        varying = [isinstance(one, _Variable) for one in args]
        layer: Affine | Nonlinear | None = _nonlinear(name, bound(node.target), args, kwargs, shape, self._device)  # type: ignore[arg-type]
        if not layer and (forms := _affine(name, node.target, varying, args, kwargs, shape)):
            examples = partial(tree_map, self._zeros, variables)
            transpose = _fast_transpose(*args) if name == "convolution" else None
            layer = Affine(bound(forms[0]), forms[1] and bound(forms[1]), examples, transpose)
        if not layer:
            raise Unprovable(f"keyfold has no bounds for its operation {name}")
        per_value = len(variables) == 1 and name not in _AVERAGES | {"convolution", "addmm", "mm"}
        steps.append(Step(layer, tuple(one.number for one in variables), per_value and isinstance(layer, Affine)))
        return _Variable(len(steps), shape)


def _fast_transpose(maps: _Variable, weight: Tensor, *settings: Any) -> Callable[[Tensor], tuple[Tensor]] | None:
    """Take a convolution's arguments. Most of CROWN's time goes on the backward pass of those that read pixels."""
    _, stride, padding, dilation, transposed, _, groups = settings
    ordinary = len(maps.shape) == 4 and len(stride) == len(padding) == 2 and set(dilation) == {1} and groups == 1
    if transposed or not (ordinary and TiledTranspose.pays(weight, stride)):
        return None
    transpose = TiledTranspose(weight, stride[0], padding, torch.contiguous_format)
    return lambda outputs: (transpose(outputs.flatten(0, 1), maps.shape[2:]),)


def _name(node: fx.Node) -> str:
    target: Any = node.target
    return operator_name(target) if hasattr(target, "_schema") else getattr(target, "__name__", "")


def _variables(values: Any) -> list[_Variable]:
    return [one for one in torch.utils._pytree.tree_leaves(values) if isinstance(one, _Variable)]


def _nonlinear(
    name: str, function: Forward, args: Any, kwargs: Any, shape: tuple[int, ...], device: torch.device
) -> Nonlinear | None:
    if any(isinstance(one, Tensor | _Variable) for one in (*args[1:], *kwargs.values())):
        return None
    if name == "relu":
        return Rectifier()
    if name in _ACTIVATIONS and (traits := _ACTIVATIONS[name](*args[1:], **kwargs)):
        return Activation(function, *traits)
    if name != "max_pool2d_with_indices":
        return None
    given = dict(enumerate(args))
    size, stride, padding, dilation = given[1], given.get(2), given.get(3, [0]), given.get(4, [1])
    if set(dilation) != {1}:
        return None
    # A window that overhangs the edge repeats the values there, which leaves its maximum as it is.
    down, across = (
        (torch.arange(shape[axis])[:, None] * (stride or size)[at] - padding[at] + torch.arange(size[at])).clamp(
            0, args[0].shape[axis] - 1
        )
        for axis, at in ((-2, 0), (-1, -1))
    )
    places = torch.arange(torch.Size(args[0].shape).numel()).view(-1, *args[0].shape[-2:])
    windows = places[:, down[:, None, :, None], across[None, :, None, :]]
    return MaxPool(windows.flatten(0, 2).flatten(1).to(device), shape)


def _affine(
    name: str, operator: Any, varying: list[bool], args: Any, kwargs: Any, shape: tuple[int, ...]
) -> tuple[Callable[..., Any], Callable[..., Any] | None] | None:
    """Return the function and magnitude that `Affine` takes, if the operator is affine in the `varying` arguments."""
    only = varying.index(True) if sum(varying) == 1 else None
    if name in _RESHAPES:
        return lambda x, *_: x.reshape(shape), None
    if name in _MOVES:
        return operator, None
    if name in _AVERAGES:
        return operator, operator
    if any(value not in (1, None) for value in kwargs.values()):
        return None
    if name in ("add", "sub", "rsub", "neg") and args[2:] in ((), (1,)):
        return operator, lambda *terms, **_: sum(
            x.expand(shape) for x, varies in zip(terms, varying, strict=True) if varies
        )
    if (name in ("mul", "mm") and only is not None) or (name == "div" and only == 0):
        return operator, lambda *factors, **_: operator(*(x if at == only else abs(x) for at, x in enumerate(factors)))
    if name == "addmm" and only == 1:
        return operator, lambda bias, x, weight, **_: x @ weight.abs()
    if name == "convolution" and only == 0:
        return operator, lambda x, weight, bias, *geometry: operator(x, weight.abs(), None, *geometry)
    if "batch_norm" in name and only == 0 and args[3] is not None and args[5] is not True:
        _, weight, bias, mean, variance, *_, eps = args
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        scale, shift = (part.view(-1, *[1] * (len(shape) - 2)) for part in (scale, shift))
        return lambda x, *_: x * scale + shift, lambda x, *_: x * scale.abs()
    return None
