"""What a reader returns, and the few things that all readers need."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from torch import Tensor

from keyfold.data.storage import Ints
from keyfold.imaging.pixels import Item
from keyfold.support.errors import DataError, KeyfoldError, first_line

MAX_DEFLATE_RATIO = 1032  # No gzip or zip stream unpacks to more than this many times its size.
TRAIN, VAL, TEST = range(3)
SPLIT_NAMES = ("train", "val", "test")
SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VAL),
    **dict.fromkeys(("test", "testing", "t10k", "eval", "evaluation"), TEST),
}
# Words that say nothing of a class, as in `training_set`, `seg_train`, `TrainImages` or `images_part_1`
_FILLER = re.compile(r"(data)?sets?|data|images?|imgs?|photos|pics|pictures|jpe?gs?|pngs?|files|folder|split|part|seg")
_WORD = re.compile(rf"t10k|(?:{'|'.join(SPLITS)})(?=(?:{_FILLER.pattern})(?![a-z]))|[a-z]+")


@dataclass(frozen=True)
class Encoded:
    """Image files that are still to be decoded."""

    count: int
    items: Callable[[], Iterator[Item]]
    name: Callable[[int], str]
    """What a message calls the image in a given row."""
    origin: str | None = None
    """Where they come from, which names their place in the cache. Without it they are not cached."""
    stamp: str = ""
    """Changes whenever the images may have."""

    @classmethod
    def from_paths(cls, paths: Sequence[str], origin: Path | None = None) -> "Encoded":
        """Describe separate image files."""
        if origin is None:
            return cls(len(paths), lambda: iter(paths), paths.__getitem__)
        return cls(len(paths), lambda: iter(paths), paths.__getitem__, str(origin.resolve()), stamp_files(paths))


@dataclass(frozen=True)
class Source:
    """All the images of a data set, each with a label and TRAIN, VAL or TEST (all TRAIN if it has no splits)."""

    images: Tensor | Encoded
    labels: Ints
    splits: Ints
    names: tuple[str, ...] | None = None
    """The class that each label stands for. Without names, labels are indices into the model's classes."""
    numbered: bool = True
    """Whether the labels are the data set's own numbers, rather than our numbering of its names."""
    ordered: bool = True
    """Whether the order of the rows means something, as that of a folder's files does not."""
    row_name: Callable[[int], str] | None = None
    """Where a given row came from. Without it, rows are numbered within their splits."""
    findings: Mapping[str, str] = field(default_factory=dict)
    """As `Data.findings`."""


def split_column(counts: Iterable[tuple[int, int]]) -> Ints:
    """Expand (split, number of rows) pairs to one split a row."""
    return np.concatenate([np.full(count, split, np.int64) for split, count in counts])


def _words(name: str) -> list[str]:
    return [match[0] for match in _WORD.finditer(re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())]


def is_generic(name: str) -> bool:
    """Tell whether a name has only words for splits and files, like `training_set` and unlike `test_tube`."""
    words = _words(name)
    return bool(words) and all(word in SPLITS or _FILLER.fullmatch(word) for word in words)


def split_in(name: str) -> int | None:
    """Return the split that a word of `name` stands for, as in `x_test` or `train-00000-of-00001.parquet`."""
    return next((SPLITS[word] for word in reversed(_words(name)) if word in SPLITS), None)


def stamp_files(paths: Iterable[str | Path]) -> str:
    """Return a digest that changes when any of the files is written, replaced or renamed."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(b"\0")
        with suppress(OSError, ValueError):  # Decoding names the missing files, all at once.
            status = os.stat(path)  # noqa: PTH116  (twice as fast as pathlib)
            digest.update(f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode())
    return digest.hexdigest()[:32]


def listed(names: Sequence[object], limit: int = 5) -> str:
    """Write the first few of `names` for a message."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(str, names[:limit])) + more


@contextmanager
def reading(path: Path, kind: str, failure: type[KeyfoldError] = DataError) -> Iterator[None]:
    """Turn whatever a parser raises on a bad file into a `failure` that names the file and its expected `kind`."""
    try:
        yield
    except KeyfoldError:
        raise
    except Exception as error:  # Archives, pickles and Parquet each fail in many ways.
        reason = getattr(error, "strerror", None) or first_line(error) or "it is damaged"
        with suppress(OSError), path.open("rb") as file:
            start = file.read(256).lstrip()
            if start.startswith(b"<"):
                reason = "it is a web page, perhaps from a failed download"
            elif start.startswith(b"version https://git-lfs"):
                reason = "it is a Git LFS pointer; run `git lfs pull`"
        raise failure(f"cannot read {path} as {kind}: {reason}") from None
