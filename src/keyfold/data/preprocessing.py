"""How an image file becomes the pixels that a model sees."""

import io
import os
from typing import Annotated, Literal, Self

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator
from torch import Tensor

from keyfold.imaging import pixels
from keyfold.imaging.geometry import crop_box, resized_size
from keyfold.imaging.target import Target
from keyfold.support.errors import DataError
from keyfold.support.files import PathLike
from keyfold.support.images import shape_text

MAX_CHANNELS = 64
MAX_SIDE = 4096

_Byte = Annotated[int, Field(ge=0, le=255)]


class Preprocessing(BaseModel):
    """The shape of a model's input. A bundle stores it, so that every command decodes files alike.

    An image is resized to `height / crop_fraction` by `width / crop_fraction`, and its centre is cut out. With
    `resize="crop"` it keeps its proportions and covers that size, with `"border"` it keeps them and fits inside, and
    with `"squash"` it is stretched. Where the margin is odd, `crop_rounding` places the cut: `"nearest"` as torchvision
    and timm do, `"down"` as transformers. A bundle that lacks a field was made with its default.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    channels: int = Field(ge=1, le=MAX_CHANNELS)
    height: int = Field(ge=1, le=MAX_SIDE)
    width: int = Field(ge=1, le=MAX_SIDE)
    resize: Literal["crop", "squash", "border"] = "crop"
    crop_fraction: float = Field(default=1.0, ge=0.5, le=2.0)
    crop_rounding: Literal["nearest", "down"] = "nearest"
    interpolation: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"] = "bilinear"
    side_rounding: Literal["down", "nearest"] = "down"
    """How the side that follows from the image's proportions becomes a whole number."""
    fill: tuple[_Byte, _Byte, _Byte] = (0, 0, 0)
    """The colour around a resized image that is smaller than the input. A grey input takes the first value."""
    transparency: Literal["white", "ignore"] = "white"
    """Whether an image is laid on white, or its alpha is dropped."""
    exif_rotation: bool = True
    strict: bool = False
    """Refuse a file that would lose frames, bands or its scale. Otherwise, keep its first frame and upper 8 bits."""
    value_range: tuple[FiniteFloat, FiniteFloat] | None = None
    """Black and white in files of more than 8 bits a value. It needs `strict`."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.value_range and not (self.strict and self.value_range[0] < self.value_range[1]):
            raise ValueError("value_range must rise, and needs strict=True")
        return self

    @property
    def shape(self) -> tuple[int, int, int]:
        """C×H×W of one image."""
        return self.channels, self.height, self.width

    def target(self) -> Target:
        """Return the settings for the decoder, or raise `DataError` if no image file can meet them."""
        if self.channels not in (1, 3):
            raise DataError(f"image files give 1 or 3 channels, but the model takes {self.channels}: pass arrays")
        return Target(**self.model_dump())

    def decode(self, source: PathLike | bytes) -> Tensor:
        """Return an image file, given by path or content, as uint8 C×H×W."""
        item = source if isinstance(source, bytes) else os.fspath(source)
        try:
            content = pixels.read(item, self.target()).pixels
        except pixels.Unreadable as error:
            raise DataError(f"cannot read {item if isinstance(item, str) else 'the image'}: {error}") from None
        return torch.frombuffer(bytearray(content), dtype=torch.uint8).view(self.shape)

    def encode(self, image: Tensor) -> bytes:
        """Return a PNG file that `decode` turns back into exactly `image`, which is uint8 C×H×W.

        The file has the size that images are resized to, so resizing leaves it alone and the crop takes `image`.
        With a `crop_fraction` above 1 every file gets a border of `fill`, so an image without it raises `DataError`.
        """
        target = self.target()
        if image.dtype != torch.uint8 or image.shape != self.shape:
            raise DataError(
                f"the image must be uint8 {shape_text(self.shape)}, not {image.dtype} {shape_text(image.shape)}"
            )
        width, height = resized_size(target)
        left, top, _, _ = crop_box(width, height, target)
        rows = (np.arange(height) - top).clip(0, self.height - 1)
        columns = (np.arange(width) - left).clip(0, self.width - 1)
        padded = image.permute(1, 2, 0).cpu().numpy()[rows][:, columns]
        Image.fromarray(padded[..., 0] if self.channels == 1 else padded).save(file := io.BytesIO(), "PNG")
        if not torch.equal(self.decode(file.getvalue()), image.cpu()):
            raise DataError("no file decodes to this image, since the model's preprocessing puts a border around each")
        return file.getvalue()
