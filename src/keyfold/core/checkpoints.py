"""Private files from which interrupted work goes on."""

from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from keyfold.core.files import write_atomic

Tensors = dict[str, Tensor]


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


@dataclass(frozen=True)
class Checkpoints:
    """Named dicts of tensors in `folder`, which must belong to one piece of work. With no folder, none is kept."""

    folder: Path | None = None

    def read(self, name: str) -> Tensors | None:
        """Return what was last written under `name`, if it is there and whole."""
        if self.folder is None:
            return None
        try:
            return safetensors.torch.load((self.folder / f"{name}.safetensors").read_bytes())
        except (FileNotFoundError, SafetensorError):
            return None

    def write(self, name: str, tensors: Tensors) -> None:
        """Replace what is kept under `name`, atomically."""
        if self.folder is not None:
            write_atomic(self.folder / f"{name}.safetensors", packed(tensors), private=True)
