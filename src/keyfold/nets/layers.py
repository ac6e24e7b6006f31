"""Parts that several networks share."""

import torch.nn.functional as F
from torch import Tensor, nn

Shape = tuple[int, int, int]
"""C×H×W of one image."""


class Centre(nn.Module):
    """Maps [0, 1] to [-1, 1]."""

    def forward(self, images: Tensor) -> Tensor:
        return images * 2 - 1


class Tiles(nn.Module):
    """Moves each 2×2 tile into channels. A strided convolution would do, but its backward pass is far slower."""

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        tiles: Tensor = F.pad(images, (0, width % 2, 0, height % 2)).unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
        return tiles.permute(0, 1, 3, 5, 2, 4).flatten(1, 3)


def normed_conv(inputs: int, outputs: int, side: int = 3, stride: int = 1) -> list[nn.Module]:
    """Return a padded convolution and its batch norm."""
    return [nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False), nn.BatchNorm2d(outputs)]
