"""`keyfold predict`."""

import csv
import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from keyfold.cli import options

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def as_text(cell: Any) -> Any:
    """Keep a spreadsheet from running a file or class name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def predict(
    model: Annotated[Path, Argument(metavar="MODEL", help="A bundle's folder.", show_default=False)],
    images: Annotated[list[Path], Argument(help="Image files, and folders of them.", show_default=False)],
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    key: options.KeyFile = None,
    device: options.Device = None,
    arch: options.ArchAgain = None,
) -> None:
    """Classify image files."""
    from keyfold.core.errors import require
    from keyfold.core.images import REJECTED
    from keyfold.core.progress import show_progress
    from keyfold.data import read_images
    from keyfold.models.opening import open_bundle

    require(not (as_json and as_csv), "choose one of --json and --csv")
    classifier = open_bundle(model, key=key, arch=arch, device=device)
    with show_progress():
        paths, pixels = read_images(images, classifier.preprocessing)
        labels, scores = classifier.predict(pixels)
    assert scores is not None
    rows = [
        {
            "path": str(path).encode(errors="replace").decode(),
            "label": None if label == REJECTED else classifier.classes[label],
            "index": None if label == REJECTED else label,
            "confidence": round(confidence, 4),
        }
        for path, label, confidence in zip(paths, labels.tolist(), scores.softmax(1).amax(1).tolist(), strict=True)
    ]
    if as_json:
        print(json.dumps(rows, indent=1))
    elif as_csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerows([rows[0], *(map(as_text, row.values()) for row in rows)])
    else:
        _print_table(rows)


def _print_table(rows: list[dict[str, Any]]) -> None:
    """Line up the columns. A `rich` table would take 25 times as long as the predictions."""
    from rich.cells import cell_len, set_cell_size

    lines = [("image", "label", "confidence")] + [
        (row["path"], "(rejected)" if row["label"] is None else row["label"], f"{row['confidence']:.0%}")
        for row in rows
    ]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(set_cell_size, (_CONTROL.sub("?", cell) for cell in line), widths)).rstrip())
