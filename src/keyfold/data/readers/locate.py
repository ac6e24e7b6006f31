"""Find out what a `DATA` argument names, and hand it to its reader."""

import os
from collections.abc import Sequence
from pathlib import Path

from keyfold.data.readers import cifar, hub, idx
from keyfold.data.readers.folders import entries, has_image_suffix, read_folders, unwrap
from keyfold.data.readers.npz import read_npz
from keyfold.data.readers.parquet import read_parquet
from keyfold.data.readers.shards import is_shard
from keyfold.data.readers.tables import read_tables
from keyfold.data.source import Source, is_generic, listed, split_in
from keyfold.support.errors import DataError
from keyfold.support.files import PathLike
from keyfold.support.progress import note

SAMPLE = Path(__file__).parents[1] / "sample"

_TABLES = (".csv", ".tsv")
_ARCHIVES = (".tar.gz", ".tgz", ".tar")
_FORMATS = "a folder, a .csv, .npz or .parquet file, a CIFAR archive, hf:OWNER/NAME or 'sample'"


def read_named(name: PathLike, classes: Sequence[str] | None = None) -> Source:
    """Read the data set that a path or a name stands for. Only a `str` can be a name.

    A model's `classes` are checked before a download.
    """
    if name == "":
        raise DataError(f"the data's name is empty; give {_FORMATS}")
    if name == "sample":
        if Path(name).exists():
            note("'sample' means the packaged sample; write ./sample for your own folder.")
        return _read_folder(SAMPLE)
    if isinstance(name, str) and (name.startswith("hf:") or (name in hub.SHORT_NAMES and not Path(name).exists())):
        return hub.read_hub(name.removeprefix("hf:"), classes)
    try:
        path = Path(name).expanduser()
        if path.is_dir():
            return _read_folder(path)
        if path.is_file():
            return _read_file(path)
    except (OSError, RuntimeError) as error:
        file, reason = getattr(error, "filename", name), getattr(error, "strerror", error)
        raise DataError(f"cannot read {file}: {reason}") from None
    raise DataError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}; give {_FORMATS}")


def _read_file(path: Path) -> Source:
    name = path.name.lower()
    if name.endswith((*_TABLES, ".txt")):
        return read_tables(path, [path])
    if name.endswith(".npz"):
        return read_npz(path)
    if name.endswith(".parquet"):
        return read_parquet(path, [path])
    if name.endswith(_ARCHIVES):
        return cifar.read_cifar(path)
    if idx.NAME.fullmatch(name) or cifar.is_batch(name):
        raise DataError(f"{path} is one file of a data set; name its folder instead")
    raise DataError(f"{path} is not labelled data in a known format; give {_FORMATS}")


def _list(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return a folder's files, leaving out images, and its subfolders."""
    found = [Path(entry) for entry in entries(folder) if not has_image_suffix(entry.name) or entry.is_dir()]
    return [path for path in found if path.is_file()], [path for path in found if path.is_dir()]


def _parquet_below(folder: Path, depth: int) -> list[Path]:
    """Find Parquet files, without going through the whole of a tree of photos."""
    if depth < 2:
        with os.scandir(folder) as names:
            if any(has_image_suffix(entry.name) for entry in names):
                return []
    files, folders = _list(folder)
    found = [path for path in files if is_shard(path.name)]
    return found + [path for below in folders if depth for path in _parquet_below(below, depth - 1)]


def _has_classes(folders: list[Path]) -> bool:
    """Tell whether the subfolders of a data set's folder sort images by class, and do not just hold them."""
    if any(_list(unwrap(folder))[1] for folder in folders if split_in(folder.name) is not None):
        return True
    # A class may be called "train", but classes are not all named for splits or files.
    return len([folder for folder in folders if not is_generic(folder.name) and split_in(folder.name) is None]) > 1


def _read_folder(folder: Path) -> Source:
    files, folders = _list(folder)
    if found := [path for path in files if idx.NAME.fullmatch(path.name)]:
        return idx.read_idx(found)
    if any(cifar.is_batch(path.name) for path in files):
        return cifar.read_cifar(folder)
    # What torchvision leaves in the folder that it downloads to
    if found := [below for below in folders if below.name.startswith(("cifar-10-batches-", "cifar-100-"))]:
        if len(found) > 1:
            raise DataError(f"{folder} holds several data sets ({listed([path.name for path in found])}); name one")
        return cifar.read_cifar(found[0])
    if any(idx.NAME.fullmatch(path.name) for path in folder.glob("raw/*ubyte*")):
        return _read_folder(folder / "raw")
    if found := _parquet_below(folder, 2):
        return read_parquet(folder, found)
    if not _has_classes(folders):
        if found := [path for path in files if path.suffix.lower() in _TABLES]:
            return read_tables(folder, found)
        found = [path for path in files if path.name.lower().endswith((".npz", *_ARCHIVES))]
        if found and not folders:
            raise DataError(f"{folder} holds no class folders; name the file to read: {listed(found)}")
    return read_folders(folder)
