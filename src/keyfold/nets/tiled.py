"""The networks of `robust` and `certified`, which are built to make the gradient of the input cheap."""

from torch import Tensor, nn

from keyfold.nets.layers import Centre, Shape, Tiles, normed_conv

_LARGEST_MAP = 4  # The longest side of the feature map that the dense head takes.


class _Flatten(nn.Module):
    """Flattens channels-last feature maps without a copy."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.movedim(1, -1).flatten(1)


def tiled(shape: Shape, classes: int, *, width: int | None = None) -> nn.Module:
    """One convolution over tiles, strided ones until the map is small, and a dense head.

    By default grey images get a `width` of 16, past which they gain little, and others 32.
    """
    width = width or (16 if shape[0] == 1 else 32)
    layers: list[nn.Module] = [Centre(), Tiles(), nn.Conv2d(4 * shape[0], width, 3, 1, 1), nn.Hardswish()]
    channels, height, across, stage = width, -(-shape[1] // 2), -(-shape[2] // 2), 0
    while stage < 2 or max(height, across) > _LARGEST_MAP:
        wider = min(2 * channels, 4 * width)
        layers += [nn.Conv2d(channels, wider, 3, 2, 1), nn.Hardswish()]
        channels, height, across, stage = wider, -(-height // 2), -(-across // 2), stage + 1
    layers += [_Flatten(), nn.Linear(channels * height * across, 128), nn.Hardswish()]
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*layers, nn.Linear(128, classes))


def shallow(shape: Shape, classes: int, *, width: int = 32) -> nn.Module:
    """Few, wide layers with ReLU, since each layer loosens a certified bound."""
    layers: list[nn.Module] = [Centre(), Tiles(), *normed_conv(4 * shape[0], width), nn.ReLU()]
    channels, height, across = width, -(-shape[1] // 2), -(-shape[2] // 2)
    while channels == width or max(height, across) > 2 * _LARGEST_MAP:
        layers += [*normed_conv(channels, 2 * width, 3, 2), nn.ReLU()]
        channels, height, across = 2 * width, -(-height // 2), -(-across // 2)
    hidden = [nn.Linear(channels * height * across, 8 * width, bias=False), nn.BatchNorm1d(8 * width), nn.ReLU()]
    return nn.Sequential(*layers, _Flatten(), *hidden, nn.Linear(8 * width, classes))
