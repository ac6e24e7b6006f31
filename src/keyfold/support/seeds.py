"""Derives a seed for each piece of work, and seeds the global generators for a block."""

import hashlib
import random
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch

_inside_fork_rng: ContextVar[bool] = ContextVar("inside_fork_rng", default=False)


def fresh_seed() -> int:
    """Return an unpredictable seed."""
    return secrets.randbits(63)


def derive_seed(seed: int, *labels: object) -> int:
    """Return the seed of the piece of work that `labels` name, whichever worker runs it."""
    return int.from_bytes(hashlib.sha256(repr((seed, *labels)).encode()).digest()[:8]) >> 1


def generator_for(seed: int, device: torch.device | str = "cpu") -> torch.Generator:
    """Return a new generator on `device`."""
    return torch.Generator(device).manual_seed(seed)


def _has_own_generator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def seed_globals(seed: int, device: torch.device) -> None:
    """Seed the generators that models draw from. Call it only inside `fork_rng`."""
    torch.default_generator.manual_seed(seed)
    if _has_own_generator(device):
        torch.get_device_module(device).set_rng_state(generator_for(seed, device).get_state(), device)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def fork_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python for the block, and put them back after it."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    devices, kind = ([device], device.type) if _has_own_generator(device) else ([], "cpu")
    token = _inside_fork_rng.set(True)
    try:
        with torch.random.fork_rng(devices, device_type=kind):
            seed_globals(seed, device)
            yield
    finally:
        _inside_fork_rng.reset(token)
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def query_generator(device: torch.device) -> torch.Generator:
    """Return a defence's randomness for one query: repeatable inside `fork_rng`, and otherwise unpredictable."""
    return generator_for(int(torch.randint(2**62, ())) if _inside_fork_rng.get() else fresh_seed(), device)
