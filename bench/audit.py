"""The standard white-box audit beside standard AutoAttack, on the same images in the same run.

python -m bench.audit

The schedule was settled with --tuning, which takes other models and the validation images.
"""

import argparse
import re
import statistics

import torch
from pyautoattack import AutoAttack

import keyfold as kf
from bench import jobs
from bench.common import UNDEFENDED, UNTONED, cached_model, print_table, timed

# name: data, recipe, network, epochs, L∞ budget, L2 budget
REPORTED = {
    "undefended": ("fashion", UNDEFENDED, "compact", 2, 0.03, 0.5),
    "KDA with its filter": ("fashion", "kda", "tiny", 3, 0.03, 0.5),
    "robust compact": ("fashion", UNTONED, "compact", 4, 0.1, 1.0),
    "robust Carlini": ("mnist", UNTONED, "carlini-mnist", 2, 0.3, 2.0),
    "robust colour": ("cifar", UNTONED, "compact", 3, 8 / 255, 0.5),
}
TUNING = {
    "tuning: robust": ("fashion", UNTONED, "tiny", 2, 0.1, 1.0),
    "tuning: robust MNIST": ("mnist", UNTONED, "tiny", 3, 0.3, 2.0),
    "tuning: robust colour": ("cifar", UNTONED, "tiny", 2, 8 / 255, 0.5),
    "tuning: robust Carlini": ("mnist", UNTONED, "carlini-mnist", 3, 0.3, 2.0),
    "tuning: KDA": ("sample", "kda", "tiny", 5, 0.03, 0.5),
}
MODELS = REPORTED | TUNING


def prepare(title, options):
    source, recipe, arch, epochs, linf, _ = MODELS[title]
    data = kf.load_data(getattr(options, source, source))
    model = cached_model(data, recipe, options.device, arch=arch, epochs=epochs, threats=kf.Linf(linf))
    images, labels = (data.val if title in TUNING else data.test)[: options.images]
    model.trained_on = model.trained_on[:0]
    return model, (images / 255).to(options.device), labels.to(options.device)


def survive_autoattack(model, images, labels, threat, batch=128):
    """Mark the images that the model gets right, both clean and after standard AutoAttack."""
    peer = AutoAttack(model, norm=threat.name.capitalize(), eps=threat.budget, seed=0, device=images.device)
    peer.apgd_targeted.n_target_classes = peer.fab.n_target_classes = min(9, model(images[:1]).shape[1] - 1)
    found, _ = peer.run_standard_evaluation(images, labels, batch_size=batch if images.is_cpu else len(images))
    return ((model(found).argmax(1) == labels) & (model(images).argmax(1) == labels)).cpu()


def measure(name, options):
    title, norm = name.rsplit(", ", 1)
    model, images, labels = prepare(title, options)
    threat = kf.Linf(MODELS[title][4]) if norm == "Linf" else kf.L2(MODELS[title][5])
    # Both run the same kernels, so neither should pay for loading them.
    kf.audit(model, (images, labels), threat, attackers=["white_box"], effort="quick", seed=1)
    report, seconds = timed(lambda: kf.audit(model, (images, labels), threat, attackers=["white_box"]), options.device)
    theirs, peer_seconds = timed(lambda: survive_autoattack(model, images, labels, threat), options.device)
    ours = torch.tensor(report.per_image.robust["white_box"]).bool()
    return {
        "images": len(images),
        "clean": report.clean_accuracy,
        "keyfold": report.robust_accuracy["white_box"],
        "autoattack": float(theirs.float().mean()),
        "missed": int((ours & ~theirs).sum()),
        "extra": int((theirs & ~ours).sum()),
        "seconds": seconds,
        "autoattack_seconds": peer_seconds,
        "stages": [(run.method, run.gradient_path, run.tried, run.broken, run.passes) for run in report.attacks],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--only", default="", help="a pattern that the names must hold")
    jobs.add_options(parser, "audit.jsonl")
    options = parser.parse_args()
    names = [f"{title}, {norm}" for title in (TUNING if options.tuning else REPORTED) for norm in ("Linf", "L2")]
    rows = jobs.run_all(measure, [name for name in names if re.search(options.only, name)], options)
    header = [
        "model",
        "images",
        "clean",
        "keyfold",
        "AutoAttack",
        "only theirs",
        "only ours",
        "our s",
        "their s",
        "speed",
    ]
    print_table(
        header,
        [
            [
                row["name"],
                row["images"],
                *(f"{100 * row[figure]:.1f}" for figure in ("clean", "keyfold", "autoattack")),
                row["missed"],
                row["extra"],
                *(f"{row[time]:.1f}" for time in ("seconds", "autoattack_seconds")),
                f"{row['autoattack_seconds'] / row['seconds']:.1f}x",
            ]
            for row in rows
        ],
    )
    print(f"Mean excess: {100 * statistics.mean(row['keyfold'] - row['autoattack'] for row in rows):+.2f} points")


if __name__ == "__main__":
    main()
