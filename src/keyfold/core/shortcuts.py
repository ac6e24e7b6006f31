"""Run a model faster without copying or changing it, by intercepting some of its torch calls.

Every shortcut is tried on sample images and kept only if the logits stay the same, so any model works.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode

from keyfold.core.bpda import Forward
from keyfold.core.convolution import FixedConvolution
from keyfold.core.losses import floored
from keyfold.support.devices import gpu_bytes
from keyfold.support.errors import require

Handlers = dict[Any, Callable[..., Any]]

SAME = 1e-4
"""Two sets of logits are the same if they differ by less than this share of their spread."""

_MOST_COLOUR_CHANNELS = 16  # A convolution with no more input channels than this is taken to read pixels.
_CPU_CHUNK_BYTES = 9 << 20  # The largest activation of a pass on a CPU, chosen to stay in the cache.
_GPU_CHUNK_SHARE = 1 / 16  # The share of a GPU's memory that the activations of a pass may fill.
_GPU_BUSY_BYTES = 512 << 20  # With this many bytes of activations, a pass on a GPU is compute-bound.
_BATCH_NORM_ARGUMENTS = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")


@functools.cache
def has_fast_bfloat16(device: torch.device) -> bool:
    """Tell whether `device` multiplies bfloat16 in hardware. Elsewhere it is slower than float32.

    `KEYFOLD_BFLOAT16=0` or `1` in the environment overrides the answer.
    """
    if forced := os.environ.get("KEYFOLD_BFLOAT16"):
        require(forced in ("0", "1"), f"KEYFOLD_BFLOAT16 must be 0 or 1, not '{forced}'")
        return forced == "1"
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()


class Interception(TorchFunctionMode):
    """Hands the torch calls named in `handlers` to them, and lets the rest through."""

    def __init__(self, handlers: Handlers) -> None:
        super().__init__()
        self.handlers = handlers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handlers.get(func, func)(*args, **(kwargs or {}))


class Survey(Interception):
    """Watches one pass, to learn its calls, the size of its activations, and which batch norms follow a convolution."""

    def __init__(self) -> None:
        super().__init__({F.conv2d: self._conv2d, F.linear: self._linear, F.batch_norm: self._batch_norm})
        self.calls: list[tuple[object, ...]] = []
        """Each call that made a tensor, with its plain arguments and the tensor's shape, type and `requires_grad`."""
        self.activations: list[int] = []
        self.norms: dict[Tensor, dict[str, Any]] = {}
        self._last: tuple[Tensor | None, Tensor | None] = None, None  # The last convolution's weight and output.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Tensor) and not nn.parameter.is_lazy(result):
            settings = [one for one in (*args, *(kwargs or {}).values()) if isinstance(one, int | float | str | None)]
            self.calls.append((func, *settings, result.shape, result.dtype, result.requires_grad))
        return result

    def _conv2d(self, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output = F.conv2d(input, weight, *args, **kwargs)
        self.activations.append(output.nbytes)
        self._last = (weight, output)
        return output

    def _linear(self, *args: Any, **kwargs: Any) -> Tensor:
        output = F.linear(*args, **kwargs)
        self.activations.append(output.nbytes)
        return output

    def _batch_norm(self, *args: Any, **kwargs: Any) -> Tensor:
        call = dict(zip(_BATCH_NORM_ARGUMENTS, args, strict=False)) | kwargs
        weight, output = self._last
        if call.pop("input") is output and isinstance(weight, nn.Parameter) and not call.get("training"):
            self.norms[weight] = call
        return F.batch_norm(*args, **kwargs)

    def chunk(self, sample: Tensor) -> int:
        """Return how many images a pass should take: on a CPU what fits the cache, on a GPU a share of its memory."""
        if sample.is_cpu:
            sizes = self.activations or [32 * sample.nbytes]
            return max(4, min(1024, _CPU_CHUNK_BYTES * len(sample) // max(*sizes, sample.nbytes)))
        return max(2, min(8192, self._fitting(_GPU_CHUNK_SHARE * gpu_bytes(sample.device), sample)))

    def compute_bound(self, sample: Tensor) -> int:
        """Return the smallest batch that is compute-bound."""
        return self.chunk(sample) // 32 if sample.is_cpu else self._fitting(_GPU_BUSY_BYTES, sample)

    def _fitting(self, room: float, sample: Tensor) -> int:
        return int(room * len(sample) / (sum(self.activations or [32 * sample.nbytes]) + sample.nbytes))


class Shortcuts(Interception):
    """Channels-last convolutions, with the batch norms `norms` folded in, and in bfloat16 if `reduced`.

    With `direct`, every convolution is PyTorch's own.
    """

    def __init__(self, norms: dict[Tensor, dict[str, Any]], *, reduced: bool = False, direct: bool = False) -> None:
        handlers: Handlers = {F.conv2d: self._conv2d, F.batch_norm: self._batch_norm, Tensor.view: self._view}
        super().__init__(handlers | ({F.linear: self._linear} if reduced else {}))
        self.norms = norms
        self.reduced, self._direct = reduced, direct
        self._folded = {call["running_mean"] for call in norms.values()}
        self._weights: dict[Tensor, tuple[Tensor, Tensor | None]] = {}
        self._convolutions: dict[object, FixedConvolution] = {}

    def _prepared(self, weight: Tensor, bias: Tensor | None, *, doubled: bool = False) -> tuple[Tensor, Tensor | None]:
        if weight in self._weights:
            return self._weights[weight]
        ready, shift = weight.detach(), None if bias is None else bias.detach()
        if norm := self.norms.get(weight):
            with torch.no_grad():
                scale = (norm["running_var"] + norm.get("eps", 1e-5)).rsqrt()
                scale = scale if norm.get("weight") is None else scale * norm["weight"]
                shift = ((0 if shift is None else shift) - norm["running_mean"]) * scale
                shift = shift if norm.get("bias") is None else shift + norm["bias"]
                ready = ready * scale[:, None, None, None]
        dtype = torch.bfloat16 if self.reduced else ready.dtype
        layout = torch.channels_last if ready.ndim == 4 else torch.contiguous_format
        ready = (ready.repeat(1, 2, 1, 1) if doubled else ready).to(dtype, memory_format=layout, copy=True)
        prepared = ready, None if shift is None else shift.to(dtype)
        # A weight that is computed in each pass is a new tensor each time, so caching it would only leak memory.
        if isinstance(weight, nn.Parameter):
            self._weights[weight] = prepared
        return prepared

    def _conv2d(self, input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(weight, nn.Parameter):
            return F.conv2d(input.to(weight.dtype), weight, bias, *args, **kwargs)
        # bfloat16 would round a small perturbation away, so pixels go in as two parts whose sum keeps 16 bits.
        doubled = (
            self.reduced and input.dtype == torch.float32 and input.shape[1] == weight.shape[1] <= _MOST_COLOUR_CHANNELS
        )
        if doubled:
            coarse = input.bfloat16()
            input = torch.cat([coarse, (input.detach() - coarse.detach()).bfloat16()], 1)
        weight, bias = self._prepared(weight, bias, doubled=doubled)
        ordinary = weight.is_cpu and weight.dtype == torch.float32 and input.ndim == 4 and args[2:] == ((1, 1), 1)
        if self._direct or not ordinary or isinstance(args[1], str):
            return F.conv2d(input.to(weight.dtype), weight, bias, *args, **kwargs)
        if (name := (weight, _pair(args[0]), _pair(args[1]))) not in self._convolutions:
            self._convolutions[name] = FixedConvolution(weight, bias, *name[1:])
        return self._convolutions[name](input.float())

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        # Only layers over tokens use bfloat16. The head is cheap, and sets the precision of the logits.
        if input.ndim > 2:
            weight, bias = self._prepared(weight, bias)
        return F.linear(input.to(weight.dtype), weight, bias)

    def _batch_norm(self, input: Tensor, running_mean: Tensor | None, *args: Any, **kwargs: Any) -> Tensor:
        return input if running_mean in self._folded else F.batch_norm(input, running_mean, *args, **kwargs)

    @staticmethod
    def _view(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        try:
            return tensor.view(*args, **kwargs)
        except RuntimeError:  # channels-last memory cannot be viewed in the order that the model expects
            return tensor.contiguous().view(*args, **kwargs)


def agrees(forward: Forward, sample: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Tell whether `forward` runs on `sample` and gives `expected`, to within a share of the logits' spread."""
    try:
        with torch.no_grad():
            error = (forward(sample).float() - expected).abs().max()
    except Exception:  # a shortcut that this model cannot take is left out, whatever the reason
        return False
    logits = floored(expected)
    spread = logits - logits.mean(1, keepdim=True) if logits.shape[1] > 1 else logits
    return bool(error <= tolerance * spread.abs().max())
