"""Convolutions with fixed weights, faster than a CPU library's own in float32.

Wide 3×3 layers use Winograd's F(4, 3) (Lavin and Gray, 2016), which needs a quarter of the multiplications. The backward
pass of a layer that reads pixels has too few output channels to fill the processor's vectors, so it yields whole tiles.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[int, int]

_TILE, _WINDOW = 4, 6  # The side of Winograd's output tile, and of the input that it needs.
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # With these interpolation points the error is about 1e-6 of the output.
# With fewer channels, moving the tiles costs more than is saved. With more, or with few tiles, reading the weights does.
_FEWEST_CHANNELS, _MOST_CHANNELS = 64, 256
_FEWEST_TILES, _FEWEST_IN_A_BATCH = 4, 16
_TILE_VALUES = 1 << 17  # So many values of tiles are worked on at once, to stay in the cache.
_MOST_COLOURS = 3


@functools.cache
def _transforms() -> tuple[Tensor, Tensor, Tensor]:
    """Return the matrices for a flattened input window, 3×3 kernel and product: Toom-Cook's, on both axes."""

    def powers(count: int) -> Tensor:
        finite = torch.tensor(_POINTS, dtype=torch.float64, device="cpu")[:, None] ** torch.arange(count, device="cpu")
        return torch.cat([finite, torch.eye(count, device="cpu")[-1:]])

    window, kernel, product = (
        torch.kron(one.contiguous(), one.contiguous()).float()
        for one in (powers(_WINDOW).inverse().T, powers(3), powers(_TILE).T)
    )
    return window, kernel, product


@functools.lru_cache(64)
def _places(count: int, height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the pixel of each window's place, the places that are padding, and the tile's place of each output."""
    pixels = torch.arange(count * height * width, device="cpu").view(count, height, width)
    ends = 1, 1 + -width % _TILE, 1, 1 + -height % _TILE
    windows = F.pad(pixels, ends, value=-1).unfold(1, _WINDOW, _TILE).unfold(2, _WINDOW, _TILE).permute(3, 4, 0, 1, 2)
    tiles = torch.arange(_TILE**2 * windows[0, 0].numel(), device="cpu").view(_TILE, _TILE, *windows.shape[2:])
    outputs = tiles.permute(2, 3, 0, 4, 1).flatten(3).flatten(1, 2)[:, :height, :width]
    return windows.flatten().clamp_min(0), (windows.flatten() < 0).nonzero()[:, 0], outputs.contiguous()


def _winograd(maps: Tensor, kernels: Tensor) -> Tensor:
    """Convolve N×C×H×W `maps`, padded by one pixel, with 36×C×K transformed `kernels`."""
    (count, channels, height, width), (window, _, product) = maps.shape, _transforms()
    pixels = maps.movedim(1, -1).contiguous()
    result = maps.new_empty(count, height, width, kernels.shape[2])
    # Large weights are read once for as many images as take the same room.
    size = max(1, max(_TILE_VALUES, kernels.numel() // 2) // pixels[0].numel())
    for part, target in zip(pixels.split(size), result.split(size), strict=True):
        sources, outside, outputs = _places(len(part), height, width)
        windows = part.view(-1, channels).index_select(0, sources).index_fill_(0, outside, 0)
        products = (window @ windows.view(len(window), -1)).view(len(window), -1, channels) @ kernels
        tiles = (product @ products.flatten(1)).view(-1, kernels.shape[2])
        torch.index_select(tiles, 0, outputs.flatten(), out=target.flatten(0, 2))
    return result.movedim(-1, 1)


def _transformed(weight: Tensor) -> Tensor:
    return (_transforms()[1] @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(-1, weight.shape[1], len(weight))


class _Linear(torch.autograd.Function):
    """Applies an affine map that comes with its own transpose."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, apply: Callable[[Tensor], Tensor], transpose: Any) -> Tensor:
        ctx.transpose, ctx.size = transpose, maps.shape[2:]
        # An in-place ReLU may follow, which autograd forbids on a view that a custom function returns.
        return apply(maps).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(gradient, ctx.size), None, None


class FixedConvolution:
    """`F.conv2d` with these arguments, no dilation and one group. It differentiates its input alone."""

    def __init__(self, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair) -> None:
        self.weight, self.bias, self.stride, self.padding = weight, bias, stride, padding
        plain = weight.shape[2:] == (3, 3) and stride == padding == (1, 1)
        self._wide = plain and all(_FEWEST_CHANNELS <= count <= _MOST_CHANNELS for count in weight.shape[:2])
        colours, square = weight.shape[1], stride[0] == stride[1]
        self._reads_pixels = square and colours <= _MOST_COLOURS < len(weight) and (stride[0] > 1 or colours == 1)

    def __call__(self, maps: Tensor) -> Tensor:
        """Return the convolution of N×C×H×W `maps`."""
        apply: Any = _Linear.apply
        if self._wide and self._fills_tiles(maps):
            return apply(maps, self._by_winograd, self._back_by_winograd)  # type: ignore[no-any-return]
        if self._reads_pixels and maps.requires_grad:
            return apply(maps, self._directly, self._back_by_tiles)  # type: ignore[no-any-return]
        return self._directly(maps)

    def _fills_tiles(self, maps: Tensor) -> bool:
        rows, columns = maps.shape[2:]
        tiles = -(-rows // _TILE) * -(-columns // _TILE)
        enough = tiles >= _FEWEST_TILES and len(maps) * tiles >= _FEWEST_IN_A_BATCH
        return enough and 4 * rows * columns >= 3 * tiles * _TILE**2

    def _directly(self, maps: Tensor) -> Tensor:
        return F.conv2d(maps, self.weight, self.bias, self.stride, self.padding)

    @functools.cached_property
    def _kernels(self) -> Tensor:
        return _transformed(self.weight)

    @functools.cached_property
    def _back_kernels(self) -> Tensor:
        return _transformed(self.weight.flip(2, 3).transpose(0, 1))

    def _by_winograd(self, maps: Tensor) -> Tensor:
        result = _winograd(maps, self._kernels)
        return result if self.bias is None else result.add_(self.bias[:, None, None])

    def _back_by_winograd(self, gradient: Tensor, size: Pair) -> Tensor:
        return _winograd(gradient, self._back_kernels)

    @functools.cached_property
    def _tile_weights(self) -> tuple[Tensor, int, list[int]]:
        """The weights that map a gradient to tiles of the input's, the tiles' side, and the padding they assume."""
        stride = self.stride[0]
        side = stride if self.weight.shape[1] * stride**2 >= 12 else 4 // stride * stride
        weights, lead = self.weight, []
        for axis, pad in zip((2, 3), self.padding, strict=True):
            length = self.weight.shape[axis]
            offsets = torch.arange(-((length - 1 - pad) // stride), (side - 1 + pad) // stride + 1, device="cpu")
            taps = torch.arange(side, device="cpu")[:, None] + pad - stride * offsets
            picks = (taps[..., None] == torch.arange(length, device="cpu")).float()
            weights, lead = torch.tensordot(weights, picks, ([2], [2])), [*lead, -int(offsets[0])]
        tiled = weights.permute(1, 2, 4, 0, 3, 5).flatten(0, 2)
        return tiled.contiguous(memory_format=torch.channels_last), side, lead

    def _back_by_tiles(self, gradient: Tensor, size: Pair) -> Tensor:
        weights, side, lead = self._tile_weights
        step = side // self.stride[0]
        # Padding is the same on both ends, so whole tiles are added in front until the far end is covered too.
        shapes = zip(size, gradient.shape[2:], weights.shape[2:], lead, strict=True)
        short = [(-(-whole // side) - 1) * step + taps - have - 2 * first for whole, have, taps, first in shapes]
        extra = [max(0, -(-missing // step), -(first // step)) for missing, first in zip(short, lead, strict=True)]
        padding = [first + step * more for first, more in zip(lead, extra, strict=True)]
        pixels = F.pixel_shuffle(F.conv2d(gradient, weights, None, step, padding), side)
        return pixels.narrow(2, side * extra[0], size[0]).narrow(3, side * extra[1], size[1])
