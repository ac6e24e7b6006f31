"""A 256-bit secret, and the masks that are expanded from it."""

import hashlib
import hmac
import re
import secrets
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from keyfold.support.errors import SecretError
from keyfold.support.files import PathLike, write_atomic

_BYTES = 32
_VERSION = 1
_LINE = re.compile(r"keyfold-key-v(\d{1,6}):(.*)", re.DOTALL)
_DIGITS = re.compile(r"[0-9a-f]{64}(:[0-9a-f]{8})?", re.IGNORECASE)
_LARGEST_FILE = 1024


class Key:
    """The secret of a keyed model. It never shows itself in a `repr`, a log or an error.

    Sub-keys are HMAC-SHA-256 of a label; masks are read from SHAKE-256 of a sub-key.
    """

    __slots__ = ("_secret",)

    def __init__(self, secret: bytes) -> None:
        if not isinstance(secret, bytes) or len(secret) != _BYTES:
            raise SecretError(f"a key is {_BYTES} bytes: use Key.generate() or Key.load(path)")
        self._secret = secret

    @classmethod
    def generate(cls) -> "Key":
        """Return a new key from the operating system's randomness."""
        return cls(secrets.token_bytes(_BYTES))

    @classmethod
    def load(cls, path: PathLike) -> "Key":
        """Read a key that `save` wrote."""
        if _LINE.search(str(path)) or _DIGITS.fullmatch(str(path).strip()):
            raise SecretError("give the path of the key's file, not the key itself")
        try:
            with Path(path).open("rb") as file:
                content = file.read(_LARGEST_FILE)
        except OSError as error:
            raise SecretError(f"cannot read the key {path}: {error.strerror}") from None
        line = _LINE.fullmatch(content.decode("utf-8-sig", "replace").strip())
        if line is None:
            raise SecretError(f"{path} is not a keyfold key file")
        if int(line[1]) != _VERSION:
            raise SecretError(f"the key {path} has format {line[1]}: upgrade keyfold to read it")
        digits = re.fullmatch(r"([0-9a-f]{64}):([0-9a-f]{8})", line[2].lower())
        if digits is None or not (key := cls(bytes.fromhex(digits[1]))).check.startswith(digits[2]):
            raise SecretError(f"the key {path} is damaged: restore it from a copy")
        return key

    def save(self, path: PathLike) -> None:
        """Write the key to a new file of mode 0600. An existing file is never overwritten."""
        line = f"keyfold-key-v{_VERSION}:{self._secret.hex()}:{self.check[:8]}\n"
        write_atomic(Path(path), line.encode(), private=True, replace=False)

    def __repr__(self) -> str:
        return "Key(<secret>)"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and hmac.compare_digest(self._secret, other._secret)

    def __hash__(self) -> int:
        return hash(self.check)

    def derive(self, *labels: str | int) -> "Key":
        """Return the sub-key at the path `labels`. It reveals nothing of this key or of any other sub-key."""
        secret = self._secret
        for label in labels:
            secret = hmac.digest(secret, f"keyfold/v1/{label}".encode(), "sha256")
        return Key(secret)

    @property
    def check(self) -> str:
        """A public value that tells this key from any other, and reveals nothing of it."""
        return self.derive("check")._secret[:16].hex()

    def uniform(self, *shape: int) -> Tensor:
        """Return this key's float64 numbers in (0, 1). Take a sub-key for each use, as every call starts afresh."""
        stream = hashlib.shake_256(self.derive("stream")._secret).digest(8 * int(np.prod(shape)))
        return torch.from_numpy(((np.frombuffer(stream, "<u8") >> 12) + 0.5) / 2.0**52).reshape(shape)

    def normal(self, *shape: int) -> Tensor:
        """Return this key's standard normal float64 numbers."""
        numbers: Tensor = torch.special.ndtri(self.uniform(*shape))
        return numbers

    def permutation(self, count: int) -> Tensor:
        """Return this key's order of 0 to `count` − 1."""
        return self.uniform(count).argsort(stable=True)


def as_key(key: Key | PathLike) -> Key:
    """Take a key, or the path of one."""
    if isinstance(key, bytes | int):
        raise SecretError("a key must be a Key or the path of one: see Key.generate()")
    return key if isinstance(key, Key) else Key.load(key)
