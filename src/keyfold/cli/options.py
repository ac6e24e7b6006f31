"""Options that several commands share."""

import inspect
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from keyfold.support.errors import KeyfoldError

_MODEL_PANEL = "Opening a model"


def given_for(function: Callable[..., object], context: Context) -> dict[str, Any]:
    """Return the command's options that have a value and are named like a parameter of `function`."""
    names = inspect.signature(function).parameters
    return {name: value for name, value in context.params.items() if name in names and value is not None}


def command_line(context: Context) -> str:
    """Return the command as it was given, with its options in a fixed order."""
    words = context.command_path.split()
    for parameter in context.command.params:
        value, source = context.params[parameter.name or ""], context.get_parameter_source(parameter.name or "")
        if source and source.name == "COMMANDLINE":
            flag = [word for word in parameter.opts[:1] if word.startswith("-")]
            values = [",".join(map(str, value))] if parameter.name in ("mean", "std") else value
            for one in values if isinstance(values, list | tuple) else [values]:
                words += flag if one is True else [*flag, str(one)]
    return shlex.join(words)


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        raise KeyfoldError(f"'{text}' is not a list of numbers, such as 0.485,0.456,0.406") from None


def _per_channel(text: str) -> Any:
    return Option(help=text, parser=_numbers, metavar="NUMBERS", rich_help_panel=_MODEL_PANEL)


_DATA_HELP = "'sample'; a folder of class folders, IDX, CIFAR or Parquet files; a CSV or .npz; or hf:OWNER/NAME."
DataArgument = Annotated[str, Argument(metavar="DATA", help=_DATA_HELP)]
MODEL_HELP = "A bundle's folder; file.py:factory, package.module:factory, timm:NAME, hf:NAME; an .onnx file; or a URL."
ModelArgument = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]
BundleArgument = Annotated[Path, Argument(metavar="MODEL", help="A bundle's folder.")]

THREAT_HELP = "linf:8/255, l2:0.5, l1:12, l0:3, patch:5, patch:2% or spatial:30,3"
Threats = Annotated[
    list[str] | None,
    Option("--threat", help=f"{THREAT_HELP}. Repeat it for the worst case of several."),
]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, mps or xpu. By default the CUDA GPU, if any.")]
Limit = Annotated[int | None, Option(min=1, help="Take only this many test images.")]
Size = Annotated[int | None, Option(min=1, help="Resize the images to this many pixels a side.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Spread the work over this Ray cluster.")]

KeyFile = Annotated[Path | None, Option("--key", help="The key's file. By default model.key, beside model/.")]
ArchAgain = Annotated[
    str | None,
    Option("--arch", help="The network that a bundle was trained with, if not built in.", rich_help_panel=_MODEL_PANEL),
]
Weights = Annotated[
    Path | None,
    Option(help="Weights for your own network: safetensors, or a .pt state dict.", rich_help_panel=_MODEL_PANEL),
]
Mean = Annotated[Sequence[float] | None, _per_channel("What your own network expects subtracted, as 0.49,0.48,0.45.")]
Std = Annotated[Sequence[float] | None, _per_channel("What it then expects images divided by.")]
