"""Folders of IDX files, gzipped or not, as MNIST and its relatives come."""

import gzip
import hashlib
import math
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, cast

import numpy as np
import torch

from keyfold.data.source import MAX_DEFLATE_RATIO, TRAIN, Source, listed, reading, split_column, split_in
from keyfold.data.storage import CHUNK_BYTES, collect
from keyfold.support.errors import DataError
from keyfold.support.images import shape_text

NAME = re.compile(r"(.*?)(images|labels)[-._]idx\d[-._]ubyte(\.gz)?", re.IGNORECASE)

FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
# IDX has no class names. These digests of the first 1,000 training and test labels tell Fashion-MNIST from the rest.
_FASHION_LABELS = {"a2d1512599a9270a", "86fea14d645de73e"}


def _open(path: Path) -> IO[bytes]:
    # Browsers often unpack a download and keep its name.
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if packed else path.open("rb")


def _shape(path: Path, dimensions: tuple[int, ...]) -> tuple[int, ...]:
    with reading(path, "an IDX file"), _open(path) as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:3] != b"\0\0\x08" or magic[3] not in dimensions:
            raise ValueError(f"its header is not that of unsigned bytes in {dimensions[0]} dimensions")
        sizes = file.read(4 * magic[3])
        if len(sizes) < 4 * magic[3]:
            raise ValueError("it is cut short")
        shape = struct.unpack(f">{magic[3]}I", sizes)
        if 0 in shape or math.prod(shape) > path.stat().st_size * MAX_DEFLATE_RATIO:
            raise ValueError(f"its header claims {shape_text(shape)} values, which the file does not hold")
        return shape


def _content(path: Path, shape: tuple[int, ...]) -> Iterator[bytes]:
    with reading(path, "an IDX file"), _open(path) as file:
        file.read(4 + 4 * len(shape))
        left = math.prod(shape)
        while left and (chunk := file.read(min(left, CHUNK_BYTES))):
            left -= len(chunk)
            yield chunk
        if left or file.read(1):  # The last read also checks gzip's checksum.
            raise ValueError(f"it is {'shorter' if left else 'longer'} than the {shape_text(shape)} of its header")


def _pairs(files: Sequence[Path]) -> list[tuple[int, Path, Path]]:
    """Return (split, images, labels) for each set of files."""
    groups: dict[str, dict[str, Path]] = {}
    for path in sorted(files):  # An unpacked file sorts before its archive, and is quicker to read.
        if match := NAME.fullmatch(path.name):
            groups.setdefault(match[1].lower(), {}).setdefault(match[2].lower(), path)
    pairs = []
    for prefix, group in groups.items():
        for kind in ("images", "labels"):
            if kind not in group:
                raise DataError(f"{next(iter(group.values()))} has no file of {kind} beside it")
        pairs.append((split_in(prefix) or TRAIN, group["images"], group["labels"]))
    if len({split for split, _, _ in pairs}) < len(pairs):
        names = listed([images.name for _, images, _ in pairs])
        raise DataError(f"{files[0].parent} holds several IDX data sets ({names}); give each its own folder")
    return sorted(pairs)


def read_idx(files: Sequence[Path]) -> Source:
    """Read the IDX files of one folder."""
    pairs = _pairs(files)
    shapes = [_shape(images, (3, 4)) for _, images, _ in pairs]
    labels = []
    for (_, image_file, label_file), shape in zip(pairs, shapes, strict=True):
        (count,) = _shape(label_file, (1,))
        if count != shape[0]:
            raise DataError(f"{image_file} holds {shape[0]:,} images, but {label_file.name} holds {count:,} labels")
        if shape[1:] != shapes[0][1:]:
            raise DataError(f"the images of {image_file} and {pairs[0][1].name} differ in size")
        labels.append(collect(_content(label_file, (count,))))
    chunks = (chunk for (_, path, _), shape in zip(pairs, shapes, strict=True) for chunk in _content(path, shape))
    images = torch.from_numpy(collect(chunks, sum(map(math.prod, shapes)))).view(-1, *shapes[0][1:])
    fashion = any(hashlib.sha256(part[:1000].tobytes()).hexdigest()[:16] in _FASHION_LABELS for part in labels)
    return Source(
        images.unsqueeze(1) if images.ndim == 3 else images.permute(0, 3, 1, 2),
        np.concatenate(labels).astype(np.int64),
        split_column((split, len(part)) for (split, _, _), part in zip(pairs, labels, strict=True)),
        FASHION_CLASSES if fashion else None,
    )
