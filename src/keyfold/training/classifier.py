"""A trained model, with all that a bundle records about it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from keyfold.core.oracle import open_oracle
from keyfold.core.victim import Model, Response
from keyfold.data import Preprocessing
from keyfold.defence import Ensemble, Key, Layout
from keyfold.nets import Architecture, Shape, architecture_for, build_network, imagenet
from keyfold.support.errors import ModelError
from keyfold.support.images import check_images, to_float
from keyfold.support.seeds import fork_rng, fresh_seed
from keyfold.training.recipe import Recipe
from keyfold.training.starting_weights import PUBLISHED, UNKNOWN, starting_weights

_TOO_FEW_TO_PROBE = 16


def network_for(layout: Layout, channel: int, architecture: Architecture, shape: Shape, classes: int) -> nn.Module:
    """Return a new network for one channel: the one that the channel names, or else the recipe's."""
    return build_network(architecture_for(layout.channels[channel].arch or architecture), shape, classes)


@dataclass(frozen=True)
class _InMemory:
    """A key that copies of a model keep and pickles leave out. `left_out` says that this has happened."""

    key: Key | None = None
    left_out: bool = False

    def __deepcopy__(self, memo: object) -> "_InMemory":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _InMemory, (None, self.left_out or self.key is not None)


class Classifier(Ensemble):
    """What `train` and `load` return: a module from N×C×H×W images in [0, 1] to N×K logits.

    Attributes:
        recipe: How it was trained.
        classes: The K class names.
        preprocessing: How an image file becomes its input.
        trained_on: The hashes of its training and validation images, which an audit leaves out.
        seeded: Whether the caller chose the training seed, so that anyone who guesses it can repeat the run.
        key_check: A public value that recognises its key, or `None` if it has no key.
        starting_weights: What its training started from: a digest of weights, "published", "unknown" or `None`.
    """

    def __init__(
        self,
        recipe: Recipe,
        architecture: Architecture,
        classes: tuple[str, ...],
        preprocessing: Preprocessing,
        key: Key | None = None,
        *,
        seed: int = 0,
    ) -> None:
        layout, shape = recipe.layout, preprocessing.shape
        architecture = replace(architecture, outputs=recipe.outputs)
        with fork_rng(seed, torch.device("cpu")):
            networks = [network_for(layout, j, architecture, shape, len(classes)) for j, _ in layout.members]
            super().__init__(layout, shape, len(classes), networks, key)
        self.recipe, self.architecture, self.classes, self.preprocessing = recipe, architecture, classes, preprocessing
        self.key_check = key.check if key and layout.keyed else None
        self._generated = _InMemory()
        self.starting_weights = starting_weights(architecture)
        self.trained_on: Tensor = torch.zeros(0, dtype=torch.long)
        self.seeded = False
        self.eval()

    @property
    def generated_key(self) -> Key | None:
        """The key, only if `train` had to make one. `save` writes it beside the bundle; `torch.save` leaves it out."""
        return self._generated.key

    @generated_key.setter
    def generated_key(self, key: Key | None) -> None:
        self._generated = _InMemory(key)

    @property
    def key_left_out(self) -> bool:
        """Whether this model had a generated key, and came back from a pickle without it."""
        return self._generated.left_out

    def missing_start(self) -> str | None:
        """Say why surrogates cannot start from the weights that this model started from, or return `None`."""
        if self.recipe.pretrained:
            try:
                imagenet.published_weights()
            except ModelError:
                return f"the model started from {imagenet.SOURCE}, which cannot be had from the Hugging Face hub"
        if self.starting_weights in (None, UNKNOWN) or self.starting_weights == starting_weights(self.architecture):
            return None
        if self.starting_weights == PUBLISHED:
            return "the model started from its network's published weights, and was opened without them"
        return (
            "the model started from weights that were not given again: pass them as --weights (weights=), "
            "or pass the module that held them as arch"
        )

    def predict(self, images: Any, batch_size: int = 1024) -> Response:
        """Return the labels of N images (`REJECTED` where it declines) and their N×K logits, on the CPU."""
        images = check_images(images)
        if not len(images):
            return Response(torch.zeros(0, dtype=torch.long), torch.zeros(0, self.class_count))
        if len(images) <= min(batch_size, _TOO_FEW_TO_PROBE):
            # If the model fails, or its scores are not finite, the probe below says why.
            with suppress(RuntimeError, ValueError, AssertionError), self.borrowed(fresh_seed(), self.threshold.device):
                labels, scores = self.respond(images)
                if scores is not None and scores.isfinite().all():
                    return Response(labels.cpu(), scores.cpu())
        return predict_in_batches(self, images, batch_size)


def classifier_in(model: Model) -> Classifier | None:
    """Return the keyfold model that `model` is, or the only one that it holds."""
    found = [part for part in model.modules() if isinstance(part, Classifier)] if isinstance(model, nn.Module) else []
    return found[0] if len(found) == 1 else None


def predict_in_batches(model: Model, images: Tensor, batch_size: int = 1024) -> Response:
    """Return any model's labels for N images, and its N×K logits if it shows them, on the CPU."""
    tune = len(images) > 64
    with open_oracle(model, images, fresh_seed(), tune=tune, gradients=False, for_predictions=True) as oracle:
        size = min(batch_size, oracle.passes.chunk)
        parts = [oracle.respond(to_float(part.to(oracle.device))) for part in images.split(size)]
    scores = [part.scores.cpu() for part in parts if part.scores is not None]
    return Response(torch.cat([part.labels for part in parts]).cpu(), torch.cat(scores) if scores else None)
