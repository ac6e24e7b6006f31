"""What keyfold adds to the bare networks: a forward pass of nine KDA channels, with each block.

python -m bench.overhead
"""

import argparse
import statistics

import torch

import keyfold as kf
from bench.common import print_table, timed
from keyfold import defence
from keyfold.data import Preprocessing
from keyfold.nets import architecture_for

FILTERS = [defence.NoFilter(), defence.Median(), defence.LocalMean(), defence.Autoencoder()]
TRANSFORMS = [defence.Identity(), defence.DFT(), defence.DWT(), defence.Projection(), defence.Learnable()]


def ratio(layout, arch, shape, count, device):
    """Return the median time of the model's forward pass over that of its networks alone, measured in turns."""
    planes, height, width = shape
    preprocessing = Preprocessing(channels=planes, height=height, width=width)
    recipe, classes = kf.Recipe(layout=layout, arch=arch), tuple("0123456789")
    model = kf.Classifier(recipe, architecture_for(arch), classes, preprocessing, kf.Key.generate()).to(device)
    images, times = torch.rand(count, *shape, device=device), []
    with torch.no_grad():
        while len(times) < 5 or sum(map(sum, times)) < 1.5:
            bare = timed(lambda: [member.network(images) for member in model.members], device)[1]
            times.append((bare, timed(lambda: model(images), device)[1]))
    extra = statistics.median(whole / bare for bare, whole in times[1:]) - 1
    return f"{1000 * statistics.median(bare for bare, _ in times):.1f}", f"{extra:+.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    grey, colour, paper = (1, 28, 28), (3, 32, 32), defence.Layout.kda(9)
    cases = [
        ("the paper's", paper, "carlini-mnist", grey, 128),
        ("the paper's", paper, "carlini-mnist", grey, 1),
        ("the paper's", paper, "compact", grey, 128),
        ("the paper's", paper, "carlini-cifar", colour, 64),
        ("the paper's", paper, "resnet18", (3, 224, 224), 1),
    ]
    cases += [(f"filter {block.kind}", paper.but(filter=block), "compact", grey, 128) for block in FILTERS]
    for block in TRANSFORMS:
        channels = tuple(channel.but(transform=block) for channel in paper.channels)
        cases.append((f"transform {block.kind}", paper.but(channels=channels), "compact", grey, 128))
    rows = [
        [name, arch, "×".join(map(str, (count, *shape))), *ratio(layout, arch, shape, count, device)]
        for name, layout, arch, shape, count in cases
    ]
    print_table(["9 channels", "network", "images", "nine networks, ms", "KDA adds"], rows)


if __name__ == "__main__":
    main()
