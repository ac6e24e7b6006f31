"""Block 3: keyed processing of the coefficients. One mask serves all colour channels, and no mask is ever saved."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from keyfold.defence.key import Key
from keyfold.support.spec import Spec

Size = tuple[int, int]


class _Masked(nn.Module):
    """Computes `operation(coefficients, mask)`, with one secret mask."""

    mask: Tensor

    def __init__(self, operation: Callable[[Tensor, Tensor], Tensor], mask: Tensor) -> None:
        super().__init__()
        self.operation = operation
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, coefficients: Tensor) -> Tensor:
        return self.operation(coefficients, self.mask)


def _reorder(coefficients: Tensor, order: Tensor) -> Tensor:
    return coefficients.flatten(-2).index_select(-1, order).view(coefficients.shape)


class _Banded(Spec):
    bands: str = Field(default="LVHD", pattern="^[LVHD]{1,4}$")
    """The quadrants that it acts on: L top left, V bottom left, H top right, D bottom right."""

    @abstractmethod
    def build(self, size: Size, key: Key) -> nn.Module:
        """Return the module that changes …×H×W coefficients, whose H×W is `size`, as `key` says."""

    def region(self, size: Size) -> Tensor:
        """Mark the H×W coefficients that it may change, as far as someone without the key can tell."""
        bottom, right = (torch.arange(length) >= (length + 1) // 2 for length in size)
        return torch.tensor([band in self.bands for band in "LHVD"])[2 * bottom[:, None] + right]


def _flips(region: Tensor, amount: float, key: Key) -> nn.Module:
    return _Masked(torch.mul, torch.where(region & (key.uniform(*region.shape) < amount / 2), -1.0, 1.0))


class SignFlips(_Banded):
    """Gives the share `amount` of the coefficients in `bands` a random sign: the paper's section 4."""

    kind: Literal["flips"] = "flips"
    amount: float = Field(default=1.0, gt=0, le=1)

    def build(self, size: Size, key: Key) -> nn.Module:
        return _flips(self.region(size), self.amount, key)


class SecretBands(_Banded):
    """Sign flips in `count` rectangles at secret places, which may overlap. Each spans the share `size` of a side."""

    kind: Literal["secret-bands"] = "secret-bands"
    amount: float = Field(default=1.0, gt=0, le=1)
    count: int = Field(default=1, ge=1, le=64)
    size: float = Field(default=0.5, gt=0, le=1)

    def build(self, size: Size, key: Key) -> nn.Module:
        height, width = (max(1, round(self.size * length)) for length in size)
        chosen = torch.zeros(size, dtype=torch.bool)
        for down, across in key.derive("places").uniform(self.count, 2).tolist():
            top, left = int(down * (size[0] - height + 1)), int(across * (size[1] - width + 1))
            chosen[top : top + height, left : left + width] = True
        return _flips(chosen & self.region(size), self.amount, key)


class Permutation(_Banded):
    """Shuffles the share `amount` of the coefficients in `bands` among themselves."""

    kind: Literal["permutation"] = "permutation"
    amount: float = Field(default=1.0, gt=0, le=1)

    def build(self, size: Size, key: Key) -> nn.Module:
        moved = (self.region(size) & (key.uniform(*size) < self.amount)).flatten().nonzero()[:, 0]
        order = torch.arange(size[0] * size[1])
        order[moved] = moved[key.derive("order").permutation(len(moved))]
        return _Masked(_reorder, order)


class Sampling(_Banded):
    """Lossy sampling: sets the share `amount` of the coefficients in `bands` to zero."""

    kind: Literal["sampling"] = "sampling"
    amount: float = Field(default=0.5, gt=0, lt=1)

    def build(self, size: Size, key: Key) -> nn.Module:
        return _Masked(torch.mul, (~(self.region(size) & (key.uniform(*size) < self.amount))).float())


class Noise(_Banded):
    """Adds one fixed Gaussian pattern of deviation `amount`, in pixel units, to `bands`: the paper's section 2.1."""

    kind: Literal["noise"] = "noise"
    amount: float = Field(default=0.1, gt=0, le=10)

    def build(self, size: Size, key: Key) -> nn.Module:
        return _Masked(torch.add, (self.amount * key.normal(*size) * self.region(size)).float())


Scrambler = Annotated[SignFlips | SecretBands | Permutation | Sampling | Noise, Field(discriminator="kind")]
