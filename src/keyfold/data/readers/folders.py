"""Folders of image files: one a class, perhaps below train/, val/ and test/."""

import os
from pathlib import Path

import numpy as np

from keyfold.core.errors import DataError
from keyfold.core.progress import note
from keyfold.data import pixels
from keyfold.data.classes import check_spelling, number
from keyfold.data.source import SPLITS, TRAIN, Encoded, Source, listed

# Formats that cannot be decoded are here too, so that such photos are named in an error rather than passed over.
IMAGE_SUFFIXES = {
    *("jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "avif", "ppm", "pgm", "pbm", "pnm"),
    *("heic", "heif", "jxl", "jp2", "dng", "cr2", "cr3", "nef", "arw", "dcm"),
}
_LITTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin", "icon\r"}


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """List a folder by name, without hidden files and what operating systems leave behind."""
    try:
        with os.scandir(folder) as found:
            kept = [entry for entry in found if entry.name[0] != "." and entry.name.lower() not in _LITTER]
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


def _is_image(path: str) -> bool:
    return has_image_suffix(path) or pixels.looks_like_image(path)


def _sift(files: list[str], others: list[str]) -> list[str]:
    images: list[str] = []
    for path in files:
        (images if _is_image(path) else others).append(path)
    return images


def _note_others(others: list[str]) -> None:
    if others:
        note(f"Passed over {len(others):,} files that are not images: {listed(others, 3)}.")


def find_images(folder: Path) -> list[str]:
    """List the image files anywhere below `folder`, sorted."""
    others: list[str] = []
    images = _sift(walk(folder), others)
    _note_others(others)
    return images


def _subfolders(folder: Path, others: list[str]) -> list[Path]:
    found = entries(folder)
    if loose := _sift([entry.path for entry in found if not _is_folder(entry)], others):
        names = listed([Path(path).name for path in loose], 3)
        raise DataError(
            f"{folder} holds images that are in no class folder ({names}): "
            "move each into a folder named for its class, or list paths and labels in a CSV"
        )
    return [Path(entry) for entry in found if _is_folder(entry)]


def read_folders(root: Path) -> Source:
    """Read class folders, each with images anywhere below it."""
    others: list[str] = []
    top = _subfolders(root, others)
    # "train" may be a class, next to "bus" and "car". A split holds class folders, where a class holds files.
    named = [folder for folder in top if folder.name.lower() in SPLITS]
    if len(named) == len(top) or any(_is_folder(entry) for folder in named for entry in entries(folder)):
        if strays := [folder.name for folder in top if folder not in named and _sift(walk(folder), others)]:
            raise DataError(
                f"{root} holds images outside its train, val and test folders: move or rename {listed(strays)}"
            )
        groups = [(SPLITS[split.name.lower()], folder) for split in named for folder in _subfolders(split, others)]
    else:
        groups = [(TRAIN, folder) for folder in top]
    paths, classes, splits = [], [], []
    for split, folder in groups:
        images = _sift(walk(folder, frozenset({os.path.realpath(root), os.path.realpath(folder.parent)})), others)
        paths += images
        classes += [os.fsencode(folder.name).decode(errors="replace")] * len(images)
        splits += [split] * len(images)
    _note_others(others)
    labels, names = number(classes)
    check_spelling(names, root)
    images_in = Encoded.from_paths(paths, root)
    return Source(
        images_in, labels, np.array(splits, np.int64), names, numbered=False, ordered=False, row_name=images_in.name
    )
