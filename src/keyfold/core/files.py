"""Files that are whole or absent, and output folders that hold one run's work."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from keyfold.core.errors import OutputError

PathLike = str | os.PathLike[str]

LOCK = ".keyfold.lock"
_PARTIAL = ".keyfold-partial-"
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep"}


def write_atomic(path: Path, content: bytes, *, private: bool = False, replace: bool = True) -> None:
    """Write `content` durably, so that `path` never holds a part of it.

    `private` gives mode 0600 from the first byte. With `replace=False` an existing file raises `OutputError`.
    """
    partial = path.with_name(f"{_PARTIAL}{secrets.token_hex(8)}")
    mode = 0o600 if private else 0o666
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            # A hard link fails if the name is taken, with no gap between check and write.
            (os.replace if replace else os.link)(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        _sync_folder(path.parent)
    except OSError as error:
        if isinstance(error, FileExistsError) and os.path.lexists(path):
            raise OutputError(f"{path} exists already and is never overwritten") from None
        raise OutputError(f"cannot write {path}: {error.strerror}") from None


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def check_folder(folder: Path, ours: tuple[str, ...]) -> None:
    """Raise `OutputError` if `folder` holds anything whose name matches none of the glob patterns `ours`."""
    if folder.exists() and not folder.is_dir():
        raise OutputError(f"{folder} is a file; the output needs a folder")
    known = (*ours, *_LITTER, LOCK, f"{_PARTIAL}*")
    others = sorted(entry.name for entry in folder.glob("*") if not any(entry.match(name) for name in known))
    if others:
        listed = ", ".join(others[:3]) + (", ..." if len(others) > 3 else "")
        raise OutputError(f"{folder} holds other work ({listed}); choose an empty or new folder")


@contextmanager
def claim_folder(folder: Path, ours: tuple[str, ...], *, private: bool = False) -> Iterator[None]:
    """Create `folder`, refuse it if it holds other work (see `check_folder`), and keep other runs out of it."""
    check_folder(folder, ours)
    try:
        folder.mkdir(mode=0o700 if private else 0o777, parents=True, exist_ok=True)
        if private:
            folder.chmod(0o700)
        # One lock object a path, so that a run may claim its own folder again.
        lock = FileLock(folder.resolve() / LOCK, timeout=0, mode=0o600, is_singleton=True)
        lock.acquire()
    except Timeout:
        raise OutputError(f"another keyfold run is writing to {folder}") from None
    except OSError as error:
        raise OutputError(f"cannot write to {folder}: {error.strerror}") from None
    try:
        check_folder(folder, ours)
        for leftover in folder.glob(f"{_PARTIAL}*"):
            leftover.unlink()
        yield
    finally:
        lock.release()


def cache_folder(name: str) -> Path:
    """Return a private folder for results that can be made again: under `$KEYFOLD_CACHE`, or `~/.cache/keyfold`."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("KEYFOLD_CACHE") or home / "keyfold") / name
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(f"cannot make the cache {folder}: {error.strerror}; set KEYFOLD_CACHE") from None
    return folder
