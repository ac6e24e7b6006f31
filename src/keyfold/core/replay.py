"""Record a GPU's work once as a CUDA graph, and replay it: launching small kernels takes longer than running them."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

Work = Callable[..., Sequence[Tensor]]

# Modules from these packages launch the same kernels in every pass, unless one of `_ADDITIONS` is set on them.
_KNOWN_CODE = ("torch.nn.modules.", "keyfold.nets.", "keyfold.defence.", "keyfold.core.", "keyfold.training.")
_ADDITIONS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks", "forward")


def replayable(model: nn.Module) -> bool:
    """Tell whether `model` surely launches the same kernels in every pass. A user's own code may not."""
    return all(
        type(part).__module__.startswith(_KNOWN_CODE)
        and getattr(part, "momentum", 0) is not None  # such a batch norm reads its count on the host
        and not any(map(vars(part).get, (*_ADDITIONS, "randomised", "calls_user_code")))
        for part in model.modules()
    )


def can_replay(model: nn.Module, device: torch.device) -> bool:
    """Tell whether the passes of `model` on `device` may be recorded."""
    return device.type == "cuda" and replayable(model)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


class Replays:
    """Runs each named function normally for its first `warm_up_calls` calls, and as a CUDA graph after that.

    The work must launch the same kernels on the same shapes each time, and never make the host wait for the device.
    Its Python is not run again. It may draw from `generator` and from the device's own.
    """

    def __init__(self, warm_up_calls: int = 1, generator: torch.Generator | None = None) -> None:
        self._warm_up_calls, self._generator = warm_up_calls, generator
        self._calls: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, _Recording] = {}

    # `work` is not stored: that would make a reference cycle, and freeing a graph during a capture breaks the capture.
    def run(self, name: Hashable, work: Work, *inputs: Tensor) -> Sequence[Tensor]:
        """Return `work(*inputs)`."""
        self._calls[name] += 1
        if self._calls[name] < self._warm_up_calls:
            return work(*inputs)
        with torch.cuda.device(inputs[0].device):
            if self._calls[name] == self._warm_up_calls:
                return self._warm_up(work, inputs)
            if name not in self._recordings:
                self._recordings[name] = self._record(work, [given.clone() for given in inputs])
            recording = self._recordings[name]
            for held, given in zip(recording.inputs, inputs, strict=True):
                held.copy_(given)
            recording.graph.replay()
        # The recordings share their memory, so the next replay may overwrite these.
        return [output.clone() for output in recording.outputs]

    def _warm_up(self, work: Work, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Run once on the capture stream, so that cuDNN and cuBLAS initialise before the capture begins."""
        usual, side = torch.cuda.current_stream(), _side_stream(inputs[0].device)
        side.wait_stream(usual)
        with torch.cuda.stream(side):
            outputs = work(*inputs)
        usual.wait_stream(side)
        return outputs

    def _record(self, work: Work, inputs: Sequence[Tensor]) -> _Recording:
        graph = torch.cuda.CUDAGraph()
        if self._generator is not None:
            graph.register_generator_state(self._generator)
        pool = next((earlier.graph.pool() for earlier in self._recordings.values()), None)
        with torch.cuda.graph(graph, pool, _side_stream(inputs[0].device), capture_error_mode="thread_local"):
            return _Recording(graph, inputs, work(*inputs))
