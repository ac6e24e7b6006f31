"""Tensors that stay out of the heap when they are large, and the hashes of their images."""

import math
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from keyfold.imaging.pixels import digest
from keyfold.support.errors import OutputError
from keyfold.support.files import cache_folder
from keyfold.support.images import to_uint8

HEAP_BYTES = 256 * 2**20
"""Anything larger is memory-mapped."""

CHUNK_BYTES = 4 * 2**20  # How much is read, converted or written at a time.

Ints = NDArray[np.int64]
Chunk = bytes | NDArray[Any]


def check_room(folder: Path, size: int) -> None:
    """Raise `OutputError` unless the disk of `folder` has `size` bytes free."""
    free = shutil.disk_usage(folder).free
    if size > free:
        raise OutputError(
            f"the images need {size / 1e9:,.1f} GB in {folder}, which has {free / 1e9:,.1f} GB free: "
            "choose a smaller size, or set KEYFOLD_CACHE to a folder on another disk"
        )


def collect(chunks: Iterable[Chunk], expected: int = 0) -> NDArray[np.uint8]:
    """Join contiguous chunks into one writable array of bytes; `expected` is their total size, if known.

    Past `HEAP_BYTES` the array maps a nameless file in the cache folder, which is deleted with the array.
    """
    chunks = iter(chunks)
    heap = bytearray()
    for chunk in chunks:
        heap.extend(memoryview(chunk))  # type: ignore[arg-type]
        if max(len(heap), expected) > HEAP_BYTES:
            break
    else:
        return np.frombuffer(heap, np.uint8)
    folder = cache_folder("scratch")
    check_room(folder, expected)
    # Plain writes report a full disk; a write through the map would end the process.
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        write(file.fileno(), heap, folder)
        del heap
        for chunk in chunks:
            write(file.fileno(), chunk, folder)
        return np.asarray(np.memmap(file, np.uint8, "r+"))


def write(descriptor: int, chunk: Any, folder: Path) -> None:
    """Append a contiguous chunk to an open file in the cache `folder`, or raise `OutputError`."""
    try:
        with open(descriptor, "wb", closefd=False) as file:
            file.write(chunk)
    except OSError as error:
        raise OutputError(f"cannot write to the cache {folder}: {error.strerror}; set KEYFOLD_CACHE") from None


def wrap(array: NDArray[Any]) -> Tensor:
    """Return a tensor over the memory of `array`, even if that is read-only."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(array)


def batches(images: Tensor) -> Iterator[Tensor]:
    """Yield consecutive rows without copying them, a few megabytes at a time."""
    step = _rows_per_chunk(images)
    return (images[start : start + step] for start in range(0, len(images), step))


def _row_bytes(images: Tensor) -> int:
    return math.prod(images.shape[1:]) * images.element_size()


def _rows_per_chunk(images: Tensor) -> int:
    return max(1, CHUNK_BYTES // max(1, _row_bytes(images)))


def join(parts: Iterable[Tensor], shape: tuple[int, ...], dtype: torch.dtype, count: int = 0) -> Tensor:
    """Concatenate batches of images of one `shape` and `dtype` on the CPU; `count` is their total, if known."""
    flat = (batch.detach().cpu().contiguous().view(-1) for part in parts for batch in batches(part))
    chunks = (batch.view(torch.uint8).numpy() for batch in flat)
    content = collect(chunks, count * math.prod(shape) * dtype.itemsize)
    if not len(content):
        return torch.empty((0, *shape), dtype=dtype)
    return torch.from_numpy(content).view(dtype).view(-1, *shape)


def take(images: Tensor, rows: Tensor) -> Tensor:
    """Return a copy of `images[rows]` for N indices, memory-mapped if it is large."""
    if images.device.type != "cpu" or len(rows) * _row_bytes(images) <= HEAP_BYTES:
        return images.index_select(0, rows.to(images.device))
    parts = (images.index_select(0, some) for some in rows.cpu().split(_rows_per_chunk(images)))
    return join(parts, images.shape[1:], images.dtype, len(rows))


def hash_images(images: Tensor) -> Ints:
    """Return one int64 an image. Floats are rounded to 8 bits first, so `x` and `x / 255` agree."""
    size = math.prod(images.shape[1:])
    digests = bytearray()
    for batch in batches(images):
        flat = to_uint8(batch.detach()).cpu().contiguous().view(-1).numpy().data
        digests += b"".join([digest(flat[start : start + size]) for start in range(0, len(flat), size)])
    return np.frombuffer(digests, "<i8")
