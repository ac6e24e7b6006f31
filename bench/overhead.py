"""The share of the time that is spent inside the networks, in inference and in training, with each of KDA's blocks.

python -m bench.overhead
"""

import statistics
import time
from collections import Counter
from unittest.mock import patch

import torch

import keyfold as kf
from bench.common import TONED, noise_data, print_table
from keyfold import defence
from keyfold.training import objectives
from keyfold.training.optimiser import Optimiser

FILTERS = [defence.NoFilter(), defence.Median(), defence.LocalMean(), defence.Autoencoder(epochs=1)]
TRANSFORMS = [defence.Identity(), defence.DFT(), defence.DWT(), defence.Projection(), defence.Learnable()]
STEPS = 16


class Stopwatch:
    """Adds up the seconds inside the watched networks, forward and backward, for each lap."""

    def __init__(self):
        self.seconds, self.laps, self.watched = Counter(), [], set()

    def mark(self, sign, part="networks"):
        self.seconds[part, len(self.laps)] += sign * time.perf_counter()

    def _enter(self, network, inputs):
        if torch.is_grad_enabled():
            # The backward pass ends at the images if they need a gradient, and otherwise at the first weights.
            end = inputs[0] if inputs[0].requires_grad else next(network.parameters())
            hook = end.register_hook(lambda _: (self.mark(+1), hook.remove())[0])
        self.mark(-1)

    def _leave(self, _, __, logits):
        self.mark(+1)
        if logits.requires_grad:
            logits.register_hook(lambda _: self.mark(-1))

    def lap(self, model):
        for network in {member.network for member in model.members} - self.watched:
            self.watched.add(network)
            network.register_forward_pre_hook(self._enter)
            network.register_forward_hook(self._leave)
        self.laps.append(time.perf_counter())

    def share(self, *parts):
        lengths = [end - start for start, end in zip(self.laps, self.laps[1:], strict=False)]
        shares = [sum(self.seconds[part, lap] for part in parts) / length for lap, length in enumerate(lengths, 1)]
        return f"{statistics.median(shares):.0%}"


def shares(recipe, shape, count):
    """Return the networks' share of a pass over `count` images, and of a step without and with the optimiser."""
    training, inference = Stopwatch(), Stopwatch()
    data = noise_data(STEPS * max(count, 2), shape)
    kind = objectives.Online if recipe.name == "robust" else objectives.Objective

    def examples(objective, *batch, usual=kind.examples):
        training.lap(objective.model)
        return usual(objective, *batch)

    def step(optimiser, usual=Optimiser.step):
        training.mark(-1, "optimiser")
        usual(optimiser)
        training.mark(+1, "optimiser")

    with patch.object(kind, "examples", examples), patch.object(Optimiser, "step", step):
        model = kf.train(data, recipe, epochs=1, batch_size=max(count, 2), device="cpu", allow_chance=True)
    with torch.no_grad():
        for batch in data.train.images.split(count):
            inference.lap(model)
            model(batch)
    trained = training.share("networks"), training.share("networks", "optimiser")
    return inference.share("networks"), *(trained if count > 1 else ("", ""))


def main():
    grey, colour, kda, robust = (1, 28, 28), (3, 32, 32), kf.training.RECIPES["kda"], TONED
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
        [name, recipe.arch, "×".join(map(str, (count, *shape))), *shares(recipe, shape, count)]
        for name, recipe, shape, count in cases
    ]
    print_table(["recipe", "network", "images", "inference", "training", "with the optimiser"], rows)


if __name__ == "__main__":
    main()
