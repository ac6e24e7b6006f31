"""The one place that checks image and label tensors."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from keyfold.support.errors import DataError

REJECTED = -1
"""The label of an image on which a model declines to decide."""

# Undoing a normalisation or resizing in float32 can leave values this far outside [0, 1].
_ROUNDING = 1e-5


def _as_tensor(value: Any, what: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    try:
        return torch.from_numpy(np.require(value, requirements=["C", "W"]))
    except (TypeError, ValueError):
        raise DataError(f"{what} must be a tensor or an array of numbers, not {type(value).__name__}") from None


def check_images(value: Any) -> Tensor:
    """Return `value` as N×C×H×W images, uint8 or float32 in [0, 1], without copying where it is that already."""
    images = _as_tensor(value, "images")
    if images.ndim != 4 or 0 in images.shape[1:]:
        raise DataError(f"images must have the shape N×C×H×W, not {shape_text(images.shape)}")
    if images.dtype == torch.uint8:
        return images
    if not images.is_floating_point():
        raise DataError(f"images must be floats in [0, 1] or uint8, not {images.dtype}")
    if len(images):
        low, high = (float(bound) for bound in images.aminmax())
        if not np.isfinite([low, high]).all():
            raise DataError("images hold NaN or infinite values")
        rounding = max(_ROUNDING, torch.finfo(images.dtype).eps)
        if low < -rounding or high > 1 + rounding:
            raise DataError(
                f"images must lie in [0, 1], but span [{low:.8g}, {high:.8g}]: "
                "divide by 255 if needed, and move normalisation into the model"
            )
        if low < 0 or high > 1:
            images = images.clamp(0, 1)
    return images.float()


def check_labels(value: Any, count: int, classes: int | None = None, what: str = "labels") -> Tensor:
    """Return `value` as `count` int64 class indices, each below `classes` if that is given."""
    labels = _as_tensor(value, what)
    if labels.shape != (count,):
        raise DataError(f"{what} must be {count} class indices, one an image, but have the shape {tuple(labels.shape)}")
    if count and labels.is_floating_point():
        raise DataError(f"{what} must be integers, not {labels.dtype}")
    labels = labels.long()
    if count:
        low, high = (int(bound) for bound in labels.aminmax())
        if low < 0 or (classes is not None and high >= classes):
            allowed = "0 or more" if classes is None else f"0 to {classes - 1} for a model of {classes} classes"
            raise DataError(f"{what} are out of range: they span {low} to {high}, but must be {allowed}")
    return labels


def to_float(images: Tensor) -> Tensor:
    """Return checked images as float32 in [0, 1]."""
    return from_levels(images) if images.dtype == torch.uint8 else images


def from_levels(levels: Tensor) -> Tensor:
    """Return whole numbers from 0 to 255 as float32 in [0, 1], with the same bits on every device."""
    # Given a plain number, CUDA would multiply by its reciprocal, and L0 would count that rounding as a change.
    return levels / levels.new_full((), 255, dtype=torch.float32)


def to_uint8(images: Tensor) -> Tensor:
    """Return images in [0, 1] as the nearest 8-bit values."""
    return images if images.dtype == torch.uint8 else (images * 255).round().to(torch.uint8)


def per_image(values: Tensor, like: Tensor) -> Tensor:
    """Shape N values so that they broadcast over the N rows of `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def offsets_from(corner: Tensor, size: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return how far the rows and the columns of H×W lie past N×2 corners: N×1×H×1 and N×1×1×W."""
    down, across = (torch.arange(size[axis], device=corner.device) - corner[:, axis, None] for axis in (0, 1))
    return down[:, None, :, None], across[:, None, None, :]


def in_square(offsets: tuple[Tensor, Tensor], side: int) -> Tensor:
    """Mark the N×1×H×W pixels whose `offsets_from` a corner lie within a square of this `side`."""
    down, across = ((offset >= 0) & (offset < side) for offset in offsets)
    return down & across


def warped(images: Tensor, *matrix: Tensor, fill: str = "border") -> Tensor:
    """Resample each image through its 2×3 affine matrix, given as six rows of N values."""
    with torch.autocast(images.device.type, enabled=False):
        grid = F.affine_grid(torch.stack(matrix, 1).view(-1, 2, 3), list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, padding_mode=fill, align_corners=False)


def shape_text(shape: tuple[int, ...]) -> str:
    """Write a shape as 3×32×32."""
    return "×".join(map(str, shape)) or "a scalar"
