"""The result of an audit. Its fields are the keys of `report.json`; every accuracy is a fraction."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field
from rich.table import Table
from rich.text import Text

from keyfold.evaluation.efforts import CARRIED, CERTIFIED, FIGURES
from keyfold.evaluation.provenance import Provenance
from keyfold.evaluation.runner import Run
from keyfold.evaluation.shards import ExamplePicture
from keyfold.support.files import PathLike, is_plain_file
from keyfold.support.output_folders import OutputFolder

UNFINISHED = ".audits"
JSON, HTML = "report.json", "report.html"

Status = Literal["proved", "broken", "open"]


class Finding(BaseModel):
    """A caveat to the figures. `kind` is stable; `text` is for people."""

    kind: str
    text: str

    def __str__(self) -> str:
        return self.text


class ClassRow(BaseModel):
    """The `accuracy`, clean and under each attacker, on the `images` of one class."""

    label: int
    images: int
    accuracy: dict[str, float]


class PerImage(BaseModel):
    """One entry for each test image. An outcome is 1 or 0, or for a randomised model the share of draws.

    An attacker who had only the first images has shorter lists.
    """

    file: list[str] | None = None
    label: list[int]
    clean: list[float]
    robust: dict[str, list[float]]
    broken_by: dict[str, list[str | None]]
    status: list[Status] | None = None
    """With `certify`: whether each is proved, broken or wrong already, or neither."""


class Report(BaseModel):
    """What `audit` returns. It holds nothing of the key, so it can be shared."""

    report_format: Literal[1] = 1
    complete: bool = True
    """False while attackers or models are still to come. Those can lower a figure."""
    model: str
    provenance: Provenance
    keyed: bool
    images: int
    threats: list[str]
    threat_descriptions: dict[str, str] = Field(repr=False, default_factory=dict)
    clean_accuracy: float
    robust_accuracy: dict[str, float | None]
    """By attacker: the share of all images that are right and unbroken under every threat, or `None` if not run."""
    certified_accuracy: float | None = None
    """With `certify`: the share of all images that are proved to stay right under every threat."""
    not_run: dict[str, str]
    """Why each `None` above is one."""
    attacked: dict[str, int]
    """By attacker: on how many of the first images its figure is measured."""
    intervals: dict[str, tuple[float, float]]
    """The 95% interval of `"clean"` and of each attacker's figure."""
    worst_draw: dict[str, float]
    """For a randomised model, the share of images that held on every draw."""
    by_threat: dict[str, dict[str, float]]
    corruptions: dict[str, float]
    """The accuracy of the first `corrupted_images` under each everyday change."""
    corrupted_images: int
    findings: list[Finding]
    checks_passed: list[str] = Field(repr=False)
    effort: str
    queries: int
    """What each query attack could spend on one image under one threat."""
    seed: int
    seconds: float = 0.0
    versions: dict[str, str]
    curve_images: int = Field(repr=False)
    accuracy_by_budget: dict[str, list[tuple[float, float]]] = Field(repr=False)
    """By threat. At other budgets the first `curve_images` get one short attack, so those are rough upper bounds."""
    success_by_queries: dict[str, list[tuple[int, float]]] = Field(repr=False)
    classes: list[str] = Field(repr=False)
    per_class: list[ClassRow] = Field(repr=False)
    attacks: list[Run] = Field(repr=False)
    per_image: PerImage = Field(repr=False)
    pictures: list[ExamplePicture] = Field(repr=False, exclude=True, default_factory=list)
    compared_with: list["Report"] = Field(default_factory=list)
    """The other models of a side-by-side audit."""

    @property
    def everyone(self) -> list["Report"]:
        """This report and those that it is compared with."""
        return [self, *self.compared_with]

    @property
    def figures(self) -> list[str]:
        """The attackers that were asked for. `without_key` counts as asked for when both of its parts were."""
        listed = {figure for report in self.everyone for figure in report.robust_accuracy}
        whole = set(CARRIED["without_key"]) <= listed
        return [figure for figure in FIGURES if figure in listed and (whole or figure != "without_key")]

    @property
    def certifies(self) -> bool:
        """Whether proofs were asked for."""
        return any(one.certified_accuracy is not None or CERTIFIED in one.not_run for one in self.everyone)

    @property
    def lowest(self) -> tuple[str, float] | None:
        """The attacker who left the least accuracy, and that accuracy."""
        measured = [(name, value) for name, value in self.robust_accuracy.items() if value is not None]
        return min(measured, key=lambda pair: pair[1], default=None)

    @property
    def headline(self) -> tuple[str, float] | None:
        """The figure to quote: the white-box one, which counts every attacker's examples, or else the lowest."""
        white_box = self.robust_accuracy.get("white_box")
        return self.lowest if white_box is None else ("white_box", white_box)

    @property
    def attack_totals(self) -> list[Run]:
        """The runs, with those of one attack and settings added up."""
        totals: dict[str, Run] = {}
        counts = {"tried", "broken", "passes"}
        for run in self.attacks:
            if earlier := totals.get(kind := run.model_dump_json(exclude={"seed", *counts})):
                run = earlier.model_copy(update={name: getattr(earlier, name) + getattr(run, name) for name in counts})
            totals[kind] = run
        return list(totals.values())

    def table(self) -> Table:
        """Return the figures, for `rich` to print."""
        title = f"Accuracy on {self.images:,} images, {' and '.join(self.threats)}"
        table = Table("", title=title, title_justify="left", min_width=len(title), box=None, pad_edge=False)
        for report in self.everyone:
            table.add_column(Text(report.model), justify="right", overflow="fold")
        for figure in ("clean", *self.figures, *[CERTIFIED] * self.certifies):
            table.add_row(figure, *(report.cell(figure) for report in self.everyone))
        return table

    def cell(self, figure: str) -> str:
        """Return `"clean"`, `"certified"` or an attacker's figure as text."""
        value = {"clean": self.clean_accuracy, CERTIFIED: self.certified_accuracy, **self.robust_accuracy}.get(figure)
        if value is None:
            return "not run"
        fewer = f" of {count:,}" if (count := self.attacked.get(figure, self.images)) < self.images else ""
        return f"{value:.1%}{fewer}" + (f" (worst {self.worst_draw[figure]:.1%})" if self.worst_draw else "")

    def save(self, path: PathLike) -> None:
        """Write `report.json` and `report.html` into the folder `path`, in place of an earlier report."""
        from keyfold.evaluation.report.html import audit_page  # matplotlib is slow to import

        output = ReportFolder(path)
        files = [(JSON, self.model_dump_json(indent=1).encode() + b"\n"), (HTML, audit_page(self).encode())]
        with output.claim():
            output.replace(files)


class ReportFolder(OutputFolder):
    """An audit's folder."""

    kind = "audit"
    json_keys: tuple[str, ...] = ("report_format", "robust_accuracy", "versions")

    def recognised(self) -> list[str]:
        fields, page = None, self.path / HTML
        with suppress(OSError, ValueError):
            fields = is_plain_file(self.path / JSON) and json.loads((self.path / JSON).read_bytes())
        if not (isinstance(fields, dict) and all(key in fields for key in self.json_keys)):
            return []
        ours = is_plain_file(page) and b'name="generator" content="keyfold"' in page.read_bytes()[:400]
        return [JSON, HTML] if ours else [JSON]

    def owns_subfolder(self, folder: Path) -> bool:
        return folder.name == UNFINISHED  # Only whole checkpoints are ever removed from it.
