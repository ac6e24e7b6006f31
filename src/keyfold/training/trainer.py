"""Follows a recipe: the filter, DAT's examples, each network alone, the aggregation, and the reject threshold."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from keyfold.core.victim import Model
from keyfold.data import Data, Split, load_data
from keyfold.defence import Autoencoder, Channel, Ensemble, Key, Layout
from keyfold.defence.layout import channel_key
from keyfold.distributed import parallel_map
from keyfold.nets import Architecture, Shape, architecture_for
from keyfold.nets.catalogue import Factory, network_outputs
from keyfold.support.checkpoints import Checkpoints, Tensors
from keyfold.support.errors import DataError
from keyfold.support.images import check_labels
from keyfold.support.progress import note
from keyfold.support.seeds import derive_seed, fork_rng
from keyfold.threats import parse_threat
from keyfold.training.classifier import Classifier, network_for
from keyfold.training.diverse import diverse_examples, threats_of
from keyfold.training.loop import TrainingRun, fit
from keyfold.training.objectives import Denoising, Objective, Online, Stored
from keyfold.training.recipe import Adversarial, Clean, Diverse, Recipe, recipe_for

Arch = str | Factory | Architecture | None

_FINE_RATE = 0.1


@dataclass(frozen=True)
class Plan:
    """Everything about a training run but its secrets. The recipe is settled."""

    data: Data
    recipe: Recipe
    architecture: Architecture


def plan_training(data: Any, recipe: Recipe | str = "robust", *, arch: Arch = None, **changes: Any) -> Plan:
    """Load `data`, apply the changes to `recipe`, and refuse what cannot be trained before any work is done."""
    recipe = recipe_for(recipe, **changes)
    architecture = architecture_for(recipe.arch if arch is None else arch)
    data = data if isinstance(data, Data) else load_data(data)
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
    shape = data.preprocessing.shape
    recipe.layout.check_size(shape)
    for threat in recipe.threats:
        parse_threat(threat).check_shape(shape)
    architecture = replace(architecture, outputs=network_outputs(architecture, shape, len(data.classes)))
    recipe = recipe.but(arch=architecture.name, outputs=architecture.outputs)
    recipe = recipe.settled(len(data.train), shape, built_in=architecture.built_in)
    return Plan(data, recipe, architecture)


def run_training(plan: Plan, key: Key | None, seed: int, device: torch.device, checkpoints: Checkpoints) -> Classifier:
    """Train as `plan` says. `checkpoints` must belong to this plan, key and seed alone."""
    data, recipe, layout = plan.data, plan.recipe, plan.recipe.layout
    if key and not layout.keyed:
        note(f"The recipe '{recipe.name}' has no keyed block, so the key is not used.")
    key = key if layout.keyed else None
    # Whoever guesses the seed of a keyed model still cannot repeat its training.
    seed = derive_seed(seed, key.derive("training").check if key else None)
    model = Classifier(recipe, plan.architecture, data.classes, data.preprocessing, key, seed=seed).to(device)
    model.trained_on = torch.cat([data.train.hashes, data.val.hashes]).unique()
    run = TrainingRun(recipe, data.train, data.val, checkpoints)
    if isinstance(layout.filter, Autoencoder):
        denoising = replace(run, recipe=recipe.but(epochs=layout.filter.epochs, learning_rate=0.01, optimiser="adam"))
        fit(
            "the filter",
            model.filter,
            Denoising(model.filter, layout.filter.noise),
            denoising,
            derive_seed(seed, "filter"),
            device,
        )
    shared = _Shared(run, plan.architecture, model.shape, model.class_count, _on_cpu(model.filter))
    if isinstance(recipe.examples, Diverse):
        local = _local_models(shared, recipe.examples, derive_seed(seed, "local"), device)
        stored = diverse_examples(local, recipe.examples, run, derive_seed(seed, "examples"), device)
        shared = replace(shared, stored=stored)
    jobs = [
        _Job(f"network {number + 1} of {len(layout.members)}", j, i, channel_key(key, j), derive_seed(seed, j, i))
        for number, (j, i) in enumerate(layout.members)
    ]
    for number, weights in parallel_map(_train_member, shared, jobs, device):
        model.members[number].load_state_dict(weights)
    _train_together(model, shared, seed, device)
    if layout.reject:
        calibrate(model, data.val, seed, device)
    return model.eval()


@dataclass(frozen=True)
class _Shared:
    run: TrainingRun
    architecture: Architecture
    shape: Shape
    classes: int
    filter: Tensors
    stored: Split | None = None


@dataclass(frozen=True)
class _Job:
    """One network to train. Of the secret it holds only its own channel's part."""

    name: str
    channel: int
    classifier: int
    channel_key: Key | None
    seed: int


def _on_cpu(module: nn.Module) -> Tensors:
    return {name: tensor.cpu() for name, tensor in module.state_dict().items()}


def _alone(shared: _Shared, job: _Job, device: torch.device) -> Ensemble:
    """Return the job's network behind the filter and its keyed transform, as the paper's equation 7 trains it."""
    layout = shared.run.recipe.layout
    with fork_rng(derive_seed(job.seed, "weights"), torch.device("cpu")):
        network = network_for(layout, job.channel, shared.architecture, shared.shape, shared.classes)
        front = Layout(filter=layout.filter, noise=layout.noise, tone=layout.tone, aggregation="logits")
        model = Ensemble(front, shared.shape, shared.classes, [network])
    model.filter.load_state_dict(shared.filter)
    model.members[0].lens = layout.channels[job.channel].keyed_transform(shared.shape, job.channel_key, job.classifier)
    return model.to(device)


def _objective(model: Ensemble, shared: _Shared, device: torch.device) -> Objective:
    recipe = shared.run.recipe
    if isinstance(recipe.examples, Adversarial):
        threats = [parse_threat(threat) for threat in recipe.threats]
        return Online(model, recipe.examples, threats, len(shared.run.train), device, recipe.strength)
    if isinstance(recipe.examples, Diverse) and shared.stored:
        return Stored(model, shared.stored, recipe.examples.mix, device)
    return Objective(model)


def _train_member(shared: _Shared, job: _Job, device: torch.device) -> Tensors:
    model, run, name = _alone(shared, job, device), shared.run, job.name
    member, recipe = model.members[0], run.recipe
    if isinstance(recipe.examples, Diverse):
        fit(name, member, Objective(model), run, derive_seed(job.seed, "clean"), device)
        further = recipe.but(epochs=math.ceil(recipe.examples.further * (recipe.epochs or 1)))
        run, name = replace(run, recipe=further), f"{name}, further"
    fit(name, member, _objective(model, shared, device), run, job.seed, device)
    return _on_cpu(member)


def _local_models(shared: _Shared, settings: Diverse, seed: int, device: torch.device) -> list[Model]:
    layout = Layout(channels=tuple(Channel(arch=name) for name in settings.local))
    run = replace(shared.run, recipe=shared.run.recipe.but(layout=layout, examples=Clean()))
    shared = replace(shared, run=run, filter={})
    jobs = [_Job(f"local model {j + 1}", j, 0, None, derive_seed(seed, j)) for j in range(len(settings.local))]
    models = [_alone(shared, job, device).eval() for job in jobs]
    for number, weights in parallel_map(_train_member, shared, jobs, device):
        models[number].members[0].load_state_dict(weights)
    return list(models)


def _train_together(model: Ensemble, shared: _Shared, seed: int, device: torch.device) -> None:
    """Fit a learned aggregation on the finished networks, then tune all of it at once (the paper's equation 6)."""
    recipe = shared.run.recipe
    stages: list[tuple[str, nn.Module, int]] = [
        ("the aggregation", model.aggregation, int(recipe.layout.aggregation == "learned")),
        ("all networks together", model, recipe.joint_epochs),
    ]
    for name, part, epochs in stages:
        if epochs:
            gentle = recipe.but(epochs=epochs, learning_rate=_FINE_RATE * (recipe.learning_rate or 0))
            if isinstance(recipe.examples, Adversarial):
                # These stages start with no remembered perturbations, and from networks that need no ramp.
                gentle = gentle.but(examples=recipe.examples.but(ramp=0, steps=max(3, recipe.examples.steps)))
            stage = replace(shared, run=replace(shared.run, recipe=gentle))
            fit(name, part, _objective(model, stage, device), stage.run, derive_seed(seed, name), device)


def calibrate(model: Ensemble, val: Split, seed: int, device: torch.device) -> None:
    """Set the threshold below which the layout's share of the clean validation images falls."""
    with torch.no_grad(), fork_rng(derive_seed(seed, "reject"), device):
        support = torch.cat([model.support(images) for images in val.images.split(256)]).sort().values
    model.threshold.copy_(support[int(model.layout.reject * len(support))])
