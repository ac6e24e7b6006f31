"""Convolutions with fixed weights, faster than a CPU library's own in float32.

Wide 3×3 layers use Winograd's F(4, 3) (Lavin and Gray, 2016), which needs a quarter of the multiplications. The
backward pass of a layer that reads pixels has too few channels to fill the processor's vectors, so it yields tiles.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[int, int]

_TILE, _WINDOW = 4, 6  # The side of Winograd's output tile, and of the input that it needs.
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # With these interpolation points the error is about 1e-6 of the output.
# With fewer channels, moving the tiles costs more than is saved. With more, or few tiles, reading the weights does.
_FEWEST_CHANNELS, _MOST_CHANNELS = 64, 256
_FEWEST_TILES, _FEWEST_IN_A_BATCH = 4, 16
# With AVX-512, an AMD core convolves far faster than it multiplies matrices, and Winograd takes half as long again.
WINOGRAD_PAYS = torch.backends.cpu.get_cpu_capability() != "AVX512"
_TILE_VALUES = 1 << 17  # So many values of tiles are worked on at once, to stay in the cache.
_MOST_CHANNELS_TO_TILE, _FULL_TILE = 8, 12  # A tile should have at least so many values, to fill the vectors.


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


class TiledTranspose:
    """The backward pass of a convolution, as a forward one that yields square tiles. It is fastest on this `layout`."""

    def __init__(self, weight: Tensor, stride: int, padding: Sequence[int], layout: torch.memory_format) -> None:
        self._weight, self._stride, self._padding, self._layout = weight, stride, padding, layout
        self._side = stride if weight.shape[1] * stride**2 >= _FULL_TILE else 4 // stride * stride
        self._places: dict[object, Tensor] = {}

    @staticmethod
    def pays(weight: Tensor, stride: Sequence[int]) -> bool:
        """Tell whether it is faster than PyTorch's own backward pass."""
        narrow = weight.shape[1] <= (_MOST_CHANNELS_TO_TILE if stride[0] > 1 else 1)
        return weight.is_cpu and stride[0] == stride[1] and narrow and len(weight) > weight.shape[1]

    @functools.cached_property
    def _kernels(self) -> tuple[Tensor, list[int]]:
        """The weights that map a gradient to tiles, and the padding that they assume in front."""
        weights, side, stride, leads = self._weight, self._side, self._stride, []
        for length, pad in zip(self._weight.shape[2:], self._padding, strict=True):
            offsets = torch.arange(-((length - 1 - pad) // stride), (side - 1 + pad) // stride + 1, device="cpu")
            taps = torch.arange(side, device="cpu")[:, None] + pad - stride * offsets
            picks = (taps[..., None] == torch.arange(length, device="cpu")).float()
            weights = torch.tensordot(weights, picks, ([2], [2]))
            leads.append(-int(offsets[0]))
        return weights.permute(1, 2, 4, 0, 3, 5).flatten(0, 2).clone(memory_format=self._layout), leads

    def __call__(self, gradient: Tensor, size: Sequence[int]) -> Tensor:
        """Return the gradient of the N×C×H×W input, whose `size` is H×W, from that of the output."""
        (kernels, leads), side, step = self._kernels, self._side, self._side // self._stride
        # Padding is the same on both ends, so whole tiles are added in front until the far end is covered too.
        added, padding = [], []
        for length, given, taps, lead in zip(size, gradient.shape[2:], kernels.shape[2:], leads, strict=True):
            missing = (math.ceil(length / side) - 1) * step + taps - given - 2 * lead
            added.append(max(0, math.ceil(missing / step), math.ceil(-lead / step)))
            padding.append(lead + step * added[-1])
        tiles = F.conv2d(gradient, kernels, None, step, padding).contiguous(memory_format=self._layout)
        count = tiles[0].numel()
        if (name := tuple(size)) not in self._places:
            numbers = torch.arange(count, device="cpu").as_strided(tiles.shape[1:], tiles.stride()[1:])
            pixels = F.pixel_shuffle(numbers, side).narrow(1, side * added[0], size[0])
            self._places[name] = pixels.narrow(2, side * added[1], size[1]).flatten()
        rows = tiles.as_strided((len(tiles), count), (count, 1))
        return rows.index_select(1, self._places[name]).view(len(tiles), -1, *size)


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
        plain = WINOGRAD_PAYS and weight.shape[2:] == (3, 3) and stride == padding == (1, 1)
        self._wide = plain and all(_FEWEST_CHANNELS <= count <= _MOST_CHANNELS for count in weight.shape[:2])
        self._by_tiles = TiledTranspose(weight, stride[0], padding, torch.channels_last)

    def __call__(self, maps: Tensor) -> Tensor:
        """Return the convolution of N×C×H×W `maps`."""
        apply: Any = _Linear.apply
        # BPDA follows the operators of a pass, and must meet a convolution among them.
        if not len(maps) or torch._C._len_torch_dispatch_stack():
            return self._directly(maps)
        if self._wide and self._fills_tiles(maps):
            return apply(maps, self._by_winograd, self._back_by_winograd)  # type: ignore[no-any-return]
        if maps.requires_grad and TiledTranspose.pays(self.weight, self.stride):
            return apply(maps, self._directly, self._by_tiles)  # type: ignore[no-any-return]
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
