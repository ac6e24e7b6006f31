"""Image files to 8-bit pixels, with Pillow.

This file also runs as a script, as the worker of `workers.py`. It imports neither torch nor the rest of keyfold, so a
worker starts in milliseconds, without forking the caller or importing the caller's main module.
"""

import io
import marshal
import math
import os
import stat
import sys
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 100_000_000
# Pillow knows many more, among them EPS, which it hands to an outside program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")

_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_ORIENTATION = 0x0112

Item = str | bytes
"""An image file: its path or its content."""

Shape = tuple[int, int, int]


class Unreadable(Exception):
    """An image is refused. The message gives the reason, without the file's name."""


class TooLarge(Unreadable):
    """An image is over a limit."""


class Target(NamedTuple):
    """The fields of `Preprocessing`, in a form that a worker can use."""

    channels: int
    height: int
    width: int
    resize: str
    crop_fraction: float
    crop_rounding: str
    interpolation: str


def _content(item: Item) -> bytes:
    if isinstance(item, bytes):
        size = len(item)
    else:
        status = os.stat(item)  # noqa: PTH116  (pathlib would add a sixth to the time of a small JPEG)
        if not stat.S_ISREG(status.st_mode):
            raise Unreadable("not a regular file")
        size = status.st_size
    if size > MAX_FILE_BYTES:
        raise TooLarge(f"{size:,} bytes, over the limit of {MAX_FILE_BYTES:,}")
    if not size:
        raise Unreadable("the file is empty")
    if isinstance(item, bytes):
        return item
    with io.FileIO(item) as file:
        return file.readall()


def _open(item: Item, max_pixels: int) -> Image.Image:
    content = _content(item)
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
    except (UnidentifiedImageError, KeyError):  # KeyError: a Pillow without AVIF
        if content[:256].lstrip().startswith(b"<"):
            raise Unreadable("a web page or XML, not an image") from None
        raise Unreadable(f"not an image in a known format ({', '.join(FORMATS)})") from None
    except Image.DecompressionBombError:
        raise TooLarge(f"over the limit of {max_pixels:,} pixels") from None
    if image.width * image.height > max_pixels:
        raise TooLarge(f"{image.width}×{image.height} is over the limit of {max_pixels:,} pixels")
    return image


def looks_like_image(path: str) -> bool:
    """Tell from its header whether a file is an image, whatever its name."""
    try:
        if not Path(path).is_file():
            return False
        Image.open(path, formats=FORMATS).close()
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)
    return True


def own_channels(image: Image.Image) -> int:
    """Return 1 for an image that is stored as grey, and otherwise 3."""
    if image.mode in ("P", "PA"):
        palette = image.getpalette() or []
        return 1 if palette[0::3] == palette[1::3] == palette[2::3] else 3
    return 1 if Image.getmodebase(image.mode) == "L" else 3


def _shape(image: Image.Image) -> Shape:
    """C×H×W of the upright image, from its header."""
    # Pillow turns a TIFF by itself, and decodes the whole of a PNG to look for metadata that its header lacks.
    settled = image.format == "TIFF" or (image.format == "PNG" and "exif" not in image.info)
    turned = not settled and _orientation(image) in (5, 6, 7, 8)
    width, height = image.size[::-1] if turned else image.size
    return own_channels(image), height, width


def _orientation(image: Image.Image) -> object:
    # Most small JPEGs have no metadata, and asking for it costs a tenth of their decoding.
    if image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info:
        return 1
    return image.getexif().get(_ORIENTATION, 1)


def _eight_bits(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips deep grey images at 255, which leaves them white.
    import numpy as np

    values = np.asarray(image)
    if image.mode == "F":
        if not (values.min() >= 0 and values.max() <= 1):
            raise Unreadable("floating-point pixels outside [0, 1], so their scale is unknown")
        return Image.fromarray((values * 255).round().astype(np.uint8))
    if image.mode == "I" and image.format == "TIFF":
        raise Unreadable("signed or 32-bit integer pixels, so their scale is unknown; save it with 8 or 16 bits")
    return Image.fromarray((values >> 8).astype(np.uint8))


def plain(image: Image.Image, channels: int) -> Image.Image:
    """Return `image` upright, in 8-bit grey or RGB, with anything transparent laid on white."""
    image.load()
    if _orientation(image) != 1:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":
        image = _eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def resized_size(target: Target) -> tuple[int, int]:
    """Return the width and height that an image is resized to cover, before its centre is cut out."""
    # The small term keeps a fraction such as 224 / 232 from giving 231.
    width, height = (math.floor(side / target.crop_fraction + 1e-6) for side in (target.width, target.height))
    return width, height


def crop_box(width: int, height: int, target: Target) -> tuple[int, int, int, int]:
    """Return the left, top, right and bottom of the centre that is cut from a resized image."""
    halve = round if target.crop_rounding == "nearest" else math.floor
    left, top = halve((width - target.width) / 2), halve((height - target.height) / 2)
    return left, top, left + target.width, top + target.height


def fit(image: Image.Image, target: Target) -> bytes:
    """Resize and crop a plain image, and return its pixels in C×H×W order."""
    width, height = resized_size(target)
    if target.resize == "crop":
        if image.width * height > image.height * width:
            width = height * image.width // image.height
        else:
            height = width * image.height // image.width
    box = crop_box(width, height, target)
    resample = _FILTERS[target.interpolation]
    if width * height > 32 * target.width * target.height:
        # A long thin image would grow without bound, so only the part that is kept is resized.
        x, y = image.width / width, image.height / height
        kept = (box[0] * x, box[1] * y, min(box[2] * x, image.width), min(box[3] * y, image.height))
        image = image.resize((target.width, target.height), resample, kept)
    else:
        if image.size != (width, height):
            image = image.resize((width, height), resample)
        if image.size != (target.width, target.height):
            image = image.crop(box)
    if image.width * image.height <= 32 * 32:  # Each call to Pillow costs more than so few pixels do.
        mixed = image.tobytes()
        return b"".join([mixed[band :: target.channels] for band in range(target.channels)])
    return b"".join([image.tobytes("raw", band) for band in image.mode])


def read(item: Item, target: Target | None, max_pixels: int = MAX_PIXELS) -> tuple[Shape, bytes]:
    """Return a file's own C×H×W and its pixels as `target` wants them (none without one), or raise `Unreadable`."""
    try:
        image = _open(item, max_pixels)
        return _shape(image), fit(plain(image, target.channels), target) if target else b""
    except Unreadable:
        raise
    except Exception as error:  # On damaged input Pillow's decoders raise almost any type.
        raise Unreadable(getattr(error, "strerror", None) or f"damaged ({error})") from None


def read_many(items: list[Item], fields: dict[str, Any] | None) -> list[tuple[Shape, bytes] | str]:
    """Return for each item what `read` does, or the reason why it is unreadable."""
    target = Target(**fields) if fields else None
    results: list[tuple[Shape, bytes] | str] = []
    for item in items:
        try:
            results.append(read(item, target))
        except Unreadable as error:
            results.append(str(error))
    return results


def _serve() -> None:
    """Answer the parent's requests until it closes the pipe."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a codec prints must not land among the answers.
    while size := int.from_bytes(sys.stdin.buffer.read(8)):
        answer = marshal.dumps(read_many(*marshal.loads(sys.stdin.buffer.read(size))))
        answers.write(len(answer).to_bytes(8))
        answers.write(answer)
        answers.flush()


if __name__ == "__main__":
    _serve()
