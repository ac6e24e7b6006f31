"""Private files from which interrupted work resumes."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import safetensors.torch
import torch
from torch import Tensor

from keyfold.support.errors import OutputError
from keyfold.support.files import is_partial, is_plain_file, partial_beside, remove, write_atomic, writing

Tensors = dict[str, Tensor]

_DIGEST_BYTES = 32
_SUFFIX = ".checkpoint"
_DIGEST_NAME = re.compile("[0-9a-f]{32}")


def packed(tensors: Tensors) -> bytes:
    """Return `tensors` as a safetensors file, whatever their devices, layouts and shared memory."""
    copies = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    return safetensors.torch.save(copies)


def nested(**sections: Tensors) -> Tensors:
    """Join several dicts of tensors into one, which `section` takes apart."""
    return {f"{title}/{name}": tensor for title, tensors in sections.items() for name, tensor in tensors.items()}


def section(tensors: Tensors, title: str) -> Tensors:
    """Return the dict that `nested` stored under `title`."""
    return {name.partition("/")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{title}/")}


def _verified(stored: bytes) -> bytes | None:
    """Return a checkpoint's content if it matches the digest before it, which shows that keyfold wrote it."""
    content = stored[_DIGEST_BYTES:]
    return content if stored[:_DIGEST_BYTES] == hashlib.sha256(content).digest() else None


def laid_out_as_checkpoints(folder: Path) -> bool:
    """Tell whether `folder` holds only checkpoints, in folders that are named by the digest of their work."""
    return all(
        is_partial(path)
        or (_DIGEST_NAME.fullmatch(path.name) if path.is_dir() else path.suffix == _SUFFIX and path.parent != folder)
        for path in folder.rglob("*")
    )


def discard_checkpoints(folder: Path) -> None:
    """Remove the checkpoints below `folder`, and the folder too unless it holds a file that keyfold did not write."""
    files = [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
    with writing(folder):
        ours = [path for path in files if is_plain_file(path) and (is_partial(path) or _verified(path.read_bytes()))]
        if len(ours) < len(files):
            for path in ours:
                path.unlink()
        elif folder.exists():
            # Rename first, so that a kill cannot leave a half-deleted folder under the old name.
            remove(folder.rename(partial_beside(folder)))


@dataclass(frozen=True)
class Checkpoints:
    """Named dicts of tensors in `folder`, which must belong to one piece of work. With no folder, none is kept."""

    folder: Path | None = None

    def read(self, name: str) -> Tensors | None:
        """Return what was last written under `name`, if it is there and whole."""
        content = _verified(self.fetch(name) or b"")
        return None if content is None else safetensors.torch.load(content)

    def write(self, name: str, tensors: Tensors) -> None:
        """Replace what is kept under `name`, atomically."""
        if self.kept:
            content = packed(tensors)
            self.store(name, hashlib.sha256(content).digest() + content)

    @property
    def kept(self) -> bool:
        """Whether what is written can be read again."""
        return self.folder is not None

    def fetch(self, name: str) -> bytes | None:
        """Return the bytes under `name`, if any. On a cluster's worker, this and `store` go to the driver."""
        try:
            return self._path(name).read_bytes() if self.kept else None
        except FileNotFoundError:
            return None
        except OSError as error:
            raise OutputError(f"cannot read the checkpoint {error.filename}: {error.strerror}") from None

    def store(self, name: str, content: bytes) -> None:
        """Replace the bytes under `name`."""
        write_atomic(self._path(name), content, private=True)

    def _path(self, name: str) -> Path:
        assert self.folder is not None
        # Quoting keeps any name, even one that a worker sent, inside the folder.
        return self.folder / f"{quote(name, safe=' ,')}{_SUFFIX}"
