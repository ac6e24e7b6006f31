"""L1, L0, patches, and turns and shifts, beside the best peer for each, on Fashion-MNIST.

python -m bench.threats

A row gives the accuracy that is left, in percent, and the processor seconds of one thread.
"""

import argparse
import itertools
import re

import adv_lib.attacks
import foolbox
import torch
from art.attacks.evasion import AdversarialPatchPyTorch
from art.estimators.classification import PyTorchClassifier

import keyfold as kf
from bench import jobs
from bench.audit import prepare, processor_time, survive_autoattack
from bench.common import print_table
from keyfold.threats import parse_threat

MODELS = {
    "undefended": ("l1:4", "l0:3", "patch:10", "spatial:5,1"),
    "robust compact": ("l1:8", "l0:6", "patch:10", "spatial:5,1"),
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
            model, torch.nn.CrossEntropyLoss(), shape, 10, clip_values=(0, 1), device_type="cpu"
        )
        options = {"patch_shape": shape, "patch_type": "square", "targeted": False, "verbose": False, "batch_size": 32}
        # ART needs a range of scales. Ten passes over the images are about as many steps as keyfold takes.
        attack = AdversarialPatchPyTorch(wrapped, 15, scale - 1e-3, scale, learning_rate=rate, max_iter=10, **options)
        attack.generate(others.numpy(), model(others).argmax(1).numpy())
        patched = torch.from_numpy(attack.apply_patch(images.numpy(), scale))
        return right(model, images, labels) & right(model, patched, labels)

    return survivors


ROWS = {
    "l1": {
        "the audit": by_audit,
        "AutoAttack": lambda model, images, labels, threat, _: survive_autoattack(model, images, labels, threat),
        "FMN": by_attack(kf.attacks.FMN()),
        "adv-lib PDPGD": by_minimal_peer(adv_lib.attacks.pdpgd, norm=1),
    },
    "l0": {
        "FMN": by_attack(kf.attacks.FMN()),
        "SigmaZero": by_attack(kf.attacks.SigmaZero()),
        "adv-lib sigma-zero": by_minimal_peer(adv_lib.attacks.sigma_zero, num_steps=300),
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
    images, labels, others = images[:count] / 255, labels[:count], images[-1000:] / 255
    torch.manual_seed(0)
    held, seconds = processor_time(lambda: ROWS[threat.name][row](model, images, labels, threat, others))
    return {"images": count, "left": float(held.float().mean()), "seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=50, help="a universal patch is measured on ten times as many")
    parser.add_argument("--only", default="", help="a pattern that the names must hold")
    jobs.add_options(parser, "threats.jsonl")
    options = parser.parse_args()
    torch.set_num_threads(1)
    names = [
        f"{model}; {one}; {row}" for model in MODELS for one in MODELS[model] for row in ROWS[one.partition(":")[0]]
    ]
    rows = jobs.run_all(measure, [name for name in names if re.search(options.only, name)], options)
    lines = [
        [*row["name"].split("; "), row["images"], f"{100 * row['left']:.1f}", f"{row['seconds']:.1f}"] for row in rows
    ]
    print_table(["model", "threat", "attack", "images", "left", "seconds"], lines)


if __name__ == "__main__":
    main()
