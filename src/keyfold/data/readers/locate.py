"""Find out what a `DATA` argument names, and hand it to its reader."""

import os
from pathlib import Path

from keyfold.core.errors import DataError
from keyfold.core.files import PathLike
from keyfold.data.readers import idx
from keyfold.data.readers.folders import entries, read_folders, walk
from keyfold.data.readers.parquet import read_parquet
from keyfold.data.source import Source

SAMPLE = Path(__file__).parents[1] / "sample"


def read_named(name: PathLike) -> Source:
    """Read the data set that a path or a name stands for."""
    path = SAMPLE if name == "sample" else Path(name)
    if not path.is_dir():
        raise DataError(f"{os.fspath(name)} is not a folder")
    if files := [Path(entry) for entry in entries(path) if idx.NAME.fullmatch(entry.name)]:
        return idx.read_idx(files)
    if files := [Path(file) for file in walk(path) if file.endswith(".parquet")]:
        return read_parquet(path, files)
    return read_folders(path)
