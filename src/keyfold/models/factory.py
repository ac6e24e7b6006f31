"""A user's own code, named as `package.module:factory` or `file.py:factory`. A bundle never names code to run."""

import functools
import importlib
import inspect
import operator
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import nn

from keyfold.models.network import Found
from keyfold.models.weights import load_weights
from keyfold.nets import Shape
from keyfold.nets.heads import blaming
from keyfold.support.errors import ModelError

NAME = re.compile(r"(.+\.py|[A-Za-z_][\w.]*):([A-Za-z_][\w.]*)")

_CLASS_COUNTS = ("classes", "num_classes", "n_classes")


@functools.cache
def _run(file: Path, _content: bytes) -> SimpleNamespace:
    # `_content` is part of the cache key, so that an edited file is run again.
    # The module never stays in sys.modules, so files of one name cannot collide, and Ray pickles classes by value.
    return SimpleNamespace(**runpy.run_path(str(file), run_name="keyfold_factory"))


def _import(where: str) -> Any:
    file = Path(where).expanduser().resolve() if where.endswith(".py") else None
    if file and not file.is_file():
        raise ModelError(f"{where} does not exist")
    # Last on the path, so that the user's files can import each other and shadow nothing that is installed.
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        with blaming(f"cannot import {where}"):
            return _run(file, file.read_bytes()) if file else importlib.import_module(where)
    except SystemExit:
        raise ModelError(f"{where} exits when imported; put its script under if __name__ == '__main__'") from None


def find(spec: str) -> Callable[..., Any]:
    """Import the function or class that `spec` names."""
    where, _, name = spec.rpartition(":")
    try:
        found = operator.attrgetter(name)(_import(where))
    except AttributeError:
        raise ModelError(f"{where} has no {name!r}") from None
    if isinstance(found, nn.Module) or not callable(found):
        raise ModelError(f"{spec} must be a function or class that makes a new network, not {type(found).__name__}")
    return found  # type: ignore[no-any-return]


def _arguments(
    factory: Callable[..., Any], shape: Shape | None, classes: int | None, placeholder: int | None
) -> dict[str, Any]:
    parameters = inspect.signature(factory).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    known = {"shape": shape} | dict.fromkeys(_CLASS_COUNTS, classes)
    arguments = {p.name: known[p.name] for p in parameters if known.get(p.name)}
    arguments |= {name: placeholder for name in needed if name in _CLASS_COUNTS and placeholder and not classes}
    if lacking := [name for name in needed if name not in arguments]:
        raise TypeError(f"it needs a value for {lacking[0]!r}; give that parameter a default")
    return arguments


def build(spec: str, shape: Shape | None, classes: int | None, weights: Path | None) -> Found:
    """Call the factory, passing `shape` (C×H×W) and `classes` to parameters of those names, or `num_classes`.

    With `weights`, `classes` may be unknown: the head is made for two classes and resized when they are loaded.
    """
    factory = find(spec)
    with blaming(f"cannot make a network with {spec}"):
        network = factory(**_arguments(factory, shape, classes, placeholder=2 if weights else None))
        if not isinstance(network, nn.Module):
            raise ModelError(f"{spec} must return a torch.nn.Module, not {type(network).__name__}")
        if weights:
            load_weights(network, weights)
    return Found(network)
