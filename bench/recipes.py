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
from keyfold.nets.catalogue import ARCHITECTURES
from keyfold.training import Adversarial, objectives

THREATS = {"fashion": "linf:0.1", "mnist": "linf:0.3", "cifar": "linf:8/255"}
IMAGES = 3000
THREE = [(32, 3, 1), (64, 3, 2), (64, 3, 1)]
SMALL = [(16, 3, 1), (32, 3, 2), (64, 3, 2)]
BASE = kf.Recipe(examples=Adversarial(steps=1, warm=True, step_size=0.5, ramp=0.15), epochs=4, shift=0)


def net(layers=SMALL, **options):
    return {"network": partial(ideas.network, layers=layers, **{"hidden": 128} | options)}


def attack(**changes):
    return {"examples": BASE.examples.but(**changes)}


IDEAS = {
    "fashion: small": {},
    "fashion: curve": net(front=ideas.Curve),
    "fashion: trim": net(front=partial(ideas.Trim, 0.1, 0.9)),
    "mnist: curve": net(front=ideas.Curve),
    "mnist: trim": net(front=partial(ideas.Trim, 0.3, 0.7)),
    "fashion: bounded": {"objective": ideas.Bounded},
    "fashion: step 1": attack(step_size=1.0),
    "fashion: free step": {"objective": ideas.FreeStep},
}


def measure(name, options):
    source, changes = name.partition(":")[0], {"arch": "idea"} | net() | IDEAS[name]
    data, started = kf.load_data(getattr(options, source)), time.process_time()
    with (
        patch("keyfold.training.trainer.Online", changes.pop("objective", objectives.Online)),
        patch.dict(ARCHITECTURES, idea=changes.pop("network")),
    ):
        model = kf.train(data, BASE, threat=THREATS[source], device=options.device, seed=0, **changes)
    seconds = time.process_time() - started
    # A function hides what the model was trained on, so that the audit takes the validation images.
    report = kf.audit(
        lambda images: model(images), data.val[:IMAGES], THREATS[source], attackers=["white_box"], effort="quick"
    )
    return {"clean": report.clean_accuracy, "white_box": report.robust_accuracy["white_box"], "seconds": seconds, "audit": report.seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern that the names must hold")
    jobs.add_options(parser, "recipes.jsonl")
    options = parser.parse_args()
    for row in jobs.run_all(measure, [name for name in IDEAS if re.search(options.only, name)], options):
        print(f"{row['name']:34} clean {row['clean']:.1%}  white-box {row['white_box']:.1%}  {row['seconds']:.0f} s")


if __name__ == "__main__":
    main()
