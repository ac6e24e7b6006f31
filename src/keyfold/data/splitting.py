"""Which rows go to which split. Every choice follows from the images' hashes and labels alone."""

import numpy as np
from numpy.typing import NDArray

from keyfold.core.progress import note
from keyfold.data.source import TEST, TRAIN, VAL
from keyfold.data.storage import Ints

TEST_SHARE, MAX_TEST = 0.2, 10_000
VAL_SHARE, MAX_VAL = 0.1, 2_000
LEFT_OUT = -1

Mask = NDArray[np.bool_]


def _ranks(hashes: Ints, labels: Ints) -> tuple[Ints, Ints]:
    """Return each row's place within its class, in hash order, and the size of each class."""
    counts = np.bincount(labels)
    order = np.lexsort((hashes, labels))
    ranks = np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - (np.cumsum(counts) - counts)[labels[order]]
    return ranks, counts


def stratified_order(hashes: Ints, labels: Ints) -> Ints:
    """Return a fixed shuffle in which every prefix holds each class in proportion."""
    ranks, counts = _ranks(hashes, labels)
    return np.lexsort((labels, hashes, (ranks + 0.5) / counts[labels]))


def hold_out(pool: Mask, hashes: Ints, labels: Ints, share: float, most: int) -> Mask:
    """Choose a `share` of each class from `pool`, about `most` images at most. Copies of an image stay together."""
    rows = np.flatnonzero(pool)
    if not len(rows):
        return pool
    rows = rows[np.argsort(labels[rows], kind="stable")]
    distinct, first = np.unique(hashes[rows], return_index=True)
    classes = labels[rows[first]]
    ranks, counts = _ranks(distinct, classes)
    capped = share * len(distinct) > most
    # Rounding the running total keeps the sum right, however many small classes there are.
    quotas = np.diff(np.round(np.cumsum(counts) * (most / len(distinct) if capped else share)), prepend=0)
    quotas = np.clip(quotas, 0 if capped else 1, counts - 1)
    return pool & np.isin(hashes, distinct[ranks < quotas[classes]])


def assign(given: Ints, hashes: Ints, labels: Ints, trained_on: Ints | None, *, for_audit: bool) -> Ints:
    """Return TRAIN, VAL, TEST or LEFT_OUT for each row, from the splits that the source has `given` them."""
    splits = given.copy()
    if not (given == TEST).any():
        has_both = (given == TRAIN).any() and (given == VAL).any()
        if not has_both:
            splits[:] = TRAIN
        seen = np.isin(hashes, [] if trained_on is None else trained_on)
        if for_audit and has_both and not seen[given == VAL].any():
            note("The data has no test split, so its validation images are the test set.")
            splits[given == VAL] = TEST
        elif trained_on is not None:
            _note_seen(seen)
            if not seen.any():
                note("The model was trained on none of these images, so all are test images.")
            splits[~seen] = TEST
        elif for_audit:
            splits[:] = TEST
        else:
            pool = (splits == TRAIN) & ~np.isin(hashes, hashes[splits == VAL])
            splits[hold_out(pool, hashes, labels, TEST_SHARE, MAX_TEST)] = TEST
    if trained_on is not None:
        splits[seen_in_test(splits == TEST, hashes, trained_on)] = LEFT_OUT
    # The copy on the training side gives way, so that a published test set stays whole.
    for held, name in ((TEST, "test"), (VAL, "validation")):
        copies = (splits >= TRAIN) & (splits < held) & np.isin(hashes, hashes[splits == held])
        if copies.any():
            note(f"Left {copies.sum():,} images out of training: they are in the {name} split too.")
            splits[copies] = LEFT_OUT
    if not (splits == VAL).any():
        splits[hold_out(splits == TRAIN, hashes, labels, VAL_SHARE, MAX_VAL)] = VAL
    return splits


def seen_in_test(test: Mask, hashes: Ints, trained_on: Ints) -> Mask:
    """Mark the `test` rows that the model was trained on, and tell the user how many they are."""
    seen = test & np.isin(hashes, trained_on)
    _note_seen(seen)
    return seen


def _note_seen(seen: Mask) -> None:
    if seen.any():
        note(f"Left {seen.sum():,} images out of the test set: the model was trained or validated on them.")
