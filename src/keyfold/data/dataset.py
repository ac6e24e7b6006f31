"""Labelled images, split for training, validation and testing."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from keyfold.data.preprocessing import Preprocessing
from keyfold.data.storage import Ints, batches, hash_images, take

_BATCH = 512  # A selection of more rows than this may be large enough to need memory-mapping.
# A shuffled split exceeds this log-likelihood ratio in fewer than one test in a million.
_THRESHOLD = 14.0


def _log_ratio(found: Ints, trials: int, chances: NDArray[np.float64]) -> float:
    """Return the largest binomial log-likelihood ratio of `found` hits in `trials`, against their `chances`."""
    from scipy.special import rel_entr

    return float((rel_entr(found, trials * chances) + rel_entr(trials - found, trials * (1 - chances))).max())


def well_mixed(labels: Ints) -> bool:
    """Tell whether N labels could be in a random order: without runs of one class, or a prefix that favours some."""
    _, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if len(counts) in (1, len(labels)):
        return True
    shares, pairs = counts / len(labels), len(labels) - 1
    repeats, chance = (labels[1:] == labels[:-1]).sum(keepdims=True), (shares**2).sum(keepdims=True)
    grouped = repeats == len(labels) - len(counts)
    if grouped or (repeats > pairs * chance and _log_ratio(repeats, pairs, chance) > _THRESHOLD):
        return False
    ends = np.geomspace(1, len(labels), 4 * math.ceil(math.log2(len(labels)))).astype(int)
    return all(_log_ratio(np.bincount(labels[:end], minlength=len(counts)), end, shares) <= _THRESHOLD for end in ends)


@dataclass(frozen=True, eq=False)
class Split:
    """Images (N×C×H×W, uint8 or floats in [0, 1], perhaps memory-mapped) and their N class indices.

    It unpacks as `images, labels = split`; `split[:100]` or `split[indices]` gives a smaller one.
    """

    images: Tensor
    labels: Tensor
    sources: tuple[str, ...] | None = field(default=None, repr=False, kw_only=True)
    """The file that each row came from, or a name such as `test.parquet[17]`. Tensors have none."""

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.images, self.labels))

    def __getitem__(self, rows: slice | Tensor) -> "Split":
        sources = self.sources
        if sources is not None:
            chosen = torch.arange(len(self))[rows.cpu() if isinstance(rows, Tensor) else rows]
            sources = tuple(sources[row] for row in chosen.reshape(-1).tolist())
        if isinstance(rows, Tensor) and rows.ndim == 1 and len(rows) > _BATCH:
            indices = torch.arange(len(self))[rows.cpu()]
            return Split(take(self.images, indices), self.labels[rows], sources=sources)
        return Split(self.images[rows], self.labels[rows], sources=sources)

    def sample(self, count: int | None) -> "Split":
        """Return the first `count` rows if they are well mixed, or else each class in proportion, in their order."""
        if count is None:
            return self
        if not 0 < count < len(self):
            return self[:count]
        labels = np.unique(self.labels.cpu().numpy(), return_inverse=True)[1]
        expected = np.bincount(labels) * count / len(labels)
        if (abs(np.bincount(labels[:count], minlength=len(expected)) - expected) < 1).all() or well_mixed(labels):
            return self[:count]
        evenly_spaced = (2 * np.arange(count) + 1) * len(labels) // (2 * count)
        return self[torch.from_numpy(np.sort(np.argsort(labels, kind="stable")[evenly_spaced]))]

    @cached_property
    def mixed(self) -> bool:
        """Whether the first rows are a fair sample of the classes, which they are not if sorted by class."""
        return not len(self) or well_mixed(self.labels.cpu().numpy())

    @cached_property
    def hashes(self) -> Tensor:
        """One int64 for each image, computed from its pixels alone, rounded to 8 bits."""
        return torch.from_numpy(hash_images(self.images))

    @cached_property
    def fingerprint(self) -> str:
        """A digest that changes with any image, label or their order."""
        digest = hashlib.sha256(self.hashes.numpy().tobytes() + self.labels.cpu().numpy().tobytes())
        if self.images.is_floating_point():  # The hashes miss changes below one 8-bit step.
            for batch in batches(self.images):
                digest.update(batch.detach().float().cpu().numpy().tobytes())
        return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class Data:
    """A data set: three splits (any may be empty), the class names in label order, and how files became pixels."""

    train: Split
    val: Split
    test: Split
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    prepared: bool = False
    """Whether `preprocessing` made these pixels, from files or by resizing, rather than the caller."""
    findings: Mapping[str, str] = field(default_factory=dict)
    """What a report should say of the data, as one sentence for each kind, such as `left_out`."""
    name: str | None = None
    """The path or name that it was read from."""
