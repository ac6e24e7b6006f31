"""The models that an attacker who knows the recipe and the data can train, cached between audits."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from keyfold.core.oracle import open_oracle
from keyfold.core.victim import Model
from keyfold.data import Data
from keyfold.defence import Key
from keyfold.models.resumable import trained_once
from keyfold.support.files import cache_folder
from keyfold.support.images import to_float
from keyfold.support.progress import note
from keyfold.support.seeds import derive_seed
from keyfold.threats import Threat
from keyfold.training import Adversarial, Classifier, Clean, Recipe
from keyfold.training.planning import Plan, plan_training
from keyfold.training.recipe import usual_shift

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


def _train_public(plan: Plan, role: str, number: int, device: torch.device) -> Classifier:
    """Train with a key and a seed that anyone may know, and that no user's model has."""
    key = Key(hashlib.sha256(f"keyfold surrogate {number}".encode()).digest()) if plan.recipe.layout.keyed else None
    return trained_once(plan, cache_folder("surrogates"), key=key, seed=derive_seed(0, role, number), device=device)


def train_surrogates(
    model: Model, data: Data, threats: Sequence[Threat], networks: int, device: torch.device
) -> Surrogates:
    """Train at least `networks` by the model's recipe, or a robust one if it has none, and half as many plain ones."""
    if isinstance(model, Classifier):
        same = plan_training(data, model.recipe, arch=model.architecture)
        plain = plan_training(data, _PLAIN, arch=model.architecture, pretrained=model.recipe.pretrained, device=device)
        epochs = min(same.recipe.epochs or 1, plain.recipe.epochs or 1)
        plain = plan_training(data, plain.recipe, arch=model.architecture, epochs=epochs)
    else:
        same = plan_training(data, _DEFAULT_RECIPE, threats=list(threats), shift=usual_shift(data.preprocessing.shape))
        plain = plan_training(data, _PLAIN)
    layout = same.recipe.layout
    same_count = math.ceil(networks / len(layout.members))
    undefended = isinstance(same.recipe.examples, Clean) and layout == plain.recipe.layout
    counts = same_count, 0 if undefended else math.ceil(networks / 2)
    note(f"The transfer attacker needs surrogates ({sum(counts)}). Each is trained once, and kept for later audits.")
    return Surrogates(
        tuple(_train_public(same, "surrogate", number, device) for number in range(counts[0])),
        tuple(_train_public(plain, "surrogate", number, device) for number in range(counts[1])),
    )


def train_control(model: Classifier, data: Data, device: torch.device) -> Classifier:
    """Return the model's own recipe, trained without a key."""
    plan = plan_training(data, model.recipe, arch=model.architecture, layout=model.layout.unkeyed())
    control = _train_public(plan, "control", 0, device)
    # The audit treats its seed as secret, like the audited model's.
    control.seeded = False
    return control
