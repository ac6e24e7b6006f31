"""Output folders, in which keyfold replaces or removes only the files that it can show that it wrote."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import ClassVar

from filelock import FileLock, Timeout
from pydantic import BaseModel

from keyfold.support.errors import OutputError
from keyfold.support.files import (
    LOCK,
    PathLike,
    is_partial,
    is_plain_file,
    make_folder,
    partial_beside,
    remove,
    remove_partials,
    sync_folder,
    write_atomic,
    write_new,
    writing,
)

RECORD = ".keyfold-files.json"
_HARMLESS = {".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep", "lost+found"}


class _Record(BaseModel):
    """The SHA-256 of each file that keyfold wrote. While a file is being replaced it has two."""

    kind: str
    sha256: dict[str, list[str]]


def file_digest(path: Path) -> str | None:
    """Return the SHA-256 of a plain file, or `None` for anything else."""
    if not is_plain_file(path):
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class OutputFolder:
    """A folder for one `kind` of result, with a record of the files that keyfold wrote there.

    Any other file is the user's, and so is one that was edited since. A folder that holds such a file is refused.
    """

    kind: ClassVar[str]

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)

    def recognised(self) -> Iterable[str]:
        """In a folder with no record, name the files whose content shows that keyfold wrote them."""
        return ()

    def owns_subfolder(self, folder: Path) -> bool:
        """Tell whether `folder` holds keyfold's unfinished or private work."""
        return False

    def _record(self) -> _Record | None:
        if is_plain_file(self.path / RECORD):
            with suppress(ValueError):
                return _Record.model_validate_json((self.path / RECORD).read_bytes())
        return None

    def survey(self) -> tuple[dict[str, str], list[str]]:
        """Return the digests of keyfold's files by name, and the names of the user's."""
        try:
            entries = sorted(self.path.iterdir())
        except FileNotFoundError:
            return {}, []
        if record := self._record():
            digests = {entry.name: file_digest(entry) for entry in entries if entry.name in record.sha256}
            ours = {name: found for name, found in digests.items() if found and found in record.sha256[name]}
            ours = ours if record.kind == self.kind else {}
        else:
            ours = {name: found for name in self.recognised() if (found := file_digest(self.path / name))}
        known = {*ours, *_HARMLESS, LOCK, *([RECORD] if record else [])}
        others = [entry for entry in entries if entry.name not in known and not is_partial(entry)]
        return ours, [
            entry.name for entry in others if entry.is_symlink() or not (entry.is_dir() and self.owns_subfolder(entry))
        ]

    def check(self) -> dict[str, str]:
        """Raise `OutputError` if the folder holds a user's file. Return the digests of keyfold's."""
        with writing(self.path):
            try:
                ours, others = self.survey()
            except NotADirectoryError:
                raise OutputError(f"{self.path} is a file, or lies under one; the output needs a folder") from None
        if others:
            listed = ", ".join(others[:3]) + (", ..." if len(others) > 3 else "")
            raise OutputError(
                f"{self.path} holds other work ({listed}), which this command did not write or which was changed "
                "since; choose an empty or new folder"
            )
        return ours

    @contextmanager
    def locked(self, *, private: bool = False, wait: bool = False) -> Iterator[None]:
        """Create the folder and keep other runs out. If one has it, raise `OutputError`, or `wait` for it."""
        with writing(self.path):
            make_folder(self.path, private=private)
            if private:
                self.path.chmod(0o700)
            # One lock object a path, so that a run may claim its own folder again.
            lock = FileLock(self.path.resolve() / LOCK, timeout=0, mode=0o600, is_singleton=True)
            try:
                lock.acquire(timeout=-1 if wait else 0)
            except Timeout:
                raise OutputError(f"another keyfold run is writing to {self.path}") from None
        try:
            remove_partials(self.path)
            yield
        finally:
            lock.release()

    @contextmanager
    def claim(self, *, private: bool = False) -> Iterator[None]:
        """Check the folder, then hold it as `locked` does."""
        self.check()
        with self.locked(private=private):
            yield

    def replace(self, files: Iterable[tuple[str, bytes]], *, private: bool = False) -> None:
        """Put `files` (names and contents) in place of keyfold's earlier ones, in a folder that the caller holds.

        All are written in full before any is moved into place, in order. So an error leaves the earlier files,
        and a kill never leaves two runs' files under the new names.
        """
        staging = partial_beside(self.path / "files")
        try:
            with writing(self.path):
                for part in (staging, staging / "new", staging / "old"):
                    part.mkdir(mode=0o700)
            new = {}
            for name, content in files:
                with writing(self.path / name):
                    write_new(staging / "new" / name, content, private=private)
                new[name] = hashlib.sha256(content).hexdigest()
            old = self.check()
            self._write_record(old, new, private=private)
            with writing(self.path):
                self._move_in(staging, [name for name in new if new[name] != old.get(name)], old)
                for stale in old.keys() - new.keys():
                    (self.path / stale).unlink()
        finally:
            with suppress(OSError):
                remove(staging)
        with suppress(OutputError):  # If this fails, the record that lists both runs is still valid.
            self._write_record(new, private=private)

    def _write_record(self, *runs: dict[str, str], private: bool) -> None:
        digests = {name: [run[name] for run in runs if name in run] for one in runs for name in one}
        content = _Record(kind=self.kind, sha256=digests).model_dump_json().encode()
        write_atomic(self.path / RECORD, content, private=private)

    def _move_in(self, staging: Path, names: list[str], old: dict[str, str]) -> None:
        replaced = [name for name in reversed(names) if name in old]
        # One file is replaced in a single step. Several are moved aside first, and moved back after an error.
        several = len(replaced) > 1
        moves = [(self.path / name, staging / "old" / name) for name in replaced if several]
        with ExitStack() as undo:
            for source, target in moves + [(staging / "new" / name, self.path / name) for name in names]:
                if several:
                    undo.callback(_move_back, source, target)
                source.replace(target)
            undo.pop_all()
        sync_folder(self.path)


def _move_back(source: Path, target: Path) -> None:
    if not os.path.lexists(source):
        target.replace(source)
