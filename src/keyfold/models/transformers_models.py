"""Image classifiers from transformers, by hub name or folder. No code from the repository is run."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from keyfold.data import Preprocessing
from keyfold.data.source import listed
from keyfold.models.network import Found, Statistics, matching_preprocessing
from keyfold.models.weights import load_weights
from keyfold.nets.heads import blaming
from keyfold.support.errors import ModelError, needs_extra

_ANY_SIZE = "interpolate_pos_encoding"


def _interpolates_positions(model: nn.Module) -> bool:
    """Some classifiers do not name the option, but pass it on to a part that does."""
    own = inspect.signature(model.forward).parameters
    passes_on = any(parameter.kind == parameter.VAR_KEYWORD for parameter in own.values())
    parts = model.modules() if passes_on else [model]
    return any(_ANY_SIZE in inspect.signature(part.forward).parameters for part in parts)


class _Classifier(nn.Module):
    """Calls a transformers model as its processor would: in BGR if `flipped`, and at any size."""

    def __init__(self, model: nn.Module, size: tuple[int, ...], flipped: bool) -> None:
        super().__init__()
        self.model, self.size, self.flipped = model, size, flipped
        self.has_positions = _interpolates_positions(model)

    def forward(self, images: Tensor) -> Any:
        options = {_ANY_SIZE: True} if self.has_positions and images.shape[2:] != self.size else {}
        return self.model(pixel_values=images.flip(1) if self.flipped else images, **options)


def _candidates(height: int, width: int, resample: int) -> Iterator[Preprocessing]:
    """Yield every resize and crop that gives this size. Each family of processors has its own rule for them."""
    for side in (*range(height, 2 * height + 1), *range(height - 1, height // 2, -1)):
        for resize in ("crop", "squash"):
            yield Preprocessing(
                channels=3,
                height=height,
                width=width,
                resize=resize,
                crop_fraction=height / side,
                crop_rounding="down",
                interpolation=Image.Resampling(resample).name.lower(),
                strict=True,
            )


def _describe(processor: Any, *, exact: bool) -> tuple[Preprocessing, Statistics, bool]:
    """Return the preprocessing that gives a processor's pixels, its mean and std, and whether it gives BGR."""

    def process(image: Image.Image) -> Tensor:
        return torch.as_tensor(processor(image, return_tensors="pt")["pixel_values"][0]).double()

    black, white, red = (process(Image.new("RGB", (300, 200), colour)) for colour in ("black", "white", "red"))
    if black.ndim != 3 or len(black) != 3 or black.shape != process(Image.new("RGB", (200, 300))).shape:
        raise ValueError("its processor does not bring every image to one size in RGB")
    _, height, width = black.shape
    zero, one, red = (values[:, height // 2, width // 2, None, None] for values in (black, white, red))
    gain = one - zero
    flipped = bool(((red - zero) / gain).argmax())
    order = [2, 1, 0] if flipped else [0, 1, 2]
    resample = getattr(processor, "resample", None)
    options = (height, width, Image.Resampling.BILINEAR if resample is None else resample)
    found = matching_preprocessing(_candidates(*options), lambda image: (255 * (process(image) - zero) / gain)[order])
    if exact:
        if not found:
            raise ValueError("keyfold cannot prepare images as its processor does")
        found = found.model_copy(update={"transparency": "ignore"})  # as `transformers.image_utils.load_image` does
    mean, std = (tuple(values[order].flatten().tolist()) for values in (-zero / gain, 1 / gain))
    return found or next(_candidates(*options)), (mean, std), flipped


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
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False, backend="pil")
        preprocessing, statistics, flipped = _describe(processor, exact=needs_head)
        names = tuple(config.id2label[label] for label in range(config.num_labels))
    unnamed = weights or all(name == f"LABEL_{label}" for label, name in enumerate(names))
    network = _Classifier(model, preprocessing.shape[1:], flipped)
    return Found(network, preprocessing, None if unnamed else names, statistics)
