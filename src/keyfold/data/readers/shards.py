"""Which Parquet files make which split, by the rules of the Hugging Face `datasets` library."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

from keyfold.data.source import SPLIT_NAMES, SPLITS, TRAIN, listed, split_in
from keyfold.support.errors import DataError
from keyfold.support.progress import note

PARTIAL = "partial-"
"""The hub puts this before a split's name where it has converted only the first 5 GB."""

_NAMED_SHARD = re.compile(r"(?:.*/)?([^/]+)-\d{5}-of-\d{5}[^/]*")
_CONVERTED_SHARD = re.compile(rf"(?:.*/)?(?:{PARTIAL})?([^/]+?)(?:-part\d+)?/\d{{4}}\.parquet")

Splits = dict[str, list[str]]
"""The relative paths of each split's files, by the data set's own name for the split."""


def is_shard(file: str) -> bool:
    """Tell whether a file is Parquet that may hold images. `metadata.parquet` only describes image files."""
    return file.lower().endswith(".parquet") and PurePosixPath(file).name != "metadata.parquet"


def _keyword(text: str) -> str | None:
    split = split_in(text.partition("-of-")[0])
    return None if split is None else SPLIT_NAMES[split]


def _stated(file: str) -> str | None:
    match = _NAMED_SHARD.fullmatch(file) or _CONVERTED_SHARD.fullmatch(file)
    return match[1] if match else None


def infer_splits(files: Sequence[str]) -> Splits:
    """Sort files by the first rule that fits any: the split that a shard states, or a word in its folder or name."""
    for rule in (_stated, lambda file: _keyword(file.rpartition("/")[0]), _keyword):
        found: Splits = defaultdict(list)
        for file in files:
            if name := rule(file):
                found[name].append(file)
        # A shard's prefix is a split's name only where some shard is named for a known split.
        if any(split_in(name) is not None for name in found):
            return dict(found)
    return {"train": list(files)}


def configuration(file: str) -> str:
    """Return the name of the folder that holds a file's splits."""
    folders = PurePosixPath(file).parts[: -2 if _CONVERTED_SHARD.fullmatch(file) else -1]
    return next((folder for folder in reversed(folders) if split_in(folder) is None), "")


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return len(pattern) == 1 or _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def declared_splits(files: Sequence[str], config: Mapping[str, Any]) -> Splits:
    """Sort files as one entry of `configs` in a data set's card says."""
    folder = PurePosixPath(config.get("data_dir") or "")

    def matching(patterns: str | list[str]) -> list[str]:
        globs = [(folder / pattern).parts for pattern in ([patterns] if isinstance(patterns, str) else patterns)]
        return [file for file in files if any(_matches(file.split("/"), glob) for glob in globs)]

    declared = config.get("data_files")
    if declared is None:
        found = infer_splits(matching("**"))
    elif isinstance(declared, list) and all(isinstance(entry, dict) for entry in declared):
        found = {str(entry["split"]): matching(entry["path"]) for entry in declared}
    else:
        found = {"train": matching(declared)}
    return {name: paths for name, paths in found.items() if paths}


def choose_splits(splits: Splits, where: object) -> dict[str, int]:
    """Return TRAIN, VAL or TEST for each file to read. Other splits, such as `test_corrupted`, are never mixed in."""
    roles: dict[int, str] = {}
    for word, role in SPLITS.items():
        for name in splits:
            if name.lower() == word:
                roles.setdefault(role, name)
    if not roles:
        roles = {split_in(name) or TRAIN: name for name in splits}
        if len(roles) < len(splits):
            raise DataError(f"cannot tell which splits of {where} to use: it has {listed(list(splits), 10)}")
    if others := [name for name in splits if name not in roles.values()]:
        note(f"Passed over the splits {listed(others)}: only {listed(list(roles.values()))} are read.")
    return {file: role for role, name in roles.items() for file in splits[name]}
