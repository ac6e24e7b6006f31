"""Which rows go to which split. Every choice follows from the images and their labels alone."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from keyfold.data.copies import group_copies
from keyfold.data.dataset import Split
from keyfold.data.source import SPLIT_NAMES, TEST, TRAIN, VAL, listed
from keyfold.data.storage import Ints
from keyfold.support.progress import note

TEST_SHARE, MAX_TEST = 0.2, 10_000  # What is held out where a source has no test split.
VAL_SHARE, MAX_VAL = 0.1, 2_000  # Likewise for validation.
LEFT_OUT = -1
_LARGE_GROUP = 20  # More near copies than this, if they are most of their class, are treated as distinct images.
_CLASSES_SHOWN = 20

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


def hold_out(pool: Mask, groups: Ints, labels: Ints, share: float, most: int) -> Mask:
    """Choose a `share` of each class from `pool`, about `most` images at most. Each group of copies stays whole."""
    rows = np.flatnonzero(pool)
    if not len(rows):
        return pool
    rows = rows[np.argsort(labels[rows], kind="stable")]
    distinct, first = np.unique(groups[rows], return_index=True)
    classes = labels[rows[first]]
    ranks, counts = _ranks(distinct, classes)
    capped = share * len(distinct) > most
    # Rounding the running total keeps the sum right, however many small classes there are.
    quotas = np.diff(np.round(np.cumsum(counts) * (most / len(distinct) if capped else share)), prepend=0)
    quotas = np.clip(quotas, 0 if capped else 1, counts - 1)
    return pool & np.isin(groups, distinct[ranks < quotas[classes]])


def _report(findings: dict[str, str], kind: str, sentence: str) -> None:
    note(sentence)
    findings[kind] = f"{findings.get(kind, '')} {sentence}".lstrip()


def _groups(images: Tensor, hashes: Ints, labels: Ints, findings: dict[str, str]) -> Ints:
    """Group the copies of each image. In a class of very similar images, as from a fixed camera, only exact ones."""
    groups = group_copies(images, hashes, labels)
    rows = np.unique(hashes, return_index=True)[1]
    names, first, sizes = np.unique(groups[rows], return_index=True, return_counts=True)
    large = (sizes > _LARGE_GROUP) & (2 * sizes > np.bincount(labels[rows])[labels[rows[first]]])
    alike = np.isin(groups, names[large])
    if alike.any():
        _report(
            findings,
            "alike",
            f"{alike.sum():,} images, most of their classes, look almost the same, so near copies cannot be kept "
            "apart there, and the test split may say little about new images.",
        )
    return np.where(alike, hashes, groups)


def _least_in_group(values: Ints, groups: Ints) -> Ints:
    order = np.argsort(values)
    names, first = np.unique(groups[order], return_index=True)
    least: Ints = values[order[first]][np.searchsorted(names, groups)]
    return least


def _unfit_for_test(test: Mask, seen: Mask, known: Mask, groups: Callable[[], Ints], findings: dict[str, str]) -> Mask:
    """Mark the `test` rows that the model has `seen`, and the copies of those or of `known` training rows."""
    known, seen = known | seen, test & seen
    copies = test & ~seen
    copies &= np.isin(groups(), groups()[known]) if copies.any() and known.any() else False
    reasons = {
        "the model was trained or validated on them": seen.sum(),
        "they are copies or near copies of training or validation images": copies.sum(),
    }
    for reason, count in reasons.items():
        if count:
            _report(findings, "left_out", f"Left {count:,} images out of the test set: {reason}.")
    return seen | copies


def seen_in_test(test: Split, trained_on: Ints, findings: dict[str, str]) -> Mask:
    """Mark the test images that the model was trained on, and their near copies, and add them to `findings`."""
    seen = np.isin(test.hashes.numpy(), trained_on)
    groups = cache(lambda: _groups(test.images, test.hashes.numpy(), test.labels.cpu().numpy(), findings))
    return _unfit_for_test(np.ones_like(seen), seen, seen, groups, findings)


def _leave_out_of_training(splits: Ints, copies: Mask, held: int) -> None:
    copies = copies & (splits >= TRAIN) & (splits < held)
    if copies.any():
        name = "test" if held == TEST else "validation"
        note(f"Left {copies.sum():,} images out of training: they are in the {name} split too.")
        splits[copies] = LEFT_OUT


def assign(
    given: Ints,
    images: Tensor,
    hashes: Ints,
    originals: Ints,
    labels: Ints,
    trained_on: Ints | None,
    findings: dict[str, str],
    *,
    for_audit: bool,
) -> Ints:
    """Return TRAIN, VAL, TEST or LEFT_OUT for each row, from the splits that the source has `given` them.

    The choice follows `originals`, the hashes from before any resizing, so that every size gets the same split.
    What a report should say of this is added to `findings`.
    """
    splits = given.copy()
    groups = cache(lambda: _least_in_group(originals, _groups(images, hashes, labels, findings)))
    seen = np.isin(hashes, [] if trained_on is None else trained_on)
    if not (given == TEST).any():
        has_both = (given == TRAIN).any() and (given == VAL).any()
        if not has_both:
            splits[:] = TRAIN
        instead = None
        if has_both and not seen.any():
            splits[given == VAL] = TEST
            instead = "its validation images are the test set"
        elif seen.any():
            splits[~seen] = TEST
            sentence = f"Left {seen.sum():,} images out, as the model was trained or validated on them."
            _report(findings, "left_out", sentence)
        elif trained_on is not None:
            splits[:] = TEST
            note("The model was trained on none of these images, so all are test images.")
        elif for_audit:
            splits[:] = TEST
        else:
            pool = (splits == TRAIN) & ~np.isin(groups(), groups()[splits == VAL])
            splits[hold_out(pool, groups(), labels, TEST_SHARE, MAX_TEST)] = TEST
            instead = f"{(splits == TEST).sum():,} of its training images are held out as one"
        if instead:
            _report(findings, "no_test_split", f"The data has no test split, so {instead}.")
    # Exact copies of test images are dropped from training, so that a published test set stays whole. That is too
    # late for a model that was trained elsewhere.
    if trained_on is not None or not for_audit:
        _leave_out_of_training(splits, np.isin(hashes, hashes[(splits == TEST) & ~seen]), TEST)
    splits[_unfit_for_test(splits == TEST, seen, np.isin(splits, (TRAIN, VAL)), groups, findings)] = LEFT_OUT
    if (splits == TRAIN).any():
        _leave_out_of_training(splits, np.isin(groups(), groups()[splits == VAL]), VAL)
        if not (splits == VAL).any():
            splits[hold_out(splits == TRAIN, groups(), labels, VAL_SHARE, MAX_VAL)] = VAL
    return splits


def split_sizes(splits: Ints) -> str:
    """Write the sizes of the splits that are not empty."""
    counts = ((name, int((splits == split).sum())) for split, name in enumerate(SPLIT_NAMES))
    return ", ".join(f"{name} {count:,}" for name, count in counts if count)


def note_source(splits: Ints, labels: Ints, names: Sequence[str]) -> None:
    """Print the source's own splits, and its classes with their counts."""
    used, counts = np.unique(labels, return_counts=True)
    classes = [f"{names[label].partition(', ')[0]} ({count:,})" for label, count in zip(used, counts, strict=True)]
    sizes = f", of {counts.min():,} to {counts.max():,} images each" if len(used) > _CLASSES_SHOWN else ""
    note(f"Found {len(labels):,} images ({split_sizes(splits) if splits.any() else 'no splits'}).")
    note(f"{len(used):,} {'class' if len(used) == 1 else 'classes'}{sizes}: {listed(classes, _CLASSES_SHOWN)}.")
