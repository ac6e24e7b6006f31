"""One row of figures for each epoch: for the terminal, for `on_epoch`, and for a CSV file."""

import csv
import io
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TypedDict

from torch import Tensor

from keyfold.support.errors import OutputError
from keyfold.support.files import is_plain_file, make_folder, write_atomic, writing
from keyfold.support.progress import note


class EpochRow(TypedDict):
    """An epoch's mean training loss, and its accuracies on validation images as fractions, if there are any."""

    network: str
    epoch: int
    loss: float
    clean_accuracy: float | None
    robust_accuracy: float | None


OnEpoch = Callable[[EpochRow], object]


class EpochLog:
    """An `on_epoch` that keeps the rows in a CSV file. It replaces an earlier log, and no other file."""

    def __init__(self, path: Path) -> None:
        self.path, self.text = path, io.StringIO()
        self.writer = csv.DictWriter(self.text, list(EpochRow.__annotations__), lineterminator="\n")
        self.writer.writeheader()
        with writing(path):
            header = self.text.getvalue().encode()
            if os.path.lexists(path) and not (is_plain_file(path) and path.read_bytes().startswith(header)):
                raise OutputError(f"{path} exists, and is not a training log: choose another name")
            make_folder(path.parent, private=False)
            tempfile.TemporaryFile(dir=path.parent).close()  # A folder that cannot be written to fails now.

    def __call__(self, row: EpochRow) -> None:
        self.writer.writerow(row)
        write_atomic(self.path, self.text.getvalue().encode())


_listener: ContextVar[tuple[OnEpoch | None, set[tuple[str, int]]] | None] = ContextVar("listener", default=None)


@contextmanager
def reporting_epochs(on_epoch: OnEpoch | None) -> Iterator[None]:
    """Pass each epoch of the trainings inside the block to `on_epoch`, once."""
    token = _listener.set((on_epoch, set()))
    try:
        yield
    finally:
        _listener.reset(token)


def report_epochs(network: str, history: Tensor) -> None:
    """Report the finished epochs that have not been yet. `history` has a row for each epoch, of NaN until it ends."""
    on_epoch, reported = _listener.get() or (None, None)
    for epoch, values in enumerate(history.tolist(), 1):
        loss, clean, robust = (None if math.isnan(value) else round(value, 4) for value in values)
        if reported is None or loss is None or (network, epoch) in reported:
            continue
        reported.add((network, epoch))
        accuracies = "" if clean is None else f", validation {clean:.1%} clean and {robust:.1%} robust"
        note(f"{network.capitalize()}, epoch {epoch} of {len(history)}: loss {loss:.3f}{accuracies}")
        if on_epoch:
            on_epoch(EpochRow(network=network, epoch=epoch, loss=loss, clean_accuracy=clean, robust_accuracy=robust))
