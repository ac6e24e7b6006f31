"""Keeps a command's outputs out of its inputs, where a later run would read them as data."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from keyfold.data.dataset import Data
from keyfold.support.errors import OutputError
from keyfold.support.files import PathLike, cache_home


def _real(path: PathLike) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111  (pathlib raises on an unknown user)


def _with_links(root: Path) -> set[Path]:
    """Return `root`, and the files and folders that the links anywhere below it lead to."""
    places, waiting = {root}, [root]
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if entry.name.startswith("."):
                    continue
                if entry.is_symlink() and (target := _real(entry)) not in places:
                    places.add(target)
                    waiting.append(target)
                elif entry.is_dir(follow_symlinks=False):
                    waiting.append(Path(entry))
    return places


def _refuse_overlap(outputs: Iterable[PathLike], places: set[Path], name: object) -> None:
    for output in outputs:
        real = _real(output)
        if real in places or places.intersection(real.parents):
            raise OutputError(f"{output} lies inside the input {name}: choose an output outside it")
        if real.exists() and any(place.is_relative_to(real) for place in places):
            raise OutputError(f"{output} holds the input {name}, which would be replaced: choose another output")


def check_outside(outputs: Iterable[PathLike], inputs: Iterable[PathLike | None]) -> None:
    """Raise `OutputError` if an output lies inside an input or holds one. Inputs that are not paths are passed over."""
    outputs, cache = list(outputs), _real(cache_home())
    for given in inputs:
        if given and given != "sample" and os.path.lexists(root := _real(given)):
            _refuse_overlap(outputs, _with_links(root), given)
            if cache.is_relative_to(root) and not any(part.startswith(".") for part in cache.relative_to(root).parts):
                raise OutputError(f"the cache {cache} lies inside the input {given}: set KEYFOLD_CACHE outside it")


def _trees(folders: list[Path], table: Path) -> Iterator[Path]:
    """Yield the folders' common parent. If that holds the `table` too, it is not for images alone: go a level down."""
    common = Path(os.path.commonpath(folders))
    if not table.is_relative_to(_real(common)):
        yield common
        return
    branches = defaultdict(list)
    for folder in folders:
        if folder != common:
            branches[folder.relative_to(common).parts[0]].append(folder)
    for branch in branches.values():
        yield from _trees(branch, table)


def check_outside_images(outputs: Iterable[PathLike], source: PathLike, data: Data) -> None:
    """Raise `OutputError` if an output lies in a folder of the images that the table `source` names."""
    names = (name for split in (data.train, data.val, data.test) for name in split.sources or ())
    files = [Path(name) for name in names if os.path.isfile(name)]  # noqa: PTH113  (any text may be a row's name)
    places = {_real(file) for file in files if file.is_symlink()}
    # The folders count both as they are named and where their links lead.
    for locate in (os.path.abspath, os.path.realpath):
        drives = defaultdict(list)
        for folder in (Path(locate(parent)) for parent in {file.parent for file in files}):
            drives[folder.anchor].append(folder)
        places |= {_real(tree) for folders in drives.values() for tree in _trees(folders, _real(source))}
    _refuse_overlap(outputs, places, f"images of {source}")
