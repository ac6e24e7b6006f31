"""What a reproduction finds: tables that hold the paper's figure beside ours, and pictures."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from keyfold.support.spec import Spec


class Published(Spec):
    """A figure from a paper, for one of its networks. Where the text gives only a bound, `bound` says which."""

    value: float
    network: str | None = None
    bound: Literal["", "≥", "≤"] = ""


class Cell(Spec):
    """Our figure, if there was anything to measure, and the paper's for each network that ours stands for."""

    ours: float | None
    paper: tuple[Published, ...] = ()


Rows = Mapping[str, Mapping[str, float | None]]
"""Our figures for one table, by row and column."""

Figures = dict[tuple[str, str], tuple[Published, ...]]
"""A paper's figures for one table, by row and column."""


def cells(rows: Rows, figures: Figures) -> dict[str, dict[str, Cell]]:
    """Put the paper's figures beside ours."""
    return {
        row: {column: Cell(ours=value, paper=figures.get((row, column), ())) for column, value in values.items()}
        for row, values in rows.items()
    }


class Table(Spec):
    """Cells by row and column, in percent unless `percent` is off. `sample` says what they were measured on."""

    name: str
    title: str
    sample: str
    rows: dict[str, dict[str, Cell]]
    note: str = ""
    percent: bool = True

    @property
    def columns(self) -> list[str]:
        """The headings, which every row shares."""
        return list(next(iter(self.rows.values())))

    @property
    def compared(self) -> bool:
        """Whether the paper has a figure for any cell."""
        return any(cell.paper for row in self.rows.values() for cell in row.values())

    def text(self, value: float | None) -> str:
        """Write one of its figures."""
        return "none" if value is None else format(value, ".1f" if self.percent else ".3g")


class Picture(Spec):
    """A figure, as a data URI. The JSON report leaves the image out."""

    name: str
    title: str
    uri: str = Field(default="", exclude=True, repr=False)


class Setting(Spec):
    """One setting, at the paper's scale and in this run."""

    paper: str
    ours: str


class Reproduction(Spec):
    """One paper's experiments on one data set. `dataset` is `None` for data that the papers do not use.

    `seconds` is the time of each stage in the latest run, so reused work counts as next to nothing. `passes` is how
    many images the attacks of a stage sent through a network.
    """

    format: Literal[1] = 1
    keyfold: str
    paper: Literal["kda", "dat"]
    dataset: str | None
    scale: str
    device: str
    settings: dict[str, Setting]
    notes: tuple[str, ...]
    tables: tuple[Table, ...] = ()
    pictures: tuple[Picture, ...] = ()
    seconds: dict[str, float] = Field(default_factory=dict)
    passes: dict[str, int] = Field(default_factory=dict)
    finished: bool = False

    def table(self, name: str) -> Table:
        """Return the table called `name`, such as "Table 1"."""
        return {table.name: table for table in self.tables}[name]
