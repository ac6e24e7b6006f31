"""A reproduction as one HTML file."""

from keyfold.evaluation.report import html
from keyfold.papers.published import DATASETS
from keyfold.papers.results import Reproduction

_PAPERS = {
    "kda": "Taran, Rezaeifar, Holotyak and Voloshynovskiy, “Machine learning through cryptographic glasses: "
    "combating adversarial attacks by key-based diversified aggregation”, 2020",
    "dat": "Kwon and Lee, “Diversity Adversarial Training against Adversarial Attack on Deep Neural Networks”, 2021",
}


def render(report: Reproduction) -> str:
    """Return the page, with its pictures inside."""
    data = DATASETS[report.dataset].title if report.dataset else "other data"
    title = f"{report.paper.upper()} on {data}"
    return html.render("keyfold.papers", "reproduction.html", report=report, title=title, source=_PAPERS[report.paper])
