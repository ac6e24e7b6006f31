"""Shuffled, augmented batches, and a memory of each image's perturbation that follows the augmentation."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from keyfold.data import Split
from keyfold.nets import Shape
from keyfold.nets.heads import blaming
from keyfold.support.devices import gpu_bytes
from keyfold.support.errors import DataError
from keyfold.support.images import check_images, per_image, shape_text, to_float
from keyfold.threats.norm import TINY
from keyfold.training.augmentation import cropped, distorted, gather_pixels, shifted
from keyfold.training.recipe import Recipe, is_photograph

_SHARE_OF_GPU = 0.25
_MOST_REMEMBERED = 1 << 30


@dataclass(frozen=True)
class Batch:
    """N augmented float images, their labels, and their `rows` in the training set.

    `gain` (N×1×1×1) is the factor by which the distortions have scaled the differences between pixels.
    `places` (N×1×H·W), if there was any augmentation, gives the stored pixel that each shown pixel stands for.
    """

    images: Tensor
    labels: Tensor
    rows: Tensor
    gain: Tensor
    places: Tensor | None = None

    def __getitem__(self, part: slice | Tensor) -> "Batch":
        places = None if self.places is None else self.places[part]
        return Batch(self.images[part], self.labels[part], self.rows[part], self.gain[part], places)


class BatchLoader:
    """Serves a split as batches on `device`, augmented as a settled `recipe` says. Only a batch is held as floats."""

    def __init__(self, split: Split, recipe: Recipe, device: torch.device) -> None:
        assert recipe.batch_size
        self.recipe, self.size, self.device = recipe, recipe.batch_size, device
        fits = device.type == "cpu" or split.images.nbytes <= _SHARE_OF_GPU * gpu_bytes(device)
        self.images = split.images.to(device) if fits else split.images
        self.labels = split.labels.to(device)
        self.steps = len(split) // self.size

    def epoch(self, generator: torch.Generator) -> Iterator[Batch]:
        """Yield `steps` batches of equal size. The few images left over are others in each epoch."""
        order = torch.randperm(len(self.labels), generator=generator, device=self.device)
        order = order[: self.steps * self.size].view(self.steps, self.size)
        for rows, stored in zip(order, order.to(self.images.device), strict=True):
            images, gain, places = self._augmented(
                to_float(self.images[stored].to(self.device, non_blocking=True)), generator
            )
            yield Batch(images, self.labels[rows], rows, gain, places)

    def _augmented(self, images: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor | None]:
        recipe, gain, places = self.recipe, images.new_ones(len(images), 1, 1, 1), None
        if recipe.transform:
            images = apply_transform(recipe.transform, images)
        if recipe.crop and recipe.crop < 1:
            images = cropped(images, recipe.crop, generator)
        if recipe.shift or recipe.flip:
            images, places = shifted(images, recipe.shift or 0, bool(recipe.flip), generator)
        if count := distorted_count(recipe):
            photographs = is_photograph(cast(Shape, images.shape[1:]))
            changed, gain[-count:] = distorted(images[-count:], generator, photographs=photographs)
            images = torch.cat([images[:-count], changed])
        return images, gain, places


def distorted_count(recipe: Recipe) -> int:
    """Return how many images at the end of each batch are distorted."""
    return int((recipe.distort or 0) * (recipe.batch_size or 0))


def apply_transform(transform: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Apply a user's transform to each image alone, so that each gets its own random draw."""
    with blaming("the transform fails on an image of floats, C×H×W"):
        changed = torch.stack([transform(image.clone()) for image in images])
    if changed.shape != images.shape:
        raise DataError(f"the transform must keep the shape {shape_text(images.shape[1:])}, and the range [0, 1]")
    return to_float(check_images(changed)).to(images.device)


class PerturbationMemory:
    """Each training image's last perturbation, at one byte a value. Past 1 GiB, images share a slot."""

    def __init__(self, count: int, shape: Shape, device: torch.device) -> None:
        slots = max(1, min(count, _MOST_REMEMBERED // math.prod(shape)))
        self.codes = torch.zeros(slots, *shape, dtype=torch.int8, device=device)
        self.scales = torch.zeros(slots, device=device)

    def recall(self, batch: Batch) -> Tensor:
        """Return the batch's N×C×H×W perturbations, shifted and mirrored as its images are."""
        slots = batch.rows % len(self.codes)
        codes = self.codes[slots] if batch.places is None else gather_pixels(self.codes[slots], batch.places)
        return codes * per_image(self.scales[slots], codes)

    def store(self, batch: Batch, change: Tensor) -> None:
        """Remember the batch's N×C×H×W perturbations, with the augmentation undone."""
        slots = batch.rows % len(self.codes)
        scales = change.flatten(1).abs().amax(1).clamp_min(TINY) / 127
        codes = (change / per_image(scales, change)).round().to(torch.int8).flatten(2)
        if batch.places is not None:
            codes = torch.empty_like(codes).scatter_(2, batch.places.expand_as(codes), codes)
        self.codes[slots], self.scales[slots] = codes.view(change.shape), scales
