"""Class names: numbering them, and matching a data set's to a model's."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from keyfold.core.errors import DataError
from keyfold.data.source import TRAIN, Source, listed
from keyfold.data.storage import Ints

MAX_CLASSES = 100_000


def _clean(name: str) -> str:
    # macOS and Linux spell the same accent with different code points.
    return unicodedata.normalize("NFC", name).strip()


def _loose(name: str) -> str:
    return "".join(letter for letter in _clean(name).casefold() if letter not in " _-/")


def _is_index(name: str) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 10


def number(texts: Sequence[str]) -> tuple[Ints, tuple[str, ...]]:
    """Return a label for each text, and the class names: sorted, by value if all are numbers."""
    cleaned = {text: _clean(text) for text in set(texts)}
    names = sorted(set(cleaned.values()))
    if all(map(_is_index, names)):
        names.sort(key=int)
    index = {name: label for label, name in enumerate(names)}
    return np.array([index[cleaned[text]] for text in texts], np.int64), tuple(names)


def check_spelling(names: Sequence[str], where: Path) -> None:
    """Refuse classes that differ only in case, as a slip would split one class in two. Single letters may."""
    seen: dict[str, str] = {}
    for name in names:
        if len(name) > 1 and (other := seen.setdefault(name.casefold(), name)) != name:
            raise DataError(
                f"{where} has the classes {other!r} and {name!r}: spell them alike, or set them further apart"
            )


def resolve(source: Source, classes: Sequence[str] | None, *, for_audit: bool) -> tuple[Ints, tuple[str, ...]]:
    """Return the labels of `source` as indices into the model's `classes` (or its own), and those classes."""
    labels, names = source.labels, source.names
    if names is not None:
        _check_range(labels, len(names))
        if _names_are_indices(source, names, classes, for_audit):
            labels, names = labels if source.numbered else np.array([int(name) for name in names])[labels], None
    if names is None:
        _check_range(labels, MAX_CLASSES if classes is None else len(classes))
        if classes is None:
            classes = [str(label) for label in range(labels.max(initial=-1) + 1)]
        return labels, tuple(classes)
    if classes is None and not for_audit and not source.numbered:
        _check_all_are_trained(source, names)
    if classes is None or tuple(classes) == names:
        return labels, names
    if len(names) == len(classes) == 1000 and _are_wordnet_ids(names) and not _are_wordnet_ids(classes):
        return labels, tuple(classes)  # ImageNet's folders, in whose sorted order every model numbers its classes
    return _match(names, np.unique(labels).tolist(), classes)[labels], tuple(classes)


def _names_are_indices(source: Source, names: Sequence[str], classes: Sequence[str] | None, for_audit: bool) -> bool:
    if source.numbered:  # A model trained on bare numbers has no names to match.
        if classes is not None and list(classes) == [str(label) for label in range(len(classes))]:
            return not all(map(_is_index, names))
        unnamed = list(names) == [str(label) for label in range(len(names))]
    else:
        unnamed = all(map(_is_index, names))
    return unnamed and (for_audit if classes is None else not any(map(_is_index, classes)))


def _are_wordnet_ids(names: Sequence[str]) -> bool:
    return all(re.fullmatch(r"n\d{8}", name) for name in names)


def _check_all_are_trained(source: Source, names: Sequence[str]) -> None:
    """A slip such as train/cat and test/cats would otherwise add a class that no model can learn."""
    trained = source.labels[source.splits == TRAIN]
    if len(trained) and (lacking := [repr(names[label]) for label in np.setdiff1d(source.labels, trained)]):
        known = listed([repr(names[label]) for label in np.unique(trained)], 10)
        raise DataError(f"no training image has the class {listed(lacking)}; the training classes are {known}")


def _check_range(labels: Ints, count: int) -> None:
    if len(labels) and (labels.min() < 0 or labels.max() >= count):
        raise DataError(
            f"labels are out of range: they span {labels.min()} to {labels.max()}, "
            f"but must be 0 to {count - 1} for {count:,} classes"
        )


def _match(names: Sequence[str], used: Iterable[int], classes: Sequence[str]) -> Ints:
    """Match by exact name, then ignoring case and separators, then by a synonym as in 'tabby, tabby cat'."""
    exact, loose, synonyms = defaultdict(set), defaultdict(set), defaultdict(set)
    for label, name in enumerate(classes):
        exact[_clean(name)].add(label)
        loose[_loose(name)].add(label)
        for synonym in name.split(","):
            synonyms[_loose(synonym)].add(label)
    mapping = np.zeros(len(names), np.int64)
    unknown = []
    for label in used:
        name = names[label]
        found = exact[_clean(name)] or loose[_loose(name)] or synonyms[_loose(name)]
        if len(found) > 1:
            raise DataError(f"the class {name!r} fits several of the model's: numbers {listed(sorted(found))}")
        if found:
            mapping[label] = min(found)
        else:
            unknown.append(repr(name))
    if unknown:
        known = listed([repr(name) for name in classes], 10)
        raise DataError(f"the model has no class {listed(unknown)}; its classes are {known}")
    return mapping
