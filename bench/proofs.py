"""Certified bounds on networks that others published, at ten times the images, and where they must give up.

python -m bench.proofs --outside DIR

--outside is as in `bench.audit`. The other models are those that `python -m bench.robust` trains. It uses one thread.
"""

import argparse
import re
import runpy
import time
from functools import partial
from pathlib import Path

import torch

import keyfold as kf
from bench import jobs
from bench.common import print_table, with_peak_memory

# The authors of mnist_cnn_a_adv list these MNIST test images as broken at 0.3 by a mixed-integer solver alone.
COUNTEREXAMPLES = [3343, 9711, 1729, 9697, 7071, 2113, 4311, 8374, 4868, 4547]
COUNTEREXAMPLES += [8049, 8258, 3468, 2318, 8702, 2769, 273, 8578, 7799, 2745]
# name: the images, the threat, and the minutes that the audit gets
OUTSIDE = {
    "cifar_cnn_a_adv": (lambda library, _: library["images"]("cifar10-verified-200"), "linf:2/255", 10),
    "cifar_resnet2b": (lambda _, options: kf.load_data(options.cifar).test, "linf:2/255", 36),
    "mnist_cnn_a_adv": (
        lambda _, options: kf.load_data(options.mnist).test[torch.tensor(COUNTEREXAMPLES)],
        "linf:0.3",
        10,
    ),
}
# name: the bundle, its data, the number of images
TRAINED = {
    "Fashion-MNIST, certified, 10,000": ("Fashion-MNIST-certified", "fashion", 10_000),
    "MNIST, certified, 1,000": ("MNIST-certified", "mnist", 1000),
    "MNIST, certified, 10,000": ("MNIST-certified", "mnist", 10_000),
    "MNIST, certified, 1,000, no proofs": ("MNIST-certified", "mnist", 1000),
    "flowers": ("flowers", "flowers", 8),
    "flowers, no proofs": ("flowers", "flowers", 8),
}


def measure(name, options):
    audit = partial(kf.audit, attackers="white_box", effort="quick")
    if name in OUTSIDE:
        (source, threat, minutes), library = OUTSIDE[name], runpy.run_path(options.outside / "networks.py")
        audit = partial(audit, library["load"](name), tuple(source(library, options)), threat, minutes=minutes)
    else:
        bundle, source, count = TRAINED[name]
        audit = partial(audit, kf.load(options.out.parent / "robust" / bundle), getattr(options, source), limit=count)
    started = time.process_time()
    report, memory = with_peak_memory(partial(audit, certify="no proofs" not in name), "cpu")
    figures = {"clean": report.clean_accuracy, "proved": report.certified_accuracy} | report.robust_accuracy
    costs = {"seconds": time.process_time() - started, "MiB": memory >> 20}
    return figures | costs | {"images": report.images, "obstacle": report.not_run.get("certified", "")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outside", type=Path)
    parser.add_argument("--only", default="", help="a pattern that the names must hold")
    jobs.add_options(parser, "proofs.jsonl")
    options = parser.parse_args()
    torch.set_num_threads(1)
    names = [name for name in (*(OUTSIDE if options.outside else ()), *TRAINED) if re.search(options.only, name)]
    lines = [
        [
            row["name"],
            row["images"],
            *("" if row[one] is None else f"{100 * row[one]:.2f}" for one in ("clean", "proved", "white_box")),
            f"{row['seconds']:.0f}",
            row["MiB"],
            row["obstacle"],
        ]
        for row in jobs.run_all(measure, names, options)
    ]
    print_table(["model", "images", "clean", "proved", "white_box", "seconds", "peak MiB added", "not run, as"], lines)


if __name__ == "__main__":
    main()
