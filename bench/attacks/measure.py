"""One contender on one case: time, passes, peak memory, and each image's outcome by a check of our own."""

import contextlib
import importlib
import io
import math
import random
from typing import NamedTuple

import numpy as np
import torch

import keyfold as kf
from bench.attacks.cases import cases
from bench.attacks.networks import SETTINGS, Counted, OutOfTime, prepared
from bench.common import clock, timed, with_peak_memory
from keyfold.core.losses import Goal
from keyfold.support.memory import keep_freed_memory

OURS = "keyfold"
_PEER_BATCHES = (50, 100, 200, 500)
_TRIAL_SECONDS = 0.3
_SHORT_SECONDS = 1.0
_TIE = 1e-4


class Job(NamedTuple):
    """`contender` attacks the first `images` test images, `batch` of them a call at most."""

    model: str
    case: str
    batch: int
    contender: str
    images: int


def case_of(model, name):
    """Return the case `name` at the budgets of `model`."""
    return cases(SETTINGS[model].linf, SETTINGS[model].l2)[name]


def _inputs(model, count, options):
    setting = SETTINGS[model]
    network, test = prepared(setting, getattr(options, setting.data), options.device, options.channels_last)
    images, labels = test[:count]
    return network, (images / 255).to(options.device), labels.to(options.device)


def _in_batches(run, model, images, labels, size):
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    with contextlib.redirect_stdout(io.StringIO()):
        parts = zip(images.split(size), labels.split(size), strict=True)
        return torch.cat([run(model, part.clone(), truth).detach() for part, truth in parts])


def _pace(run, network, images, labels, size, device):
    """Return the passes a second at the start of a run."""
    started = clock(device)
    model = Counted(network, device, deadline=started + _TRIAL_SECONDS)
    with contextlib.suppress(OutOfTime):
        _in_batches(run, model, images, labels, size)
    return (model.forwards + model.backwards) / (clock(device) - started)


def measure(job, options):
    """Return one row of results."""
    case, device = case_of(job.model, job.case), options.device
    network, images, labels = _inputs(job.model, job.images, options)
    keep_freed_memory()  # it holds for the whole process, so the peers must have it too
    sizes = [min(job.batch, job.images)]
    if job.contender == OURS:

        def run(model, images, labels):
            return kf.attack(model, images, labels, case.threat, case.method, seed=0).images
    else:
        (peer,) = (peer for peer in case.peers if peer.name == job.contender)
        importlib.import_module(peer.module)
        run, sizes = peer.run, sizes + [size for size in _PEER_BATCHES if size < sizes[0] and device == "cpu"]

    def once(size):
        model = Counted(network, device, clocked=not case.peers)
        (found, seconds), peak = with_peak_memory(
            lambda: timed(lambda: _in_batches(run, model, images, labels, size), device), device
        )
        passes = {"forwards": model.forwards / len(images), "backwards": model.backwards / len(images)}
        return {"seconds": seconds, "size": size, "peak": peak, "inside": model.inside, "found": found} | passes

    _pace(run, network, images, labels, sizes[0], device)  # warms up
    if len(sizes) > 1:
        sizes.sort(key=lambda size: -_pace(run, network, images, labels, size, device))
    runs = [once(sizes[0])]
    if runs[0]["seconds"] < _SHORT_SECONDS:
        runs += map(once, sizes * 2)
    best = min(runs, key=lambda one: one["seconds"])
    found = best.pop("found")
    with torch.no_grad():
        right = network(images).argmax(1) == labels
        logits = network(found)
    fooled = logits.argmax(1) != labels
    if job.contender != OURS:
        # Some peers stop on the boundary itself, where rounding decides. They get the benefit of the doubt.
        fooled |= Goal(labels).margin(logits) < _TIE
    distance = case.threat.size(found - images)
    legal = (distance <= case.threat.radius * 1.0001) & (found.clamp(0, 1) - found).abs().flatten(1).amax(1).le(1e-6)
    outcomes = {"distances": torch.where(fooled & legal, distance, math.inf).where(right, 0).tolist()}
    return best | outcomes | {"check": _check_seconds(network, found, sizes[0], device) if job.case == "fgsm" else 0}


def _check_seconds(network, images, size, device):
    """Time one plain forward pass, which is our final check and which the peers leave out."""
    with torch.no_grad():
        parts = images.split(min(size, 100) if device == "cpu" else size)
        return min(timed(lambda: [network(part) for part in parts], device)[1] for _ in range(3))


def memory(job, options):
    """Return the peak memory of a short attack, less the results."""
    methods = {"pgd": kf.attacks.PGD(steps=2), "fmn": kf.attacks.FMN(steps=2), "square": kf.attacks.Square(queries=5)}
    network, images, labels = _inputs(job.model, job.images, options)

    def run(count):
        return kf.attack(network, images[:count], labels[:count], kf.Linf(0.01), methods[job.case], seed=0)

    run(200)
    result, peak = with_peak_memory(lambda: run(job.images), options.device)
    return {"peak": peak - result.images.nbytes}
