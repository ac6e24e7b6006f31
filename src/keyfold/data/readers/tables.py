"""CSV files of image paths and labels, as programs and spreadsheets write them."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from keyfold.data.readers.folders import entries, has_image_suffix, labelled_files, unwrap
from keyfold.data.source import SPLITS, TRAIN, Source, is_generic, listed, reading, split_in
from keyfold.support.errors import DataError

MAX_BYTES = 500_000_000  # A table is read into memory whole.

_HEADERS = {
    "path": re.compile(r"(image|img|file|photo)s?(file)?(path|name)?s?|paths?"),
    "label": re.compile(r"(label|class|category|target)(name|id|s)?"),
    "split": re.compile(r"split|set|subset|partition"),
}
_NO_LABEL = re.compile(r"|-1?|\?|(?i:#?n/a)|NA|NaN|nan|null|NULL|-?inf|#[A-Z/0]{3,}[!?]")  # the last as in #DIV/0!
_WHOLE_NUMBER = re.compile(r"\d+[.,]0+|\d([.,]\d+)?[eE]\+0\d")  # as in 3.0, 3E+00 or 3.00E+00
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}[ .,']\d{3}")
_PATH = re.compile(r"\w+[/\\].+|.+\.[A-Za-z]\w*")
_TOP = 50  # The table must start within this many rows.

Row = tuple[int, list[str]]
"""A line number and its cells."""


class _Layout(NamedTuple):
    start: int
    columns: dict[str, int]
    header: list[str]
    width: int


def _rows(text: str, delimiter: str, most: int | None = None) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    stripped = ([cell.strip() for cell in cells] for cells in reader)
    return list(islice(((reader.line_num, cells) for cells in stripped if any(cells)), most))


def _from_header(rows: list[Row], path: Path) -> _Layout | None:
    for index, (_, cells) in enumerate(rows):
        words = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
        found = {role: [i for i, word in enumerate(words) if name.fullmatch(word)] for role, name in _HEADERS.items()}
        if not (found["path"] and found["label"]):
            continue
        for role, candidates in found.items():
            found[role] = [i for i in candidates if words[i] == role] or candidates
            if len(found[role]) > 1:
                names = listed([repr(cells[i]) for i in candidates])
                raise DataError(
                    f"{path} has several columns that may hold the {role} ({names}); name just one {role!r}"
                )
        return _Layout(index + 1, {role: found[role][0] for role in found if found[role]}, cells, len(cells))
    return None


def _from_content(rows: list[Row]) -> _Layout | None:
    """Read a table of two columns without a known header: one holds file names, so the other holds labels."""
    for index, (_, cells) in enumerate(rows):
        filled = [i for i, cell in enumerate(cells) if cell]
        files = [i for i in filled if "." in cells[i] and has_image_suffix(cells[i])]
        if files:
            # Above it there may be titles and one header; any more would be rows that we failed to recognise.
            above = [row for row, (_, earlier) in enumerate(rows[:index]) if sum(map(bool, earlier)) > 1]
            if len(files) > 1 or len(filled) != 2 or len(above) > 1:
                return None
            label = sum(filled) - files[0]
            if any(_HEADERS["split"].fullmatch("".join(top[label : label + 1]).lower()) for _, top in rows[:index]):
                return None
            # A first file with an odd extension, or none, must not pass for the header.
            start = next((row for row in above if _PATH.fullmatch("".join(rows[row][1][files[0] :][:1]))), index)
            return _Layout(start, {"path": files[0], "label": label}, [], filled[-1] + 1)
    return None


def _table(path: Path) -> tuple[_Layout, list[Row]]:
    with reading(path, "a CSV file"):
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
        try:
            text = path.read_bytes().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError("it is not UTF-8 text; save it as 'CSV UTF-8'") from None
        if "\0" in text:
            raise ValueError("it is not UTF-8 text; save it as 'CSV UTF-8'")
        tops = {delimiter: _rows(text, delimiter, _TOP) for delimiter in "\t;,|"}
        for find in (lambda rows: _from_header(rows, path), _from_content):
            for delimiter, top in tops.items():
                if layout := find(top):
                    return layout, _rows(text, delimiter)[layout.start :]
        raise ValueError("found no columns of paths and labels; give it the header 'path,label'")


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class _Finder:
    """Finds a file by a path typed on any system: with backslashes, in another case, or with decomposed accents."""

    def __init__(self) -> None:
        self.listings: dict[Path, dict[str, list[str]]] = {}

    def _spellings(self, folder: Path, name: str) -> list[str]:
        if folder not in self.listings:
            self.listings[folder] = {}
            for entry in entries(folder) if folder.is_dir() else []:
                self.listings[folder].setdefault(_fold(entry.name), []).append(entry.name)
        return self.listings[folder].get(_fold(name), [])

    def find(self, base: Path, typed: str) -> Path:
        path = base / typed.replace("\\", "/")
        if path.exists():
            return path
        found = Path()
        for part in path.parts:
            spellings = [part] if (found / part).exists() else self._spellings(found, part)
            if len(spellings) != 1:
                return path
            found /= spellings[0]
        return found


def _label(text: str) -> str:
    """Undo the formats that a spreadsheet may give to a class's number."""
    if _WHOLE_NUMBER.fullmatch(text) or (text.isdecimal() and not text.isascii()):
        value = float(text.replace(",", "."))
        return str(int(value)) if value.is_integer() else text
    return text


def _check_numbers(texts: Sequence[str], root: Path) -> None:
    """Refuse a few stray words among numeric labels. Each would become a class, and all would be sorted as text."""
    words = [text for text in texts if not text.isdecimal()]
    if words and len(set(words)) == len(words) <= len(texts) / 5:
        raise DataError(f"the labels in {root} are numbers, except for {listed([repr(word) for word in words])}")


def _records(path: Path, default_split: int) -> list[tuple[str, str, int]]:
    """Return the file, label and split of each row."""
    layout, rows = _table(path)
    records, problems = [], []
    for line, cells in rows:
        if cells == layout.header:  # as where two files were joined
            continue
        cell = {role: cells[column] if column < len(cells) else "" for role, column in layout.columns.items()}
        split = SPLITS.get(cell["split"].lower()) if "split" in cell else default_split
        label = " ".join(cell["label"].split())
        if any(cells[layout.width :]):
            problems.append(f"line {line} has too many cells (put text that holds the separator in quotes)")
        elif "\n" in cell["label"] or "\r" in cell["label"]:
            problems.append(f"the label that ends on line {line} spans lines (is a quote left open?)")
        elif not cell["path"] or _NO_LABEL.fullmatch(cell["label"]):
            marked = f" (only {cell['label']!r})" if cell["label"] else ""
            lacking = f"label{marked} for {cell['path']!r}" if cell["path"] else "path"
            problems.append(f"line {line} has no {lacking}")
        elif re.search(r"[\x00-\x1f\x7f]", label):
            problems.append(f"line {line} has control characters in its label {label!r}")
        elif _GROUPED_NUMBER.fullmatch(label):
            problems.append(f"line {line} has the ambiguous label {label!r} (write numbers without separators)")
        elif split is None:
            problems.append(f"line {line} has the split {cell['split']!r}, not train, val or test")
        else:
            records.append((cell["path"], _label(label), split))
    if problems:
        raise DataError(f"in {path}, {listed(problems, 20)}")
    finder = _Finder()
    with reading(path, "a list of files"):
        bases = {}
        for split in {split for _, _, split in records}:
            first = list(islice((typed for typed, _, own in records if own == split), _TOP))
            folders = _image_folders(path, split if "split" in layout.columns else split_in(path.stem) or TRAIN)
            bases[split] = next((b for b in folders for typed in first if finder.find(b, typed).exists()), path.parent)
        found = [(finder.find(bases[split], typed), label, split) for typed, label, split in records]
        if missing := [file for file, _, _ in found if not file.exists()]:
            raise DataError(f"{len(missing):,} of {len(found):,} images in {path} do not exist: {listed(missing)}")
    return [(str(file), label, split) for file, label, split in found]


def _image_folders(table: Path, split: int) -> list[Path]:
    """List the folders that the paths of one split may start from, the likeliest first."""
    beside = [Path(entry) for entry in entries(table.parent) if entry.is_dir()]
    own = [unwrap(folder) for folder in beside if split_in(folder.name) == split]
    shared = [unwrap(folder) for folder in beside if split_in(folder.name) is None and is_generic(folder.name)]
    return [table.parent, table.with_suffix(""), table.parent / "images", *own, *shared]


def read_tables(root: Path, files: Sequence[Path]) -> Source:
    """Read one CSV file, which is `root`, or those in the folder `root` that are named for their splits."""
    files = [path for path in files if "submission" not in path.stem.lower()] or files  # Kaggle's form for answers
    splits = [split_in(path.stem) for path in files] if len(files) > 1 else [TRAIN]
    if None in splits:
        raise DataError(f"{root} holds several tables ({listed([path.name for path in files])}); name the one to use")
    records = [record for path, split in zip(files, splits, strict=True) for record in _records(path, split or TRAIN)]
    _check_numbers([label for _, label, _ in records], root)
    source = labelled_files(root, records)
    first: dict[str, tuple[int, str]] = {}
    for (file, name, _), label in zip(records, source.labels.tolist(), strict=True):
        other, other_name = first.setdefault(file, (label, name))
        if other != label:
            raise DataError(f"{root} gives {file} two labels, {other_name!r} and {name!r}")
    return source
