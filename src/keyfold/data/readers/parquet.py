"""Parquet in the Hugging Face layout: a column of encoded images, a column of labels, and splits in the file names."""

import json
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keyfold.data.classes import number
from keyfold.data.readers.shards import PARTIAL, choose_splits, configuration, infer_splits
from keyfold.data.source import SPLIT_NAMES, TEST, TRAIN, Encoded, Source, listed, reading, split_column, stamp_files
from keyfold.support.errors import DataError
from keyfold.support.progress import note

_IMAGE_COLUMNS = ("image", "img")
_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target", "category")
_KIND = "Parquet with images and labels"


class _Shard(NamedTuple):
    path: Path
    split: int
    image_column: str
    labels: list[Any]
    names: tuple[str, ...] | None


def _choose(what: str, usual: Sequence[str], typed: Sequence[str], columns: Sequence[str]) -> str:
    by_name = [column for name in usual for column in columns if column.lower() == name]
    if not by_name and len(typed) != 1:
        raise ValueError(f"cannot tell which column holds the {what} ({listed(columns, 10)}); name it {usual[0]!r}")
    return (by_name or typed)[0]


def _shard(path: Path, split: int) -> _Shard:
    import pyarrow.parquet as pq

    with reading(path, _KIND), pq.ParquetFile(path) as file:
        schema = file.schema_arrow
        features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
        kinds = {name: feature.get("_type") for name, feature in features.items() if isinstance(feature, dict)}
        image = _choose("images", _IMAGE_COLUMNS, [name for name in kinds if kinds[name] == "Image"], schema.names)
        label = _choose("labels", _LABEL_COLUMNS, [name for name in kinds if kinds[name] == "ClassLabel"], schema.names)
        labels = file.read([label], use_threads=False).column(0).to_pylist()
        names = features[label].get("names") if kinds.get(label) == "ClassLabel" else None
        return _Shard(path, split, image, labels, tuple(map(str, names)) if names else None)


def _images(shard: _Shard) -> Iterator[bytes]:
    import pyarrow.parquet as pq

    with reading(shard.path, _KIND), pq.ParquetFile(shard.path, buffer_size=2**20, pre_buffer=False) as file:
        count = 0
        for batch in file.iter_batches(64, columns=[shard.image_column], use_threads=False):
            for cell in batch.column(0).to_pylist():
                content = cell["bytes"] if isinstance(cell, dict) else cell
                if not isinstance(content, bytes):
                    raise ValueError(f"row {count + 1} holds no image file in the column {shard.image_column!r}")
                count += 1
                yield content
        if count != len(shard.labels):
            raise ValueError(f"it holds {count:,} images and {len(shard.labels):,} labels")


def _is_labelled(shard: _Shard, kind: type) -> bool:
    missing = [row for row, label in enumerate(shard.labels, 1) if label in (None, -1, "")]
    if missing and shard.split == TEST and len(missing) == len(shard.labels):
        note(f"{shard.path.name} is not used: its labels are withheld.")
        return False
    if missing:
        raise DataError(f"{shard.path} has no label in row {listed(missing)}")
    if any(type(label) is not kind or (isinstance(label, int) and abs(label) >= 2**63) for label in shard.labels):
        raise DataError(f"the labels of {shard.path} must be all integers or all names, one an image")
    return True


def read_parquet(root: Path, files: Sequence[Path]) -> Source:
    """Read Parquet `files`, which are `root` itself or lie below it, and whose names tell their splits."""
    if root in files:
        return read_shards(root, {root: TRAIN})
    relative = [path.relative_to(root).as_posix() for path in files]
    named = infer_splits(relative)
    if unnamed := sorted(set(relative).difference(*named.values())):
        raise DataError(f"cannot tell the split of {listed(unnamed)} in {root}: put train, val or test in its name")
    splits = {root / file: split for file, split in choose_splits(named, root).items()}
    for split, name in enumerate(("training", "validation", "test")):
        if len({configuration(file) for file in relative if splits.get(root / file) == split}) > 1:
            raise DataError(f"{root} holds {name} files in several folders; name the one to use")
    return read_shards(root, splits)


def _partial(shards: Sequence[_Shard]) -> dict[str, str]:
    names = sorted({SPLIT_NAMES[shard.split] for shard in shards if shard.path.parent.name.startswith(PARTIAL)})
    if not names:
        return {}
    sentence = f"The data is partial: the hub converted only the first rows of its {' and '.join(names)} split."
    note(sentence)
    return {"partial_split": sentence}


def read_shards(root: Path, splits: Mapping[Path, int]) -> Source:
    """Read Parquet files, each as part of the given split."""
    shards = [_shard(path, split) for path, split in sorted(splits.items())]
    kind = str if any(isinstance(label, str) for shard in shards for label in shard.labels[:1]) else int
    shards = [shard for shard in shards if _is_labelled(shard, kind)]
    if not shards:
        raise DataError(f"{root} holds no labelled images")
    if len({shard.names for shard in shards}) > 1:
        raise DataError(f"the Parquet files in {root} list different classes")
    values = [label for shard in shards for label in shard.labels]
    labels, names = number(values) if kind is str else (np.array(values, np.int64), shards[0].names)
    starts = [0, *accumulate(len(shard.labels) for shard in shards)]

    def name(row: int) -> str:
        index = bisect_right(starts, row) - 1
        return f"{shards[index].path}, row {row - starts[index] + 1}"

    def row_name(row: int) -> str:
        index = bisect_right(starts, row) - 1
        path = shards[index].path
        return f"{path.name if path == root else path.relative_to(root).as_posix()}[{row - starts[index]}]"

    def items() -> Iterator[bytes]:
        return (content for shard in shards for content in _images(shard))

    images = Encoded(len(labels), items, name, str(root.resolve()), stamp_files(shard.path for shard in shards))
    column = split_column((shard.split, len(shard.labels)) for shard in shards)
    return Source(images, labels, column, names, numbered=kind is int, row_name=row_name, findings=_partial(shards))
