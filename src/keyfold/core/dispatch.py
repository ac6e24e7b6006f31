"""Watching the operators that a model runs. Unlike hooks, this also sees inside TorchScript and exported graphs."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

LAYERS = frozenset({"convolution", "conv2d", "linear", "addmm", "mm", "bmm", "matmul", "mv", "einsum"})
"""The operators that apply a network's weights."""


def tensors_in(values: Any) -> list[Tensor]:
    """Return the tensors in nested tuples and lists. PyTorch's `tree_leaves` costs more than most operators."""
    if isinstance(values, tuple | list):
        return [tensor for value in values for tensor in tensors_in(value)]
    return [values] if isinstance(values, Tensor) else []


def operator_name(operator: Any) -> str:
    """Return `softmax` for `aten._softmax.default`. An in-place operator keeps its trailing underscore."""
    return str(operator.overloadpacket.__name__).lstrip("_")


class OperatorWatcher(TorchDispatchMode, ABC):
    """Hands each operator that runs inside the block to `run`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(func, args, kwargs or {})

    @abstractmethod
    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return `operator(*args, **kwargs)`."""
