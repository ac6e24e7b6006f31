"""Trains and attacks for an experiment, and keeps what is finished, so that nothing is done twice.

Only the models live on the device. Images, labels and results stay on the CPU.
"""

import copy
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from keyfold.attacks import Attack
from keyfold.attacks.run import attack, shard_size
from keyfold.data import Data, Split
from keyfold.defence import Ensemble, Key
from keyfold.distributed import resumable_map
from keyfold.models.identity import digest_of
from keyfold.models.resumable import trained_once
from keyfold.support.checkpoints import Checkpoints, Tensors
from keyfold.support.images import to_float
from keyfold.support.progress import note
from keyfold.support.seeds import derive_seed
from keyfold.threats import Threat
from keyfold.threats.norm import l2_size
from keyfold.training import Classifier, Diverse, Recipe
from keyfold.training.diverse import diverse_examples
from keyfold.training.loop import TrainingRun, fit
from keyfold.training.objectives import Stored
from keyfold.training.planning import plan_training

_CPU_SHARD = 128  # Images attacked between two checkpoints on the CPU.
_BATCH = 250  # Images in a forward pass.


@dataclass(frozen=True)
class AttackSetup:
    """Arguments of `attack`. With `stop_early`, each image stops at its first success."""

    threat: Threat
    method: Attack
    stop_early: bool = False


@dataclass(frozen=True)
class Attacked:
    """N float images before and after an attack, their true labels, and where the attack met its goal."""

    clean: Tensor
    images: Tensor
    labels: Tensor
    success: Tensor

    @property
    def sizes(self) -> Tensor:
        """The L2 norm of each of the N changes."""
        return l2_size(self.images - self.clean)


def percent(mask: Tensor) -> float:
    """Return the share of `mask` that is true, in percent."""
    return 100 * float(mask.double().mean())


def member_logits(model: Ensemble, images: Tensor) -> Tensor:
    """Return the M×N×K logits of each of a model's networks, from which any choice of them can be judged."""
    parts = []
    with torch.no_grad():
        for batch in images.split(_BATCH):
            filtered = model.filter(to_float(batch.to(model.threshold.device)))
            parts.append(torch.stack([member(filtered) for member in model.members]).cpu())
    return torch.cat(parts, 1)


def _attack_shard(
    shared: tuple[Ensemble, AttackSetup], job: tuple[Tensor, Tensor, Tensor | None, int], device: torch.device
) -> Tensors:
    (model, setup), (images, labels, target, seed) = shared, job
    result = attack(model.to(device), images, labels, target=target, seed=seed, **vars(setup))
    return {"images": result.images, "success": result.success, "queries": result.queries}


class Lab:
    """One run's data, secrets and private `folder`. `dataset` names the paper's data set that `data` is, if any."""

    def __init__(self, data: Data, dataset: str | None, folder: Path, key: Key, seed: int, device: torch.device):
        self.data, self.dataset, self.key, self.seed, self.device = data, dataset, key, seed, device
        self.seconds: dict[str, float] = defaultdict(float)
        self.passes: dict[str, int] = defaultdict(int)
        self._stage = ""
        self._models, self._shards = folder / "models", Checkpoints(folder / "examples")

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Time the block, and tell the user."""
        start, self._stage = time.monotonic(), name
        yield
        spent = time.monotonic() - start
        self.seconds[name] += spent
        note(f"{name}: {spent:.1f} s")

    def test_images(self, count: int) -> Split:
        """Return the first `count` test images, as floats."""
        images, labels = self.data.test[:count]
        return Split(to_float(images).cpu(), labels.cpu())

    def train(self, role: str, recipe: Recipe) -> Classifier:
        """Return the model that plays `role`, which gives it a key and a seed of its own."""
        key = self.key.derive(role) if recipe.layout.keyed else None
        seed = derive_seed(self.seed, role)
        with self.stage(f"Training the {role} ({recipe.arch})"):
            return trained_once(plan_training(self.data, recipe), self._models, key=key, seed=seed, device=self.device)

    def train_further(
        self, role: str, trained: Classifier, local: Classifier, settings: Diverse, epochs: int
    ) -> Classifier:
        """Return a copy of `trained` after DAT's second stage. The `dat` recipe would train both models again first."""
        model, seed, data = copy.deepcopy(trained), derive_seed(self.seed, role), self.data
        recipe = trained.recipe.but(epochs=epochs)
        work = self._models / digest_of(trained, local, recipe, settings, data.train.fingerprint, seed)
        run = TrainingRun(recipe, data.train, data.val, Checkpoints(work))
        with self.stage(f"Making examples for the {role}"):
            stored = diverse_examples([local], settings, run, seed, self.device)
        with self.stage(f"Training the {role} further"):
            fit(role, model.members[0], Stored(model, stored, settings.mix, self.device), run, seed, self.device)
        return model

    def attack(self, model: Ensemble, split: Split, setup: AttackSetup, target: Tensor | None = None) -> Attacked:
        """Attack `split`, targeting the N classes `target` if they are given. Finished shards are kept."""
        images, labels = to_float(split.images).cpu(), split.labels.cpu()
        # A GPU takes as long for a few images as for thousands.
        size = _CPU_SHARD if self.device.type == "cpu" else shard_size(images, self.device)
        identity = digest_of(model, model.layout.model_dump_json(), setup, self.seed)
        jobs = {}
        for first in range(0, len(images), size):
            rows = slice(first, first + size)
            targets = None if target is None else target[rows]
            job = (images[rows], labels[rows], targets, derive_seed(self.seed, "attack", first))
            jobs[digest_of(identity, *job)] = job
        kept = dict(resumable_map(_attack_shard, (model, setup), jobs, self._shards, self.device))
        found, success = (torch.cat([kept[name][part] for name in jobs]) for part in ("images", "success"))
        self.passes[self._stage] += len(model.members) * sum(int(kept[name]["queries"].sum()) for name in jobs)
        return Attacked(images, found, labels, success)

    def wrong_classes(self, labels: Tensor, count: int = 1) -> Tensor:
        """Return N×`count` wrong classes. Successive images take the other classes in turn."""
        classes = len(self.data.classes)
        turn = torch.arange(len(labels) * count).view(-1, count) % (classes - 1)
        return (labels[:, None] + 1 + turn) % classes
