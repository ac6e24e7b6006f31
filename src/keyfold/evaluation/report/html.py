"""What every HTML report shares: templates that escape all text, and charts that travel inside the file."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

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
