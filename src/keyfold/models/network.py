"""A network that was written elsewhere, made to take images in [0, 1] and to return one logit a class."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from keyfold.core.errors import KeyfoldError, ModelError, require
from keyfold.core.images import shape_text
from keyfold.core.victim import logits_of
from keyfold.data import Preprocessing
from keyfold.data.preprocessing import MAX_CHANNELS
from keyfold.nets import Shape

Values = tuple[float, ...]
"""One value for all channels, or one for each."""

Statistics = tuple[Values, Values]
"""A mean and a standard deviation."""

HEADS = (nn.Linear, nn.Conv2d)


@dataclass(frozen=True)
class Found:
    """A network as its source gives it, and what the source says about its input and classes."""

    network: nn.Module
    preprocessing: Preprocessing | None = None
    classes: tuple[str, ...] | None = None
    statistics: Statistics | None = None


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turn whatever another's code raises into a `ModelError` that starts with `what`."""
    try:
        yield
    except KeyfoldError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise ModelError(f"{what}: {type(error).__name__}: {cause}") from error


def check_statistics(mean: Sequence[float] | None, std: Sequence[float] | None) -> Statistics | None:
    """Return a user's mean and standard deviation, in units of the [0, 1] range, or None if neither is given."""
    if mean is None and std is None:
        return None
    means, stds = tuple(map(float, [0] if mean is None else mean)), tuple(map(float, [1] if std is None else std))
    require(
        means and stds and (len(means) == len(stds) or 1 in (len(means), len(stds))),
        f"mean and std take one value, or one for each channel, not {len(means)} and {len(stds)}",
    )
    require(all(0 < value < math.inf for value in stds), f"std must be above 0, not {stds}")
    require(
        all(0 <= value <= 1 for value in means),
        f"mean is for images in [0, 1], so it cannot be {means}; divide mean and std by 255",
    )
    return means, stds


class Standardise(nn.Module):
    """`(images - mean) / std` on N×C×H×W images. Grey images come out with a channel for each value."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Values, std: Values) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class Standardised(nn.Module):
    """`network` behind its normalisation: from N×C×H×W images in [0, 1] to N×K logits."""

    def __init__(self, network: nn.Module, mean: Values, std: Values) -> None:
        super().__init__()
        self.keyfold_input = Standardise(mean, std)
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return logits_of(self.network(self.keyfold_input(images)), len(images))


def saved_statistics(weights: Path) -> Statistics | None:
    """Return the mean and std of a `Standardised` in a bundle's safetensors file, if it has one."""
    with suppress(OSError, SafetensorError):  # Loading the bundle says what is wrong with the file.
        if weights.is_file():
            with safe_open(weights, "pt") as file:
                for name in filter(lambda name: name.endswith(".keyfold_input.mean"), file.keys()):
                    mean, std = (file.get_tensor(key).flatten() for key in (name, name.removesuffix("mean") + "std"))
                    return tuple(mean[:MAX_CHANNELS].tolist()), tuple(std[:MAX_CHANNELS].tolist())
    return None


def resize_head(layer: nn.Linear | nn.Conv2d, classes: int) -> None:
    """Give `layer` new, random weights for `classes` outputs."""
    layer.weight = nn.Parameter(layer.weight.new_empty(classes, *layer.weight.shape[1:]))
    if layer.bias is not None:
        layer.bias = nn.Parameter(layer.bias.new_empty(classes))
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", classes)
    layer.reset_parameters()


def fit_head(model: nn.Module, shape: Shape, classes: int, name: str) -> None:
    """Check that `model` takes images of `shape` (C×H×W), and give it a new last layer if it needs `classes`."""
    called: list[nn.Linear | nn.Conv2d] = []

    def count_classes() -> int:
        with torch.no_grad(), blaming(f"{name} fails on images of {shape_text(shape)} (C×H×W)"):
            return logits_of(model(torch.zeros(2, *shape)), 2).shape[1]

    with ExitStack() as stack:
        for layer in model.modules():
            stack.callback(setattr, layer, "training", layer.training)
            if isinstance(layer, HEADS):
                stack.enter_context(layer.register_forward_hook(lambda layer, *_: called.append(layer)))
        model.eval()
        if (own := count_classes()) == classes:
            return
        if called and len(called[-1].weight) == own:
            resize_head(called[-1], classes)
            if count_classes() == classes:
                return
    raise ModelError(
        f"{name} has {own:,} classes where the data has {classes:,}, and does not end in a layer that can be replaced; "
        "write a factory that takes num_classes"
    )
