"""`keyfold.train`, and the planning that it shares with the command."""

import math
import os
from collections.abc import Sequence
from typing import Any

import torch

from keyfold.data import Data, load_data
from keyfold.data.inputs import check_outside
from keyfold.defence import Key
from keyfold.defence.key import as_key
from keyfold.models.architecture import is_architecture, open_architecture
from keyfold.models.resumable import train_plan
from keyfold.nets import Architecture, architecture_for
from keyfold.nets.imagenet import IMAGENET_STAGES
from keyfold.support.devices import Device, choose_device
from keyfold.support.errors import require
from keyfold.support.files import PathLike
from keyfold.threats import Threats
from keyfold.training import Classifier, Diverse, Recipe, recipe_for
from keyfold.training.diverse import threats_of
from keyfold.training.history import OnEpoch
from keyfold.training.planning import Arch, Plan, photograph_size, plan_training
from keyfold.training.recipe import AUTO


def open_plan(
    data: Any,
    recipe: Recipe,
    arch: Arch,
    *,
    size: int | None,
    weights: PathLike | None,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    device: torch.device,
    minutes: float | None,
) -> Plan:
    """Open the network and the data, and plan a training. Settings that cannot work are refused before any decoding."""
    require(minutes is None or 0 < minutes < math.inf, f"minutes must be above 0, not {minutes}")
    require(minutes is None or recipe.epochs is None, "give either the epochs or the minutes")
    preprocessing, arch = None, recipe.arch if arch is None else arch
    if isinstance(arch, str) and is_architecture(arch):
        arch, preprocessing = open_architecture(arch, weights=weights, mean=mean, std=std)
    else:
        require(not (weights or mean or std), "--weights, --mean and --std need an --arch of your own")
        arch = arch if arch == AUTO else architecture_for(arch)
    chooses_size = arch == AUTO or (isinstance(arch, Architecture) and arch.name in IMAGENET_STAGES)
    if isinstance(recipe.examples, Diverse):
        threats_of(recipe, recipe.examples)
    if size or preprocessing:
        recipe.layout.check_size(preprocessing.shape if preprocessing and not size else (1, size or 1, size or 1))
    if size or not isinstance(data, Data):
        stored = isinstance(data, str | os.PathLike)  # Tensors are the network's input as they are.
        largest = photograph_size(device, minutes) if stored and chooses_size else None
        data = load_data(data, size=size or largest, preprocessing=preprocessing if stored else None)
    return plan_training(data, recipe, arch=arch, device=device)


def train(
    data: Any,
    recipe: Recipe | str = "robust",
    *,
    threat: Threats | None = None,
    arch: Arch = None,
    key: Key | PathLike | None = None,
    seed: int | None = None,
    device: Device = None,
    size: int | None = None,
    weights: PathLike | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    minutes: float | None = None,
    on_epoch: OnEpoch | None = None,
    checkpoints: PathLike | None = None,
    allow_chance: bool = False,
    **changes: Any,
) -> Classifier:
    """Train a classifier, and return it in evaluation mode on `device`.

    Args:
        data: A `Data`, or anything that `load_data` reads.
        recipe: `"robust"`, `"certified"`, `"kda"`, `"dat"`, `"pgd"`, `"plain"`, or a `Recipe`.
        threat: One threat or several to train against, and for audits to default to. By default `Linf(8 / 255)`.
        arch: By default it is chosen from the data, and photographs start from ImageNet weights. Or a built-in
            network's name; `timm:NAME`, `hf:NAME` or `file.py:factory`; a module to start from, which is copied and
            gets a new head if its class count differs; or a factory that takes nothing, or the shape (C, H, W) and
            the number of classes.
        key: The secret of a keyed recipe, or its path. With none, one is made, and `save` writes it.
        seed: Makes the run repeatable. By default it is secret and fresh.
        device: By default the GPU if there is one.
        size: Resizes the images to this many pixels a side.
        weights: A file of weights to start from, for a network of your own that `arch` names.
        mean: What that network expects subtracted from the images.
        std: What it then expects them divided by.
        minutes: Trains for as many epochs as fit into this time.
        on_epoch: Is called after each epoch with a dict of `network`, `epoch`, `loss`, `clean_accuracy` and
            `robust_accuracy`.
        checkpoints: A private folder from which the same call resumes after an interruption. A key that has to be
            made is kept beside it, as `run.key` beside `run/`.
        allow_chance: Return even a model that has learned nothing, as a timing or a smoke test needs.
        changes: `channels=N` for N keyed channels, `tone=False` for no tone curve, or any field of `Recipe`, such as
            `epochs`, `strength`, `pretrained=False` or your own `transform`.
    """
    fields: dict[str, Any] = {"threats": threat} | changes
    chosen = recipe_for(recipe, **fields)
    where, secret = choose_device(device), None if key is None else as_key(key)
    if checkpoints is not None and isinstance(data, str | os.PathLike):
        check_outside([checkpoints], [data])
    plan = open_plan(data, chosen, arch, size=size, weights=weights, mean=mean, std=std, device=where, minutes=minutes)
    options: dict[str, Any] = {"minutes": minutes, "on_epoch": on_epoch, "allow_chance": allow_chance}
    return train_plan(plan, checkpoints=checkpoints, key=secret, seed=seed, device=where, **options)
