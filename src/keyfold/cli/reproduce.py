"""`keyfold reproduce`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import keyfold as kf
from keyfold.cli import options


def reproduce(
    context: Context,
    paper: Annotated[str, Argument(metavar="PAPER", help="kda or dat.")],
    data: Annotated[str, Option(help="MNIST, Fashion-MNIST, CIFAR-10 or any other data that `keyfold train` reads.")],
    out: Annotated[Path, Option(help="The folder for the report and the run's private files.")] = Path("results"),
    scale: Annotated[
        str, Option(help="laptop, gpu for minutes on one, or paper for the published settings.")
    ] = "laptop",
    dataset: Annotated[
        str | None,
        Option(help="Whose published figures to show: mnist, fashion-mnist, cifar10 or other. By default recognised."),
    ] = None,
    arch: Annotated[str | None, Option(help="Use this built-in network for every model instead, such as tiny.")] = None,
    epochs: Annotated[int | None, Option(min=1, help="Train every network for this long instead.")] = None,
    limit: options.Limit = None,
    seed: Annotated[int | None, Option(help="Fixes all randomness but the key's. By default secret.")] = None,
    device: options.Device = None,
    ray: options.Ray = None,
) -> None:
    """Rerun a paper's experiments, with its figures beside ours. Run it again to go on after an interruption."""
    from keyfold import papers

    with kf.show_progress(), kf.cluster(ray, device):
        report = papers.reproduce(**options.given_for(papers.reproduce, context))
    print(f"Wrote {len(report.tables)} tables to {out / 'report.html'} and {out / 'report.json'}.")
    print(f"The run's key and models are in {out / 'private'}: share the report without it.")
