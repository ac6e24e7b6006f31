"""Decoded images on disk, reused while their files are unchanged."""

import hashlib
import math
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import PIL
from filelock import FileLock
from numpy.typing import NDArray

from keyfold.core.files import cache_folder, write_atomic
from keyfold.data.preprocessing import Preprocessing
from keyfold.data.source import Encoded
from keyfold.data.storage import Chunk, check_room, write

_VERSION = 1  # Raise it when decoding or inference changes.


def _key(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]


class Cache:
    """One source's folder in the cache: its inferred preprocessing, and a file of pixels for each preprocessing."""

    def __init__(self, files: Encoded) -> None:
        self.folder = cache_folder("images") / _key(files.origin or "")
        self.count = files.count
        self.stamp = _key(f"{_VERSION} {PIL.__version__} {files.count} {files.stamp}")

    def _path(self, preprocessing: Preprocessing) -> Path:
        return self.folder / f"{self.stamp}-{_key(preprocessing.model_dump_json())}.pixels"

    def _size(self, preprocessing: Preprocessing) -> int:
        return self.count * (math.prod(preprocessing.shape) + 8)

    def inferred(self) -> Preprocessing | None:
        """Return what `remember` was given for these files, if anything."""
        with suppress(OSError, ValueError):
            return Preprocessing.model_validate_json((self.folder / f"{self.stamp}.json").read_bytes())
        return None

    def remember(self, inferred: Preprocessing) -> None:
        """Record the preprocessing that suits these files, if their pixels are cached."""
        if self.folder.exists():
            write_atomic(self.folder / f"{self.stamp}.json", inferred.model_dump_json().encode(), private=True)

    def load(self, preprocessing: Preprocessing) -> NDArray[np.uint8] | None:
        """Map, read-only, what `store` wrote: the pixels of all images, then their hashes."""
        with suppress(OSError, ValueError):
            content = np.memmap(self._path(preprocessing), np.uint8, "r")
            if len(content) == self._size(preprocessing):
                return np.asarray(content)
        return None

    def discard(self, preprocessing: Preprocessing) -> None:
        """Delete one file of pixels."""
        with suppress(OSError):
            self._path(preprocessing).unlink()

    def store(self, preprocessing: Preprocessing, chunks: Iterable[Chunk]) -> NDArray[np.uint8]:
        """Write `chunks` whole or not at all, in place of what older versions of the files left, and map them."""
        with FileLock(self.folder.with_suffix(".lock"), mode=0o600):
            if (content := self.load(preprocessing)) is not None:
                return content
            self.folder.mkdir(mode=0o700, exist_ok=True)
            for entry in self.folder.iterdir():
                if entry.suffix == ".partial" or (entry.suffix and not entry.name.startswith(self.stamp)):
                    with suppress(OSError):
                        entry.unlink()
            # The splits are a second copy, so that writing to one cannot spoil the cache.
            check_room(self.folder, 2 * self._size(preprocessing))
            descriptor, partial = tempfile.mkstemp(".partial", dir=self.folder)
            try:
                try:
                    for chunk in chunks:
                        write(descriptor, chunk, self.folder)
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
                Path(partial).replace(self._path(preprocessing))
            finally:
                Path(partial).unlink(missing_ok=True)
            return np.asarray(np.memmap(self._path(preprocessing), np.uint8, "r"))
