"""Small networks that train in minutes on a CPU, for images of any size."""

from torch import nn

from keyfold.nets.layers import Centre, Shape, normed_conv

_LARGEST_MAP = 8  # The longest side of the feature map that the dense head takes.


def compact(shape: Shape, classes: int, *, width: int, depth: int) -> nn.Module:
    """Halve the image until it is small, with `depth` convolutions at each later size, then classify it densely.

    Strides replace pooling, and SiLU replaces ReLU: smooth gradients make one attack step go further in training.
    """
    channels, height, across = shape
    layers: list[nn.Module] = [Centre()]
    stage = 0
    while stage < 2 or max(height, across) > _LARGEST_MAP:
        wider = width * min(2**stage, 4)
        layers += [*normed_conv(channels, wider, 3 if stage else 5, stride=2), nn.SiLU()]
        for _ in range(depth - 1):
            layers += [*normed_conv(wider, wider), nn.SiLU()]
        channels, height, across, stage = wider, -(-height // 2), -(-across // 2), stage + 1
    hidden = 4 * width
    head = [nn.Flatten(), nn.Linear(channels * height * across, hidden), nn.SiLU(), nn.Linear(hidden, classes)]
    return nn.Sequential(*layers, *head)
