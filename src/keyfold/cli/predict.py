"""`keyfold predict`."""

import csv
import io
import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import keyfold as kf
from keyfold.cli import options
from keyfold.support.errors import require
from keyfold.support.files import as_text

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def tolerate_any_text(encoding: str | None = None) -> None:
    """Let standard output escape the characters that its encoding lacks, or give it another `encoding`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")


def predict(
    model: options.ModelArgument,
    images: Annotated[list[Path], Argument(help="Image files, and folders of them.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    size: options.Size = None,
    key: options.KeyFile = None,
    device: options.Device = None,
    arch: options.ArchAgain = None,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
) -> None:
    """Classify image files."""
    from keyfold.data import read_images

    require(not (as_json and as_csv), "choose one of --json and --csv")
    with kf.show_progress():
        opened = kf.open_model(model, key=key, weights=weights, arch=arch, mean=mean, std=std, size=size, device=device)
        paths, pixels = read_images(images, opened.preprocessing, size=size)
        labels, scores = opened.predict(pixels)
    names = dict(enumerate(opened.classes or ()))
    confidences = [None] * len(labels) if scores is None else scores.softmax(1).amax(1).tolist()
    rows = [
        {
            "path": str(path).encode(errors="replace").decode(),
            "label": None if label == kf.REJECTED else names.get(label, str(label)),
            "index": None if label == kf.REJECTED else label,
            "confidence": confidence and round(confidence, 4),
        }
        for path, label, confidence in zip(paths, labels.tolist(), confidences, strict=True)
    ]
    tolerate_any_text("utf-8" if as_csv else None)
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
        (
            row["path"],
            "(rejected)" if row["label"] is None else row["label"],
            "" if row["confidence"] is None else f"{row['confidence']:.0%}",
        )
        for row in rows
    ]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(set_cell_size, (_CONTROL.sub("?", cell) for cell in line), widths)).rstrip())
