"""How an image file becomes the pixels that a model sees."""

import io
import os
from typing import Literal

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from keyfold.core.errors import DataError
from keyfold.core.files import PathLike
from keyfold.core.images import shape_text
from keyfold.data import pixels

MAX_CHANNELS = 64
MAX_SIDE = 4096


class Preprocessing(BaseModel):
    """The shape of a model's input. A bundle stores it, so that every command decodes files alike.

    An image is resized to `height / crop_fraction` by `width / crop_fraction`, and its centre is cut out. With
    `resize="crop"` it keeps its proportions and covers that size; with `"squash"` it is stretched to it. Where the
    margin is odd, `crop_rounding` places the cut: `"nearest"` as torchvision and timm do, `"down"` as transformers.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    channels: int = Field(ge=1, le=MAX_CHANNELS)
    height: int = Field(ge=1, le=MAX_SIDE)
    width: int = Field(ge=1, le=MAX_SIDE)
    resize: Literal["crop", "squash"] = "crop"
    crop_fraction: float = Field(default=1.0, ge=0.5, le=1.0)
    crop_rounding: Literal["nearest", "down"] = "nearest"
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"

    @property
    def shape(self) -> tuple[int, int, int]:
        """C×H×W of one image."""
        return self.channels, self.height, self.width

    def target(self) -> pixels.Target:
        """Return the settings for the decoder, or raise `DataError` if no image file can meet them."""
        if self.channels not in (1, 3):
            raise DataError(f"image files give 1 or 3 channels, but the model takes {self.channels}: pass arrays")
        return pixels.Target(**self.model_dump())

    def decode(self, source: PathLike | bytes) -> Tensor:
        """Return an image file, given by path or content, as uint8 C×H×W."""
        item = source if isinstance(source, bytes) else os.fspath(source)
        try:
            _, content = pixels.read(item, self.target())
        except pixels.Unreadable as error:
            raise DataError(f"cannot read {item if isinstance(item, str) else 'the image'}: {error}") from None
        return torch.frombuffer(bytearray(content), dtype=torch.uint8).view(self.shape)

    def encode(self, image: Tensor) -> bytes:
        """Return a PNG file that `decode` turns back into exactly `image`, which is uint8 C×H×W.

        The file has the size that images are resized to, so resizing leaves it alone and the crop takes `image`.
        """
        target = self.target()
        if image.dtype != torch.uint8 or image.shape != self.shape:
            raise DataError(
                f"the image must be uint8 {shape_text(self.shape)}, not {image.dtype} {shape_text(image.shape)}"
            )
        width, height = pixels.resized_size(target)
        left, top, right, bottom = pixels.crop_box(width, height, target)
        margins = ((top, height - bottom), (left, width - right), (0, 0))
        padded = np.pad(image.permute(1, 2, 0).cpu().numpy(), margins, mode="edge")
        Image.fromarray(padded[..., 0] if self.channels == 1 else padded).save(file := io.BytesIO(), "PNG")
        return file.getvalue()
