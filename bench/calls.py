"""One call of PGD in which every image takes every step, as in training, beside the fastest peer.

python -m bench.calls

The networks are untrained, and are used as PyTorch or timm makes them. Each peer gets its best batch size. Everyone has
called once before, and a time is the best of several turns, in processor seconds of one thread.
"""

import argparse
import time
from functools import partial

import timm
import torch

import keyfold as kf
from bench.attacks.peers import adv_lib, foolbox, torchattacks
from bench.common import print_table
from keyfold.nets import ARCHITECTURES

BUDGET, STEP = 4 / 255, 1 / 255
# name: network, shape, numbers of images, the peers' batch sizes
NETWORKS = {
    "small": (partial(ARCHITECTURES["carlini-mnist"], (1, 28, 28), 10), (1, 28, 28), (1, 64, 1024), (32, 64, 256)),
    "ResNet18": (partial(timm.create_model, "resnet18"), (3, 224, 224), (1, 8), (2, 8)),
    "ViT": (partial(timm.create_model, "vit_tiny_patch16_224"), (3, 224, 224), (1, 8), (2, 8)),
}
TURNS, LEAST_SECONDS = 2, 0.3


def peers(steps):
    return (
        adv_lib("pgd_linf", ε=BUDGET, steps=steps, absolute_step_size=STEP),
        foolbox("LinfPGD", BUDGET, steps=steps, abs_stepsize=STEP),
        torchattacks("PGD", eps=BUDGET, alpha=STEP, steps=steps),
    )


def seconds(work, turns=TURNS):
    times = []
    while len(times) < turns or sum(times) < LEAST_SECONDS:
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


def in_batches(peer, model, images, labels, size):
    return [peer.run(model, *batch) for batch in zip(images.split(size), labels.split(size), strict=True)]


def compare(model, images, steps, sizes):
    """Return keyfold's seconds, the fastest peer's, and which peer and batch size that is."""
    labels = model(images).argmax(1)
    ours = partial(kf.attack, model, images, labels, kf.Linf(BUDGET), kf.attacks.PGD(steps, STEP), stop_early=False)
    ours()
    sizes = {min(size, len(images)) for size in sizes}
    # The batch size is chosen on one step, and then every peer runs with it.
    size = min(sizes, key=lambda size: seconds(partial(in_batches, peers(1)[-1], model, images, labels, size)))
    theirs = {peer.name: seconds(partial(in_batches, peer, model, images, labels, size), 1) for peer in peers(steps)}
    fastest = min(peers(steps), key=lambda peer: theirs[peer.name])
    again = seconds(partial(in_batches, fastest, model, images, labels, size), 1)
    return seconds(ours), min(again, theirs[fastest.name]), f"{fastest.name}, {size}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows = []
    for name in parser.parse_args().networks:
        build, shape, counts, sizes = NETWORKS[name]
        model = build().eval().to(memory_format=torch.contiguous_format)
        for count in counts:
            for steps in (1, 10):
                ours, theirs, peer = compare(model, torch.rand(count, *shape), steps, sizes)
                rows.append(
                    [name, count, steps, f"{1e3 * ours:.4g} / {1e3 * theirs:.4g}", peer, f"{theirs / ours:.2f}x"]
                )
    print_table(["network", "images", "steps", "ms, ours / theirs", "peer, batch", "speed-up"], rows)


if __name__ == "__main__":
    main()
