"""Time to a white-box accuracy on Fashion-MNIST at L∞ 0.1: the `robust` recipe beside ART's trainers.

python -m bench.trainers

All train the same network, tone curve included. Each tries longer and longer runs, with a schedule made for that
length, until the audit of the validation images reaches the goal or a run passes the time limit.
"""

import argparse
import itertools
from dataclasses import replace

import torch
from art.defences.trainer import AdversarialTrainerFBFPyTorch, AdversarialTrainerMadryPGD
from art.estimators.classification import PyTorchClassifier

import keyfold as kf
from bench import jobs
from bench.common import TONED, print_table, timed
from keyfold.defence.ensemble import Member
from keyfold.defence.tone import ToneCurve
from keyfold.nets import architecture_for, build_network

THREAT = kf.Linf(0.1)
BATCH = 128
EPOCHS = (0.35, 0.5, 0.7, 1, 2, 3, 4, 6, 8, 12)
"""A run of less than one epoch takes that share of the training images."""


def art_classifier(data, epochs, device):
    """ART leaves the optimiser to its user. This is AdamW, with the schedule that keyfold has."""
    shape, classes = data.preprocessing.shape, len(data.classes)
    network = Member(ToneCurve(), torch.nn.Identity(), build_network(architecture_for("tiled"), shape, classes)).to(
        device
    )
    groups = [
        {"params": network.tone.parameters(), "peak": 0.01, "weight_decay": 0},
        {"params": network.network.parameters(), "peak": 0.005, "weight_decay": 0.05},
    ]
    optimiser, done = torch.optim.AdamW(groups, fused=True), itertools.count(0.5)

    def set_rates(*_):
        phase = next(done) / (epochs * -(-len(data.train) // BATCH))
        for group in optimiser.param_groups:
            group["lr"] = group["peak"] * min(phase / 0.1, (1 - phase) / 0.9)

    optimiser.register_step_pre_hook(set_rates)
    place = "cpu" if device == "cpu" else "gpu"
    loss = torch.nn.CrossEntropyLoss()
    return PyTorchClassifier(network, loss, shape, classes, optimiser, clip_values=(0, 1), device_type=place)


def art_arrays(data):
    return (data.train.images / 255).numpy(), torch.nn.functional.one_hot(data.train.labels).float().numpy()


def art_pgd(data, epochs, device):
    classifier = art_classifier(data, epochs, device)
    trainer = AdversarialTrainerMadryPGD(classifier, epochs, BATCH, THREAT.budget, THREAT.budget / 4, max_iter=7)
    trainer.fit(*art_arrays(data))
    return classifier.model


def art_fast(data, epochs, device):
    classifier = art_classifier(data, epochs, device)
    AdversarialTrainerFBFPyTorch(classifier, THREAT.budget).fit(*art_arrays(data), batch_size=BATCH, nb_epochs=epochs)
    return classifier.model


def ours(data, epochs, device):
    return kf.train(data, TONED, threat=THREAT, epochs=epochs, batch_size=BATCH, device=device)


TRAINERS = {"keyfold": ours, "ART fast-is-better-than-free": art_fast, "ART PGD": art_pgd}


def measure(name, options):
    trainer, _, length = name.rpartition(", ")
    data, train = kf.load_data(options.fashion), TRAINERS[trainer]
    train(replace(data, train=data.train[: 2 * BATCH]), 1, options.device)  # Nobody pays for loading the kernels.
    part = replace(data, train=data.train[: int(float(length) * len(data.train))])
    model, seconds = timed(lambda: train(part, max(1, int(float(length))), options.device), options.device)
    report = kf.audit(torch.nn.Sequential(model), data.val, THREAT, attackers=["white_box"], effort="quick")
    return {"seconds": seconds, "clean": report.clean_accuracy, "white_box": report.robust_accuracy["white_box"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--goal", type=float, default=0.72)
    parser.add_argument("--limit", type=float, default=150, help="seconds")
    jobs.add_options(parser, "trainers.jsonl")
    options = parser.parse_args()
    rows = []
    for trainer in TRAINERS:
        for epochs in EPOCHS:
            rows += jobs.run_all(measure, [f"{trainer}, {epochs}"], options)
            if rows[-1]["white_box"] >= options.goal or rows[-1]["seconds"] > options.limit:
                break
    lines = [[row["name"], f"{row['seconds']:.1f}", f"{row['clean']:.1%}", f"{row['white_box']:.1%}"] for row in rows]
    print_table(["trainer, epochs", "seconds", "clean", "white-box"], lines)


if __name__ == "__main__":
    main()
