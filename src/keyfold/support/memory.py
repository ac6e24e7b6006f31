"""Stops glibc from handing each pass's activations back to the system, only to fault them in again."""

import ctypes
import functools
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # The parameters of mallopt(3).
_LARGEST_KEPT = 31 << 20  # By itself, glibc keeps freed blocks of up to 32 MiB, and twice that in all.
_USUAL_MMAP_MAX = 65_536


@functools.cache
def keep_freed_memory() -> None:
    """glibc keeps freed blocks up to the largest size that it has seen freed, so free the largest that counts."""
    torch.empty(_LARGEST_KEPT, dtype=torch.uint8, device="cpu")


@contextmanager
def keeping_all_freed_memory() -> Iterator[None]:
    """Keep blocks of any size until the end of the block, as a training step frees more than glibc would keep.

    Afterwards the allocator is as `keep_freed_memory` leaves it.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_MMAP_MAX, _USUAL_MMAP_MAX)
        libc.mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT)
        libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_KEPT)
        libc.malloc_trim(0)
