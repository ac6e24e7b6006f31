"""What the default recipe reaches on the first test images: by the audit, by AutoAttack and by an attack on its curve.

python -m bench.robust
"""

import argparse
import math
import re
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial

import torch

import keyfold as kf
from bench import jobs
from bench.common import THREATS, TONED, UNDEFENDED, print_table, timed
from keyfold.core.losses import Goal, lead, log_odds
from keyfold.evaluation.corruptions import CORRUPTIONS, corrupted
from keyfold.support.progress import show_progress
from keyfold.threats import parse_threat
from keyfold.training import Adversarial

BOTH = ["linf:0.1", "l0:3"]
GREY_CHECKS = ("white-box", "AutoAttack", "among the tones", "corruptions")
PLAIN, CORE = {"recipe": "plain"}, {"recipe": TONED}
MULTIPLES = (1.25, 1.5, 2)
RESNET18 = CORE | {
    "arch": "resnet18-silu",
    "examples": Adversarial(steps=2, step_size=0.5),
    "epochs": 13,
    "batch_size": 512,
    "weight_decay": 0.1,
    "shift": 3,
    "flip": True,
    "averaging": 0.1,
}
CAMERA = {"L1": "l1:12", "patch": "patch:5", "spatial": "spatial:30,3"}
ON_FLOWERS, SHORT = ("patch:2%", "spatial:30,8"), {"size": 96, "epochs": 4}
LONG = {"examples": Adversarial(steps=2, step_size=0.5, trades=5), "epochs": 44}

# name: data, changes to the recipe, what is measured after training
RUNS = {
    "flowers": ("flowers", {}, ("white-box", "AutoAttack", "corruptions")),
    "flowers, plain": ("flowers", PLAIN, ("corruptions",)),
    "flowers, 30 minutes": ("flowers", {"minutes": 30}, ("white-box",)),
    "Fashion-MNIST": ("fashion", {}, (*GREY_CHECKS, "larger budgets")),
    "Fashion-MNIST, plain": ("fashion", PLAIN, ("corruptions", *CAMERA.values())),
    **{f"Fashion-MNIST, {name}": ("fashion", {"threat": one}, (one,)) for name, one in CAMERA.items()},
    "flowers, 96 pixels, plain": ("flowers", PLAIN | SHORT, ON_FLOWERS),
    "flowers, 96 pixels, patch and spatial": ("flowers", {"threat": ON_FLOWERS} | SHORT, ON_FLOWERS),
    "MNIST": ("mnist", {}, GREY_CHECKS),
    "MNIST, plain": ("mnist", PLAIN, ("corruptions",)),
    "Fashion-MNIST, certified": ("fashion", {"recipe": "certified"}, ("proofs", "corruptions")),
    "MNIST, certified": ("mnist", {"recipe": "certified"}, ("proofs", "corruptions")),
    "CIFAR-10": ("cifar", {}, ("white-box",)),
    "CIFAR-10, 30 minutes": ("cifar", {"minutes": 30}, ("white-box",)),
    "CIFAR-10, core": ("cifar", CORE, ("white-box", "among the tones")),
    "CIFAR-10, core, long": ("cifar", CORE | {"epochs": 38}, ("white-box", "among the tones")),
    "500 images, core": ("fashion", CORE, ("white-box",)),
    "500 images, undefended": ("fashion", {"recipe": UNDEFENDED}, ("white-box",)),
    "Fashion-MNIST, core, Linf": ("fashion", CORE, ("the union",)),
    "Fashion-MNIST, core, L0": ("fashion", CORE | {"threat": "l0:3"}, ("the union",)),
    "Fashion-MNIST, core, both": ("fashion", CORE | {"threat": BOTH}, ("the union",)),
    "GPU: CIFAR-10, core": ("cifar", CORE, ("white-box", "AutoAttack")),
    "GPU: CIFAR-10": ("cifar", {}, ("white-box", "AutoAttack")),
    "GPU: ResNet18": ("cifar", RESNET18, ("white-box",)),
    "GPU: ResNet18, long": ("cifar", RESNET18 | LONG, ("white-box", "AutoAttack")),
}
CHANGES = {
    f"{name} {number}" if len(one.variants) > 1 else name: change
    for name, one in CORRUPTIONS.items()
    for number, change in enumerate(one.variants, 1)
}
UNBALANCED = {0: 350, 2: 100, 4: 50}  # T-shirts, pullovers and coats, which are easily confused


def few(data):
    """Return 500 images in three unbalanced classes, as a user would bring them, and a balanced test set."""
    kept = torch.tensor(list(UNBALANCED))
    rows = torch.cat([(data.train.labels == label).nonzero()[:count, 0] for label, count in UNBALANCED.items()])
    (images, labels), (tests, answers) = data.train[rows], data.test[torch.isin(data.test.labels, kept)]
    own = kf.load_data((images, torch.searchsorted(kept, labels)))
    return replace(own, test=kf.data.Split(tests, torch.searchsorted(kept, answers)))


def survive_among_the_tones(model, images, labels, budget, steps=50):
    """Attack behind the tone curve, where no flat stretch hides a gradient. It shares no code with the audit's loops.

    The curve rises, so it maps the budget onto a box, and each point of the box is the tone of a legal image.
    """
    tone, network = model.members[0].tone, model.members[0].network
    logits = model(images)
    still_robust = logits.argmax(1) == labels
    for aim in [None, *Goal(labels).top_targets(logits, 3).T]:
        for rows in still_robust.nonzero()[:, 0].split(128):
            low, high = (tone((images[rows] + change).clamp(0, 1)) for change in (-budget, budget))
            goal, place = Goal(labels[rows], None if aim is None else aim[rows]), torch.rand_like(low)
            for step in range(steps):
                scores = network(low.lerp(high, place.requires_grad_()))
                still_robust[rows] &= scores.argmax(1) == labels[rows]
                [gradient] = torch.autograd.grad((log_odds if aim is None else lead)(scores, goal).sum(), place)
                place = (place.detach() + gradient.sign() * (1 + math.cos(math.pi * step / steps)) / 4).clamp(0, 1)
    return still_robust


def accuracy(model, images, labels):
    return float((model.predict(images).labels == labels).float().mean())


def measure(name, options):
    run, _, check = name.rpartition(": ")
    source, changes, _ = RUNS[run]
    data, folder = getattr(options, source), options.out.parent / "robust" / re.sub(r"\W+", "-", run)
    data, threat = few(kf.load_data(data)) if run.startswith("500") else data, parse_threat(THREATS[source])
    if check == "training":
        settings = {"threat": threat, "device": options.device} | changes
        started = time.process_time()
        with show_progress():
            model, seconds = timed(lambda: kf.train(data, **settings), options.device)
        kf.save(model, folder, overwrite=True)
        return {"seconds": seconds, "processor": time.process_time() - started}
    model = kf.load(folder, device=options.device).requires_grad_(False)
    data = kf.load_data(data, preprocessing=model.preprocessing, trained_on=model.trained_on)
    images, labels = (part.to(options.device) for part in data.test[: options.images])
    if check == "AutoAttack":
        from bench.audit import kept_autoattack  # only this check needs the peers

        # On a CPU, photographs take hours. Small parts fit the cache, and each is kept when it is done.
        slow = model.recipe.pretrained and images.is_cpu
        parts = torch.arange(options.autoattack).split(10 if slow else options.autoattack)
        runs = [kept_autoattack(model, images[rows] / 255, labels[rows], threat, frozen=slow) for rows in parts]
        theirs = [mark for marks, _ in runs for mark in marks]
        return {check: sum(theirs) / len(theirs), "AutoAttack, s": sum(took for _, took in runs), "theirs": theirs}
    if check == "corruptions":
        return {"all clean": accuracy(model, *data.test)} | {
            name: accuracy(model, torch.cat(list(corrupted(data.test.images, change))), data.test.labels)
            for name, change in CHANGES.items()
        }
    if check == "larger budgets":
        audit = partial(kf.audit, model, data, limit=options.images, attackers=["white_box"])
        return {f"×{times}": audit(threat.scaled(times)).robust_accuracy["white_box"] for times in MULTIPLES}
    if check == "among the tones":
        return {check: float(survive_among_the_tones(model, images / 255, labels, threat.budget).float().mean())}
    if check == "proofs":
        report = kf.audit(model, data, limit=options.images, attackers=["white_box"], certify=True)
        found = {"clean": report.clean_accuracy, "proved": report.certified_accuracy, "audit, s": report.seconds}
        return found | report.robust_accuracy
    if ":" in check:
        count = options.images // (20 if source == "flowers" else 4)
        report = kf.audit(model, data, check, limit=count, attackers=["white_box"])
        return {"clean": report.clean_accuracy, check: report.robust_accuracy["white_box"], "audit, s": report.seconds}
    if check == "the union":
        report = kf.audit(model, data, BOTH, limit=options.images, attackers=["white_box"])
        alone = {one: figures["white_box"] for one, figures in report.by_threat.items()}
        return {"clean": report.clean_accuracy, check: report.robust_accuracy["white_box"]} | alone
    report = kf.audit(model, data, limit=options.images, attackers=["white_box"])
    ours = report.per_image.robust["white_box"][: options.autoattack]
    found = {"clean": report.clean_accuracy, "audit, s": report.seconds, "ours on those": sum(ours) / len(ours)}
    return found | report.robust_accuracy | {"ours": ours, "images": report.images}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--autoattack", type=int, default=100, help="how many of them AutoAttack gets")
    parser.add_argument("--only", default="^(?!GPU)", help="a pattern that 'run: check' must hold")
    jobs.add_options(parser, "robust.jsonl")
    options = parser.parse_args()
    runs = defaultdict(dict)
    for names in ([f"{run}: training" for run in RUNS], [f"{run}: {one}" for run in RUNS for one in RUNS[run][2]]):
        for row in jobs.run_all(measure, [name for name in names if re.search(options.only, name)], options):
            runs[row["name"].rpartition(": ")[0]] |= row
    figures = [
        "clean",
        "white_box",
        "proved",
        "AutoAttack",
        "among the tones",
        "ours on those",
        *(f"×{one}" for one in MULTIPLES),
        *BOTH,
        *CAMERA.values(),
        *ON_FLOWERS,
        "the union",
    ]
    lines = [
        [
            run,
            *(round(row.get(one, 0)) or "" for one in ("seconds", "processor", "audit, s", "AutoAttack, s")),
            *(f"{row[one]:.1%}" if row.get(one) is not None else "" for one in figures),
        ]
        for run, row in runs.items()
    ]
    print_table(["run", "training, s", "processor, s", "audit, s", "AutoAttack, s", *figures], lines)
    columns = ["all clean", *CHANGES]
    lines = [[run, *(f"{row[one]:.1%}" for one in columns)] for run, row in runs.items() if "all clean" in row]
    print_table(["run", *columns], lines)


if __name__ == "__main__":
    main()
