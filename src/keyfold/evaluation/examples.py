"""Adversarial examples as files: one PNG an image, a table of results, and a picture to look at."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from keyfold.attacks import Attack
from keyfold.attacks.run import run_adaptively
from keyfold.attacks.universal import Sticker
from keyfold.core.losses import Goal
from keyfold.core.oracle import open_oracle
from keyfold.core.victim import Model
from keyfold.data import Data, Preprocessing, Split
from keyfold.data.decoding import shape_of
from keyfold.evaluation.report.html import styled
from keyfold.support.errors import DataError
from keyfold.support.files import as_text, is_plain_file
from keyfold.support.images import REJECTED, to_float, to_uint8
from keyfold.support.output_folders import OutputFolder
from keyfold.support.seeds import derive_seed
from keyfold.threats import Threat

TABLE, PICTURE, PATCH, _EXAMPLE = "attack.csv", "attack.png", "patch.png", "adversarial-{:05}.png"

_VALUES_AT_ONCE = 1 << 24
_PATCH_IMAGES = 1000  # The most that a universal patch is made on.
_PICTURED = 8
_LONGEST_TITLE = 14


class ExampleRow(NamedTuple):
    """One image: its true class, the decisions on the clean and the saved image, and what the attack did."""

    label: int
    before: int
    after: int
    success: bool
    distance: float
    queries: int
    method: str

    @property
    def result(self) -> str:
        """Whether the attack broke the image, the model withstood it, or the model was wrong without it."""
        if self.before != self.label:
            return "wrong already"
        return ("broken" if self.distance else "target already") if self.success else "withstood"


class ExamplesFolder(OutputFolder):
    """The folder of `keyfold attack`."""

    kind = "attack"

    def recognised(self) -> list[str]:
        """Recognise the files of a release that kept no record of them, by the table's header and numbered rows."""
        table, picture = self.path / TABLE, self.path / PICTURE
        header, *rows = (table.read_bytes() if is_plain_file(table) else b"").splitlines() or [b""]
        names = [_EXAMPLE.format(index) for index in range(len(rows))]
        numbered = all(row.startswith(f"{name},".encode()) for name, row in zip(names, rows, strict=True))
        if not (header == b"file,label,before,after,success,distance,queries" and rows and numbered):
            return []
        drawn = is_plain_file(picture) and b"Matplotlib" in picture.read_bytes()[:200]
        return [TABLE, *names, *[PICTURE] * drawn]


@dataclass(frozen=True)
class AttackedImages:
    """N×C×H×W uint8 `originals` and attacked `images`, with an outcome for each."""

    originals: Tensor
    images: Tensor
    outcomes: list[ExampleRow]
    classes: Sequence[str]
    sources: Sequence[str] | None = None
    patch: Tensor | None = None
    """The C×S×S universal patch that was put on the images, if any."""

    def files(self, reader: Preprocessing) -> Iterator[tuple[str, bytes]]:
        """Yield names and contents. `reader`, the model's preprocessing, decodes each PNG to exactly its image."""
        table = io.StringIO()
        writer = csv.writer(table, lineterminator="\n")
        writer.writerow(["file", *ExampleRow._fields[:-1], "source", "result", "method"])
        for index, one in enumerate(self.outcomes):
            name, source = _EXAMPLE.format(index), as_text(self.sources[index]) if self.sources else ""
            decisions = (as_text(self._name(label)) for label in (one.label, one.before, one.after))
            measures = str(one.success).lower(), f"{one.distance:.6g}", one.queries
            writer.writerow([name, *decisions, *measures, source, one.result, one.method])
            yield name, reader.encode(self.images[index])
        yield PICTURE, self._picture()
        if self.patch is not None:
            yield PATCH, shape_of(self.patch[None]).encode(to_uint8(self.patch))
        # The table comes last, so a folder that has one is complete.
        yield TABLE, table.getvalue().encode(errors="replace")

    def _name(self, index: int) -> str:
        return "(rejected)" if index == REJECTED else self.classes[index] if index < len(self.classes) else str(index)

    def _picture(self) -> bytes:
        """Show the first examples that the attack made, then other images if those are few."""
        made = [one.success and one.distance > 0 for one in self.outcomes]
        shown = sorted(range(len(made)), key=lambda index: not made[index])[:_PICTURED]
        with styled(1.3 * len(shown) + 0.4, 4.6) as figure:
            grid = figure.subplots(3, len(shown), squeeze=False)
            for column, index in zip(grid.T, shown, strict=True):
                original, image = to_float(self.originals[index]), to_float(self.images[index])
                gain = 0.5 / max(float((image - original).abs().max()), 1 / 255)
                outcome = self.outcomes[index]
                titles = self._name(outcome.before), f"×{gain:.3g}", self._name(outcome.after)
                pictures = original, (0.5 + gain * (image - original)).clamp(0, 1), image
                for axes, picture, title in zip(column, pictures, titles, strict=True):
                    pixels = picture.permute(1, 2, 0).cpu().numpy()
                    axes.imshow(pixels, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
                    # The font has few scripts; the table gives each name in full.
                    axes.set_title(title.encode("latin-1", "replace").decode("latin-1")[:_LONGEST_TITLE], fontsize=9)
                    axes.set(xticks=[], yticks=[], frame_on=False)
            for axes, name in zip(grid[:, 0], ("original", "change", "attacked"), strict=True):
                axes.set_ylabel(name)
            file = io.BytesIO()
            figure.savefig(file, format="png", dpi=120)
        return file.getvalue()


def make_examples(
    model: Model, test: Split, classes: Sequence[str], threat: Threat, method: Attack, *, target: int | None, seed: int
) -> AttackedImages:
    """Attack `test`, rounded to 8 bits, with examples that are 8-bit too: each outcome is that of the file."""
    if test.images.shape[1] not in (1, 3):
        raise DataError(f"a PNG file holds grey or RGB images, but these have {test.images.shape[1]} colour channels")
    originals = to_uint8(test.images)
    images = torch.empty_like(originals)
    outcomes: list[ExampleRow] = []
    goal = Goal(test.labels, None if target is None else torch.full_like(test.labels, target))
    size = max(1, _VALUES_AT_ONCE // originals[0].numel())
    with open_oracle(model, originals, seed) as oracle:
        path = oracle.under(threat)
        for first in range(0, len(test), size):
            part = slice(first, first + size)
            clean = to_float(originals[part])
            result = run_adaptively(path, clean, goal[part], threat, method, derive_seed(seed, first), eight_bit=True)
            images[part] = to_uint8(result.images)
            decisions = (oracle.respond(one.to(oracle.device), plain=True).labels for one in (clean, result.images))
            columns = test.labels[part], *decisions, result.success, result.distance, result.queries
            outcomes += map(ExampleRow._make, zip(*(column.tolist() for column in columns), result.method, strict=True))
    patch = method.patch if isinstance(method, Sticker) else None
    return AttackedImages(originals, images, outcomes, classes, test.sources, patch)


def apart_from_the_test(data: Data) -> tuple[Tensor, Data]:
    """Return images to make a universal patch on, and the data whose test split holds none of them."""
    if len(data.train) >= len(data.test):
        return data.train.sample(_PATCH_IMAGES).images, data
    if len(data.test) < 2:
        raise DataError("a universal patch needs at least two images: one to make it on, and one to measure it on")
    return data.test[1::2].sample(_PATCH_IMAGES).images, replace(data, test=data.test[::2])
