"""Classifiers that need no training."""

import torch
from torch import nn

from keyfold.data import Preprocessing
from keyfold.defence import Channel, Key, Layout, scramblers, transforms
from keyfold.nets import architecture_for
from keyfold.training import Classifier, Recipe

KEY = Key(bytes(range(32)))
EVERY_TRANSFORM = (
    Channel(transform=transforms.Identity(), scrambler=scramblers.Permutation()),
    Channel(transform=transforms.DCT(), scrambler=scramblers.SecretBands()),
    Channel(transform=transforms.DFT(), scrambler=scramblers.Sampling()),
    Channel(transform=transforms.DWT(), scrambler=scramblers.Noise()),
    Channel(transform=transforms.Projection(keep=0.7)),
    Channel(transform=transforms.Learnable(), scrambler=scramblers.SignFlips()),
)


def untrained(layout=None, arch="tiny", shape=(1, 12, 12), classes=4, seed=0, **preprocessing):
    """Return a classifier with random weights: three keyed channels unless `layout` says otherwise."""
    architecture = architecture_for(arch)
    recipe = Recipe(layout=layout or Layout.kda(3), arch=architecture.name)
    sides = dict(zip(("channels", "height", "width"), shape, strict=True))
    names = tuple(f"class {number}" for number in range(classes))
    return Classifier(recipe, architecture, names, Preprocessing(**sides, **preprocessing), KEY, seed=seed)


def linear(shape, classes):
    """A network whose answers vary with the image even before training."""
    layer = nn.Linear(shape[0] * shape[1] * shape[2], classes)
    with torch.no_grad():
        layer.weight.sub_(layer.weight.mean(1, keepdim=True)).mul_(20)
    return nn.Sequential(nn.Flatten(), layer)


def noise(count, shape=(1, 12, 12), seed=0):
    """Return `count` uint8 images."""
    return torch.randint(256, (count, *shape), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
