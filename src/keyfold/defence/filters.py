"""Block 1: pre-filters, which move an image back towards natural ones. They hold no secret."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from keyfold.core.bpda import straight_through
from keyfold.nets import Shape
from keyfold.support.errors import ModelError, require
from keyfold.support.spec import Spec

_BEYOND = 1e4  # Far outside the pixel range.
# A fitted threshold lets an attacker trip at most this share of the values, and still catches white planted in black.
_TRIPPED_SHARE, _LOWEST_THRESHOLD, _HIGHEST_THRESHOLD = 1e-3, 0.1, 0.98
_SWITCH_WIDTH = 0.015  # In pixel units, the width of the sigmoid that replaces the outlier test in the backward pass.


def _middle(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return a.minimum(b).maximum(a.maximum(b).minimum(c))


def _thirds(values: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    length = values.shape[dim] - 2
    return values.narrow(dim, 0, length), values.narrow(dim, 1, length), values.narrow(dim, 2, length)


def _window_sums(images: Tensor) -> Tensor:
    top, middle, bottom = _thirds(F.pad(images, (1, 1, 1, 1)), -2)
    left, centre, right = _thirds(top + middle + bottom, -1)
    return left + centre + right


class _Windows(nn.Module):
    """Statistics of the 3×3 window around each pixel. Windows shrink at the border."""

    counts: Tensor
    frames: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        _, height, width = shape
        require(min(height, width) > 1, "a 3×3 filter needs images of at least 2×2 pixels")
        self.register_buffer("counts", _window_sums(torch.ones(height, width)), persistent=False)
        # Pad with alternating ± extremes: the median of nine is then the lower or upper median of the real pixels.
        frame = (1 - 2 * ((torch.arange(height + 2)[:, None] + torch.arange(width + 2)) % 2)) * _BEYOND
        frame[1:-1, 1:-1] = 0
        self.register_buffer("frames", torch.stack([frame, -frame])[:, None, None], persistent=False)

    def median(self, images: Tensor) -> Tensor:
        top, centre, bottom = _thirds(F.pad(images, (1, 1, 1, 1)) + self.frames, -2)
        less, more = top.minimum(centre), top.maximum(centre)
        lows, highs = _thirds(less.minimum(bottom), -1), _thirds(more.maximum(bottom), -1)
        middles = _middle(*_thirds(less.maximum(more.minimum(bottom)), -1))
        both = _middle(lows[0].maximum(lows[1]).maximum(lows[2]), middles, highs[0].minimum(highs[1]).minimum(highs[2]))
        return (both[0] + both[1]) / 2


class _Median(_Windows):
    def forward(self, images: Tensor) -> Tensor:
        return self.median(images)


class _LocalMean(_Windows):
    def forward(self, images: Tensor) -> Tensor:
        return _window_sums(images) / self.counts


class _Outliers(_Windows):
    def __init__(self, shape: Shape, threshold: float) -> None:
        super().__init__(shape)
        # An 8-bit difference can equal the threshold exactly; rounding must not decide such a pixel.
        self.threshold = threshold + 1e-6

    def forward(self, images: Tensor) -> Tensor:
        outlying = (images.detach() - self.median(images.detach())).abs() > self.threshold
        return torch.where(outlying, self._neighbours(images), images)

    def _neighbours(self, images: Tensor) -> Tensor:
        return (_window_sums(images) - images) / (self.counts - 1)

    def softened(self, images: Tensor) -> Tensor:
        """Return the same values, with a gradient that shows where a small push would trip the rule."""
        excess = (images - self.median(images)).abs() - self.threshold
        switch = straight_through((excess > 0).float(), (excess / _SWITCH_WIDTH).sigmoid())
        return images.lerp(self._neighbours(images), switch)


class _Autoencoder(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(channels, width, 5, 2, 2), nn.SiLU())
        self.decoder = nn.Sequential(nn.Conv2d(width, 4 * channels, 3, 1, 1), nn.PixelShuffle(2))

    def forward(self, images: Tensor) -> Tensor:
        decoded: Tensor = self.decoder(self.encoder(images * 2 - 1))
        return decoded[..., : images.shape[2], : images.shape[3]].float().sigmoid()


class _Custom(nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.calls_user_code = True
        self.function = [function]  # In a list, so that a module's weights stay the caller's: not trained, not saved.

    def forward(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            filtered = torch.as_tensor(self.function[0](images.detach().clone())).to(images)
        if filtered.shape != images.shape:
            raise ModelError("a custom filter must return images of the shape that it was given, N×C×H×W")
        return straight_through(filtered, images)


def with_bpda(filter: nn.Module, images: Tensor) -> Tensor:
    """Return the filtered images, with a BPDA gradient: a softened outlier test, or else the identity."""
    if isinstance(filter, _Outliers):
        return filter.softened(images)
    return straight_through(filter(images.detach()), images)


class _Filter(Spec):
    @abstractmethod
    def build(self, shape: Shape) -> nn.Module:
        """Return the module that filters N×C×H×W images in [0, 1], whose C×H×W is `shape`."""

    def fitted(self, images: Tensor, change: float) -> Self:
        """Return the filter with what it leaves open set for float `images`, whose values may move by `change`."""
        return self


class NoFilter(_Filter):
    """Leaves images as they are."""

    kind: Literal["none"] = "none"

    def build(self, shape: Shape) -> nn.Module:
        return nn.Identity()


class Outliers(_Filter):
    """The paper's rule: a value more than `threshold` from its 3×3 median becomes the mean of its neighbours.

    With no threshold, training sets one from the data and the threats.
    """

    kind: Literal["outliers"] = "outliers"
    threshold: float | None = Field(default=None, ge=0, le=1)

    def build(self, shape: Shape) -> nn.Module:
        return _Outliers(shape, _HIGHEST_THRESHOLD if self.threshold is None else self.threshold)

    def fitted(self, images: Tensor, change: float) -> Self:
        """Set a threshold that nearly no value passes, even if it and its median move `change` apart each."""
        if self.threshold is not None:
            return self
        _, channels, height, width = images.shape
        gaps = (images - _Windows((channels, height, width)).median(images)).abs().flatten()
        usual = float(gaps.kthvalue(math.ceil((1 - _TRIPPED_SHARE) * len(gaps))).values)
        return self.but(threshold=round(min(_HIGHEST_THRESHOLD, max(_LOWEST_THRESHOLD, usual + 2 * change)), 3))


class Median(_Filter):
    """Each value becomes the median of its 3×3 window."""

    kind: Literal["median"] = "median"

    def build(self, shape: Shape) -> nn.Module:
        return _Median(shape)


class LocalMean(_Filter):
    """Each value becomes the mean of its 3×3 window."""

    kind: Literal["mean"] = "mean"

    def build(self, shape: Shape) -> nn.Module:
        return _LocalMean(shape)


class Autoencoder(_Filter):
    """A small network, trained first for `epochs`, to undo Gaussian noise of deviation `noise` in pixel units."""

    kind: Literal["autoencoder"] = "autoencoder"
    noise: float = Field(default=0.1, ge=0, le=1)
    width: int = Field(default=16, ge=1, le=256)
    epochs: int = Field(default=3, ge=1)

    def build(self, shape: Shape) -> nn.Module:
        return _Autoencoder(shape[0], self.width)


class Custom(_Filter):
    """Any `function` from N×C×H×W images to the same, such as BM3D. Gradients pass it straight through.

    A bundle stores no code, so the function is passed again on loading: `load(path, filter=function)`.
    """

    kind: Literal["custom"] = "custom"
    function: Callable[[Tensor], Any] | None = Field(default=None, exclude=True)

    def build(self, shape: Shape) -> nn.Module:
        if self.function is None:
            raise ModelError("this model has a custom filter, which a bundle cannot hold: pass load(..., filter=...)")
        return _Custom(self.function)


Filter = Annotated[NoFilter | Outliers | Median | LocalMean | Autoencoder | Custom, Field(discriminator="kind")]
