"""HTML reports: templates that escape all text, charts that travel inside the file, and an audit's page."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter, StrMethodFormatter

from keyfold.evaluation.corruptions import CORRUPTIONS
from keyfold.evaluation.efforts import FIGURES, WITH_A_KEY
from keyfold.threats import parse_threat

COLOURS = ("#1f5fbf", "#d1600f", "#2b8a3e", "#a23b9b", "#6b7280", "#b08900", "#0b8a99", "#c2304b")

_STYLE: Any = {
    "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "figure.constrained_layout.use": True,
    "font.size": 10,
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
    "svg.hashsalt": "keyfold",
    "text.parse_math": False,
}
_LONGEST_LEGEND = 32


def render(package: str, template: str, **values: object) -> str:
    """Fill `template` from the `templates` folder of `package`. It may extend `base.html`, and use `| percent`."""
    loaders = [jinja2.PackageLoader(name) for name in (package, "keyfold.evaluation.report")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda share: f"{share:.1%}"
    return environment.get_template(template).render(**values)


@contextmanager
def styled(width: float = 4.6, height: float = 3.2) -> Iterator[Figure]:
    """Yield a figure of that many inches. Draw on it and call `data_uri` inside the block."""
    with matplotlib.rc_context(_STYLE):
        yield Figure((width, height))


def data_uri(figure: Figure) -> str:
    """Return `figure` as the `src` of an `<img>`."""
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"


def _chart(lines: Mapping[str, Sequence[tuple[float, float]]], across: str, up: str, mark: float | None = None) -> str:
    """Draw the lines with a `mark` on the horizontal axis. With none, that axis is logarithmic."""
    log = mark is None
    with styled() as figure:
        axes = figure.subplots()
        drawn = [axes.plot(*zip(*points, strict=True), marker="" if log else "o")[0] for points in lines.values()]
        axes.set(xlabel=across, ylabel=up, ylim=(-0.02, 1.02), xscale="log" if log else "linear")
        if mark is not None:
            axes.axvline(mark, color=COLOURS[4], linestyle="--", linewidth=1)
            axes.annotate("audited", (mark, 1), (4, -2), textcoords="offset points", color=COLOURS[4], va="top")
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.4g}" if not log else "{x:,.0f}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        # The chart's font has few scripts; the tables give each name in full.
        axes.legend(drawn, [name.encode("latin-1", "replace").decode("latin-1")[-_LONGEST_LEGEND:] for name in lines])
        return data_uri(figure)


def audit_page(report: Any) -> str:
    """Return the self-contained page of a `Report` and the reports that it is compared with."""
    budgets, queries = {}, {}
    for threat in report.threats:
        if lines := {one.model: line for one in report.everyone if (line := one.accuracy_by_budget.get(threat))}:
            unit, scale = (parsed := parse_threat(threat)).unit()
            scaled = {name: [(scale * budget, accuracy) for budget, accuracy in line] for name, line in lines.items()}
            budgets[threat] = _chart(scaled, unit, "accuracy", scale * parsed.radius)
    for attacker in FIGURES:
        if lines := {one.model: line for one in report.everyone if (line := one.success_by_queries.get(attacker))}:
            queries[attacker] = _chart(lines, "queries an image", "images broken")
    keyed = any(one.keyed for one in report.everyone)
    values = {"knows": FIGURES | (WITH_A_KEY if keyed else {}), "changes": CORRUPTIONS, "keyed": keyed}
    values["knows_unkeyed"] = FIGURES
    return render("keyfold.evaluation.report", "audit.html", report=report, budgets=budgets, queries=queries, **values)
