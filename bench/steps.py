"""A training step on a GPU: launched from Python, replayed as a CUDA graph, and with the network compiled as well.

python -m bench.steps
"""

import argparse
import contextlib
import re
import time
import warnings
from functools import partial
from unittest.mock import patch

import torch

import keyfold as kf
from bench import jobs
from bench.common import TONED, UNDEFENDED, clock, noise_data, print_table
from keyfold.nets import ARCHITECTURES
from keyfold.training import Adversarial
from keyfold.training.optimiser import Optimiser

ROBUST = TONED.but(examples=Adversarial(ramp=0), shift=1)
KDA = UNDEFENDED.but(layout=kf.defence.Layout.kda(1))
WARM_UP, STEPS = 5, 40

# name: recipe, shape, batch
CASES = {
    "robust, tiled": (ROBUST, (1, 28, 28), 128),
    "kda, compact": (KDA, (1, 28, 28), 128),
    "robust, resnet18-silu": (ROBUST.but(arch="resnet18-silu"), (3, 32, 32), 512),
}


def _call(network, images):
    return network(images)


class Compiled(torch.nn.Module):
    """A network under `torch.compile`."""

    def __init__(self, build, shape, classes):
        super().__init__()
        self.network = build(shape, classes)

    def forward(self, images):
        # A compiled backward pass would otherwise find the weights' gradients for the attack too.
        self.requires_grad_(self.training)
        return torch.compile(_call, dynamic=False)(self.network, images)


WAYS = {
    "launched": lambda _: [patch("keyfold.training.loop.replayable", lambda _: False)],
    "replayed": lambda _: [],
    "compiled": lambda arch: [
        patch.dict(ARCHITECTURES, {arch: partial(Compiled, ARCHITECTURES[arch])}),
        patch("keyfold.training.loop.replayable", lambda _: True),
    ],
}


def measure(name, options):
    """Return the seconds of a step and of the first few, and how often a step makes the host wait."""
    case, way = name.split(": ")
    recipe, shape, batch = CASES[case]
    data, marks, calls = noise_data((WARM_UP + STEPS + 1) * batch, shape), [], iter(range(1 << 20))

    def schedule(optimiser, phase, usual=Optimiser.schedule):
        if (step := next(calls)) in (WARM_UP, WARM_UP + STEPS):
            torch.cuda.set_sync_debug_mode("default")
            marks.append(clock(options.device))
            torch.cuda.set_sync_debug_mode("warn" if step == WARM_UP else "default")
        usual(optimiser, phase)

    with contextlib.ExitStack() as stack:
        for change in (patch.object(Optimiser, "schedule", schedule), *WAYS[way](recipe.arch)):
            stack.enter_context(change)
        seen = stack.enter_context(warnings.catch_warnings(record=True, action="always"))
        started = time.perf_counter()
        kf.train(data, recipe, epochs=1, batch_size=batch, device=options.device, allow_chance=True)
    waits = sum("called a synchronizing" in str(warning.message) for warning in seen)
    return {"step": (marks[1] - marks[0]) / STEPS, "start": marks[0] - started, "waits": waits / STEPS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="^(?!.*(tiled|compact): compiled)", help="a pattern for 'case: way'")
    jobs.add_options(parser, "steps.jsonl")
    parser.set_defaults(device="cuda")
    options = parser.parse_args()
    names = [name for case in CASES for way in WAYS if re.search(options.only, name := f"{case}: {way}")]
    rows = [
        [row["name"], f"{1000 * row['step']:.2f}", f"{row['start']:.1f}", f"{row['waits']:g}"]
        for row in jobs.run_all(measure, names, options)
    ]
    print_table(["recipe, network: way", "ms a step", "seconds to start", "host waits a step"], rows)


if __name__ == "__main__":
    main()
