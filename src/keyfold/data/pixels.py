"""Image files to 8-bit pixels, with Pillow.

This file also runs as a script, as the worker of `workers.py`. It imports only `keyfold.imaging` and no torch, so a
worker starts in milliseconds, without forking the caller or importing the caller's main module.
"""

import io
import marshal
import os
import stat
import sys
from pathlib import Path
from typing import Any, cast

from PIL import Image, ImageOps, UnidentifiedImageError

from keyfold.imaging import depth, extras
from keyfold.imaging.geometry import fit
from keyfold.imaging.target import Range, Target
from keyfold.imaging.target import TooLarge as TooLarge
from keyfold.imaging.target import Unreadable as Unreadable

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 100_000_000
# Pillow knows many more, among them EPS, which it hands to an outside program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")

_ORIENTATION = 0x0112

Item = str | bytes
"""An image file: its path or its content."""

Shape = tuple[int, int, int]


Result = tuple[Shape, Range | None, bytes]
"""A file's own C×H×W, its own range of values if it has more than 8 bits, and its decoded pixels."""

Results = list[Result | str]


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


def _open(content: bytes, max_pixels: int) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
    except (UnidentifiedImageError, KeyError):  # KeyError: a Pillow without AVIF
        if content[:256].lstrip().startswith(b"<"):
            raise Unreadable("a web page or XML, not an image") from None
        if content.startswith((b"II*\0", b"MM\0*")):
            raise Unreadable("a TIFF that is damaged, or whose bands or number type need passing as arrays") from None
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


def plain(image: Image.Image, channels: int, target: Target | None = None) -> Image.Image:
    """Return `image` in 8-bit grey or RGB: upright and laid on white, unless `target` says otherwise."""
    image.load()
    if (not target or target.exif_rotation) and _orientation(image) != 1:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":
        image = depth.upper_bits(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if not target or target.transparency == "white":
            if target and target.strict:
                extras.check_alpha(image)
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def as_file(picture: Image.Image) -> bytes:
    """Return a Pillow image, upright, as an uncompressed file that keeps its bit depth and its alpha."""
    image = picture.copy()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "I" and all(0 <= value <= 65535 for value in cast(tuple[int, int], image.getextrema())):
        image = image.convert("I;16")
    elif image.mode[0] not in "IF":
        mode = "L" if own_channels(image) == 1 else "RGB"
        image = image.convert("RGBA").convert(f"{mode}A") if image.has_transparency_data else image.convert(mode)
    image.save(file := io.BytesIO(), "PPM" if image.mode in ("L", "RGB") else "TIFF")
    return file.getvalue()


def _read(item: Item, target: Target | None, max_pixels: int) -> Result:
    try:
        content = _content(item)
        image = _open(content, max_pixels)
        shape, own = _shape(image), None
        if not target:
            if depth.is_deep(image):
                own = depth.own_range(depth.read_values(image, content)[0])
            return shape, own, b""
        if target.strict:
            extras.check_header(image)
            if depth.is_deep(image):
                image, own = depth.to_eight_bits(image, content, target.value_range)
        return shape, own, fit(plain(image, target.channels, target), target)
    except Unreadable:
        raise
    except Exception as error:  # On damaged input Pillow's decoders raise almost any type.
        raise Unreadable(getattr(error, "strerror", None) or f"damaged ({error})") from None


def read(item: Item, target: Target, max_pixels: int = MAX_PIXELS) -> tuple[Shape, bytes]:
    """Return a file's own C×H×W and its pixels as `target` wants them, or raise `Unreadable`."""
    shape, _, content = _read(item, target, max_pixels)
    return shape, content


def read_many(items: list[Item], fields: dict[str, Any] | None) -> Results:
    """Return for each item its `Result` (with no pixels if there are no `fields`), or why it is unreadable."""
    target = Target(**fields) if fields else None
    results: Results = []
    for item in items:
        try:
            results.append(_read(item, target, MAX_PIXELS))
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
