"""The share of the time that is spent inside the networks, in inference and in training, with each of KDA's blocks.

python -m bench.overhead
"""

import argparse
import statistics
from collections import Counter
from unittest.mock import patch

import torch

import keyfold as kf
from bench.common import clock, noise_data, print_table
from keyfold import defence
from keyfold.training import objectives

FILTERS = [defence.NoFilter(), defence.Median(), defence.LocalMean(), defence.Autoencoder(epochs=1)]
TRANSFORMS = [defence.Identity(), defence.DFT(), defence.DWT(), defence.Projection(), defence.Learnable()]
STEPS = 8


class Stopwatch:
    """Adds up the seconds inside the watched networks, forward and backward, for each lap."""

    def __init__(self, device):
        self.device, self.inside, self.laps, self.watched = device, Counter(), [], set()

    def _mark(self, sign):
        self.inside[len(self.laps)] += sign * clock(self.device)

    def _enter(self, network, inputs):
        if torch.is_grad_enabled():
            # The backward pass ends at the images if they need a gradient, and otherwise at the first weights.
            end = inputs[0] if inputs[0].requires_grad else next(network.parameters())
            hook = end.register_hook(lambda _: (self._mark(+1), hook.remove())[0])
        self._mark(-1)

    def _leave(self, _, __, logits):
        self._mark(+1)
        if logits.requires_grad:
            logits.register_hook(lambda _: self._mark(-1))

    def lap(self, model):
        for network in {member.network for member in model.members} - self.watched:
            self.watched.add(network)
            network.register_forward_pre_hook(self._enter)
            network.register_forward_hook(self._leave)
        self.laps.append(clock(self.device))

    def share(self):
        lengths = [end - start for start, end in zip(self.laps, self.laps[1:], strict=False)]
        return f"{statistics.median(self.inside[lap] / length for lap, length in enumerate(lengths, 1)):.0%}"


def shares(recipe, shape, count, device):
    """Return the networks' share of a pass over `count` images, and of a whole training step with as many."""
    training, inference = Stopwatch(device), Stopwatch(device)
    data = noise_data(STEPS * max(count, 2), shape)
    kind = objectives.Online if recipe.name == "robust" else objectives.Objective

    def examples(objective, *batch, usual=kind.examples):
        training.lap(objective.model)
        return usual(objective, *batch)

    with patch.object(kind, "examples", examples):
        model = kf.train(data, recipe, epochs=1, batch_size=max(count, 2), device=device)
    with torch.no_grad():
        for batch in data.train.images.to(device).split(count):
            inference.lap(model)
            model(batch)
    return inference.share(), training.share() if count > 1 else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    grey, colour, kda, robust = (1, 28, 28), (3, 32, 32), kf.training.RECIPES["kda"], kf.training.RECIPES["robust"]
    cases = [
        ("robust", robust, grey, 128),
        ("robust", robust, colour, 128),
        ("robust", robust.but(arch="resnet18"), (3, 96, 96), 32),
        ("kda", kda, grey, 128),
        ("kda", kda, grey, 1),
        ("kda, Adam", kda.but(optimiser="adam"), grey, 128),
        ("kda", kda.but(arch="carlini-cifar"), colour, 32),
    ]
    cases += [(f"kda, filter {one.kind}", kda.but(layout=kda.layout.but(filter=one)), grey, 128) for one in FILTERS]
    for block in TRANSFORMS:
        channels = tuple(channel.but(transform=block) for channel in kda.layout.channels)
        cases.append((f"kda, transform {block.kind}", kda.but(layout=kda.layout.but(channels=channels)), grey, 128))
    rows = [
        [name, recipe.arch, "×".join(map(str, (count, *shape))), *shares(recipe, shape, count, device)]
        for name, recipe, shape, count in cases
    ]
    print_table(["recipe", "network", "images", "inference", "training"], rows)


if __name__ == "__main__":
    main()
