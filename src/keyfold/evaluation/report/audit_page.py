"""An audit as one HTML file."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.ticker import NullFormatter, PercentFormatter, StrMethodFormatter

from keyfold.evaluation.efforts import FIGURES
from keyfold.evaluation.report.html import data_uri, render, styled

_LONGEST_LEGEND = 32


def _chart(lines: Mapping[str, Sequence[tuple[float, float]]], across: str, up: str, *, log: bool = False) -> str:
    with styled() as figure:
        axes = figure.subplots()
        drawn = [axes.plot(*zip(*points, strict=True), marker="" if log else "o")[0] for points in lines.values()]
        axes.set(xlabel=across, ylabel=up, ylim=(-0.02, 1.02), xscale="log" if log else "linear")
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
            budgets[threat] = _chart(lines, f"budget ({threat.partition(':')[0]})", "accuracy")
    for attacker in FIGURES:
        if lines := {one.model: line for one in report.everyone if (line := one.success_by_queries.get(attacker))}:
            queries[attacker] = _chart(lines, "queries an image", "images broken", log=True)
    return render(
        "keyfold.evaluation.report", "audit.html", report=report, knows=FIGURES, budgets=budgets, queries=queries
    )
