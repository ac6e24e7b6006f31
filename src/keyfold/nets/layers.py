"""Parts that several networks share."""

from torch import Tensor, nn

Shape = tuple[int, int, int]
"""C×H×W of one image."""


class Centre(nn.Module):
    """Maps [0, 1] to [-1, 1]."""

    def forward(self, images: Tensor) -> Tensor:
        return images * 2 - 1


def normed_conv(inputs: int, outputs: int, side: int = 3, stride: int = 1) -> list[nn.Module]:
    """Return a padded convolution and its batch norm."""
    return [nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False), nn.BatchNorm2d(outputs)]
