"""The standard white-box audit beside standard AutoAttack, on the same images.

python -m bench.audit

Times are processor seconds of one thread. AutoAttack's outcomes are kept, so a changed audit is compared in minutes.
--outside adds networks that others published. It names a folder whose networks.py has `load(name)` and `images(name)`.
The flowers model is the one that `python -m bench.robust` trains.
"""

import argparse
import json
import re
import runpy
import time
import warnings
from functools import partial
from pathlib import Path

import torch
from pyautoattack import AutoAttack

import keyfold as kf
from bench import jobs
from bench.common import UNDEFENDED, UNTONED, cached_model, print_table
from keyfold.models.identity import digest_of
from keyfold.support.images import to_float

# name: data, recipe, network, epochs, L∞ budget, L2 budget
REPORTED = {
    "undefended": ("fashion", UNDEFENDED, "compact", 2, 0.03, 0.5),
    "KDA with its filter": ("fashion", "kda", "tiny", 3, 0.03, 0.5),
    "robust compact": ("fashion", UNTONED, "compact", 4, 0.1, 1.0),
    "robust Carlini": ("mnist", UNTONED, "carlini-mnist", 2, 0.3, 2.0),
    "robust colour": ("cifar", UNTONED, "compact", 3, 8 / 255, 0.5),
    "undefended small flowers": ("flowers", UNDEFENDED, "tiny", 8, 1 / 255, 0.5),
    "robust small flowers": ("flowers", UNTONED, "tiny", 10, 4 / 255, 2.0),
}
TUNING = {
    "tuning: robust": ("fashion", UNTONED, "tiny", 2, 0.1, 1.0),
    "tuning: robust MNIST": ("mnist", UNTONED, "tiny", 3, 0.3, 2.0),
    "tuning: robust colour": ("cifar", UNTONED, "tiny", 2, 8 / 255, 0.5),
    "tuning: robust Carlini": ("mnist", UNTONED, "carlini-mnist", 3, 0.3, 2.0),
    "tuning: KDA": ("sample", "kda", "tiny", 5, 0.03, 0.5),
}
MODELS = REPORTED | TUNING
# name: images, L∞ budget, L2 budget
OUTSIDE = {
    "mnist_cnn_a_adv": ("mnist", 0.3, 2.0),
    "cifar_cnn_a_adv": ("cifar10-verified-200", 2 / 255, 0.25),
    "cifar_resnet2b": ("cifar10-first-1000", 2 / 255, 0.25),
    "mnist_lenet_adv": ("mnist", 0.3, 2.0),
}
# How many images each model gets in L∞ and in L2, where that is not the usual number.
COUNTS = {
    "mnist_cnn_a_adv": (500, 1100),
    "cifar_cnn_a_adv": (200, 200),
    "cifar_resnet2b": (300, 100),
    "flowers": (4, 4),
    "undefended small flowers": (40, 40),
}
USUAL_COUNTS = (60, 40)


def prepare(title, options):
    """Return a model, its test images and labels, and its L∞ and L2 budgets."""
    if title in OUTSIDE:
        (source, *budgets), library = OUTSIDE[title], runpy.run_path(options.outside / "networks.py")
        test = kf.load_data(options.mnist).test if source == "mnist" else library["images"](source)
        return library["load"](title).requires_grad_(False).to(options.device), *test, budgets
    if title == "flowers":
        model, budgets = kf.load(options.out.parent / "robust/flowers", device=options.device), (4 / 255, 2.0)
        test = kf.load_data(options.flowers, preprocessing=model.preprocessing, trained_on=model.trained_on).test
        return model.requires_grad_(False), *test.sample(30), budgets
    source, recipe, arch, epochs, *budgets = MODELS[title]
    data = kf.load_data(getattr(options, source, source), size=96 if source == "flowers" else None)
    model = cached_model(data, recipe, options.device, arch=arch, epochs=epochs, threats=kf.Linf(budgets[0]))
    model.trained_on = model.trained_on[:0]
    return model, *(data.val if title in TUNING else data.test), budgets


def frozen_for_queries(model, example):
    """Return the same function in float32. Passes with no gradient, most of AutoAttack's, take fused kernels."""
    with warnings.catch_warnings(action="ignore"):
        frozen = torch.jit.optimize_for_inference(torch.jit.trace(model, example))
    return lambda images: model(images) if images.requires_grad else frozen(images)


def processor_time(work):
    started = time.process_time()
    return work(), time.process_time() - started


def survive_autoattack(model, images, labels, threat):
    """Mark the images that the model gets right, both clean and after standard AutoAttack."""
    peer = AutoAttack(model, norm=threat.name.capitalize(), eps=threat.budget, seed=0, device=images.device)
    for targeted in (peer.apgd_targeted, peer.fab):
        targeted.n_target_classes = min(targeted.n_target_classes, model(images[:1]).shape[1] - 1)
    found, _ = peer.run_standard_evaluation(images, labels, batch_size=128 if images.is_cpu else len(images))
    return ((model(found).argmax(1) == labels) & (model(images).argmax(1) == labels)).cpu()


def kept_autoattack(model, images, labels, threat, frozen=False):
    """Return the marks of `survive_autoattack` and its processor seconds. They are measured once, and kept."""
    kept = Path("bench/.cache/autoattack") / f"{digest_of(model, images, threat)}.json"
    if not kept.exists():
        peer = frozen_for_queries(model, images) if frozen else model
        marks, seconds = processor_time(lambda: survive_autoattack(peer, images, labels, threat))
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps([marks.tolist(), seconds]))
    return json.loads(kept.read_text())


def measure(name, options):
    title, norm = name.rsplit(", ", 1)
    model, images, labels, budgets = prepare(title, options)
    count = COUNTS.get(title, USUAL_COUNTS)[norm == "L2"]
    threat = kf.Linf(budgets[0]) if norm == "Linf" else kf.L2(budgets[1])
    images, labels = to_float(images[:count]).to(options.device), labels[:count].to(options.device)
    marks, peer_seconds = kept_autoattack(model, images, labels, threat, frozen=title == "flowers")
    audit = partial(kf.audit, model, threat=threat, attackers=["white_box"], allow_chance=True)
    audit((images[:2], labels[:2]), effort="quick")  # loads the kernels
    report, seconds = processor_time(lambda: audit((images, labels)))
    ours, theirs = torch.tensor(report.per_image.robust["white_box"]).bool(), torch.tensor(marks)
    asked = options.thorough and not theirs.all()
    thorough = audit((images[~theirs], labels[~theirs]), effort="thorough") if asked else None
    return {
        "images": len(images),
        "clean": report.clean_accuracy,
        "keyfold": report.robust_accuracy["white_box"],
        "autoattack": float(theirs.float().mean()),
        "missed": (ours & ~theirs).nonzero()[:, 0].tolist(),
        "extra": int((theirs & ~ours).sum()),
        "thorough missed": thorough and int(sum(thorough.per_image.robust["white_box"])),
        "seconds": seconds,
        "autoattack_seconds": peer_seconds,
        "stages": [(run.method, run.gradient_path, run.tried, run.broken, run.passes) for run in report.attack_totals],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outside", type=Path)
    parser.add_argument("--tuning", action="store_true", help="take other models, and validation images")
    parser.add_argument("--thorough", action="store_true", help="also try the thorough effort on what AutoAttack broke")
    parser.add_argument("--only", default="^(?!flowers)", help="a pattern that the names must hold")
    jobs.add_options(parser, "audit.jsonl")
    options = parser.parse_args()
    torch.set_num_threads(1)
    titles = TUNING if options.tuning else [*(OUTSIDE if options.outside else ()), *REPORTED, "flowers"]
    names = [f"{title}, {norm}" for title in titles for norm in ("Linf", "L2")]
    rows = jobs.run_all(measure, [name for name in names if re.search(options.only, name)], options)
    header = "model, images, clean, keyfold, AutoAttack, only theirs / ours, thorough missed, seconds, speed"
    lines = [
        [
            row["name"],
            row["images"],
            *(f"{100 * row[figure]:.1f}" for figure in ("clean", "keyfold", "autoattack")),
            f"{len(row['missed'])} / {row['extra']}",
            row["thorough missed"],
            f"{row['seconds']:.1f} / {row['autoattack_seconds']:.0f}",
            f"{row['autoattack_seconds'] / row['seconds']:.1f}x",
        ]
        for row in rows
    ]
    print_table(header.split(", "), lines)


if __name__ == "__main__":
    main()
