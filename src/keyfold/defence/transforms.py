"""Block 2: transforms. Each is a pair of matrices with orthonormal rows, one for an image's columns, one for its rows.

The fixed ones put low frequencies first, so that their coefficients split into the paper's four sub-bands.
"""

import math
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from keyfold.defence.key import Key
from keyfold.support.spec import Spec


class Basis(nn.Module):
    """Takes …×H×W images to coefficients and back."""

    down: Tensor
    across: Tensor

    def __init__(self, down: Tensor, across: Tensor) -> None:
        super().__init__()
        self.register_buffer("down", down.float(), persistent=False)
        self.register_buffer("across", across.float(), persistent=False)
        self.size = len(down), len(across)  # The height and width of the coefficients.

    def matrices(self) -> tuple[Tensor, Tensor]:
        """Return the matrices that act down the columns and across the rows."""
        return self.down, self.across

    def forward(self, images: Tensor, change: nn.Module) -> Tensor:
        """Return `images` with `change` applied to their coefficients."""
        down, across = self.matrices()
        # Products from the right handle all colour channels in one matrix product; from the left, one by one.
        coefficients = ((images @ across.T).mT.contiguous() @ down.T).mT
        restored: Tensor = (change(coefficients).mT.contiguous() @ down).mT.contiguous() @ across
        return restored


class _Pixels(Basis):
    def forward(self, images: Tensor, change: nn.Module) -> Tensor:
        changed: Tensor = change(images)
        return changed


class _Rotated(Basis):
    def __init__(self, down: Tensor, across: Tensor) -> None:
        super().__init__(down, across)
        self.turns = nn.ParameterList(torch.zeros(len(matrix) ** 2) for matrix in (down, across))

    def matrices(self) -> tuple[Tensor, Tensor]:
        def turned(start: Tensor, turn: Tensor) -> Tensor:
            # The Cayley transform of a skew matrix is a rotation, whatever training makes of `turn`.
            skew = turn.view_as(start) - turn.view_as(start).T
            same = torch.eye(len(start), device=start.device)
            rotated: Tensor = torch.linalg.solve_ex(same + skew, (same - skew) @ start).result
            return rotated

        return turned(self.down, self.turns[0]), turned(self.across, self.turns[1])


class _Transform(Spec):
    fixed: ClassVar[bool] = True
    """Whether anyone can compute it, with neither key nor weights."""

    basis: ClassVar[type[Basis]] = Basis

    def matrix(self, length: int, key: Key) -> Tensor:
        """Return the float64 matrix for one axis of `length` pixels."""
        return torch.eye(length, dtype=torch.float64)

    def build(self, height: int, width: int, key: Key) -> Basis:
        """Return the module that transforms images of `height`×`width` pixels."""
        return self.basis(self.matrix(height, key.derive("down")), self.matrix(width, key.derive("across")))


class _Cosines(_Transform):
    def matrix(self, length: int, key: Key) -> Tensor:
        place = torch.arange(length, dtype=torch.float64)
        waves = torch.cos(math.pi * place[:, None] * (place + 0.5) / length)
        return waves / waves.square().sum(1, keepdim=True).sqrt()


class Identity(_Transform):
    """No transform: the keyed processing acts on pixels."""

    kind: Literal["identity"] = "identity"
    basis = _Pixels


class DCT(_Cosines):
    """The orthonormal DCT-II of the whole image."""

    kind: Literal["dct"] = "dct"


class DFT(_Transform):
    """The Fourier transform in its real form, a cosine and a sine for each frequency, so that images stay real."""

    kind: Literal["dft"] = "dft"

    def matrix(self, length: int, key: Key) -> Tensor:
        place = torch.arange(length, dtype=torch.float64)
        row = place[:, None]
        angle = 2 * math.pi * ((row + 1) // 2) * place / length
        waves = torch.where((row % 2 == 0) & (row > 0), angle.sin(), angle.cos())
        return waves / waves.square().sum(1, keepdim=True).sqrt()


class DWT(_Transform):
    """One level of the Haar wavelet transform. On an odd side, the last pixel joins the low band as it is."""

    kind: Literal["dwt"] = "dwt"

    def matrix(self, length: int, key: Key) -> Tensor:
        pixels = super().matrix(length, key)
        first, second = pixels[0 : length - 1 : 2], pixels[1::2]
        return torch.cat([(first + second) / 2**0.5, pixels[length // 2 * 2 :], (first - second) / 2**0.5])


class Projection(_Transform):
    """A random orthonormal projection drawn from the key, onto the share `keep` of each axis."""

    kind: Literal["projection"] = "projection"
    keep: float = Field(default=1.0, gt=0, le=1)
    fixed = False

    def matrix(self, length: int, key: Key) -> Tensor:
        columns, triangle = torch.linalg.qr(key.normal(length, max(1, round(self.keep * length))))
        # Fixing the signs makes the factors unique, so that every LAPACK gives the same ones.
        rows: Tensor = (columns * triangle.diagonal().sign()).T
        return rows


class Learnable(_Cosines):
    """An orthonormal transform that starts as the DCT and is trained with its classifier."""

    kind: Literal["learnable"] = "learnable"
    fixed = False
    basis = _Rotated


Transform = Annotated[Identity | DCT | DFT | DWT | Projection | Learnable, Field(discriminator="kind")]
