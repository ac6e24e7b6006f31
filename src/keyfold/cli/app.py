"""The `keyfold` command."""

from pathlib import Path
from typing import Annotated

import typer

import keyfold as kf
from keyfold.cli import attack, audit, demo, export, predict, reproduce, serve, train
from keyfold.cli.failures import reporting_failures

# Typer's own tracebacks print local variables, which can hold a key.
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def keygen(path: Annotated[Path, typer.Argument(help="The new file.")]) -> None:
    """Write a new secret key, readable only by you. An existing file is never overwritten."""
    kf.Key.generate().save(path)
    print(f"Wrote a new key to {path}. Keep a copy: a model cannot be opened without its key.")


for command in (
    demo.demo,
    train.train,
    audit.audit,
    attack.attack,
    predict.predict,
    serve.serve,
    export.export,
    reproduce.reproduce,
    keygen,
):
    # Typer itself would exit without a message after Ctrl-C or a closed pipe.
    app.command()(reporting_failures()(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"keyfold {kf.__version__}", flush=True)
        raise typer.Exit


@app.callback()
def _keyfold(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Harden image classifiers against adversarial examples, and measure how much they withstand."""


def main(arguments: list[str] | None = None) -> None:
    """Run the command. A user's mistake ends it with a message and status 2."""
    with reporting_failures():
        app(arguments, prog_name="keyfold")
