"""Resizing, cropping and padding, pixel for pixel as torchvision, timm and transformers do them."""

import math

from PIL import Image

from keyfold.imaging.target import Target

_MAX_RESIZED_PIXELS = 4_000_000  # A larger resized image is never made whole.


def resized_size(target: Target) -> tuple[int, int]:
    """Return the width and height that an image is resized to cover or fit, before its centre is cut out."""
    # The small term keeps a fraction such as 224 / 232 from giving 231.
    width, height = (max(1, math.floor(side / target.crop_fraction + 1e-6)) for side in (target.width, target.height))
    return width, height


def _scaled(size: tuple[int, int], target: Target) -> tuple[int, int]:
    """Return the width and height of an image of `size` once it is resized."""
    width, height = resized_size(target)
    if target.resize == "squash":
        return width, height
    if target.side_rounding == "nearest":
        ratio = (min if target.resize == "crop" else max)(size[0] / width, size[1] / height)
        width, height = round(size[0] / ratio), round(size[1] / ratio)
    elif (size[0] * height > size[1] * width) == (target.resize == "crop"):
        width = height * size[0] // size[1]
    else:
        height = width * size[1] // size[0]
    return max(1, width), max(1, height)


def crop_box(width: int, height: int, target: Target) -> tuple[int, int, int, int]:
    """Return the left, top, right and bottom of the centre of a resized image. What lies outside it is padding."""

    def half(margin: int) -> int:
        if target.crop_rounding == "down":
            return margin // 2
        return round(margin / 2) if margin >= 0 else math.ceil(margin / 2)

    left, top = half(width - target.width), half(height - target.height)
    return left, top, left + target.width, top + target.height


def fit(image: Image.Image, target: Target) -> bytes:
    """Resize, crop and pad an 8-bit grey or RGB image, and return its pixels in C×H×W order."""
    width, height = _scaled(image.size, target)
    left, top, right, bottom = crop_box(width, height, target)
    box = (max(left, 0), max(top, 0), min(right, width), min(bottom, height))
    size = (box[2] - box[0], box[3] - box[1])
    resample = Image.Resampling[target.interpolation.upper()]
    if width * height > max(32 * target.width * target.height, _MAX_RESIZED_PIXELS if target.strict else 0):
        # A long thin image would grow without bound, so only the part that is kept is resized.
        x, y = image.width / width, image.height / height
        kept = (box[0] * x, box[1] * y, min(box[2] * x, image.width), min(box[3] * y, image.height))
        image = image.resize(size, resample, kept)
    else:
        if image.size != (width, height):
            image = image.resize((width, height), resample)
        if image.size != size:
            image = image.crop(box)
    if size != (target.width, target.height):
        padded = Image.new(image.mode, (target.width, target.height), target.fill[: target.channels])
        padded.paste(image, (box[0] - left, box[1] - top))
        image = padded
    return band_by_band(image)


def band_by_band(image: Image.Image) -> bytes:
    """Return the pixels of an 8-bit grey or RGB image in C×H×W order."""
    if image.width * image.height <= 32 * 32:  # For a tiny image, one call to Pillow is faster than one a band.
        mixed = image.tobytes()
        return b"".join([mixed[band :: len(image.mode)] for band in range(len(image.mode))])
    return b"".join([image.tobytes("raw", band) for band in image.mode])
