"""Tell the user what a source holds, before any long work."""

from collections.abc import Sequence

import numpy as np

from keyfold.data.source import SPLIT_NAMES, listed
from keyfold.data.storage import Ints
from keyfold.support.progress import note

_CLASSES_SHOWN = 20


def _sizes(splits: Ints) -> str:
    counts = ((name, int((splits == split).sum())) for split, name in enumerate(SPLIT_NAMES))
    return ", ".join(f"{name} {count:,}" for name, count in counts if count)


def note_source(splits: Ints, labels: Ints, names: Sequence[str]) -> None:
    """Print the source's own splits, and its classes with their counts."""
    used, counts = np.unique(labels, return_counts=True)
    classes = [f"{names[label].partition(', ')[0]} ({count:,})" for label, count in zip(used, counts, strict=True)]
    sizes = f", of {counts.min():,} to {counts.max():,} images each" if len(used) > _CLASSES_SHOWN else ""
    note(f"Found {len(labels):,} images ({_sizes(splits) if splits.any() else 'no splits'}).")
    note(f"{len(used):,} {'class' if len(used) == 1 else 'classes'}{sizes}: {listed(classes, _CLASSES_SHOWN)}.")


def note_splits(splits: Ints) -> None:
    """Print the sizes of the splits that will be used."""
    note(f"Splits: {_sizes(splits) or 'all are empty'}.")
