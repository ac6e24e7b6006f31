"""Keeps the cache under its cap, by removing the least recently used files.

An index lists the files that keyfold put in the cache. Only those are counted, and only those are ever removed.
"""

import hashlib
import math
import os
import time
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from keyfold.support.errors import KeyfoldError, require
from keyfold.support.files import LOCK, cache_folder, cache_home, write_atomic

CAP_VARIABLE = "KEYFOLD_CACHE_GB"
DEFAULT_CAP_GB = 20


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.lstat()
        return status.st_size, status.st_mtime_ns
    return None


class CacheEntry(BaseModel):
    """Files in one folder of the cache that are used together, each with its size and time of writing."""

    folder: str
    files: dict[str, tuple[int, int]]
    used: int

    @property
    def path(self) -> Path:
        """The full path of its folder."""
        return cache_home() / self.folder

    @property
    def index_file(self) -> Path:
        """The file of the index that lists it."""
        name = hashlib.sha256(os.fsencode(f"{self.folder}/{min(self.files, default='')}")).hexdigest()[:32]
        return cache_folder(".keyfold-index") / f"{name}.json"

    def intact(self) -> dict[Path, int]:
        """Return the sizes of its files that are still as keyfold wrote them."""
        return {self.path / name: stamp[0] for name, stamp in self.files.items() if _stamp(self.path / name) == stamp}

    def remove(self) -> None:
        """Delete those files. A run that has one mapped keeps its pixels; Windows refuses, and the file stays."""
        with suppress(OSError):
            for file in self.intact():
                file.unlink()
            self.index_file.unlink()


def cache_entries() -> list[CacheEntry]:
    """Return all that keyfold keeps in the cache, least recently used first."""
    entries = []
    for file in cache_folder(".keyfold-index").glob("[!.]*.json"):
        with suppress(OSError, ValueError):
            entries.append(CacheEntry.model_validate_json(file.read_bytes()))
    return sorted(entries, key=lambda entry: entry.used)


def cache_cap() -> float:
    """Return the most bytes that the cache keeps."""
    text, gigabytes = os.environ.get(CAP_VARIABLE) or DEFAULT_CAP_GB, math.nan
    with suppress(ValueError):
        gigabytes = float(text)
    require(gigabytes >= 0, f"${CAP_VARIABLE} must be a number of gigabytes, such as {DEFAULT_CAP_GB}, not '{text}'")
    return gigabytes * 1e9


def mark_used(folder: Path, names: Iterable[str]) -> None:
    """List files of a cache `folder` as just used. The caller holds the folder's lock."""
    files = {name: stamp for name in names if (stamp := _stamp(folder / name))}
    entry = CacheEntry(folder=folder.relative_to(cache_home()).as_posix(), files=files, used=time.time_ns())
    with suppress(KeyfoldError):  # A full disk must not keep a run from what is cached.
        write_atomic(entry.index_file, entry.model_dump_json().encode(), private=True)


def trim_cache(held: Path, incoming: int = 0) -> None:
    """Remove least recently used entries until `incoming` more bytes fit. Entries that another run has locked stay.

    `held` is the folder whose lock the caller has. With nothing `incoming`, the latest entry is in use and stays.
    """
    entries = [(entry, sum(entry.intact().values())) for entry in cache_entries()]
    excess = sum(size for _, size in entries) + incoming - cache_cap()
    for entry, size in entries if incoming else entries[:-1]:
        if excess <= 0:
            return
        with suppress(OSError):  # This includes the Timeout of a lock that another run holds.
            needs_lock = size and entry.path != held
            with FileLock(entry.path / LOCK, timeout=0, mode=0o600) if needs_lock else nullcontext():
                entry.remove()
            excess -= size
