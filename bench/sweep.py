"""Every feature beside the bare network passes that it needs, from 1 to 10,000 images and from 28 to 224 pixels.

python -m bench.sweep

The networks are untrained and the images are smooth noise, so nothing was tuned to them. Commands run in this process:
`bench.loading` has the time to start one. Bare passes take the network as PyTorch makes it, in batches of up to 128.
"""

import argparse
import contextlib
import functools
import io
import re
import statistics
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from torch.nn.modules.module import register_module_forward_hook

import keyfold as kf
from bench import jobs
from bench.common import print_table, timed, training_data, with_peak_memory
from keyfold.cli.app import app
from keyfold.data import Preprocessing
from keyfold.defence import Layout
from keyfold.defence.ensemble import Member
from keyfold.models.protocol import PREDICT
from keyfold.nets import ARCHITECTURES, architecture_for
from tests.rigs.traffic import FORM, encoded, form, serving

THREAT = "linf:1/255"

# name: network, shape, classes, numbers of images
CASES = {
    "small": ("tiled", (1, 28, 28), 2, (1, 1000, 10_000)),
    "classes": ("tiled", (3, 32, 32), 1000, (1000,)),
    "ResNet": ("resnet18", (3, 224, 224), 1000, (1, 16)),
    "ViT": ("vit", (3, 224, 224), 1000, (1, 16)),
}


def _settled(work):
    """Return the seconds of a second run, since the first also pays for imports and kernels."""
    work()
    return timed(work, "cpu")[1]


def vit(shape, classes):
    return timm.create_model("vit_tiny_patch16_224", num_classes=classes)


class Case:
    """An untrained `robust` model and `count` images, in memory and as files in `folder`."""

    def __init__(self, name, count, folder):
        self.arch, shape, classes, _ = CASES[name]
        torch.manual_seed(0)
        preprocessing = Preprocessing(channels=shape[0], height=shape[1], width=shape[2])
        recipe = kf.Recipe(layout=Layout(tone=True), arch=self.arch, threats=THREAT)
        self.model = kf.Classifier(recipe, architecture_for(self.arch), tuple(map(str, range(classes))), preprocessing)
        self.bare = ARCHITECTURES[self.arch](shape, classes).eval()
        self.images = (F.interpolate(torch.rand(count, shape[0], 7, 7), shape[1:], mode="bilinear") * 255).byte()
        self.labels = self.model.predict(self.images).labels
        self.folder, self.files = folder, [encoded(image) for image in self.images]
        self.bundle, self.pictures = str(folder / "model"), str(folder / "images")
        kf.save(self.model, self.bundle)
        for number, content in enumerate(self.files):
            Path(self.pictures, str(number % 2)).mkdir(parents=True, exist_ok=True)
            Path(self.pictures, str(number % 2), f"{number}.png").write_bytes(content)

    @functools.cache  # noqa: B019
    def pass_seconds(self, kind):
        """Return what one image's bare pass takes: forward, with the input's gradient, or with the weights'."""
        images = (self.images[:128] / 255).requires_grad_(kind == "input")
        self.bare.train(kind == "weights").requires_grad_(kind == "weights")

        def run():
            total = self.bare(images).sum()
            return total.backward() if total.requires_grad else total

        times = [timed(run, "cpu")[1] for _ in range(2)]
        while sum(times) < 0.5:
            times.append(timed(run, "cpu")[1])
        return statistics.median(times[1:]) / len(images)

    def command(self, *words):
        with contextlib.redirect_stdout(io.StringIO()):
            app([*words, "--device", "cpu"], standalone_mode=False)

    def post(self, client):
        for first in range(0, len(self.files), 256):
            client.post(PREDICT, content=form(*self.files[first : first + 256]), headers=FORM).raise_for_status()

    def train(self):
        data = replace(training_data(self.images, 2), classes=self.model.classes)
        kf.train(data, threat=THREAT, arch=self.arch, epochs=1, batch_size=128, device="cpu", allow_chance=True)

    def train_on_files(self):
        settings = "--threat", THREAT, "--arch", self.arch, "--epochs", "1", "--overwrite", "--allow-chance"
        self.command("train", self.pictures, "--out", str(self.folder / "trained"), *settings)

    def export(self):
        with contextlib.redirect_stdout(io.StringIO()):
            app(["export", self.bundle, "--out", str(self.folder / "model.onnx"), "--overwrite"], standalone_mode=False)

    def export_bare(self):
        batch, shapes = (self.images[[0, 0]] / 255,), ({0: torch.export.Dim("N")},)
        torch.onnx.export(self.bare.eval(), batch, self.folder / "bare.onnx", dynamic_shapes=shapes, verbose=False)


def _with_files(command, *options):
    return lambda case: case.command(
        command, case.bundle, case.pictures, "--unlabelled", "--out", str(case.folder / command), *options
    )


PGD = kf.attacks.PGD(5, give_up=False)
AUDIT = {"attackers": ["white_box"], "effort": "quick", "allow_chance": True}
FEATURES = {
    "predict, API": lambda case: case.model.predict(case.images),
    "predict, command": lambda case: case.command("predict", case.bundle, case.pictures),
    "predict, HTTP": None,
    "PGD-5, API": lambda case: kf.attack(case.model, case.images, case.labels, THREAT, PGD, stop_early=False),
    "PGD-5, command": _with_files("attack", "--steps", "5"),
    "audit, API": lambda case: kf.audit(case.model, (case.images, case.labels), **AUDIT),
    "audit, command": _with_files("audit", "--attackers", "white_box", "--effort", "quick"),
    "train, API": Case.train,
    "train, command": Case.train_on_files,
    "export, command": Case.export,
}


def needed(feature, count, made):
    """Return the passes that a feature needs. Where that depends on what its attacks find, they are those `made`."""
    if feature.startswith("predict"):
        return {"forward": count}
    if feature == "train, API":
        return dict.fromkeys(("input", "weights"), count // 128 * 128 or count)
    return {"input": 5 * count, "forward": count} if feature == "PGD-5, API" else made


@functools.lru_cache(1)
def prepared(name, count):
    folder = tempfile.TemporaryDirectory()
    return Case(name, count, Path(folder.name)), folder


def measure(name, options):
    network, count, feature = name.split(", ", 2)
    case, made = prepared(network, int(count))[0], Counter()

    def counted(module, _, logits):
        if isinstance(module, Member):
            made["weights" if module.training else "input" if logits.requires_grad else "forward"] += len(logits)

    with contextlib.ExitStack() as stack:
        work = functools.partial(FEATURES[feature] or Case.post, case)
        if FEATURES[feature] is None:
            work = functools.partial(work, stack.enter_context(serving(case.model)))
        if not feature.startswith(("predict", "train, API", "export")):
            stack.enter_context(register_module_forward_hook(counted))
        (_, seconds), memory = with_peak_memory(lambda: timed(work, "cpu"), "cpu")
        if seconds < options.repeat_under:  # The first run also pays for imports and kernels.
            made.clear()
            seconds = timed(work, "cpu")[1]
    bare = sum(passes * case.pass_seconds(kind) for kind, passes in needed(feature, int(count), made).items())
    bare = _settled(case.export_bare) if feature.startswith("export") else bare
    return {"seconds": seconds, "bare": bare, "memory": memory}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern that 'case, images, feature, route' must hold")
    parser.add_argument("--repeat-under", type=float, default=4, help="seconds")
    jobs.add_options(parser, "sweep.jsonl")
    options = parser.parse_args()
    ARCHITECTURES["vit"] = vit
    names = [
        f"{name}, {count}, {feature}"
        for name, (*_, counts) in CASES.items()
        for count in counts
        for feature in FEATURES
        if not feature.startswith("train" if count == 1 else "export")
    ]
    rows = [
        [
            row["name"],
            f"{row['seconds']:.3g}",
            f"{row['seconds'] / row['bare']:.2f}",
            row["memory"] >> 20,
        ]
        for row in jobs.run_all(measure, [name for name in names if re.search(options.only, name)], options)
    ]
    print_table(["case, images, feature, route", "seconds", "times the bare passes", "peak MiB added"], rows)


if __name__ == "__main__":
    main()
