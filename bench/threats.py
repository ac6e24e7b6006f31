"""L1, L0, patches, and turns and shifts, beside the best peer for each, at 28 and at 96 pixels.

python -m bench.threats

A row gives the accuracy that is left, in percent, and the processor seconds of one thread. --outside is as in
`bench.audit`, and adds a network that masks its gradients in L1.
"""

import argparse
import itertools
import re
from pathlib import Path

import adv_lib.attacks
import foolbox
import torch
from art.attacks.evasion import AdversarialPatchPyTorch
from art.estimators.classification import PyTorchClassifier

import keyfold as kf
from bench import jobs
from bench.audit import OUTSIDE, prepare, processor_time, survive_autoattack
from bench.common import print_table
from keyfold.threats import parse_threat

MODELS = {
    "undefended": ("l1:4", "l0:3", "patch:10", "spatial:5,1"),
    "robust compact": ("l1:8", "l0:6", "patch:10", "spatial:5,1"),
    "undefended small flowers": ("l1:20", "l0:12", "patch:24", "spatial:5,2"),
    "robust small flowers": ("l1:60", "l0:40", "patch:24", "spatial:10,4"),
    "mnist_lenet_adv": ("l1:3",),
}


def right(model, images, labels):
    with torch.no_grad():
        return model(images).argmax(1) == labels


def by_audit(model, images, labels, threat, _):
    return (
        torch.tensor(kf.audit(model, (images, labels), threat, attackers="white_box").per_image.robust["white_box"]) > 0
    )


def by_attack(method):
    return lambda model, images, labels, threat, _: ~kf.attack(model, images, labels, threat, method, seed=0).success


def by_minimal_peer(attack, **settings):
    def survivors(model, images, labels, threat, _):
        found = attack(model, images, labels, **settings)
        return right(model, images, labels) & (
            right(model, found, labels) | (threat.distance(images, found) > threat.radius)
        )

    return survivors


def by_foolbox(model, images, labels, threat, _):
    """Engstrom et al.'s grid: 31 angles and 5 shifts each way."""
    attack = foolbox.attacks.SpatialAttack(threat.pixels, threat.degrees, num_translations=5, num_rotations=31)
    with torch.no_grad():
        return ~attack(foolbox.PyTorchModel(model, (0, 1)), images, labels)[2] & right(model, images, labels)


def by_dense_grid(model, images, labels, threat, _):
    held = right(model, images, labels)
    axes = (torch.linspace(-threat.radius, threat.radius, count).tolist() for count in (41, 11, 11))
    for point in itertools.product(*axes):
        moved = threat.render(images[held], torch.tensor(point).expand(int(held.sum()), -1))
        held[held.clone()] = right(model, moved, labels[held])
    return held


def by_universal_patch(model, images, labels, threat, others):
    return ~kf.attack(model, images, labels, threat, kf.universal_patch(model, others, threat, seed=0), seed=0).success


def by_art(rate):
    def survivors(model, images, labels, threat, others):
        shape, scale = tuple(images.shape[1:]), threat.radius / images.shape[-1]
        wrapped = PyTorchClassifier(
            model, torch.nn.CrossEntropyLoss(), shape, model(images[:1]).shape[1], clip_values=(0, 1), device_type="cpu"
        )
        options = {"patch_shape": shape, "patch_type": "square", "targeted": False, "verbose": False, "batch_size": 32}
        # ART needs a range of scales. It gets about as many steps as keyfold takes.
        options |= {"learning_rate": rate, "max_iter": round(10_000 / len(others))}
        attack = AdversarialPatchPyTorch(wrapped, 15, scale - 1e-3, scale, **options)
        attack.generate(others.numpy(), model(others).argmax(1).numpy())
        patched = torch.from_numpy(attack.apply_patch(images.numpy(), scale))
        return right(model, images, labels) & right(model, patched, labels)

    return survivors


ROWS = {
    "l1": {
        "the audit": by_audit,
        "AutoAttack": lambda model, images, labels, threat, _: survive_autoattack(model, images, labels, threat),
        "AnnealedPGD": by_attack(kf.attacks.AnnealedPGD()),
        "PDPGD at 0.1": by_minimal_peer(adv_lib.attacks.pdpgd, norm=1),
        "PDPGD at 0.02": by_minimal_peer(adv_lib.attacks.pdpgd, norm=1, primal_lr=0.02),
    },
    "l0": {
        "FMN": by_attack(kf.attacks.FMN()),
        "SigmaZero": by_attack(kf.attacks.SigmaZero(1000)),
        "adv-lib sigma-zero": by_minimal_peer(adv_lib.attacks.sigma_zero),
    },
    "patch": {"a universal patch": by_universal_patch, "ART at 0.03": by_art(0.03), "ART at 0.3": by_art(0.3)},
    "spatial": {
        "SpatialGrid": by_attack(kf.attacks.SpatialGrid(200)),
        "Foolbox": by_foolbox,
        "the audit": by_audit,
        "a dense grid": by_dense_grid,
    },
}


def measure(name, options):
    title, threat, row = name.split("; ")
    model, images, labels, _ = prepare(title, options)
    count, threat = options.images * (10 if threat.startswith("patch") else 1), parse_threat(threat)
    count = min(count // (1 + (images.shape[-1] > 32)), len(images) // 2)
    images, labels, others = images[:count] / 255, labels[:count], images[count:][-1000:] / 255
    torch.manual_seed(0)
    held, seconds = processor_time(lambda: ROWS[threat.name][row](model, images, labels, threat, others))
    return {"images": count, "left": float(held.float().mean()), "seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=50, help="half as many at 96 pixels; ten times for a patch")
    parser.add_argument("--outside", type=Path)
    parser.add_argument("--only", default="", help="a pattern that the names must hold")
    jobs.add_options(parser, "threats.jsonl")
    options = parser.parse_args()
    torch.set_num_threads(1)
    models = [model for model in MODELS if options.outside or model not in OUTSIDE]
    names = [
        f"{model}; {one}; {row}" for model in models for one in MODELS[model] for row in ROWS[one.partition(":")[0]]
    ]
    rows = jobs.run_all(measure, [name for name in names if re.search(options.only, name)], options)
    lines = [
        [*row["name"].split("; "), row["images"], f"{100 * row['left']:.1f}", f"{row['seconds']:.1f}"] for row in rows
    ]
    print_table(["model", "threat", "attack", "images", "left", "seconds"], lines)


if __name__ == "__main__":
    main()
