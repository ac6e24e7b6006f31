"""Decoded images on disk, reused while their files are unchanged."""

import hashlib
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import PIL
from filelock import FileLock
from numpy.typing import NDArray

from keyfold.data.preprocessing import Preprocessing
from keyfold.data.source import Encoded
from keyfold.data.storage import Chunk, check_room, write
from keyfold.support.cache import cache_entries, mark_used, trim_cache
from keyfold.support.files import LOCK, cache_folder, partial_beside, remove_partials, write_atomic

_VERSION = 2  # Raise it when decoding or inference changes.


def _key(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]


class Cache:
    """One source's folder in the cache: its inferred preprocessing, and a file of pixels for each preprocessing."""

    def __init__(self, files: Encoded) -> None:
        self.folder = cache_folder("images") / _key(files.origin or "")
        self._lock = FileLock(self.folder / LOCK, mode=0o600)
        self.count = files.count
        self.stamp = _key(f"{_VERSION} {PIL.__version__} {files.count} {files.stamp}")

    def _path(self, preprocessing: Preprocessing) -> Path:
        return self.folder / f"{self.stamp}-{_key(preprocessing.model_dump_json())}.pixels"

    def _size(self, preprocessing: Preprocessing) -> int:
        return self.count * (math.prod(preprocessing.shape) + 16)

    def inferred(self) -> Preprocessing | None:
        """Return what `remember` was given for these files, if anything."""
        with suppress(OSError, ValueError):
            return Preprocessing.model_validate_json((self.folder / f"{self.stamp}.json").read_bytes())
        return None

    def remember(self, inferred: Preprocessing) -> None:
        """Record the preprocessing that suits these files, if their pixels are cached."""
        if self.folder.exists():
            name = f"{self.stamp}.json"
            with self._lock:
                write_atomic(self.folder / name, inferred.model_dump_json().encode(), private=True)
                mark_used(self.folder, [name])

    def load(self, preprocessing: Preprocessing) -> NDArray[np.uint8] | None:
        """Map, read-only, what `store` wrote: the pixels of all images, then two hashes of each."""
        with suppress(OSError, ValueError):
            content = np.memmap(self._path(preprocessing), np.uint8, "r")
            if len(content) == self._size(preprocessing):
                return np.asarray(content)
        return None

    def discard(self, preprocessing: Preprocessing) -> None:
        """Delete one file of pixels."""
        for entry in cache_entries():
            if entry.path == self.folder and self._path(preprocessing).name in entry.files:
                entry.remove()

    def store(self, preprocessing: Preprocessing, chunks: Iterable[Chunk]) -> NDArray[np.uint8]:
        """Write `chunks` atomically and map them. Pixels of older versions of the files are removed."""
        path = self._path(preprocessing)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        with self._lock:
            if (content := self.load(preprocessing)) is None:
                self._make_room(self._size(preprocessing))
                partial = partial_beside(path)
                try:
                    with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                        for chunk in chunks:
                            write(file.fileno(), chunk, self.folder)
                        os.fsync(file.fileno())
                    partial.replace(path)
                finally:
                    partial.unlink(missing_ok=True)
                content = np.asarray(np.memmap(path, np.uint8, "r"))
            mark_used(self.folder, [path.name])
            trim_cache(self.folder)
            return content

    def _make_room(self, size: int) -> None:
        remove_partials(self.folder)
        for entry in cache_entries():
            if entry.path == self.folder and not any(name.startswith(self.stamp) for name in entry.files):
                entry.remove()
        trim_cache(self.folder, size)
        # The splits are a second copy, so that writing to one cannot spoil the cache.
        check_room(self.folder, 2 * size)
