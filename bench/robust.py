"""What the default recipe reaches: its training time, and an audit of the first test images.

python -m bench.robust
"""

import argparse
import re

import keyfold as kf
from bench import jobs
from bench.common import print_table, timed

# name: data, threat, changes to the recipe
RUNS = {
    "Fashion-MNIST": ("fashion", "linf:0.1", {}),
    "MNIST": ("mnist", "linf:0.3", {}),
    "CIFAR-10": ("cifar", "linf:8/255", {}),
    "CIFAR-10, ResNet18": ("cifar", "linf:8/255", {"arch": "resnet18-silu", "epochs": 40, "batch_size": 512}),
}


def measure(name, options):
    source, threat, changes = RUNS[name]
    data = kf.load_data(getattr(options, source))
    model, seconds = timed(lambda: kf.train(data, threat=threat, device=options.device, **changes), options.device)
    report = kf.audit(model, data, limit=options.images, attackers=options.attackers)
    return {"seconds": seconds, "clean": report.clean_accuracy} | report.robust_accuracy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--attackers", default="white_box", help="without_key also trains three look-alikes")
    parser.add_argument("--only", default="^[^,]*$", help="a pattern that the names must hold; by default the CPU's")
    jobs.add_options(parser, "robust.jsonl")
    options = parser.parse_args()
    rows = jobs.run_all(measure, [name for name in RUNS if re.search(options.only, name)], options)
    figures = ["clean", "without_key", "white_box"]
    lines = [
        [row["name"], f"{row['seconds']:.0f}", *("" if row.get(one) is None else f"{row[one]:.1%}" for one in figures)]
        for row in rows
    ]
    print_table(["data", "training, s", *figures], lines)


if __name__ == "__main__":
    main()
