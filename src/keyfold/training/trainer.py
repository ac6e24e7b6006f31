"""Follows a recipe: the filter, DAT's examples, each network alone, the aggregation, and the reject threshold."""

import math
from dataclasses import dataclass, replace

import torch
from torch import nn

from keyfold.core.victim import Model
from keyfold.data import Split
from keyfold.defence import Autoencoder, Channel, Ensemble, Key, Layout
from keyfold.defence.layout import channel_key
from keyfold.distributed import parallel_map
from keyfold.nets import Architecture, Shape
from keyfold.nets.imagenet import IMAGENET_STAGES, load_imagenet_weights
from keyfold.support.checkpoints import Checkpoints, Tensors
from keyfold.support.progress import note
from keyfold.support.seeds import derive_seed, fork_rng
from keyfold.training.classifier import Classifier, network_for
from keyfold.training.diverse import diverse_examples
from keyfold.training.history import report_epochs
from keyfold.training.loop import TrainingRun, fit, seconds_per_epoch
from keyfold.training.objectives import Denoising, Objective, Online, Stored
from keyfold.training.planning import Plan
from keyfold.training.provable import Provable
from keyfold.training.recipe import Adversarial, Clean, Diverse

BRIEF_TIMING = 0.5
"""For how many seconds steps are timed, at least."""

_FINE_RATE = 0.1


def epoch_seconds(plan: Plan, device: torch.device, timing: float = BRIEF_TIMING) -> float:
    """Estimate from `timing` seconds of steps how long the whole training takes for each epoch of its recipe."""
    data, recipe, shape = plan.data, plan.recipe, plan.data.preprocessing.shape
    run = TrainingRun(recipe, data.train, data.val, Checkpoints())
    with fork_rng(0, torch.device("cpu")):
        shared = _Shared(run, plan.architecture, shape, len(data.classes), _on_cpu(recipe.layout.filter.build(shape)))
    model = _alone(shared, _Job("", 0, 0, Key(bytes(32)), 0), device)
    runs: float = len(recipe.layout.members)
    if isinstance(recipe.examples, Diverse):
        runs = runs * (1 + recipe.examples.further * (1 + recipe.examples.mix)) + len(recipe.examples.local)
    return runs * seconds_per_epoch(model.members[0], _objective(model, shared, device), run, device, timing)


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
    among = f" of {len(layout.members)}" if len(layout.members) > 1 else ""
    jobs = [
        _Job(f"network {number + 1}{among}", j, i, channel_key(key, j), derive_seed(seed, j, i))
        for number, (j, i) in enumerate(layout.members)
    ]
    _train_members(list(model.members), shared, jobs, device)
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
        if shared.run.recipe.pretrained and layout.channels[job.channel].arch in (None, *IMAGENET_STAGES):
            load_imagenet_weights(network)
        front = Layout(filter=layout.filter, noise=layout.noise, tone=layout.tone, aggregation="logits")
        model = Ensemble(front, shared.shape, shared.classes, [network])
    model.filter.load_state_dict(shared.filter)
    model.members[0].lens = layout.channels[job.channel].keyed_transform(shared.shape, job.channel_key, job.classifier)
    return model.to(device)


def _objective(model: Ensemble, shared: _Shared, device: torch.device) -> Objective:
    recipe = shared.run.recipe
    if isinstance(recipe.examples, Adversarial):
        return (Provable if recipe.examples.interval else Online)(model, recipe, len(shared.run.train), device)
    if isinstance(recipe.examples, Diverse) and shared.stored:
        return Stored(model, shared.stored, recipe.examples.mix, device)
    return Objective(model, recipe.smoothing)


def _train_member(shared: _Shared, job: _Job, device: torch.device) -> tuple[Tensors, Tensors]:
    """Return the weights of the job's network, and the history of each stage of its training by name."""
    model, run, name, histories = _alone(shared, job, device), shared.run, job.name, {}
    member, recipe = model.members[0], run.recipe
    if isinstance(recipe.examples, Diverse):
        histories[name] = fit(name, member, Objective(model), run, derive_seed(job.seed, "clean"), device)
        further = recipe.but(epochs=math.ceil(recipe.examples.further * (recipe.epochs or 1)))
        run, name = replace(run, recipe=further), f"{name}, further"
    histories[name] = fit(name, member, _objective(model, shared, device), run, job.seed, device)
    return _on_cpu(member), histories


def _train_members(members: list[nn.Module], shared: _Shared, jobs: list[_Job], device: torch.device) -> None:
    for number, (weights, histories) in parallel_map(_train_member, shared, jobs, device):
        members[number].load_state_dict(weights)
        # A cluster's worker cannot report its epochs as they end.
        for name, history in histories.items():
            report_epochs(name, history)


def _local_models(shared: _Shared, settings: Diverse, seed: int, device: torch.device) -> list[Model]:
    layout = Layout(channels=tuple(Channel(arch=name) for name in settings.local))
    run = replace(shared.run, recipe=shared.run.recipe.but(layout=layout, examples=Clean()))
    shared = replace(shared, run=run, filter={})
    jobs = [_Job(f"local model {j + 1}", j, 0, None, derive_seed(seed, j)) for j in range(len(settings.local))]
    models = [_alone(shared, job, device).eval() for job in jobs]
    _train_members([model.members[0] for model in models], shared, jobs, device)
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
                gentle = gentle.but(examples=recipe.examples.but(ramp=0, steps=max(3, recipe.examples.steps or 0)))
            stage = replace(shared, run=replace(shared.run, recipe=gentle))
            fit(name, part, _objective(model, stage, device), stage.run, derive_seed(seed, name), device)


def calibrate(model: Ensemble, val: Split, seed: int, device: torch.device) -> None:
    """Set the threshold below which the layout's share of the clean validation images falls."""
    with torch.no_grad(), fork_rng(derive_seed(seed, "reject"), device):
        support = torch.cat([model.support(images) for images in val.images.split(256)]).sort().values
    model.threshold.copy_(support[int(model.layout.reject * len(support))])
