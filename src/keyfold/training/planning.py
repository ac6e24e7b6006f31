"""Settles all that a recipe leaves open, from the data and the machine."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from keyfold.bounds.propagation import can_bound
from keyfold.core.shortcuts import has_fast_bfloat16
from keyfold.data import Data, load_data
from keyfold.data.decoding import AtMost
from keyfold.nets import Architecture, Shape, architecture_for, build_network
from keyfold.nets.catalogue import Factory, network_outputs
from keyfold.nets.imagenet import IMAGENET_STAGES, LARGE, SMALL, load_imagenet_weights
from keyfold.support.devices import Device, choose_device
from keyfold.support.errors import DataError, require
from keyfold.support.images import check_labels, to_float
from keyfold.support.seeds import fork_rng
from keyfold.threats import budgeted, parse_threat
from keyfold.training.diverse import threats_of
from keyfold.training.mirroring import mirroring_keeps_labels
from keyfold.training.recipe import AUTO, MOST_EPOCHS, Adversarial, Diverse, Recipe, is_photograph, recipe_for

Arch = str | Factory | Architecture | None

# How many pixels a pretrained network trains on in a minute, roughly: on two cores with bfloat16, and on a GPU.
_CPU_PIXELS, _GPU_PIXELS = 6e7, 2.5e9
_SLOWER_IN_FLOAT32 = 2.5
_USUAL_MINUTES = 7
# Once a run has this many epochs, larger images gain more than further epochs do.
_ENOUGH_EPOCHS = 15
# Without an attack the run is shorter, as it has less to learn.
_CLEAN_SHARE = 0.5
_FILTER_VALUES = 1 << 19  # A filter is fitted to about so many pixel values.


@dataclass(frozen=True)
class Plan:
    """Everything about a training run but its secrets. `recipe` is settled, and `asked` is what it was before."""

    data: Data
    recipe: Recipe
    architecture: Architecture
    asked: Recipe

    def lasting(self, epochs: int) -> "Plan":
        """Return the plan for a run of `epochs`, with the augmentation that suits it."""
        return _settled(self.data, self.asked.but(epochs=epochs), self.architecture)


def _settled(data: Data, recipe: Recipe, architecture: Architecture) -> Plan:
    settled = recipe.settled(len(data.train), data.preprocessing.shape, built_in=architecture.built_in)
    return Plan(data, settled, architecture, recipe)


def _pixels(device: torch.device, minutes: float | None) -> float:
    """Return the work for `minutes`. The usual plan is the same with and without bfloat16, and only takes longer."""
    speed = _CPU_PIXELS if device.type == "cpu" else _GPU_PIXELS
    if minutes is None:
        return _USUAL_MINUTES * speed
    return minutes * speed / (1 if has_fast_bfloat16(device) else _SLOWER_IN_FLOAT32)


def photograph_size(device: torch.device, minutes: float | None) -> AtMost:
    """Return how far photographs are shrunk when keyfold chooses the network: less if there are few, or much time."""
    return AtMost(128 if device.type == "cpu" else 160, _pixels(device, minutes) / _ENOUGH_EPOCHS)


def _chosen_network(recipe: Recipe, shape: Shape, device: torch.device) -> str:
    if recipe.pretrained or (recipe.pretrained is None and is_photograph(shape)):
        return SMALL if device.type == "cpu" else LARGE
    return "tiled-32" if isinstance(recipe.examples, Adversarial) else "compact"


def _check(recipe: Recipe, data: Data) -> None:
    if len(data.train) < 2 or len(data.train.labels.unique()) < 2:
        raise DataError(
            f"training needs images of at least two classes, but has {len(data.train)} of one class or none"
        )
    check_labels(data.train.labels, len(data.train), len(data.classes))
    if recipe.layout.reject * len(data.val) < 1 and recipe.layout.reject:
        raise DataError(
            f"rejecting {recipe.layout.reject:.2%} needs {math.ceil(1 / recipe.layout.reject)} validation images "
            f"to calibrate on, but there are {len(data.val)}"
        )
    if isinstance(recipe.examples, Diverse):
        threats_of(recipe, recipe.examples)
    recipe.layout.check_size(data.preprocessing.shape)
    for threat in recipe.threats:
        parse_threat(threat).check_shape(data.preprocessing.shape)
        for_proofs = isinstance(recipe.examples, Adversarial) and recipe.examples.interval
        require(not for_proofs or can_bound(parse_threat(threat)), f"no model can be trained for proofs in {threat}")


def _for_pretrained(recipe: Recipe, data: Data, device: torch.device) -> Recipe:
    """Fit the epochs to a fixed amount of work, and let the pretrained network tell whether to mirror."""
    shape = data.preprocessing.shape
    if recipe.flip is None:
        with fork_rng(0, torch.device("cpu")):
            load_imagenet_weights(network := build_network(architecture_for(SMALL), shape, 2).eval())
        recipe = recipe.but(flip=mirroring_keeps_labels(network, data.train))
    images = _pixels(device, None) / max(64 * 64, shape[1] * shape[2])
    share = 1 if isinstance(recipe.examples, Adversarial) else _CLEAN_SHARE
    return recipe.but(epochs=recipe.epochs or max(2, round(min(MOST_EPOCHS, share * images / len(data.train)))))


def _with_fitted_filter(recipe: Recipe, data: Data) -> Recipe:
    shape = data.preprocessing.shape
    # Threats that move a few pixels far are what a filter is meant to catch.
    changes = [one.typical_change(shape) for one in budgeted(recipe.threats) if one.moves_every_pixel]
    images = to_float(data.train.sample(max(1, _FILTER_VALUES // math.prod(shape))).images.cpu())
    return recipe.but(layout=recipe.layout.but(filter=recipe.layout.filter.fitted(images, max(changes, default=0))))


def plan_training(
    data: Any, recipe: Recipe | str = "robust", *, arch: Arch = None, device: Device = None, **changes: Any
) -> Plan:
    """Load `data`, apply the changes to `recipe`, and refuse what cannot be trained before any work is done."""
    recipe = recipe_for(recipe, **changes)
    data = data if isinstance(data, Data) else load_data(data)
    shape, arch, where = data.preprocessing.shape, recipe.arch if arch is None else arch, choose_device(device)
    architecture = architecture_for(_chosen_network(recipe, shape, where) if arch == AUTO else arch)
    _check(recipe, data)
    published = architecture.built_in and architecture.name in IMAGENET_STAGES
    require(published or not recipe.pretrained, f"pretrained=True is for {SMALL} and {LARGE} alone")
    pretrained = published and recipe.pretrained is not False
    architecture = replace(architecture, outputs=network_outputs(architecture, shape, len(data.classes)))
    recipe = recipe.but(arch=architecture.name, outputs=architecture.outputs, pretrained=pretrained)
    recipe = _with_fitted_filter(recipe, data)
    if pretrained:
        recipe = _for_pretrained(recipe, data, where)
    return _settled(data, recipe, architecture)
