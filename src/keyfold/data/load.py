"""The entry points: any source to a `Data`, and unlabelled files to a tensor."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyfold.data.classes import is_index, resolve
from keyfold.data.dataset import Data, Split, well_mixed
from keyfold.data.decoding import DEFAULT_SIDE, AtMost, Size, decode_files, fit_arrays, resized, shape_of
from keyfold.data.preprocessing import MAX_SIDE, Preprocessing
from keyfold.data.readers.folders import find_images
from keyfold.data.readers.locate import read_named
from keyfold.data.readers.objects import read_object
from keyfold.data.source import SPLIT_NAMES, TEST, TRAIN, VAL, Encoded, Source, listed
from keyfold.data.splitting import LEFT_OUT, assign, note_source, seen_in_test, split_sizes, stratified_order
from keyfold.data.storage import Ints, hash_images, take
from keyfold.support.errors import DataError, require
from keyfold.support.files import PathLike
from keyfold.support.images import shape_text
from keyfold.support.progress import note

# Up to this share of images may be filed under two classes. Large collections from the web nearly always have a few.
_RARE = 1 / 1000


def load_data(
    source: Any,
    *,
    size: int | Size = None,
    preprocessing: Preprocessing | None = None,
    classes: Sequence[str] | None = None,
    trained_on: Tensor | None = None,
) -> Data:
    """Read labelled images, and split them for training, validation and testing.

    `source` is `"sample"`; a folder of class folders, IDX, CIFAR or Parquet files; a CSV, `.npz`, Parquet or CIFAR
    archive; `hf:OWNER/NAME`, `mnist`, `fashion-mnist` or `cifar10`; or `(images, labels)`, a `Split`, a `Data`, a
    `Dataset` or a `DataLoader`. Images come back N×C×H×W, as floats where the source has floats and otherwise as uint8.

    `size` is a side or (height, width) in pixels. The other options describe an existing model: its `preprocessing`
    (inferred otherwise), its `classes` (matched by name), and `trained_on`, the `Split.hashes` of its training and
    validation images. `test` holds none of those; if the source has no test split, it holds all the other images.
    """
    return _load(source, _check_size(size), preprocessing, classes, trained_on, for_audit=False)


def load_test(
    source: Any,
    *,
    size: int | tuple[int, int] | None = None,
    preprocessing: Preprocessing | None = None,
    classes: Sequence[str] | None = None,
    trained_on: Tensor | None = None,
) -> Data:
    """Read labelled images to audit a model that was trained elsewhere.

    As `load_data`, but a source with no splits is all `test`, and one with only training and validation splits is
    tested on the latter. Class folders named by numbers are taken as the model's class indices.
    """
    return _load(source, _check_size(size), preprocessing, classes, trained_on, for_audit=True)


def read_images(
    paths: Sequence[PathLike], preprocessing: Preprocessing | None, *, size: int | tuple[int, int] | None = None
) -> tuple[list[Path], Tensor]:
    """Decode unlabelled files, and the images anywhere below folders in sorted order, to N paths and uint8 N×C×H×W.

    `preprocessing` and `size` are as in `load_data`.
    """
    sides = _check_size(size)
    files: list[str] = []
    for path in map(Path, paths):
        found = find_images(path) if path.is_dir() else [str(path)]
        if not found:
            raise DataError(f"{path} holds no images")
        files += found
    if not files:
        raise DataError("no images were given")
    return list(map(Path, files)), decode_files(Encoded.from_paths(files), preprocessing, sides).images


def _check_size(size: Any) -> Size:
    if size is None or isinstance(size, AtMost):
        return size
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    require(
        len(sides) == 2 and all(isinstance(side, int) and 1 <= side <= MAX_SIDE for side in sides),
        f"size must be one side or (height, width), from 1 to {MAX_SIDE} pixels, not {size!r}",
    )
    require(max(sides) > 1, f"size must be 2 pixels or more, not {size!r}: a single pixel cannot show an image")
    return sides[0], sides[1]


def _load(
    given: Any,
    size: Size,
    preprocessing: Preprocessing | None,
    classes: Sequence[str] | None,
    trained_on: Tensor | None,
    *,
    for_audit: bool,
) -> Data:
    if isinstance(given, Data):
        return _adapt(given, size, preprocessing, classes, trained_on)
    named = isinstance(given, str | os.PathLike)
    source = read_named(given, classes) if named else read_object(given)
    if not len(source.labels):
        raise DataError(f"{given if named else 'the data'} holds no images")
    labels, names = resolve(source, classes, for_audit=for_audit, stored=named)
    size = size.for_count(len(labels)) if isinstance(size, AtMost) else size
    note_source(source.splits, labels, names)
    if isinstance(source.images, Encoded):
        images, hashes, originals, preprocessing = decode_files(source.images, preprocessing, size)
    else:
        own = shape_of(source.images)
        preprocessing = resized(preprocessing or own, size)
        if not named and not size:
            _check_shape(source.images, preprocessing)
        images = fit_arrays(source.images, preprocessing, stored=named)
        hashes = hash_images(images)
        originals = hashes if images is source.images else hash_images(source.images)

    sources = _row_names(source, Path(given).name) if named else None
    seen = None if trained_on is None else trained_on.cpu().numpy()
    findings = dict(source.findings)
    misfiled = []
    if sources and not source.ordered:
        misfiled = _in_two_classes(sources, hashes, labels, preprocessing, findings)
    splits = assign(source.splits, images, hashes, originals, labels, seen, findings, for_audit=for_audit)
    splits[misfiled] = LEFT_OUT
    note(f"Splits: {split_sizes(splits) or 'all are empty'}.")

    def keeps_order(split: int, rows: Ints) -> bool:
        if split != TEST:
            return source.ordered and split == TRAIN
        if not named:  # A caller's own tensors keep their order in an audit, so that its rows line up with theirs.
            return for_audit or seen is not None
        return source.ordered and bool((source.splits == TEST).any()) and well_mixed(labels[rows])

    def gather(split: int) -> Split:
        rows = np.flatnonzero(splits == split)
        if not keeps_order(split, rows):
            rows = rows[stratified_order(originals[rows], labels[rows])]
        whole = not named and np.array_equal(rows, np.arange(len(labels)))
        chosen = images if whole else take(images, torch.from_numpy(rows))
        origins = None if sources is None else tuple(sources[row] for row in rows.tolist())
        result = Split(chosen, torch.from_numpy(labels[rows]).to(images.device), sources=origins)
        vars(result)["hashes"] = torch.from_numpy(hashes[rows])
        return result

    prepared = named or images is not source.images
    name = str(given) if named else None
    return Data(gather(TRAIN), gather(VAL), gather(TEST), names, preprocessing, prepared, findings, name)


def _in_two_classes(
    files: Sequence[str], hashes: Ints, labels: Ints, preprocessing: Preprocessing, findings: dict[str, str]
) -> list[int]:
    """Return the rows of images that are filed under two classes, or raise `DataError` unless they are rare.

    Files that only the crop or a small size made equal may stay.
    """
    order = np.lexsort((labels, hashes))
    clashes = np.flatnonzero((hashes[order][1:] == hashes[order][:-1]) & (np.diff(labels[order]) != 0))
    whole = resized(preprocessing, (DEFAULT_SIDE, DEFAULT_SIDE))
    whole = whole.model_copy(update={"channels": 3, "resize": "squash", "crop_fraction": 1.0})
    pairs = [order[row : row + 2].tolist() for row in clashes]
    pairs = [[one, other] for one, other in pairs if whole.decode(files[one]).equal(whole.decode(files[other]))]
    named = listed([f"{files[one]} and {files[other]}" for one, other in pairs])
    if len(pairs) > _RARE * len(files):
        raise DataError(f"the same image is in two classes: {named}; remove the file that is in the wrong one")
    if pairs:
        note(f"Left out, as the same image is in two classes: {named}.")
        findings["two_classes"] = f"Left {2 * len(pairs):,} files out, as each is in another class too."
    return [row for pair in pairs for row in pair]


def _row_names(source: Source, name: str) -> list[str]:
    if source.row_name:
        return list(map(source.row_name, range(len(source.labels))))
    counters = [itertools.count() for _ in SPLIT_NAMES]
    prefixes = [f"{name}:{split}" if source.splits.any() else name for split in SPLIT_NAMES]
    return [f"{prefixes[split]}[{next(counters[split])}]" for split in source.splits.tolist()]


def _check_shape(images: Tensor, preprocessing: Preprocessing) -> None:
    """Tensors are taken as a model's input, so a wrong shape is a mistake unless the caller asked for a size."""
    if images.shape[1:] != preprocessing.shape:
        raise DataError(
            f"the images have the shape {shape_text(images.shape[1:])}, but the model takes "
            f"{shape_text(preprocessing.shape)} (C×H×W); load_data(..., size=...) resizes them"
        )


def _adapt(
    data: Data,
    size: Size,
    preprocessing: Preprocessing | None,
    classes: Sequence[str] | None,
    trained_on: Tensor | None,
) -> Data:
    """Fit loaded data to a model. The splits stay, except that test images which the model was trained on go."""
    preprocessing = resized(preprocessing or data.preprocessing, size)
    if preprocessing.strict and not preprocessing.value_range:  # A model of 8-bit files takes the data's scale.
        preprocessing = preprocessing.model_copy(update={"value_range": data.preprocessing.value_range})
    if trained_on is not None and data.prepared and data.preprocessing != preprocessing:
        raise DataError(
            "these images were not prepared as the model's are, so those that it was trained on cannot be recognised: "
            "pass their source itself, or load it with preprocessing=model.preprocessing"
        )

    def adapt(split: Split) -> Split:
        if len(split) and not size:
            _check_shape(split.images, preprocessing)
        images = fit_arrays(split.images, preprocessing) if split else split.images.reshape(0, *preprocessing.shape)
        own = split.labels.cpu().numpy()
        source = Source(images, own, np.zeros_like(own), data.classes, numbered=not all(map(is_index, data.classes)))
        labels = own if classes is None else resolve(source, classes, for_audit=False, stored=False)[0]
        if images is split.images and np.array_equal(labels, own):
            return split
        return Split(images, torch.from_numpy(labels).to(split.labels.device), sources=split.sources)

    train, val, test = adapt(data.train), adapt(data.val), adapt(data.test)
    findings = dict(data.findings)
    if trained_on is not None:
        seen = seen_in_test(test, trained_on.cpu().numpy(), findings)
        if seen.any():
            test = test[torch.from_numpy(np.flatnonzero(~seen))]
    names = data.classes if classes is None else tuple(classes)
    prepared = data.prepared or preprocessing.shape != data.preprocessing.shape
    return Data(train, val, test, names, preprocessing, prepared, findings, data.name)
