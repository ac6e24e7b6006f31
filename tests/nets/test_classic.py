import pytest
import torch
from torch import nn

from keyfold.nets import ARCHITECTURES, architecture_for, build_network
from keyfold.support.errors import SettingError

GREY, COLOUR = (1, 28, 28), (3, 32, 32)

# The papers' tables: a convolution as side×planes, a pool as P, and a dense layer as its width.
TABLES = {
    "carlini-mnist": (GREY, "3×32 3×32 P 3×64 3×64 P 200 200 10"),
    "carlini-cifar": (COLOUR, "3×64 3×64 P 3×128 3×128 P 256 256 10"),
    "dat-holdout": (GREY, "3×128 3×64 P 3×64 3×64 P 128 10"),
    "dat-target": (GREY, "5×64 5×64 P 5×64 P 128 10"),
    "dat-cifar": (
        COLOUR,
        "3×64 3×64 P 3×128 3×128 P " + "3×256 " * 4 + "P " + ("3×512 " * 4 + "P ") * 2 + "4096 4096 10",
    ),
    "vgg16": (COLOUR, "3×64 3×64 P 3×128 3×128 P " + "3×256 " * 3 + "P " + ("3×512 " * 3 + "P ") * 2 + "10"),
}


def hollow(name, shape, classes=10):
    with torch.device("meta"):
        return build_network(architecture_for(name), shape, classes)


@pytest.mark.parametrize("name", TABLES)
def test_a_network_has_the_layers_of_its_table(name):
    shape, table = TABLES[name]
    words = {
        nn.Conv2d: lambda layer: f"{layer.kernel_size[0]}×{layer.out_channels}",
        nn.MaxPool2d: lambda layer: "P",
        nn.Linear: lambda layer: str(layer.out_features),
    }
    layers = list(hollow(name, shape))
    assert " ".join(words[type(layer)](layer) for layer in layers if type(layer) in words) == table
    assert sum(isinstance(layer, nn.ReLU) for layer in layers) == len(table.split()) - table.count("P") - 1
    assert [layer.p for layer in layers if isinstance(layer, nn.Dropout)] == [0.5] * (name != "vgg16")


@pytest.mark.parametrize(
    ("name", "shape", "classes", "count"),
    [
        ("carlini-mnist", GREY, 10, 312_202),
        ("carlini-cifar", COLOUR, 10, 1_147_978),
        ("resnet18", COLOUR, 10, 11_173_962),
        ("resnet18", (3, 224, 224), 1000, 11_689_512),
    ],
)
def test_a_network_has_its_well_known_number_of_weights(name, shape, classes, count):
    assert sum(weight.numel() for weight in hollow(name, shape, classes).parameters()) == count


@pytest.mark.parametrize("shape", [GREY, (3, 33, 47), (3, 70, 65)])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_network_takes_grey_odd_and_oblong_images(name, shape):
    assert hollow(name, shape, 3)(torch.empty(2, *shape, device="meta")).shape == (2, 3)


def test_images_too_small_for_unpadded_convolutions_are_refused():
    with pytest.raises(SettingError, match="too small"):
        hollow("dat-target", (1, 16, 16))
