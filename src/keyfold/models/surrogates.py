"""The models that an attacker who knows the recipe and the data can train, cached between audits."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from keyfold.core.oracle import open_oracle
from keyfold.core.victim import Model
from keyfold.data import Data
from keyfold.defence import Key
from keyfold.models.resumable import trained_once, was_trained
from keyfold.support.files import cache_folder
from keyfold.support.images import to_float
from keyfold.support.progress import note, progress
from keyfold.support.seeds import derive_seed
from keyfold.threats import Threat
from keyfold.training import Adversarial, Classifier, Clean, Recipe
from keyfold.training.planning import Plan, plan_training
from keyfold.training.recipe import usual_shift
from keyfold.training.trainer import epoch_seconds

# The recipe of surrogates for a model that has none. It has no tone curve, since such models have none either.
_DEFAULT_RECIPE = Recipe(name="robust", examples=Adversarial(step_size=0.5))
_PLAIN = Recipe(name="plain")  # No augmentation, so that a short run learns much.
_ACCURACY_IMAGES = 256  # Test images on which surrogates are compared with the model.
_MIN_ACCURACY_RATIO = 0.7  # The best surrogate needs this share of the model's accuracy above chance.


@dataclass(frozen=True)
class Surrogates:
    """Models of the same task: some trained by the audited model's recipe, and `plain` ones with no defence."""

    same_recipe: tuple[Model, ...]
    plain: tuple[Model, ...] = ()

    def __iter__(self) -> Iterator[Model]:
        return iter(self.same_recipe + self.plain)

    def __len__(self) -> int:
        return len(self.same_recipe + self.plain)


def lack_of_data(model: Model, data: Data) -> str | None:
    """Say why `data` cannot train a fair surrogate, if it cannot. A weak one would overstate robustness."""
    count = len(data.train) + len(data.val)
    if len(data.train) < 2 or len(data.train.labels.unique()) < 2:
        return "there are no training images for surrogates: give the whole data set, or surrogates of your own"
    if isinstance(model, Classifier) and 2 * count < len(model.trained_on):
        return f"the model was trained on {len(model.trained_on):,} images, and surrogates would have only {count:,}"
    return model.missing_start() if isinstance(model, Classifier) else None


def lack_of_accuracy(model: Model, surrogates: Surrogates, data: Data) -> str | None:
    """Say so if even the best surrogate is far less accurate than the model, which would overstate robustness."""
    images, labels = data.test.sample(_ACCURACY_IMAGES)

    def accuracy(one: Model) -> float:
        with open_oracle(one, images, tune=False, gradients=False) as oracle:
            return float(oracle.right_rate(to_float(images.to(oracle.device)), labels.to(oracle.device)).mean())

    own, best, chance = accuracy(model), max(map(accuracy, surrogates)), 1 / len(data.classes)
    if best - chance >= _MIN_ACCURACY_RATIO * (own - chance):
        return None
    return (
        f"the best surrogate gets only {best:.0%} of the images right, against the model's {own:.0%}: give more "
        "training images, the --weights that training started from, or a better --surrogate"
    )


def _public(plan: Plan, role: str, number: int, device: torch.device) -> dict[str, Any]:
    """Return a place, a key and a seed that anyone may know, and that no user's model has."""
    key = Key(hashlib.sha256(f"keyfold surrogate {number}".encode()).digest()) if plan.recipe.layout.keyed else None
    return {"home": cache_folder("surrogates"), "key": key, "seed": derive_seed(0, role, number), "device": device}


@dataclass(frozen=True)
class SurrogatePlans:
    """At least `networks` by the model's recipe, or by a robust one if it has none, and half as many plain ones."""

    model: Model
    data: Data
    threats: Sequence[Threat]
    networks: int
    device: torch.device

    @cached_property
    def _groups(self) -> tuple[tuple[Plan, int], tuple[Plan, int]]:
        """The plan and the number of the same-recipe surrogates, and those of the plain ones."""
        model, plan = self.model, partial(plan_training, self.data, device=self.device)
        if isinstance(model, Classifier):
            same = plan(model.recipe, arch=model.architecture)
            plain = plan(_PLAIN, arch=model.architecture, pretrained=model.recipe.pretrained)
            epochs = min(same.recipe.epochs or 1, plain.recipe.epochs or 1)
            plain = plan(plain.recipe, arch=model.architecture, epochs=epochs)
        else:
            same = plan(_DEFAULT_RECIPE, threats=list(self.threats), shift=usual_shift(self.data.preprocessing.shape))
            plain = plan(_PLAIN)
        layout = same.recipe.layout
        undefended = isinstance(same.recipe.examples, Clean) and layout == plain.recipe.layout
        same_count = math.ceil(self.networks / len(layout.members))
        return (same, same_count), (plain, 0 if undefended else math.ceil(self.networks / 2))

    def __len__(self) -> int:
        return sum(count for _, count in self._groups)

    def _missing(self, plan: Plan, count: int) -> list[int]:
        return [one for one in range(count) if not was_trained(plan, **_public(plan, "surrogate", one, self.device))]

    @cached_property
    def seconds(self) -> float:
        """About how long it takes to train those that no earlier audit has."""
        return sum(
            len(missing) * epoch_seconds(plan, self.device) * (plan.recipe.epochs or 1)
            for plan, count in self._groups
            if (missing := self._missing(plan, count))
        )

    def train(self) -> Surrogates:
        """Train the surrogates, or load them from the cache."""
        made: list[Model] = []
        with progress("Surrogates", len(self)) as advance:
            for plan, count in self._groups:
                missing = self._missing(plan, count)
                for number in range(count):
                    if number in missing:
                        note(f"Training surrogate {len(made) + 1} of {len(self)}, which is kept for later audits.")
                    made.append(trained_once(plan, **_public(plan, "surrogate", number, self.device)))
                    advance(1)
        same_count = self._groups[0][1]
        return Surrogates(tuple(made[:same_count]), tuple(made[same_count:]))


def train_control(model: Classifier, data: Data, device: torch.device) -> Classifier:
    """Return the model's own recipe, trained without a key."""
    plan = plan_training(data, model.recipe, arch=model.architecture, layout=model.layout.unkeyed())
    control = trained_once(plan, **_public(plan, "control", 0, device))
    # The audit treats its seed as secret, like the audited model's.
    control.seeded = False
    return control
