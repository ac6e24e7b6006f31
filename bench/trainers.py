"""Time to a white-box accuracy on Fashion-MNIST at L∞ 0.1: the `robust` recipe beside ART's trainers.

python -m bench.trainers

All train the same network. Each tries longer and longer runs, with a schedule made for that length, until the audit of
the validation images reaches the goal or a run passes the time limit.
"""

import argparse

import torch
from art.defences.trainer import AdversarialTrainerFBFPyTorch, AdversarialTrainerMadryPGD
from art.estimators.classification import PyTorchClassifier

import keyfold as kf
from bench import jobs
from bench.common import print_table, timed
from keyfold.nets import architecture_for, build_network

THREAT = kf.Linf(0.1)
BATCH = 128


def art_classifier(data, optimiser, device):
    network = build_network(architecture_for("compact"), data.preprocessing.shape, len(data.classes)).to(device)
    return PyTorchClassifier(
        network,
        torch.nn.CrossEntropyLoss(),
        data.preprocessing.shape,
        len(data.classes),
        optimiser(network.parameters()),
        clip_values=(0, 1),
        device_type="cpu" if device == "cpu" else "gpu",
    )


def art_arrays(data):
    return (data.train.images / 255).numpy(), torch.nn.functional.one_hot(data.train.labels).float().numpy()


def art_pgd(data, epochs, device):
    classifier = art_classifier(data, lambda weights: torch.optim.AdamW(weights, 0.003, weight_decay=0.05), device)
    # This trainer sets no schedule, so it is given one that falls to 0, as the others have.
    steps = epochs * -(-len(data.train) // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        classifier.optimizer, 0.005, steps + 1, pct_start=0.1, anneal_strategy="linear"
    )
    classifier.optimizer.register_step_post_hook(lambda *_: schedule.step())
    trainer = AdversarialTrainerMadryPGD(classifier, epochs, BATCH, THREAT.budget, THREAT.budget / 4, max_iter=7)
    trainer.fit(*art_arrays(data))
    return classifier.model


def art_fast(data, epochs, device):
    classifier = art_classifier(data, lambda weights: torch.optim.SGD(weights, 0.1, 0.9, weight_decay=5e-4), device)
    AdversarialTrainerFBFPyTorch(classifier, THREAT.budget).fit(*art_arrays(data), batch_size=BATCH, nb_epochs=epochs)
    return classifier.model


def ours(data, epochs, device):
    return kf.train(data, "robust", threat=THREAT, epochs=epochs, device=device)


TRAINERS = {"keyfold": ours, "ART fast-is-better-than-free": art_fast, "ART PGD": art_pgd}


def measure(name, options):
    trainer, epochs = name.rsplit(", ", 1)
    data = kf.load_data(options.fashion)
    model, seconds = timed(lambda: TRAINERS[trainer](data, int(epochs), options.device), options.device)
    report = kf.audit(torch.nn.Sequential(model), data.val, THREAT, attackers=["white_box"], effort="quick")
    return {"seconds": seconds, "clean": report.clean_accuracy, "white_box": report.robust_accuracy["white_box"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--goal", type=float, default=0.72)
    parser.add_argument("--limit", type=float, default=900, help="seconds")
    jobs.add_options(parser, "trainers.jsonl")
    options = parser.parse_args()
    rows = []
    for trainer in TRAINERS:
        for epochs in (1, 2, 3, 4, 6, 8, 12, 16, 24):
            rows += jobs.run_all(measure, [f"{trainer}, {epochs}"], options)
            if rows[-1]["white_box"] >= options.goal or rows[-1]["seconds"] > options.limit:
                break
    lines = [[row["name"], f"{row['seconds']:.0f}", f"{row['clean']:.1%}", f"{row['white_box']:.1%}"] for row in rows]
    print_table(["trainer, epochs", "seconds", "clean", "white-box"], lines)


if __name__ == "__main__":
    main()
