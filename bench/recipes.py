"""Screens ideas for the `robust` recipe: each changes one thing, and is audited on the validation images.

python -m bench.recipes --processes 2
"""

import argparse
import re
import time
from functools import partial
from unittest.mock import patch

from torch import nn

import keyfold as kf
from bench import ideas, jobs
from bench.common import THREATS, print_table
from keyfold.defence import Layout
from keyfold.nets.catalogue import ARCHITECTURES
from keyfold.training import Adversarial, objectives

BASE = kf.Recipe(layout=Layout(tone=True), examples=Adversarial(), arch="tiled-16", epochs=4)


def attack(**changes):
    return {"examples": BASE.examples.but(**changes)}


TRADES_CONTROL = attack(trades=3) | {"objective": ideas.CrossEntropyAttack}
IDEAS = {
    "base": {},
    "another seed": {"seed": 1},
    "no tone curve": {"layout": Layout()},
    "steps of half the budget": attack(step_size=0.5),
    "steps of 1.5 budgets": attack(step_size=1.5),
    "two steps": attack(steps=2),
    "no warm start": attack(warm=False),
    "no ramp": attack(ramp=0),
    "mixed losses": {"objective": ideas.MixedLosses},
    "a free second step": {"objective": ideas.FreeStep},
    "TRADES, β 3": attack(trades=3),
    "TRADES, β 3, cross-entropy attack": TRADES_CONTROL,
    "bounded loss": {"objective": ideas.Bounded},
    "label smoothing": {"objective": ideas.Smoothed},
    "weight perturbation": {"objective": ideas.PerturbedWeights},
    "weight averaging": {"averaging": 0.1},
    "shifts": {"shift": 1},
    "flips": {"flip": True},
    "ReLU": {"network": partial(ideas.altered, activation=nn.ReLU)},
    "SiLU": {"network": partial(ideas.altered, activation=nn.SiLU)},
    "batch norm": {"network": partial(ideas.altered, norm=True)},
    "tiny": {"arch": "tiny"},
    "tiled-32": {"arch": "tiled-32"},
    "Adam": {"optimiser": "adam"},
    "SGD": {"optimiser": "sgd", "learning_rate": 0.05},
    "half the rate": {"learning_rate": 0.005},
    "12 epochs": {"epochs": 12},
    "12 epochs, shifts": {"epochs": 12, "shift": 1},
    "12 epochs, shifts, TRADES, cross-entropy attack": {"epochs": 12, "shift": 1} | TRADES_CONTROL,
    "wider, longer, two steps": {"arch": "tiled-32", "epochs": 16, "shift": 2} | attack(steps=2),
    "strength 0.1": {"strength": 0.1},
    "strength 0.5": {"strength": 0.5},
    "strength 1.1": {"strength": 1.1},
    "strength 1.25": {"strength": 1.25},
}


def measure(name, options):
    source, _, idea = name.partition(": ")
    changes = {"seed": 0} | IDEAS[idea] | ({"arch": "idea"} if "network" in IDEAS[idea] else {})
    data, started = kf.load_data(getattr(options, source)), time.process_time()
    with (
        patch("keyfold.training.trainer.Online", changes.pop("objective", objectives.Online)),
        patch.dict(ARCHITECTURES, idea=changes.pop("network", None)),
    ):
        model = kf.train(data, BASE, threat=THREATS[source], device=options.device, **changes)
    seconds = time.process_time() - started
    # Wrapped, the model does not say what it was validated on, so the audit takes those images.
    report = kf.audit(nn.Sequential(model), data.val, THREATS[source], attackers=["white_box"], effort="quick")
    return {"clean": report.clean_accuracy, "white_box": report.robust_accuracy["white_box"], "seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="^fashion", help="a pattern that 'data: idea' must hold")
    jobs.add_options(parser, "recipes.jsonl")
    options = parser.parse_args()
    names = [name for source in THREATS for idea in IDEAS if re.search(options.only, name := f"{source}: {idea}")]
    rows = [
        [row["name"], f"{row['clean']:.1%}", f"{row['white_box']:.1%}", f"{row['seconds']:.0f}"]
        for row in jobs.run_all(measure, names, options)
    ]
    print_table(["idea", "clean", "white-box", "processor seconds"], rows)


if __name__ == "__main__":
    main()
