"""CIFAR-10 and CIFAR-100 as their authors publish them: the Python or the binary version, packed or unpacked."""

import io
import pickle
import pickletools
import re
import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from keyfold.data.source import TEST, TRAIN, Source, reading, split_column
from keyfold.support.errors import DataError

MAX_MEMBER_BYTES = 200_000_000  # CIFAR-100's training file has 155 MB.

_BATCH = re.compile(r"(data_batch_[1-5]|test_batch|train|test)(\.bin)?")
_NAME_LISTS = ("batches.meta", "meta", "batches.meta.txt", "fine_label_names.txt")
_PIXELS = 3 * 32 * 32
_KIND = "a CIFAR download"


def is_batch(name: str) -> bool:
    """Tell whether a file's name is that of a CIFAR batch."""
    return bool(_BATCH.fullmatch(name))


def _is_member(name: str) -> bool:
    return is_batch(name) or name in _NAME_LISTS


class _Pickled:
    """Replaces NumPy's array and dtype, so that a pickle cannot run NumPy code."""

    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return lambda *_: _Pickled()
        raise ValueError(f"its pickle asks for {module}.{name}, which CIFAR's files do not")


def _unpickle(content: bytes) -> Any:
    # Even without imports a pickle can exhaust the stack or memory, by nesting tuples or by a huge memo index.
    # The scan also checks every stated length against the content.
    counts: Counter[str] = Counter()
    for opcode, argument, _ in pickletools.genops(content):
        counts[re.sub(r"LONG_|BIN|\d", "", opcode.name)] += 1
        if opcode.name.endswith("PUT") and int(argument or 0) > len(content):
            raise ValueError("its pickle is damaged")
    if counts["TUPLE"] + counts["FROZENSET"] > 12 or counts["GET"] + counts["DUP"] > 32 or counts["EXT"]:
        raise ValueError("its pickle is not laid out as CIFAR's are")
    return _Unpickler(io.BytesIO(content), encoding="bytes").load()


def _field(record: Any, *keys: str) -> Any:
    for key in (*keys, *(key.encode() for key in keys)):
        if isinstance(record, dict) and key in record:
            return record[key]
    raise ValueError(f"it has no {keys[0]!r}")


def _batch(name: str, content: bytes) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    """Return the N×3072 pixels and N labels of one file."""
    if name.endswith(".bin"):
        start = 1 if "batch" in name else 2  # CIFAR-100 has a coarse label before the fine one.
        if not content or len(content) % (start + _PIXELS):
            raise ValueError(f"{name} is not a whole number of images")
        rows = np.frombuffer(content, np.uint8).reshape(-1, start + _PIXELS)
        return rows[:, start:], rows[:, start - 1]
    record = _unpickle(content)
    labels = _field(record, "labels", "fine_labels")
    _, shape, _, fortran, raw = _field(record, "data").state
    if not all(type(label) is int for label in labels):
        raise ValueError(f"the labels of {name} are not integers")
    if shape != (len(labels), _PIXELS) or not isinstance(raw, bytes) or len(raw) != len(labels) * _PIXELS:
        raise ValueError(f"{name} does not hold one 32×32 colour image for each label")
    return np.frombuffer(raw, np.uint8).reshape(shape, order="F" if fortran else "C"), np.array(labels, np.int64)


def _names(name: str, content: bytes) -> tuple[str, ...]:
    names = content.split() if name.endswith(".txt") else _field(_unpickle(content), "label_names", "fine_label_names")
    return tuple(name if isinstance(name, str) else name.decode() for name in names)


def _check_size(name: str, size: int) -> None:
    if size > MAX_MEMBER_BYTES:
        raise ValueError(f"{name} has {size:,} bytes, over the limit of {MAX_MEMBER_BYTES:,}")


def _members(path: Path) -> Iterator[tuple[Path, str, bytes]]:
    """Yield the file to name in errors, the name and the content of each member. Nothing is extracted to disk."""
    if path.is_dir():
        for file in sorted(path.iterdir()):
            if _is_member(file.name) and file.is_file():
                with reading(file, _KIND):
                    _check_size(file.name, file.stat().st_size)
                    yield file, file.name, file.read_bytes()
        return
    with reading(path, _KIND), tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            _check_size(name, member.size)
            if member.isfile() and _is_member(name) and (content := archive.extractfile(member)):
                yield path, name, content.read()
        while archive.fileobj and archive.fileobj.read(2**20):  # gzip's checksum is at the very end.
            pass


def read_cifar(path: Path) -> Source:
    """Read a CIFAR archive, or the folder that it unpacks to. CIFAR-100 comes with its fine labels."""
    batches, names = {}, None
    for file, name, content in _members(path):
        with reading(file, _KIND):
            if name in _NAME_LISTS:
                names = _names(name, content)
            else:
                batches[name.removesuffix(".bin")] = _batch(name, content)
    if not batches:
        raise DataError(f"{path} holds no CIFAR batches; unpack other archives and name the folder")
    wanted = {f"data_batch_{index}" for index in range(1, 6)}
    if wanted & batches.keys() and (missing := sorted(wanted - batches.keys())):
        raise DataError(f"{path} is incomplete: it lacks {', '.join(missing)}")
    order = sorted(batches)
    images = torch.from_numpy(np.concatenate([batches[name][0] for name in order])).reshape(-1, 3, 32, 32)
    labels = np.concatenate([batches[name][1] for name in order]).astype(np.int64)
    splits = split_column((TEST if name.startswith("test") else TRAIN, len(batches[name][1])) for name in order)
    return Source(images, labels, splits, names)
