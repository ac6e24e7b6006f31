"""Accuracy with no attacker: clean, and under the changes that another camera or another day would make."""

import io
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor

from keyfold.core.oracle import Oracle
from keyfold.data import Split
from keyfold.data.storage import batches
from keyfold.support.images import to_float, to_uint8
from keyfold.support.seeds import generator_for

Change = Callable[[Tensor], Tensor]
"""From N×C×H×W floats on the CPU to the same, not yet clipped to [0, 1]."""

# The changes are tried on at most so many images, and on fewer large ones: about this many pixel values.
_MOST_IMAGES, _MOST_VALUES, _FEWEST_IMAGES = 500, 1 << 24, 100


def _with_pillow(change: Callable[[Image.Image], Image.Image]) -> Change:
    def changed(images: Tensor) -> Tensor:
        bands = 3 if images.shape[1] == 3 else 1  # Any other number of channels is changed one at a time.
        arrays = to_uint8(images).reshape(-1, bands, *images.shape[2:]).permute(0, 2, 3, 1).squeeze(3).numpy()
        results = np.stack([np.atleast_3d(np.array(change(Image.fromarray(array)))) for array in arrays])
        return to_float(torch.from_numpy(results).permute(0, 3, 1, 2).reshape(images.shape))

    return changed


def _jpeg(image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=75)
    return Image.open(file)


def _shifted(image: Image.Image) -> Image.Image:
    return image.rotate(0, translate=(max(1, round(image.width / 25)), max(1, round(image.height / 25))))


@dataclass(frozen=True)
class Corruption:
    """An everyday change. If it has several `variants`, the worst counts."""

    description: str
    variants: tuple[Change, ...]


CORRUPTIONS = {
    "brightness": Corruption("0.15 added or taken away", tuple(partial(torch.add, other=by) for by in (0.15, -0.15))),
    "light": Corruption("0.6 of the light", (lambda images: 0.6 * images,)),
    "contrast": Corruption("half the contrast", (lambda images: images.lerp(images.mean((1, 2, 3), True), 0.5),)),
    "noise": Corruption(
        "Gaussian noise of 0.05", (lambda images: torch.normal(images, 0.05, generator=generator_for(0)),)
    ),
    "blur": Corruption(
        "a Gaussian blur of 1 pixel", (_with_pillow(lambda one: one.filter(ImageFilter.GaussianBlur(1))),)
    ),
    "jpeg": Corruption("JPEG at quality 75", (_with_pillow(_jpeg),)),
    "rotation": Corruption("a turn of 7°", (_with_pillow(lambda one: one.rotate(7, Image.Resampling.BILINEAR)),)),
    "shift": Corruption("a shift by 4% of each side", (_with_pillow(_shifted),)),
}


@dataclass(frozen=True)
class Unattacked:
    """How a model does with no attacker, and how fast."""

    right: Tensor
    """The share of draws on which each image is classified rightly."""
    corruptions: dict[str, float]
    corrupted_images: int
    """On how many of the first images the corruptions were tried."""
    query_seconds: float


def corrupted(images: Tensor, change: Change) -> Iterator[Tensor]:
    """Yield N×C×H×W `images` under `change`, as 8-bit batches."""
    return (to_uint8(change(to_float(batch.cpu())).clamp(0, 1)) for batch in batches(images))


def measure_unattacked(oracle: Oracle, test: Split) -> Unattacked:
    """Return the clean outcome of every image, and the accuracy of the first ones under each corruption."""
    labels, times = test.labels.to(oracle.device), []
    parts = list(batches(test.images))
    truths = labels.split([len(part) for part in parts])
    right = [oracle.right_rate(to_float(x.to(oracle.device)), y) for x, y in zip(parts, truths, strict=True)]
    count = min(len(test), _MOST_IMAGES, max(_FEWEST_IMAGES, _MOST_VALUES // test.images[0].numel()))
    count = count if test.mixed else len(test)

    def accuracy(change: Change) -> float:
        changed, started = list(corrupted(test.images[:count], change)), time.perf_counter()
        decisions = torch.cat([oracle.respond(to_float(batch.to(oracle.device))).labels for batch in changed])
        hits = int((decisions == labels[:count]).sum())
        times.append(time.perf_counter() - started)
        return hits / count

    corruptions = {name: min(map(accuracy, one.variants)) for name, one in CORRUPTIONS.items()}
    return Unattacked(torch.cat(right).cpu(), corruptions, count, min(times) / count)
