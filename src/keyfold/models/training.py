"""`keyfold.train`: training that also takes networks by the names that the command takes."""

import os
from collections.abc import Sequence
from typing import Any

from keyfold import training
from keyfold.data import Data, load_data
from keyfold.defence import Key
from keyfold.defence.key import as_key
from keyfold.models.architecture import is_architecture, open_architecture
from keyfold.nets import architecture_for
from keyfold.support.devices import Device, choose_device
from keyfold.support.errors import require
from keyfold.support.files import PathLike
from keyfold.training import Classifier, Diverse, Recipe, recipe_for
from keyfold.training.diverse import threats_of
from keyfold.training.recipe import Threats
from keyfold.training.trainer import Arch


def open_inputs(
    data: Any,
    recipe: Recipe,
    arch: Arch,
    *,
    size: int | None,
    weights: PathLike | None,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
) -> tuple[Data, Arch]:
    """Return the data and the network for a training. Settings that cannot work are refused before any decoding."""
    preprocessing = None
    if isinstance(arch, str) and is_architecture(arch):
        arch, preprocessing = open_architecture(arch, weights=weights, mean=mean, std=std)
    else:
        require(not (weights or mean or std), "--weights, --mean and --std need an --arch of your own")
        arch = architecture_for(recipe.arch if arch is None else arch)
    if isinstance(recipe.examples, Diverse):
        threats_of(recipe, recipe.examples)
    if size or preprocessing:
        recipe.layout.check_size(preprocessing.shape if preprocessing and not size else (1, size or 1, size or 1))
    if isinstance(data, Data) and not size:
        return data, arch
    stored = isinstance(data, str | os.PathLike)  # Tensors are the network's input as they are.
    return load_data(data, size=size, preprocessing=preprocessing if stored else None), arch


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
    **changes: Any,
) -> Classifier:
    """Train a classifier, and return it in evaluation mode on `device`.

    Args:
        data: A `Data`, or anything that `load_data` reads.
        recipe: `"robust"`, `"kda"`, `"dat"`, `"pgd"`, `"plain"`, or a `Recipe`.
        threat: One threat or several to train against, and for audits to default to. By default `Linf(8 / 255)`.
        arch: A built-in network's name; `timm:NAME`, `hf:NAME` or `file.py:factory`; a module to start from, which is
            copied and gets a new head if its class count differs; or a factory that takes nothing, or the shape
            (C, H, W) and the number of classes.
        key: The secret of a keyed recipe, or its path. With none, one is made, and `save` writes it.
        seed: Makes the run repeatable. By default it is secret and fresh.
        device: By default the GPU if there is one.
        size: Resizes the images to this many pixels a side.
        weights: A file of weights to start from, for a network of your own that `arch` names.
        mean: What that network expects subtracted from the images.
        std: What it then expects them divided by.
        changes: `channels=N` for N keyed channels, `tone=False` for no tone curve, or any field of `Recipe`, such as
            `epochs` or `strength`.
    """
    fields: dict[str, Any] = {"threats": threat} | changes
    chosen = recipe_for(recipe, **fields)
    where, secret = choose_device(device), None if key is None else as_key(key)
    data, arch = open_inputs(data, chosen, arch, size=size, weights=weights, mean=mean, std=std)
    return training.train(data, recipe, threat=threat, arch=arch, key=secret, seed=seed, device=where, **changes)
