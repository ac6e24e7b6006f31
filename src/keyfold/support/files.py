"""Atomic writes, after which a file is whole or absent; safe CSV cells; and the folders of the cache."""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from keyfold.support.errors import OutputError

PathLike = str | os.PathLike[str]

LOCK = ".keyfold.lock"
_PARTIAL = ".keyfold-partial-"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_UNSUPPORTED = (errno.EPERM, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Turn a failure to write to `path` into an `OutputError` that names it."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write to {path}: {error.strerror}") from None


def write_new(path: Path, content: bytes, *, private: bool) -> None:
    """Write a file that does not exist yet, and flush it to the disk."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if private else 0o666)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_atomic(path: Path, content: bytes, *, private: bool = False, replace: bool = True) -> None:
    """Write `content` durably, so that `path` never holds a part of it.

    `private` gives mode 0600 from the first byte. With `replace=False` an existing file raises `OutputError`.
    """
    partial = partial_beside(path)
    try:
        make_folder(path.parent, private=private)
        try:
            write_new(partial, content, private=private)
            (os.replace if replace else _link_new)(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        sync_folder(path.parent)
    except OSError as error:
        if isinstance(error, FileExistsError) and os.path.lexists(path):
            raise OutputError(f"{path} exists already and is never overwritten") from None
        raise OutputError(f"cannot write {path}: {error.strerror}") from None


def partial_beside(path: Path) -> Path:
    """Return a random name under which `path` can be written until it is whole."""
    # Keep the suffix, so that a .gitignore rule for `*.key` also covers a half-written key.
    return path.parent / f"{_PARTIAL}{secrets.token_hex(8)}{path.suffix[:16]}"


def is_partial(path: Path) -> bool:
    """Tell whether `path` has a name from `partial_beside`."""
    return bool(re.fullmatch(rf"{re.escape(_PARTIAL)}[0-9a-f]{{16}}(\.[^.]*)?", path.name))


def remove_partials(folder: Path) -> None:
    """Remove what killed runs left half written in a folder whose lock the caller holds."""
    for leftover in filter(is_partial, folder.iterdir()):
        with suppress(OSError):
            remove(leftover)


def is_plain_file(path: Path) -> bool:
    """Tell whether `path` is a file and not a link. keyfold writes no links."""
    return path.is_file() and not path.is_symlink()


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


def make_folder(folder: Path, *, private: bool) -> None:
    """Create `folder` and its missing parents, in a way that outlasts a power cut."""
    for missing in reversed([place for place in (folder, *folder.parents) if not place.is_dir()]):
        missing.mkdir(mode=0o700 if private and missing == folder else 0o777, exist_ok=True)
        sync_folder(missing.parent)


def sync_folder(folder: Path) -> None:
    """Flush the names in `folder` to the disk."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        finally:
            os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a file, or a folder with all that it holds."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def as_text(cell: object) -> object:
    """Keep a spreadsheet from running a file or class name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def cache_home() -> Path:
    """Return `$KEYFOLD_CACHE`, or else `~/.cache/keyfold`."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("KEYFOLD_CACHE") or home / "keyfold")


def cache_folder(name: str) -> Path:
    """Return a private folder in the cache, for results that can be made again."""
    folder = cache_home() / name
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(f"cannot make the cache {folder}: {error.strerror}; set KEYFOLD_CACHE") from None
    return folder
