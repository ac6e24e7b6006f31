"""Whether the classes of a split are well mixed, so that its first rows can stand for all of it."""

import math

import numpy as np
from numpy.typing import NDArray

from keyfold.data.storage import Ints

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


def sample_rows(labels: Ints, count: int) -> Ints | slice:
    """Choose `count` rows in rising order: the first if they are well mixed, or else each class in proportion."""
    if not 0 < count < len(labels):
        return slice(count)
    classes = np.unique(labels, return_inverse=True)[1]
    expected = np.bincount(classes) * count / len(labels)
    if (abs(np.bincount(classes[:count], minlength=len(expected)) - expected) < 1).all() or well_mixed(labels):
        return slice(count)
    evenly_spaced = (2 * np.arange(count) + 1) * len(labels) // (2 * count)
    return np.sort(np.argsort(labels, kind="stable")[evenly_spaced])
