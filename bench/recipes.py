"""Screens ideas for the `robust` recipe: each changes one thing, and is audited on the validation images.

python -m bench.recipes --device cuda --processes 14
"""

import argparse
import re
import time
from functools import partial
from unittest.mock import patch

from torch import nn

import keyfold as kf
from bench import ideas, jobs
from keyfold.training import RECIPES, objectives

THREATS = {"fashion": "linf:0.1", "mnist": "linf:0.3", "cifar": "linf:8/255"}
BASE = RECIPES["robust"].but(epochs=12, learning_rate=0.01)
FOUR = [(32, 3, 1), (32, 3, 1), (64, 3, 2), (64, 3, 1)]


def net(layers, **options):
    return {"arch": partial(ideas.network, layers=layers, **{"unshuffle": True} | options)}


def attack(**changes):
    return {"examples": BASE.examples.but(**changes)}


IDEAS = {
    "fashion: base": {},
    "mnist: base": {},
    "fashion: base again": {},
    "fashion: rate 0.003": {"learning_rate": 0.003},
    "fashion: adam": {"optimiser": "adam", "learning_rate": 0.005},
    "fashion: decay 0.01": {"weight_decay": 0.01},
    "fashion: no shift": {"shift": 0},
    "fashion: step 0.25": attack(step_size=0.25),
    "fashion: step 1": attack(step_size=1.0),
    "fashion: trades 3": attack(trades=3) | {"epochs": 8},
    "fashion: bounded": {"objective": ideas.Bounded},
    "fashion: free step": {"objective": ideas.FreeStep},
    "fashion: net three": net([(32, 3, 1), (64, 3, 2), (64, 3, 1)]) | {"epochs": 19},
    "fashion: net deep": net([(32, 3, 1), (64, 3, 2), (64, 3, 1), (128, 3, 2), (128, 3, 1)], hidden=256),
    "mnist: step 0.25": attack(step_size=0.25),
    "mnist: 3 steps": attack(steps=3, step_size=0.25) | {"epochs": 6},
    "fashion: net full": net([(16, 3, 1), (32, 3, 2), (64, 3, 2), (64, 3, 1)], unshuffle=False),
    "fashion: net pointwise": net([(32, 1, 1), (32, 3, 1), (64, 3, 2), (64, 3, 1)]),
    "fashion: net relu": net(FOUR, activation=nn.ReLU),
    "fashion: net no norm": net(FOUR, norm=False),
    "fashion: net unshuffled": net(FOUR),
    "fashion: averaging": {"averaging": 0.2},
    "fashion: smoothing": {"objective": ideas.Smoothed},
    "fashion: more bounded": {"objective": ideas.MoreBounded},
    "fashion: mixed losses": {"objective": ideas.MixedLosses},
    "fashion: perturbed weights": {"objective": ideas.PerturbedWeights, "epochs": 8},
    "fashion: 2 steps": attack(steps=2) | {"epochs": 8},
    "fashion: batch 256": {"batch_size": 256},
    "mnist: net full": net([(16, 3, 1), (32, 3, 2), (64, 3, 2), (64, 3, 1)], unshuffle=False),
    "mnist: net pointwise": net([(32, 1, 1), (32, 3, 1), (64, 3, 2), (64, 3, 1)]),
    "mnist: no shift": {"shift": 0},
    "mnist: bounded": {"objective": ideas.Bounded},
    "fashion: with clean": {"objective": ideas.WithClean},
    "fashion: cold start": attack(warm=False, step_size=1.25),
    "fashion: no ramp": attack(ramp=0),
    "fashion: long ramp": attack(ramp=0.5),
    "fashion: flip": {"flip": True},
    "fashion: rate 0.02": {"learning_rate": 0.02},
    "fashion: sgd": {"optimiser": "sgd", "learning_rate": 0.1, "weight_decay": 5e-4},
    "fashion: 7 cold steps": attack(steps=7, warm=False, step_size=0.25) | {"epochs": 3},
    "cifar: base": {},
    "cifar: bounded": {"objective": ideas.Bounded},
}


def measure(name, options):
    source, changes = name.partition(":")[0], dict(IDEAS[name])
    data, started = kf.load_data(getattr(options, source)), time.perf_counter()
    with patch("keyfold.training.trainer.Online", changes.pop("objective", objectives.Online)):
        model = kf.train(data, BASE, threat=THREATS[source], device=options.device, **changes)
    seconds = time.perf_counter() - started
    # A function hides what the model was trained on, so that the audit takes the validation images.
    report = kf.audit(lambda images: model(images), data.val, THREATS[source], attackers=["white_box"], effort="quick")
    return {"clean": report.clean_accuracy, "white_box": report.robust_accuracy["white_box"], "seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern that the names must hold")
    jobs.add_options(parser, "recipes.jsonl")
    options = parser.parse_args()
    for row in jobs.run_all(measure, [name for name in IDEAS if re.search(options.only, name)], options):
        print(f"{row['name']:34} clean {row['clean']:.1%}  white-box {row['white_box']:.1%}  {row['seconds']:.0f} s")


if __name__ == "__main__":
    main()
