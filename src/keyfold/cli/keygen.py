"""`keyfold keygen`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import keyfold as kf


def keygen(path: Annotated[Path, Argument(help="The new file.")]) -> None:
    """Write a new secret key, readable only by you. An existing file is never overwritten."""
    kf.Key.generate().save(path)
    print(f"Wrote a new key to {path}. Keep a copy: a model cannot be opened without its key.")
