"""From a source's files or arrays to images of one shape."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from statistics import median_low

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from keyfold.core.errors import DataError
from keyfold.core.images import shape_text, to_float, to_uint8
from keyfold.core.progress import note, progress
from keyfold.data import pixels
from keyfold.data.cache import Cache
from keyfold.data.pixels import Shape
from keyfold.data.preprocessing import MAX_CHANNELS, MAX_SIDE, Preprocessing
from keyfold.data.source import Encoded
from keyfold.data.storage import Ints, batches, collect, digest, join, wrap
from keyfold.data.workers import read_all

MAX_NATIVE_SIDE = 256
"""Files that all have one size keep it, up to this many pixels a side."""
DEFAULT_SIDE = 224
MIN_CACHED_BYTES = 8 * 2**20
_GLANCE = 32


@dataclass(frozen=True)
class Decoded:
    """N×C×H×W uint8 images, which may be a read-only map of the cache, with their N hashes."""

    images: Tensor
    hashes: Ints
    preprocessing: Preprocessing


def _infer(shapes: Counter[Shape]) -> Preprocessing:
    sizes = {shape[1:] for shape in shapes}
    height, width = min(sizes)
    if len(sizes) > 1 or max(height, width) > MAX_NATIVE_SIDE:
        height = width = min(DEFAULT_SIDE, median_low(min(shape[1:]) for shape in shapes.elements()))
    return Preprocessing(channels=max(shape[0] for shape in shapes), height=height, width=width)


def resized(preprocessing: Preprocessing, size: tuple[int, int] | None) -> Preprocessing:
    """Return `preprocessing` with a height and width of `size`, if one is given."""
    return preprocessing.model_copy(update={"height": size[0], "width": size[1]}) if size else preprocessing


def _read(files: Encoded, preprocessing: Preprocessing | None, shapes: Counter[Shape]) -> Iterator[bytes]:
    """Yield the pixels of all files and then their hashes, and count their own shapes in `shapes`."""
    problems, hashes, done = [], bytearray(), 0
    with progress("Decoding images" if preprocessing else "Measuring images", files.count) as advance:
        for results in read_all(files, preprocessing.target() if preprocessing else None):
            problems += [f"{files.name(row)}: {why}" for row, why in enumerate(results, done) if isinstance(why, str)]
            good = [result for result in results if not isinstance(result, str)]
            shapes.update(shape for shape, _ in good)
            if preprocessing and not problems:
                hashes += b"".join([digest(content) for _, content in good])
                yield b"".join([content for _, content in good])
            done += len(results)
            advance(len(results))
    # A look at the headers misses truncated files; decoding follows, and names them all in one message.
    if problems and (preprocessing or not shapes):
        if len(problems) == 1:
            raise DataError(f"cannot read {problems[0]}")
        raise DataError(f"cannot read {len(problems):,} of {files.count:,} images:\n  " + "\n  ".join(problems))
    yield bytes(hashes)


def _decode(files: Encoded, preprocessing: Preprocessing, shapes: Counter[Shape]) -> Decoded:
    size = files.count * math.prod(preprocessing.shape)
    chunks = _read(files, preprocessing, shapes)
    if files.origin and size >= MIN_CACHED_BYTES:
        content = Cache(files).store(preprocessing, chunks)
    else:
        content = collect(chunks, size)
    images = wrap(content[:size]).view(files.count, *preprocessing.shape)
    return Decoded(images, content[size:].copy().view("<i8"), preprocessing)


def _survey(files: Encoded) -> Counter[Shape]:
    shapes: Counter[Shape] = Counter()
    list(_read(files, None, shapes))
    return shapes


def decode_files(files: Encoded, preprocessing: Preprocessing | None, size: tuple[int, int] | None = None) -> Decoded:
    """Decode all `files`, or name every bad one. Without `preprocessing`, infer it. `size` replaces its H×W."""
    if preprocessing:
        return _decode(files, resized(preprocessing, size), Counter())
    cache = Cache(files) if files.origin and files.count > _GLANCE else None
    if cache and (inferred := cache.inferred()):
        return _decode(files, resized(inferred, size), Counter())
    first = pixels.read_many(list(islice(files.items(), _GLANCE)), None)
    shapes = Counter(result[0] for result in first if not isinstance(result, str))
    decoded = None
    if len(shapes) == 1:
        # The rest are probably alike. Decoding tells, and saves a pass over the headers.
        decoded = _decode(files, resized(_infer(shapes), size), shapes := Counter())
    inferred = _infer(shapes if decoded and shapes else _survey(files))
    wanted = resized(inferred, size)
    if not decoded or decoded.preprocessing != wanted:
        if decoded and cache:
            cache.discard(decoded.preprocessing)
        decoded = _decode(files, wanted, Counter())
    if not size and any(shape[1:] != wanted.shape[1:] for shape in shapes):
        note(f"Images are resized and cropped to {shape_text(wanted.shape[1:])}; give a size to change that.")
    if cache:
        cache.remember(inferred)
    return decoded


def shape_of(images: Tensor) -> Preprocessing:
    """Return the preprocessing that leaves N×C×H×W `images` as they are."""
    channels, height, width = images.shape[1:]
    if channels > MAX_CHANNELS or max(height, width) > MAX_SIDE:
        raise DataError(
            f"images of {shape_text(images.shape[1:])} (C×H×W) are over the limit of "
            f"{MAX_CHANNELS} channels and {MAX_SIDE} pixels a side"
        )
    return Preprocessing(channels=channels, height=height, width=width)


def fit_arrays(images: Tensor, preprocessing: Preprocessing, *, stored: bool = False) -> Tensor:
    """Bring N×C×H×W images to the model's shape exactly as their 8-bit files would be. The dtype stays.

    Images of that shape are taken to be the model's input already, unless they are a `stored` data set's originals.
    """
    if images.shape[1:] == preprocessing.shape and (preprocessing.crop_fraction == 1 or not stored):
        return images
    change = f"{shape_text(images.shape[1:])} to {shape_text(preprocessing.shape)}"
    if images.shape[1] not in (1, 3):
        raise DataError(f"cannot convert images from {change}: only grey and RGB images are resized")
    target = preprocessing.target()
    note(f"Images are converted from {change}.")

    def fitted() -> Iterator[Tensor]:
        for batch in batches(images):
            for array in to_uint8(batch).permute(0, 2, 3, 1).squeeze(3).cpu().numpy():
                content = pixels.fit(pixels.plain(Image.fromarray(array), target.channels), target)
                image = torch.from_numpy(np.frombuffer(content, np.uint8).copy()).view(1, *preprocessing.shape)
                yield image if images.dtype == torch.uint8 else to_float(image)

    return join(fitted(), preprocessing.shape, images.dtype, len(images)).to(images.device)
