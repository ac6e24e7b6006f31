"""Class names: numbering them, and matching a data set's to a model's."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from keyfold.data.source import TRAIN, Source, listed
from keyfold.data.storage import Ints
from keyfold.support.errors import DataError

MAX_CLASSES = 100_000
_MAX_OUTPUTS = 21_843  # The classes of ImageNet-21k. No common model has more.
_SAME_NAMES = 0.98  # Two lists of classes are the same if this share of their names agrees.
_WORDNET_ID = re.compile(r"n\d{8}")


def _clean(name: str) -> str:
    # macOS and Linux spell the same accent with different code points.
    return unicodedata.normalize("NFC", name).strip()


def _loose(name: str) -> str:
    return "".join(letter for letter in _clean(name).casefold() if letter not in " _-/")


def is_index(name: str) -> bool:
    """Tell whether a class is named by a number."""
    return name.isascii() and name.isdigit() and len(name) < 10


def number(texts: Sequence[str]) -> tuple[Ints, tuple[str, ...]]:
    """Return a label for each text, and the class names: sorted, by value if all are numbers."""
    cleaned = {text: _clean(text) for text in set(texts)}
    names = sorted(set(cleaned.values()))
    if all(map(is_index, names)):
        names.sort(key=int)
    index = {name: label for label, name in enumerate(names)}
    return np.array([index[cleaned[text]] for text in texts], np.int64), tuple(names)


def resolve(
    source: Source, classes: Sequence[str] | None, *, for_audit: bool, stored: bool
) -> tuple[Ints, tuple[str, ...]]:
    """Return the labels of `source` as indices into the model's `classes` (or its own), and those classes.

    `stored` says that the labels come from files, whereas a caller's own numbers are meant as indices.
    """
    labels, names = source.labels, source.names
    if names is not None:
        _check_range(labels, len(names))
        if _names_are_indices(source, names, classes, for_audit):
            labels, names = labels if source.numbered else np.array([int(name) for name in names])[labels], None
    elif _numbers_are_names(np.unique(labels), classes, for_audit, stored):
        values, labels = np.unique(labels, return_inverse=True)
        names = tuple(map(str, values.tolist()))
        _check_range(labels, MAX_CLASSES)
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


def _could_be_indices(values: Sequence[int]) -> bool:
    return max(values, default=0) < max(_MAX_OUTPUTS, 2 * len(values))


def _numbers_are_names(values: Ints, classes: Sequence[str] | None, for_audit: bool, stored: bool) -> bool:
    """Tell whether the distinct labels of a source name their classes, as 1001 and 90210 do, and do not index them."""
    if not len(values) or values[0] < 0:
        return False
    if classes is not None:
        return set(map(str, values.tolist())) <= set(classes) and (stored or bool(values[-1] >= len(classes)))
    return (stored and not for_audit) or not _could_be_indices(values.tolist())


def _names_are_indices(source: Source, names: Sequence[str], classes: Sequence[str] | None, for_audit: bool) -> bool:
    if source.numbered:  # A model trained on bare numbers has no names to match.
        if classes is not None and list(classes) == [str(label) for label in range(len(classes))]:
            return not all(map(is_index, names))
        unnamed = list(names) == [str(label) for label in range(len(names))]
    else:
        unnamed = all(map(is_index, names))
    if classes is None:
        return unnamed and for_audit and _could_be_indices([int(name) for name in names])
    return unnamed and not any(map(is_index, classes))


def _are_wordnet_ids(names: Sequence[str]) -> bool:
    return all(_WORDNET_ID.fullmatch(name) for name in names)


def _check_all_are_trained(source: Source, names: Sequence[str]) -> None:
    """A typo such as train/cat and test/cats would otherwise add a class that no model can learn."""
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


def _synonyms(name: str) -> list[str]:
    return [_loose(synonym) for synonym in name.split(",")]


def _same_order(names: Sequence[str], classes: Sequence[str]) -> bool:
    """Tell whether two lists name the same classes in order. That resolves duplicates, such as ImageNet's 'crane'."""
    if len(names) != len(classes):
        return False
    same = sum(not set(_synonyms(one)).isdisjoint(_synonyms(other)) for one, other in zip(names, classes, strict=True))
    return same >= _SAME_NAMES * len(names)


def _match(names: Sequence[str], used: Iterable[int], classes: Sequence[str]) -> Ints:
    """Match by exact name, then ignoring case and separators, then by synonyms as in 'tabby, tabby cat'."""
    exact, loose, synonyms = defaultdict(set), defaultdict(set), defaultdict(set)
    for label, name in enumerate(classes):
        exact[_clean(name)].add(label)
        loose[_loose(name)].add(label)
        loose[",".join(word for word in _synonyms(name) if not _WORDNET_ID.fullmatch(word))].add(label)
        for synonym in _synonyms(name):
            synonyms[synonym].add(label)
    same_order = _same_order(names, classes)
    mapping = np.zeros(len(names), np.int64)
    unknown = []
    for label in used:
        name, words = names[label], _synonyms(names[label])
        with_all_words = set.intersection(*(synonyms[word] for word in words))
        found = exact[_clean(name)] or loose[_loose(name)] or with_all_words or loose[words[0]]
        # A digit after a name, as in 'crane2', only distinguishes two classes of that name.
        if same_order and label in (found or synonyms[words[0]] or synonyms[words[0].rstrip("0123456789")]):
            found = {label}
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
