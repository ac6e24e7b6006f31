"""Labelled images, split for training, validation and testing."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from keyfold.data.preprocessing import Preprocessing


@dataclass(frozen=True, eq=False)
class Split:
    """Images (N×C×H×W, uint8 or floats in [0, 1], perhaps memory-mapped) and their N class indices.

    It unpacks as `images, labels = split`; `split[:100]` or `split[indices]` gives a smaller one.
    """

    images: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.images, self.labels))

    def __getitem__(self, rows: slice | Tensor) -> "Split":
        return Split(self.images[rows], self.labels[rows])

    @cached_property
    def hashes(self) -> Tensor:
        """One int64 for each image, computed from its pixels alone."""
        digests = b"".join(hashlib.sha256(image.tobytes()).digest()[:8] for image in self.images.cpu().numpy())
        return torch.from_numpy(np.frombuffer(digests, dtype="<i8").copy())

    @cached_property
    def fingerprint(self) -> str:
        """A digest that changes with any image, label or their order."""
        return hashlib.sha256(self.hashes.numpy().tobytes() + self.labels.cpu().numpy().tobytes()).hexdigest()


@dataclass(frozen=True, eq=False)
class Data:
    """A data set: three splits (any may be empty), the class names in label order, and how files became pixels."""

    train: Split
    val: Split
    test: Split
    classes: tuple[str, ...]
    preprocessing: Preprocessing
