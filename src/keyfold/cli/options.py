"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from keyfold.support.errors import SettingError

_MODEL_PANEL = "Opening a model"

DataArgument = Annotated[
    str,
    Argument(
        metavar="DATA",
        help="'sample'; a folder of class folders, IDX, CIFAR or Parquet files; a CSV or .npz; or hf:OWNER/NAME.",
        show_default=False,
    ),
]
MODEL_HELP = "A bundle's folder; file.py:factory, package.module:factory, timm:NAME, hf:NAME; an .onnx file; or a URL."
ModelArgument = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)]

Threats = Annotated[
    list[str] | None,
    Option("--threat", help="linf:8/255, l2:0.5 or l0:3. Repeat it for the worst case of several.", show_default=False),
]
Device = Annotated[
    str | None, Option(help="cpu, cuda, cuda:1, mps or xpu. By default the CUDA GPU, if any.", show_default=False)
]
Limit = Annotated[int | None, Option(min=1, help="Take only so many test images.", show_default=False)]
Size = Annotated[int | None, Option(min=1, help="Resize the images to this many pixels a side.", show_default=False)]
Ray = Annotated[
    str | None, Option(metavar="ADDRESS", help="Spread the work over this Ray cluster.", show_default=False)
]

KeyFile = Annotated[
    Path | None, Option("--key", help="The key's file. By default model.key, beside model/.", show_default=False)
]
ArchAgain = Annotated[
    str | None,
    Option("--arch", help="The network that a bundle was trained with, if not built in.", rich_help_panel=_MODEL_PANEL),
]
Weights = Annotated[
    Path | None,
    Option(help="Weights for your own network: safetensors, or a .pt state dict.", rich_help_panel=_MODEL_PANEL),
]
Mean = Annotated[
    str | None,
    Option(help="What your own network expects subtracted, as 0.49,0.48,0.45.", rich_help_panel=_MODEL_PANEL),
]
Std = Annotated[str | None, Option(help="What it then expects images divided by.", rich_help_panel=_MODEL_PANEL)]


def numbers(text: str | None) -> list[float] | None:
    """Read the value of `--mean` or `--std`."""
    try:
        return None if text is None else [float(part) for part in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        raise SettingError(f"'{text}' is not a list of numbers, such as 0.485,0.456,0.406") from None
