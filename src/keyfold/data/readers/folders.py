"""Folders of image files: one a class, perhaps below train/, val/ and test/."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keyfold.data.classes import number
from keyfold.data.source import TRAIN, Encoded, Source, is_generic, listed, split_in
from keyfold.imaging import pixels
from keyfold.support.errors import DataError
from keyfold.support.progress import note

# Formats that cannot be decoded are here too, so that such photos are named in an error rather than passed over.
IMAGE_SUFFIXES = {
    *("jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "avif", "ppm", "pgm", "pbm", "pnm"),
    *("heic", "heif", "jxl", "jp2", "dng", "cr2", "cr3", "nef", "arw", "dcm"),
}
_JUNK = {
    "thumbs.db",
    "ehthumbs.db",
    "desktop.ini",
    "__macosx",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "icon\r",
}
_UNLABELLED = re.compile(r"(?<![a-z])(pred|predict|predictions?|unlabell?ed|inference)(?![a-z])", re.IGNORECASE)


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """List a folder by name, without hidden files and what operating systems leave behind."""
    try:
        with os.scandir(folder) as found:
            kept = [entry for entry in found if entry.name[0] != "." and entry.name.lower() not in _JUNK]
    except OSError as error:
        raise DataError(f"cannot read {folder}: {error.strerror}") from None
    return sorted(kept, key=lambda entry: entry.name)


def walk(folder: str | Path, above: frozenset[str] = frozenset()) -> list[str]:
    """List the files anywhere below `folder`, sorted. Links are followed, unless they lead back up."""
    real = os.path.realpath(folder)
    if real in above:
        return []
    files = []
    for entry in entries(folder):
        if _is_folder(entry):
            files += walk(entry.path, above | {real})
        else:
            files.append(entry.path)
    return files


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def has_image_suffix(name: str) -> bool:
    """Tell whether a file is named like an image."""
    return name.rpartition(".")[2].lower() in IMAGE_SUFFIXES


def _keep_images(files: list[str], others: list[str]) -> list[str]:
    """Return the images among `files`, and add the rest to `others`."""
    images: list[str] = []
    for path in files:
        (images if has_image_suffix(path) or pixels.looks_like_image(path) else others).append(path)
    return images


def _note_others(others: list[str]) -> None:
    if others:
        note(f"Passed over {len(others):,} files that are not images: {listed(others, 3)}.")


def find_images(folder: Path) -> list[str]:
    """List the image files anywhere below `folder`, sorted."""
    others: list[str] = []
    images = _keep_images(walk(folder), others)
    _note_others(others)
    return images


def _subfolders(folder: Path, others: list[str]) -> list[Path]:
    found = entries(folder)
    if loose := _keep_images([entry.path for entry in found if not _is_folder(entry)], others):
        names = listed([Path(path).name for path in loose], 3)
        raise DataError(
            f"{folder} holds images that are in no class folder ({names}): "
            "move each into a folder named for its class, or list paths and labels in a CSV"
        )
    return [Path(entry) for entry in found if _is_folder(entry)]


def _folders_in(folder: Path) -> list[Path]:
    return [Path(entry) for entry in entries(folder) if _is_folder(entry)]


def unwrap(folder: Path) -> Path:
    """Step through folders that only wrap another, as in `seg_train/seg_train` or `train/images`."""
    while len(below := _folders_in(folder)) == 1 and (below[0].name == folder.name or is_generic(below[0].name)):
        a_class = split_in(below[0].name) is not None and below[0].name != folder.name and not _folders_in(below[0])
        if a_class or below[0].is_symlink() or any(has_image_suffix(entry.name) for entry in entries(folder)):
            break
        folder = below[0]
    return folder


def _split_folders(top: list[Path]) -> dict[Path, int]:
    """Return those of a data set's folders that are splits, or none if they are classes."""
    named = {folder: split for folder in top if (split := split_in(folder.name)) is not None}
    plain = {folder: split for folder, split in named.items() if is_generic(folder.name)}
    # "train" may be a class, next to "bus" and "car". A split holds class folders, where a class holds files.
    if len(plain) < len(top) and not any(map(_folders_in, plain)):
        plain = {}
    # "test tube" may be a class too. Such a name counts only if it holds classes and no other names its split.
    loose = {
        folder: split
        for folder, split in named.items()
        if list(named.values()).count(split) == 1 and len(_folders_in(unwrap(folder))) > 1
    }
    return plain | loose if len(plain | loose) >= min(2, len(top)) else plain


def _class_folders(root: Path, others: list[str]) -> list[tuple[int, Path]]:
    """Return each class folder with its split."""
    top = _subfolders(root, others)
    splits = _split_folders(top)
    if not splits:
        # An archive often unpacks to one folder that holds the data set.
        inner = _folders_in(top[0]) if len(top) == 1 and not top[0].is_symlink() else []
        if inner and (top[0].name == root.name or is_generic(top[0].name) or _split_folders(inner)):
            return _class_folders(top[0], others)
        below = {tuple(inner.name for inner in _folders_in(folder)) for folder in top}
        if len(top) > 1 and len(below) == 1 and len(names := below.pop()) > 1:
            note(f"Each class folder holds {listed(names)}. If those are the classes, merge the outer folders.")
        return [(TRAIN, folder) for folder in top]
    extra = [folder.name for folder in top if folder not in splits and _keep_images(walk(folder), others)]
    if unknown := [name for name in extra if not _UNLABELLED.search(name)]:
        raise DataError(
            f"{root} holds images outside its train, val and test folders: move or rename {listed(unknown)}"
        )
    if extra:
        note(f"Passed over {listed(extra)}: not train, validation or test.")
    return [(split, folder) for named, split in splits.items() for folder in _subfolders(unwrap(named), others)]


def labelled_files(root: Path, records: Sequence[tuple[str, str, int]]) -> Source:
    """Make a source from the path, class name and split of each file."""
    labels, names = number([name for _, name, _ in records])
    seen: dict[str, str] = {}
    for name in names:
        # Names that differ only in case are usually a typo, unless they are single letters.
        if len(name) > 1 and (other := seen.setdefault(name.casefold(), name)) != name:
            raise DataError(
                f"{root} has the classes {other!r} and {name!r}: spell them alike, or set them further apart"
            )
    images = Encoded.from_paths([path for path, _, _ in records], root)
    splits = np.array([split for _, _, split in records], np.int64)
    return Source(images, labels, splits, names, numbered=False, ordered=False, row_name=images.name)


def read_folders(root: Path) -> Source:
    """Read class folders, each with images anywhere below it."""
    others: list[str] = []
    records = []
    for split, folder in _class_folders(root, others):
        files = walk(folder, frozenset({os.path.realpath(root), os.path.realpath(folder.parent)}))
        name = os.fsencode(folder.name).decode(errors="replace")
        records += [(path, name, split) for path in _keep_images(files, others)]
    _note_others(others)
    return labelled_files(root, records)
