"""What benchmarks share: networks that are trained once, time and memory of a piece of work, and tables."""

import ctypes
import re
import time
from pathlib import Path

import torch

import keyfold as kf
from keyfold.data import Split
from keyfold.data.decoding import shape_of
from keyfold.defence import Layout
from keyfold.models.resumable import trained_once
from keyfold.training import Adversarial
from keyfold.training.planning import plan_training

THREATS = {"fashion": "linf:0.1", "mnist": "linf:0.3", "cifar": "linf:8/255", "flowers": "linf:4/255"}
UNTONED = kf.Recipe(name="robust", examples=Adversarial(step_size=0.5), passes=12, shift=1)
"""Adversarial training of a bare network, as users of any library bring one: the victim of the attacks' benchmarks."""
UNDEFENDED = kf.Recipe(name="plain")
"""Ordinary training from scratch with no augmentation, as the undefended victim of those benchmarks."""
TONED = kf.Recipe(
    name="robust",
    layout=Layout(tone=True),
    examples=Adversarial(),
    arch="tiled",
    passes=12,
    shift=None,
    weight_decay=0.05,
)
"""The core of `robust`: no distortions, no tail of larger budgets, and no pretrained start."""


def cached_model(data, recipe, device, *, key=None, seed=0, **settings):
    """Return the model of `recipe` with frozen weights, trained only if bench/.cache lacks it."""
    plan = plan_training(data, recipe, **settings)
    model = trained_once(plan, Path("bench/.cache/models"), key=key or kf.Key(bytes(32)), seed=seed, device=device)
    return model.requires_grad_(False)


def training_data(images, classes):
    """Return uint8 `images` as a training set whose labels take `classes` values in turn."""
    split = Split(images, torch.arange(len(images)) % classes)
    return kf.Data(split, split[:0], split[:0], tuple(map(str, range(classes))), shape_of(images))


def noise_data(count, shape):
    """Return a training set of `count` random images in ten classes."""
    return training_data(torch.randint(256, (count, *shape), dtype=torch.uint8), 10)


def clock(device):
    """Return the time in seconds, once `device` has finished its work."""
    if device != "cpu":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def timed(work, device):
    """Return what `work()` returns, and the seconds that it took."""
    started = clock(device)
    result = work()
    return result, clock(device) - started


def _resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def with_peak_memory(work, device):
    """Return what `work()` returns, and the most bytes that it added to the GPU's or, on Linux, the process's."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return work(), torch.cuda.max_memory_allocated(device) - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _resident("VmRSS")
    return work(), _resident("VmHWM") - before


def print_table(header, rows):
    """Print a Markdown table whose columns line up."""
    lines = [list(map(str, line)) for line in (header, ["---"] * len(header), *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)) + " |")
    print()
