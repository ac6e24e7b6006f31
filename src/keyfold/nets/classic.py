"""The networks of the two papers: stacks of convolutions and pools, and ResNet18."""

import math

from torch import Tensor, nn

from keyfold.nets.layers import Centre, Shape, normed_conv
from keyfold.support.errors import require

POOL = 0
"""In a list of widths, a 2×2 max-pool."""


def stack(
    shape: Shape,
    classes: int,
    *,
    widths: tuple[int, ...],
    dense: tuple[int, ...],
    side: int = 3,
    padded: bool = True,
    batch_norm: bool = False,
) -> nn.Module:
    """Return ReLU convolutions of `side`×`side` and pools, then `dense` layers with dropout after the first."""
    channels, size = shape[0], shape[1:]
    layers: list[nn.Module] = [Centre()]
    for width in widths:
        if width == POOL:
            layers.append(nn.MaxPool2d(2, ceil_mode=padded))
            size = ((size[0] + padded) // 2, (size[1] + padded) // 2)
            continue
        plain = [nn.Conv2d(channels, width, side, padding=side // 2 * padded)]
        layers += [*(normed_conv(channels, width, side) if batch_norm else plain), nn.ReLU(inplace=True)]
        channels, size = width, size if padded else (size[0] - side + 1, size[1] - side + 1)
    require(min(size) > 0, f"images of {shape[1]}×{shape[2]} are too small for this network: try 'compact'")
    layers.append(nn.Flatten())
    features = channels * math.prod(size)
    for index, width in enumerate(dense):
        layers += [nn.Linear(features, width), nn.ReLU(inplace=True), *([] if index else [nn.Dropout(0.5)])]
        features = width
    return nn.Sequential(*layers, nn.Linear(features, classes))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, activation: type[nn.Module]) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *normed_conv(inputs, outputs, 3, stride), activation(), *normed_conv(outputs, outputs)
        )
        self.bypass = nn.Sequential(*([] if inputs == outputs else normed_conv(inputs, outputs, 1, stride)))
        self.activation = activation()

    def forward(self, features: Tensor) -> Tensor:
        joined: Tensor = self.activation(self.body(features) + self.bypass(features))
        return joined


def residual_blocks(activation: type[nn.Module], stages: int = 4) -> list[nn.Module]:
    """Return two blocks for each of the first `stages` of ResNet18."""
    blocks: list[nn.Module] = []
    for inputs, outputs in ((64, 64), (64, 128), (128, 256), (256, 512))[:stages]:
        blocks += [
            _Residual(inputs, outputs, outputs // inputs, activation),
            _Residual(outputs, outputs, 1, activation),
        ]
    return blocks


def resnet18(shape: Shape, classes: int, *, activation: type[nn.Module] = nn.ReLU) -> nn.Module:
    """ResNet18 (He et al., 2016), with the 3×3 stem that is usual for images of up to 64 pixels a side."""
    small = max(shape[1:]) <= 64
    stem = normed_conv(shape[0], 64) if small else [*normed_conv(shape[0], 64, 7, 2), nn.MaxPool2d(3, 2, 1)]
    blocks, head = residual_blocks(activation), [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes)]
    return nn.Sequential(Centre(), *stem, activation(), *blocks, *head)
