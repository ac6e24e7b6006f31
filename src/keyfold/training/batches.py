"""Shuffled, augmented batches, and a memory of each image's perturbation that follows the augmentation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from keyfold.data import Split
from keyfold.nets import Shape
from keyfold.support.devices import gpu_bytes
from keyfold.support.images import per_image, to_float
from keyfold.threats.norm import TINY

_SHARE_OF_GPU = 0.25
_MOST_REMEMBERED = 1 << 30


@dataclass(frozen=True)
class Batch:
    """N augmented float images, their labels, and their `rows` in the training set.

    `places` (N×1×H·W), if there was any augmentation, gives the stored pixel that each shown pixel stands for.
    """

    images: Tensor
    labels: Tensor
    rows: Tensor
    places: Tensor | None = None

    def __getitem__(self, part: slice | Tensor) -> "Batch":
        places = None if self.places is None else self.places[part]
        return Batch(self.images[part], self.labels[part], self.rows[part], places)


def _gather(images: Tensor, places: Tensor) -> Tensor:
    return images.flatten(2).gather(2, places.expand(-1, images.shape[1], -1)).view(images.shape)


def augment(images: Tensor, shift: int, flip: bool, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Shift and mirror each image at random. Return the images, with their edges extended, and `Batch.places`."""
    count, _, height, width = images.shape
    moves = torch.randint(-shift, shift + 1, (2, count, 1), generator=generator, device=images.device)
    down = torch.arange(height, device=images.device) + moves[0]
    across = torch.arange(width, device=images.device) + moves[1]
    if flip:
        mirrored = torch.rand(count, 1, generator=generator, device=images.device) < 0.5
        across = torch.where(mirrored, across.flip(1), across)

    def flat(rows: Tensor, columns: Tensor) -> Tensor:
        return (rows[:, :, None] * width + columns[:, None]).view(count, 1, -1)

    # Places wrap around where the image is extended, so that they can be undone.
    shown = _gather(images, flat(down.clamp(0, height - 1), across.clamp(0, width - 1)))
    return shown, flat(down % height, across % width)


class BatchLoader:
    """Serves a split as batches on `device`. Only a batch at a time is ever held as floats."""

    def __init__(self, split: Split, size: int, shift: int, flip: bool, device: torch.device) -> None:
        self.size, self.shift, self.flip, self.device = size, shift, flip, device
        fits = device.type == "cpu" or split.images.nbytes <= _SHARE_OF_GPU * gpu_bytes(device)
        self.images = split.images.to(device) if fits else split.images
        self.labels = split.labels.to(device)
        self.steps = len(split) // size

    def epoch(self, generator: torch.Generator) -> Iterator[Batch]:
        """Yield `steps` batches of equal size. The few images left over are others in each epoch."""
        order = torch.randperm(len(self.labels), generator=generator, device=self.device)
        order = order[: self.steps * self.size].view(self.steps, self.size)
        for rows, stored in zip(order, order.to(self.images.device), strict=True):
            images, places = to_float(self.images[stored].to(self.device, non_blocking=True)), None
            if self.shift or self.flip:
                images, places = augment(images, self.shift, self.flip, generator)
            yield Batch(images, self.labels[rows], rows, places)


class PerturbationMemory:
    """Each training image's last perturbation, at one byte a value. Past 1 GiB, images share a slot."""

    def __init__(self, count: int, shape: Shape, device: torch.device) -> None:
        slots = max(1, min(count, _MOST_REMEMBERED // math.prod(shape)))
        self.codes = torch.zeros(slots, *shape, dtype=torch.int8, device=device)
        self.scales = torch.zeros(slots, device=device)

    def recall(self, batch: Batch) -> Tensor:
        """Return the batch's N×C×H×W perturbations, shifted and mirrored as its images are."""
        slots = batch.rows % len(self.codes)
        codes = self.codes[slots] if batch.places is None else _gather(self.codes[slots], batch.places)
        return codes * per_image(self.scales[slots], codes)

    def store(self, batch: Batch, change: Tensor) -> None:
        """Remember the batch's N×C×H×W perturbations, with the augmentation undone."""
        slots = batch.rows % len(self.codes)
        scales = change.flatten(1).abs().amax(1).clamp_min(TINY) / 127
        codes = (change / per_image(scales, change)).round().to(torch.int8).flatten(2)
        if batch.places is not None:
            codes = torch.empty_like(codes).scatter_(2, batch.places.expand_as(codes), codes)
        self.codes[slots], self.scales[slots] = codes.view(change.shape), scales
