"""Files that are whole or absent, and output folders that hold one run's work."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from keyfold.core.errors import OutputError

PathLike = str | os.PathLike[str]

LOCK = ".keyfold.lock"
_PARTIAL = ".keyfold-partial-"
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep", "lost+found"}
_UNSUPPORTED = (errno.EPERM, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


def write_atomic(path: Path, content: bytes, *, private: bool = False, replace: bool = True) -> None:
    """Write `content` durably, so that `path` never holds a part of it.

    `private` gives mode 0600 from the first byte. With `replace=False` an existing file raises `OutputError`.
    """
    partial = _partial_beside(path)
    mode = 0o600 if private else 0o666
    try:
        _make_folder(path.parent, private=private)
        try:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            (os.replace if replace else _link_new)(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        _sync_folder(path.parent)
    except OSError as error:
        if isinstance(error, FileExistsError) and os.path.lexists(path):
            raise OutputError(f"{path} exists already and is never overwritten") from None
        raise OutputError(f"cannot write {path}: {error.strerror}") from None


def _partial_beside(path: Path) -> Path:
    # With its suffix, what a kill leaves of a key is still covered by a rule that ignores `*.key`.
    return path.parent / f"{_PARTIAL}{secrets.token_hex(8)}{path.suffix[:16]}"


def _link_new(partial: Path, path: Path) -> None:
    """Give `partial` the name `path`, failing if that is taken, with no gap between check and write."""
    try:
        os.link(partial, path)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        # Memory sticks and mounted cloud drives have no hard links. There, an empty file holds the name for a moment.
        path.touch(0o600, exist_ok=False)
        partial.replace(path)


def _make_folder(folder: Path, *, private: bool) -> None:
    """Create `folder` and its missing parents, in a way that outlasts a power cut."""
    for missing in reversed([place for place in (folder, *folder.parents) if not place.is_dir()]):
        missing.mkdir(mode=0o700 if private and missing == folder else 0o777, exist_ok=True)
        _sync_folder(missing.parent)


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        finally:
            os.close(descriptor)


def discard(folder: Path) -> None:
    """Remove a folder inside a claimed one, so that a kill leaves all of it under its name or none."""
    try:
        _remove(folder.rename(_partial_beside(folder)))
    except OSError as error:
        raise OutputError(f"cannot remove {folder}: {error.strerror}") from None


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def check_folder(folder: Path, ours: tuple[str, ...]) -> None:
    """Raise `OutputError` if `folder` holds anything whose name matches none of the glob patterns `ours`."""
    try:
        entries = list(folder.iterdir())
    except FileNotFoundError:
        return
    except NotADirectoryError:
        raise OutputError(f"{folder} is a file, or lies under one; the output needs a folder") from None
    except OSError as error:
        raise OutputError(f"cannot write to {folder}: {error.strerror}") from None
    known = (*ours, *_LITTER, LOCK, f"{_PARTIAL}*")
    others = sorted(entry.name for entry in entries if not any(entry.match(name) for name in known))
    if others:
        listed = ", ".join(others[:3]) + (", ..." if len(others) > 3 else "")
        raise OutputError(f"{folder} holds other work ({listed}); choose an empty or new folder")


@contextmanager
def claim_folder(folder: Path, ours: tuple[str, ...], *, private: bool = False, wait: bool = False) -> Iterator[None]:
    """Create `folder`, refuse it if it holds other work (see `check_folder`), and keep other runs out of it.

    If another run has the folder, this raises `OutputError`, or with `wait` goes on when that run ends.
    """
    check_folder(folder, ours)
    try:
        _make_folder(folder, private=private)
        if private:
            folder.chmod(0o700)
        # One lock object a path, so that a run may claim its own folder again.
        lock = FileLock(folder.resolve() / LOCK, timeout=0, mode=0o600, is_singleton=True)
        lock.acquire(timeout=-1 if wait else 0)
    except Timeout:
        raise OutputError(f"another keyfold run is writing to {folder}") from None
    except OSError as error:
        raise OutputError(f"cannot write to {folder}: {error.strerror}") from None
    try:
        check_folder(folder, ours)
        for leftover in folder.glob(f"{_PARTIAL}*"):
            _remove(leftover)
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
