"""A trained model, with all that a bundle records about it."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from keyfold.core.images import check_images, to_float
from keyfold.core.oracle import consult
from keyfold.core.seeds import fenced_globals, fresh_seed
from keyfold.core.victim import Response
from keyfold.data import Preprocessing
from keyfold.defence import Ensemble, Key, Layout
from keyfold.nets import Architecture, Shape, architecture_for, build_network
from keyfold.training.recipe import Recipe

_TOO_FEW_TO_STUDY = 16


def network_for(layout: Layout, channel: int, architecture: Architecture, shape: Shape, classes: int) -> nn.Module:
    """Return a new network for one channel: the one that the channel names, or else the recipe's."""
    return build_network(architecture_for(layout.channels[channel].arch or architecture), shape, classes)


class Classifier(Ensemble):
    """What `train` and `load` return: a module from N×C×H×W images in [0, 1] to N×K logits.

    Attributes:
        recipe: How it was trained.
        classes: The K class names.
        preprocessing: How an image file becomes its input.
        trained_on: The hashes of its training and validation images, which an audit leaves out.
        seeded: Whether the caller chose the training seed, so that anyone who guesses it can repeat the run.
        key_check: A public value that recognises its key, or `None` if it has no key.
        generated_key: The key, only if `train` had to make one. `save` writes it beside the bundle.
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
        with fenced_globals(seed, torch.device("cpu")):
            networks = [network_for(layout, j, architecture, shape, len(classes)) for j, _ in layout.members]
            super().__init__(layout, shape, len(classes), networks, key)
        self.recipe, self.architecture, self.classes, self.preprocessing = recipe, architecture, classes, preprocessing
        self.key_check = key.check if key and layout.keyed else None
        self.generated_key: Key | None = None
        self.trained_on: Tensor = torch.zeros(0, dtype=torch.long)
        self.seeded = False
        self.eval()

    def predict(self, images: Any, batch_size: int = 1024) -> Response:
        """Return the labels of N images (`REJECTED` where it declines) and their N×K logits, on the CPU."""
        images = check_images(images)
        if not len(images):
            return Response(torch.zeros(0, dtype=torch.long), torch.zeros(0, self.class_count))
        if len(images) <= min(batch_size, _TOO_FEW_TO_STUDY):
            # If the model fails, or its scores are not finite, the study below says why.
            with suppress(RuntimeError, ValueError, AssertionError), self.borrowed(fresh_seed(), self.threshold.device):
                labels, scores = self.respond(images)
                if scores is not None and scores.isfinite().all():
                    return Response(labels.cpu(), scores.cpu())
        with consult(self, images, fresh_seed(), tune=len(images) > 64) as oracle:
            size = min(batch_size, oracle.chunk)
            parts = [oracle.respond(to_float(part.to(oracle.device))) for part in images.split(size)]
        return Response(*(torch.cat(values).cpu() for values in zip(*parts, strict=True)))
