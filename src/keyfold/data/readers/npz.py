"""NumPy's .npz archives, streamed so that they may exceed memory. Pickled members are refused."""

import math
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from keyfold.data.classes import number
from keyfold.data.readers.objects import as_images, as_labels
from keyfold.data.source import MAX_DEFLATE_RATIO, TRAIN, Source, listed, reading, split_column, split_in
from keyfold.data.storage import CHUNK_BYTES, collect, join
from keyfold.support.errors import DataError
from keyfold.support.images import shape_text

_ROLES = {
    **dict.fromkeys(("x", "image", "images", "imgs", "data", "inputs"), "images"),
    **dict.fromkeys(("y", "label", "labels", "target", "targets"), "labels"),
}
_UNNAMED = {"arr_0": "x", "arr_1": "y"}
_CLASS_NAMES = ("classes", "class_names", "label_names")


def _array(archive: zipfile.ZipFile, key: str, archive_bytes: int) -> NDArray[Any]:
    member = archive.getinfo(f"{key}.npy")
    with archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError(f"{key!r} holds pickled objects, which are never loaded; save arrays of numbers or text")
        size = math.prod(shape) * dtype.itemsize
        if size != member.file_size - file.tell() or size > archive_bytes * MAX_DEFLATE_RATIO:
            raise ValueError(f"the header of {key!r} claims {shape_text(shape)} values, which the file does not hold")
        content = collect(iter(lambda: file.read(CHUNK_BYTES), b""), size)
    return content.view(dtype).reshape(shape, order="F" if fortran else "C")


def _pairs(keys: list[str]) -> Iterator[tuple[int, str, str]]:
    """Yield (split, key of images, key of labels), from keys such as x, y, x_train or test_labels."""
    groups: dict[int, dict[str, list[str]]] = {}
    for key in keys:
        words = re.sub("(?<=[a-z])(?=[A-Z])", "_", _UNNAMED.get(key, key)).lower().split("_")
        split = split_in("_".join(words))
        role = _ROLES.get("_".join(word for word in words if split_in(word) is None))
        if role:
            groups.setdefault(split or TRAIN, {"images": [], "labels": []})[role].append(key)
    if not groups or any(len(found) != 1 for group in groups.values() for found in group.values()):
        raise ValueError(
            f"cannot tell images and labels apart among its arrays ({listed(keys, 10)}); "
            "name them x and y, or x_train, y_train, x_test and y_test"
        )
    for split, group in sorted(groups.items()):
        yield split, group["images"][0], group["labels"][0]


def read_npz(path: Path) -> Source:
    """Read images and labels, with or without splits, and the class names if it has an array of them."""
    with reading(path, "an .npz archive"), zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
        size = path.stat().st_size
        parts, labels, counts = [], [], []
        for split, image_key, label_key in _pairs(keys):
            try:
                parts.append(as_images(_array(archive, image_key, size)))
                indices, own = as_labels(_array(archive, label_key, size), len(parts[-1]))
            except DataError as error:
                raise ValueError(f"in {image_key!r} and {label_key!r}, {error}") from None
            labels.append(indices if own is None else np.array(own)[indices])
            counts.append((split, len(indices)))
        if len({(part.shape[1:], part.dtype) for part in parts}) > 1 or len({x.dtype.kind for x in labels}) > 1:
            raise ValueError("its splits differ in the shape or type of their images or labels")
        shape, dtype = parts[0].shape[1:], parts[0].dtype
        images = parts[0] if len(parts) == 1 else join(parts, shape, dtype, sum(map(len, parts)))
        values = np.concatenate(labels)
        if values.dtype.kind == "U":
            indices, names = number(values.tolist())
            return Source(images, indices, split_column(counts), names, numbered=False)
        listing = next((_array(archive, key, size) for key in _CLASS_NAMES if key in keys), None)
        given = None if listing is None else tuple(listing.astype(str).ravel().tolist())
        return Source(images, values, split_column(counts), given)
