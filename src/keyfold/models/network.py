"""A network that was written elsewhere, made to take images in [0, 1] that are prepared as its library does."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from keyfold.core.logits import output_rows
from keyfold.data import Preprocessing
from keyfold.data.preprocessing import MAX_CHANNELS
from keyfold.imaging.geometry import fit
from keyfold.support.errors import require

Values = tuple[float, ...]
"""One value for all channels, or one for each."""

Statistics = tuple[Values, Values]
"""A mean and a standard deviation."""

_PROBES = ((97, 131), (149, 83), (64, 64), (301, 422), (523, 350))  # heights and widths
_TOLERANCE = 0.5
"""The mean difference in grey levels. It allows for rounding; on noise, another filter or crop is far above it."""


@dataclass(frozen=True)
class Found:
    """A network as its source gives it, and what the source says about its input and classes."""

    network: nn.Module
    preprocessing: Preprocessing | None = None
    classes: tuple[str, ...] | None = None
    statistics: Statistics | None = None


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
        return output_rows(self.network(self.keyfold_input(images)), images.shape[0])


def saved_statistics(weights: Path) -> Statistics | None:
    """Return the mean and std of a `Standardised` in a bundle's safetensors file, if it has one."""
    with suppress(OSError, SafetensorError):  # Loading the bundle says what is wrong with the file.
        if weights.is_file():
            with safe_open(weights, "pt") as file:
                for name in filter(lambda name: name.endswith(".keyfold_input.mean"), file.keys()):
                    mean, std = (file.get_tensor(key).flatten() for key in (name, name.removesuffix("mean") + "std"))
                    return tuple(mean[:MAX_CHANNELS].tolist()), tuple(std[:MAX_CHANNELS].tolist())
    return None


def matching_preprocessing(
    candidates: Iterable[Preprocessing], transform: Callable[[Image.Image], Tensor]
) -> Preprocessing | None:
    """Return the first candidate that agrees on images of noise with `transform`, which gives C×H×W in 0 to 255."""
    rng = np.random.default_rng(0)
    probes = [Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)) for size in _PROBES]
    expected: dict[int, Tensor] = {}

    def agrees(candidate: Preprocessing, index: int) -> bool:
        probe = probes[index].convert("L" if candidate.channels == 1 else "RGB")
        if index not in expected:
            expected[index] = transform(probe)
        if expected[index].shape != candidate.shape:
            return False
        own = np.frombuffer(fit(probe, candidate.target()), np.uint8)
        return bool(np.abs(expected[index].float().numpy().ravel() - own).mean() < _TOLERANCE)

    return next((one for one in candidates if all(agrees(one, index) for index in range(len(probes)))), None)
