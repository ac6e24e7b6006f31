"""Finds out whether mirroring an image keeps its label, as it does for flowers and does not for arrows or digits."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from keyfold.data import Split
from keyfold.support.images import to_float

# The test takes 64 images of each class, or fewer to stay near 1,024 in all, but never fewer than 12.
_PER_CLASS, _MOST_IMAGES, _FEWEST = 64, 1024, 12
# A class has a direction if this share of its images, and more than chance allows, can be told from their mirrors.
_DIRECTED, _STANDARD_ERRORS = 0.7, 2.5
# Feature maps are averaged down to this side, which still tells left from right.
_SIDE = 2


def _features(network: nn.Module, images: Tensor) -> Tensor:
    """Return the image and each layer's feature map, all pooled, as one row for each image."""
    maps = [images]
    for layer in list(network.children())[:-3]:
        maps.append(layer(maps[-1]))
    return torch.cat([F.adaptive_avg_pool2d(one, _SIDE).flatten(1) for one in (maps[0], *maps[5:])], 1)


@torch.no_grad()
def mirroring_keeps_labels(network: nn.Module, train: Split) -> bool:
    """Tell whether, in every class, a pretrained `network`'s features cannot tell the images from their mirrors.

    Each image's difference from its mirror is compared with the mean difference of the others in its class. If the
    class has no direction, half of these agree.
    """
    classes = train.labels.unique()
    count = max(_FEWEST, min(_PER_CLASS, _MOST_IMAGES // len(classes)))
    for label in classes:
        images = to_float(train.images[(train.labels == label).nonzero()[:count, 0]]).cpu()
        if len(images) < _FEWEST:
            return False
        differences = _features(network, images) - _features(network, images.flip(3))
        differences = differences / differences.square().mean(0).sqrt().clamp_min(1e-6)
        agree = ((differences * (differences.sum(0) - differences)).sum(1) > 0).float().mean()
        if agree > min(0.9, max(_DIRECTED, 0.5 + _STANDARD_ERRORS * 0.5 / len(images) ** 0.5)):
            return False
    return True
