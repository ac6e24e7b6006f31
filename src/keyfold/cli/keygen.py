"""`keyfold keygen`."""

from pathlib import Path
from typing import Annotated

from typer import Argument


def keygen(path: Annotated[Path, Argument(help="The new file.", show_default=False)]) -> None:
    """Write a new secret key, readable only by you. An existing file is never overwritten."""
    from keyfold.defence import Key

    Key.generate().save(path)
    print(f"Wrote a new key to {path}. Keep a copy: a model cannot be opened without its key.")
