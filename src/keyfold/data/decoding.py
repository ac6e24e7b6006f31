"""From a source's files or arrays to images of one shape."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from statistics import median_low
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from keyfold.data.cache import Cache
from keyfold.data.preprocessing import MAX_CHANNELS, MAX_SIDE, Preprocessing
from keyfold.data.source import Encoded, listed
from keyfold.data.storage import Ints, batches, collect, join, wrap
from keyfold.data.workers import read_all
from keyfold.imaging import pixels
from keyfold.imaging.depth import FULL_RANGES, range_text
from keyfold.imaging.geometry import fit
from keyfold.imaging.pixels import Shape, digest
from keyfold.imaging.target import Range
from keyfold.support.errors import DataError
from keyfold.support.images import shape_text, to_float, to_uint8
from keyfold.support.progress import note, progress

MAX_NATIVE_SIDE = 256
"""Files that all have one size keep it, up to this many pixels a side."""
DEFAULT_SIDE = 224  # Other files are resized to at most this.
MIN_CACHED_BYTES = 8 * 2**20  # Fewer pixels than this are decoded again each time.
_SIDE_STEP = 32  # Networks halve a side five times.
_FIRST_FILES = 32  # The preprocessing is first guessed from this many files.
_DIM = 16  # A file is dim if its range is this many times smaller than the data set's: 8 bits beside 12.
_MAX_DIM_SHARE = 0.1  # A larger share of dim files means that the data set mixes bit depths.


class Decoded(NamedTuple):
    """N×C×H×W uint8 images, which may be a read-only map of the cache, with their N hashes."""

    images: Tensor
    hashes: Ints
    originals: Ints
    """The hashes of the images before they were resized, which are the same for every model."""
    preprocessing: Preprocessing


class _Survey:
    """How many files have each shape, and the rows of the files of more than 8 bits by their own range."""

    def __init__(self) -> None:
        self.shapes: Counter[Shape] = Counter()
        self.ranges: defaultdict[Range, list[int]] = defaultdict(list)

    def add(self, results: pixels.Results, start: int = 0) -> None:
        for row, result in enumerate(results, start):
            if not isinstance(result, str):
                self.shapes[result.shape] += 1
                if result.range and any(result.range):
                    self.ranges[result.range].append(row)

    def infer(self) -> Preprocessing:
        sizes = {shape[1:] for shape in self.shapes}
        height, width = min(sizes)
        if len(sizes) > 1 or max(height, width) > MAX_NATIVE_SIDE:
            height = width = min(DEFAULT_SIDE, median_low(min(shape[1:]) for shape in self.shapes.elements()))
        ends = [end for own in self.ranges for end in own]
        return Preprocessing(
            channels=max(shape[0] for shape in self.shapes),
            height=height,
            width=width,
            strict=True,
            value_range=(min(ends), max(ends)) if ends else None,
        )

    def check_depths(self, files: Encoded, value_range: Range | None, *, inferred: bool) -> None:
        """Name the files that come out nearly black. Many of them in a data set mean that it mixes bit depths."""
        if not value_range:
            return
        span = value_range[1] - value_range[0]
        dim = sorted(row for (low, high), rows in self.ranges.items() if _DIM * (high - low) <= span for row in rows)
        if not dim:
            return
        message = (
            f"{len(dim):,} of {files.count:,} images use at most 1/{_DIM} of the range {range_text(value_range)}, "
            f"and may have another bit depth: {listed([files.name(row) for row in dim], 3)}"
        )
        if inferred and len(dim) > _MAX_DIM_SHARE * sum(map(len, self.ranges.values())):
            widest = files.name(self.ranges[max(self.ranges, key=lambda own: own[1] - own[0])][0])
            raise DataError(f"{message}. The range is set by files such as {widest}; save them all on one scale")
        warnings.warn(message, stacklevel=2)


@dataclass(frozen=True)
class AtMost:
    """As a size, it shrinks grey or colour images whose shorter side is longer than `side`, and keeps their shape.

    A data set that is small enough keeps a longer side, for as long as it has no more than `pixels` in all.
    """

    side: int
    pixels: float = 0

    def for_count(self, count: int) -> "AtMost":
        """Return the size for `count` images."""
        roomy = math.isqrt(int(self.pixels / count)) // _SIDE_STEP * _SIDE_STEP
        return AtMost(max(self.side, min(DEFAULT_SIDE, roomy)))


Size = tuple[int, int] | AtMost | None


def resized(preprocessing: Preprocessing, size: Size) -> Preprocessing:
    """Return `preprocessing` with a height and width of `size`, if one is given."""
    if isinstance(size, AtMost):
        channels, height, width = preprocessing.shape
        scale = min(1, size.side / min(height, width)) if channels in (1, 3) else 1
        size = round(height * scale), round(width * scale)
    return preprocessing.model_copy(update={"height": size[0], "width": size[1]}) if size else preprocessing


def _read(files: Encoded, preprocessing: Preprocessing | None, survey: _Survey) -> Iterator[bytes]:
    """Yield the pixels of all files and then two hashes of each, and add the files to `survey`."""
    problems, hashes, done = [], bytearray(), 0
    with progress("Decoding images" if preprocessing else "Measuring images", files.count) as advance:
        for results in read_all(files, preprocessing.target() if preprocessing else None):
            problems += [f"{files.name(row)}: {why}" for row, why in enumerate(results, done) if isinstance(why, str)]
            good = [result for result in results if not isinstance(result, str)]
            survey.add(results, done)
            if preprocessing and not problems:
                hashes += b"".join([digest(result.pixels) + result.original for result in good])
                yield b"".join([result.pixels for result in good])
            done += len(results)
            advance(len(results))
    # Reading only headers misses truncated files, so errors wait for the decoding, which names them all at once.
    if problems and (preprocessing or not survey.shapes):
        if len(problems) == 1:
            raise DataError(f"cannot read {problems[0]}")
        shown = problems if len(problems) <= 10 else [*problems[:10], f"and {len(problems) - 10:,} more"]
        raise DataError(f"cannot read {len(problems):,} of {files.count:,} images:\n  " + "\n  ".join(shown))
    yield bytes(hashes)


def _decode(files: Encoded, preprocessing: Preprocessing, survey: _Survey) -> Decoded:
    size = files.count * math.prod(preprocessing.shape)
    chunks = _read(files, preprocessing, survey)
    if files.origin and size >= MIN_CACHED_BYTES:
        content = Cache(files).store(preprocessing, chunks)
    else:
        content = collect(chunks, size)
    images = wrap(content[:size]).view(files.count, *preprocessing.shape)
    hashes, originals = content[size:].copy().view("<i8").reshape(-1, 2).T.copy()
    return Decoded(images, hashes, originals, preprocessing)


def _survey(files: Encoded) -> _Survey:
    list(_read(files, None, survey := _Survey()))
    return survey


def _decode_for(files: Encoded, preprocessing: Preprocessing) -> Decoded:
    """Decode `files` for an existing model. If it has no scale for their depth, a data set brings its own."""
    try:
        decoded = _decode(files, preprocessing, survey := _Survey())
    except DataError:
        # Loose files have no origin. They get no scale, since one file's pixels would then depend on the others.
        if not (files.origin and preprocessing.strict and preprocessing.value_range is None):
            raise
        survey = _survey(files)
        if all(own in FULL_RANGES for own in survey.ranges):
            raise
        value_range = survey.infer().value_range
        survey.check_depths(files, value_range, inferred=True)
        return _decode(files, preprocessing.model_copy(update={"value_range": value_range}), _Survey())
    survey.check_depths(files, preprocessing.value_range, inferred=False)
    return decoded


def _decode_new(files: Encoded, size: Size) -> Decoded:
    """Infer the preprocessing that suits `files`, and decode them with it."""
    cache = Cache(files) if files.origin and files.count > _FIRST_FILES else None
    if cache and (inferred := cache.inferred()):
        return _decode(files, resized(inferred, size), _Survey())
    first, survey, decoded = _Survey(), _Survey(), None
    first.add(pixels.read_many(list(islice(files.items(), _FIRST_FILES)), None))
    if len(first.shapes) == 1:
        # The rest probably have this shape too, and decoding now saves a pass over the headers. If it fails, a later
        # file has a wider range than these, or is bad and is named below.
        with suppress(DataError):
            decoded = _decode(files, resized(first.infer(), size), survey)
    if not (decoded and survey.shapes):
        survey = _survey(files)
    inferred = survey.infer()
    survey.check_depths(files, inferred.value_range, inferred=True)
    wanted = resized(inferred, size)
    if not decoded or decoded.preprocessing != wanted:
        if decoded and cache:
            cache.discard(decoded.preprocessing)
        decoded = _decode(files, wanted, _Survey())
    if not isinstance(size, tuple) and any(shape[1:] != wanted.shape[1:] for shape in survey.shapes):
        note(f"Images are resized and cropped to {shape_text(wanted.shape[1:])}; give a size to change that.")
    if cache:
        cache.remember(inferred)
    return decoded


def decode_files(files: Encoded, preprocessing: Preprocessing | None, size: Size = None) -> Decoded:
    """Decode all `files`, or name the bad ones. Without `preprocessing`, infer it. `size` replaces its H×W."""
    decoded = _decode_for(files, resized(preprocessing, size)) if preprocessing else _decode_new(files, size)
    if (value_range := decoded.preprocessing.value_range) and not (preprocessing and preprocessing.value_range):
        note(f"Values from {range_text(value_range)} are scaled to 8 bits.")
    return decoded


def shape_of(images: Tensor) -> Preprocessing:
    """Return the preprocessing that leaves N×C×H×W `images` as they are."""
    channels, height, width = images.shape[1:]
    if channels > MAX_CHANNELS or max(height, width) > MAX_SIDE:
        raise DataError(
            f"images of {shape_text(images.shape[1:])} (C×H×W) are over the limit of "
            f"{MAX_CHANNELS} channels and {MAX_SIDE} pixels a side"
        )
    return Preprocessing(channels=channels, height=height, width=width, strict=True)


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
                content = fit(pixels.plain(Image.fromarray(array), target.channels), target)
                image = torch.from_numpy(np.frombuffer(content, np.uint8).copy()).view(1, *preprocessing.shape)
                yield image if images.dtype == torch.uint8 else to_float(image)

    return join(fitted(), preprocessing.shape, images.dtype, len(images)).to(images.device)
