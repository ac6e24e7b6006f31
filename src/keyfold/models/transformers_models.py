"""Image classifiers from transformers, by hub name or folder. No code from the repository is run."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from keyfold.core.errors import ModelError, needs_extra
from keyfold.data import Preprocessing
from keyfold.data.source import listed
from keyfold.models.network import Found, Statistics
from keyfold.models.weights import load_weights
from keyfold.nets.heads import blaming

_PROBE = (512, 1024)  # height and width


class _Classifier(nn.Module):
    """Calls a transformers model as its processor would: in BGR if `flipped`, and at any size."""

    def __init__(self, model: nn.Module, size: tuple[int, ...], flipped: bool) -> None:
        super().__init__()
        self.model, self.size, self.flipped = model, size, flipped
        self.has_positions = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters

    def forward(self, images: Tensor) -> Any:
        options = {"interpolate_pos_encoding": True} if self.has_positions and images.shape[2:] != self.size else {}
        return self.model(pixel_values=images.flip(1) if self.flipped else images, **options)


def _measure(processor: Any) -> tuple[Preprocessing, Statistics, bool]:
    """Return a processor's geometry, mean, std and whether it gives BGR.

    Each family reads its settings in its own way, so this watches what it does to plain colours and to ramps.
    """

    def process(values: Any, shape: tuple[int, int] = _PROBE) -> NDArray[np.float64]:
        pixels = np.round(255 * np.broadcast_to(values, (*shape, 3))).astype(np.uint8)
        return np.asarray(processor(Image.fromarray(pixels), return_tensors="pt")["pixel_values"][0], np.float64)

    black = process(0.0)
    if black.ndim != 3 or len(black) != 3 or black.shape != process(0.0, _PROBE[::-1]).shape:
        raise ValueError("its processor does not bring every image to one size in RGB")
    _, height, width = black.shape
    zero = black[:, height // 2, width // 2]
    gain = process(1.0)[:, height // 2, width // 2] - zero
    flipped = bool(((process([1.0, 0, 0])[:, height // 2, width // 2] - zero) / gain).argmax())

    def resized_side(axis: int) -> int:
        """A ramp from 0 to 1 across the image climbs by 1 / side a pixel once it is resized."""
        ramp = (np.indices(_PROBE)[axis, :, :, None] + 0.5) / _PROBE[axis]
        line = process(ramp)[0].mean(1 - axis)[2:-2] / gain[0]
        return round(1 / float(np.polyfit(np.arange(len(line)), line, 1)[0]))

    tall, wide = resized_side(0), resized_side(1)
    preprocessing = Preprocessing(
        channels=3,
        height=height,
        width=width,
        resize="crop" if wide / width > 1.5 * tall / height else "squash",
        crop_fraction=min(1.0, height / tall),
        crop_rounding="down",
        interpolation="bilinear" if getattr(processor, "resample", None) == Image.Resampling.BILINEAR else "bicubic",
    )
    order = slice(None, None, -1 if flipped else 1)
    return preprocessing, (tuple((-zero / gain)[order].tolist()), tuple((1 / gain)[order].tolist())), flipped


@contextmanager
def _quietly(logging: Any) -> Iterator[None]:
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def build(name: str, weights: Path | None, *, pretrained: bool, needs_head: bool) -> Found:
    """Make the classifier `name`. Unless it `needs_head`, a bare backbone will do, and gets a random head."""
    with needs_extra("transformers"):
        import transformers

    auto: Any = transformers.AutoModelForImageClassification
    # A repository's config can also name attention kernels to download and run, so that choice is made here.
    options = {"trust_remote_code": False, "attn_implementation": "eager", "dtype": torch.float32}
    with blaming(f"cannot open hf:{name}"), _quietly(transformers.logging):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type == "timm_wrapper":
            raise ModelError(f"{name} is a timm model; name it timm:{name}")
        if pretrained:
            model, loading = auto.from_pretrained(name, weights_only=True, output_loading_info=True, **options)
            if needs_head and (missing := sorted(loading["missing_keys"])):
                raise ModelError(f"hf:{name} has no trained {listed(missing, 2)}; fine-tune it with --arch")
        else:
            model = auto.from_config(config, **options)
        if weights:
            load_weights(model, weights)
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        preprocessing, statistics, flipped = _measure(processor)
        names = tuple(config.id2label[label] for label in range(config.num_labels))
    unnamed = weights or all(name == f"LABEL_{label}" for label, name in enumerate(names))
    network = _Classifier(model, preprocessing.shape[1:], flipped)
    return Found(network, preprocessing, None if unnamed else names, statistics)
