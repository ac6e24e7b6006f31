"""The `keyfold` command."""

import sys
from typing import Annotated

import typer

from keyfold import __version__
from keyfold.cli import attack, audit, demo, export, keygen, predict, reproduce, serve, train
from keyfold.core.errors import KeyfoldError

# Typer's own tracebacks print local variables, among which there can be a key.
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

app.command()(demo.demo)
app.command()(train.train)
app.command()(audit.audit)
app.command()(attack.attack)
app.command()(predict.predict)
app.command()(serve.serve)
app.command()(export.export)
app.command()(reproduce.reproduce)
app.command()(keygen.keygen)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"keyfold {__version__}")
        raise typer.Exit


@app.callback()
def _keyfold(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Harden image classifiers against adversarial examples, and measure how much they withstand."""


def main(arguments: list[str] | None = None) -> None:
    """Run the command. A user's mistake ends it with a message and status 2."""
    try:
        app(arguments, prog_name="keyfold")
    except KeyfoldError as error:
        print(f"keyfold: {error}", file=sys.stderr)
        sys.exit(2)
