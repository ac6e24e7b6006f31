"""Image files to 8-bit pixels, with Pillow. A strict target refuses a file of which a part would be lost."""

import hashlib
import io
import os
import signal
import stat
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple, cast

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from keyfold.imaging import depth
from keyfold.imaging.geometry import band_by_band, fit
from keyfold.imaging.target import Range, Target
from keyfold.imaging.target import TooLarge as TooLarge
from keyfold.imaging.target import Unreadable as Unreadable

MAX_PIXELS = 80_000_000  # These two bound the memory that one hostile file can take.
MAX_FILE_BYTES = 100_000_000
# Pillow knows many more, among them EPS, which it hands to an outside program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")

Item = str | bytes
"""An image file: its path or its content."""

Shape = tuple[int, int, int]


class Result(NamedTuple):
    """What one file holds. If only its header was read, `original` and `pixels` are empty."""

    shape: Shape
    """Its own C×H×W."""
    range: Range | None
    """Its own range of values, if it has more than 8 bits."""
    original: bytes = b""
    """A `digest` of the image before it was resized or cropped."""
    pixels: bytes = b""


Results = list[Result | str]

_SUBFILE_TYPE, _SAMPLES, _EXTRA_SAMPLES = 254, 277, 338  # TIFF tags
_PREVIEW_OR_MASK = 0b101
_MAX_PREVIEWS = 32  # The most TIFF pages that are looked at.
_OPAQUE = 250  # Alpha from this value up counts as opaque.
_MAX_TRANSLUCENT = 0.75  # Alpha is data if a larger share of the pixels is translucent,
_MAX_LEVELS = 16  # or if it is nowhere opaque and has more levels than this.
_WHOLE_PIXELS, _SAMPLED_SIDE = 256 * 256, 64  # The digest of a larger image covers a grid of its pixels.
_AS_ARRAYS = "pass all the bands as arrays, or save the file without the others"


def digest(pixels: bytes | memoryview) -> bytes:
    """Return the eight bytes that stand for one 8-bit image in C×H×W order. Bundles store these."""
    return hashlib.sha256(pixels).digest()[:8]


def _original(image: Image.Image) -> bytes:
    if image.width * image.height > _WHOLE_PIXELS:
        image = image.resize((_SAMPLED_SIDE, _SAMPLED_SIDE), Image.Resampling.NEAREST)
    return digest(band_by_band(image))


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
    # Pillow rotates a TIFF by itself. Asking a PNG for metadata that its header lacks would decode all of it.
    upright = image.format == "TIFF" or (image.format == "PNG" and "exif" not in image.info)
    turned = not upright and _orientation(image) in (5, 6, 7, 8)
    width, height = image.size[::-1] if turned else image.size
    return own_channels(image), height, width


def _orientation(image: Image.Image) -> object:
    # Most small JPEGs have no metadata, and asking for it costs a tenth of their decoding.
    if image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info:
        return 1
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _has_more_pages(image: Any) -> bool:
    """Tell whether a TIFF has a second page that is neither a smaller copy of the first nor its mask."""
    try:
        for page in range(1, _MAX_PREVIEWS):
            image.seek(page)
            if not image.tag_v2.get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK:
                break
    except EOFError:
        image.seek(0)
        return False
    return True


def _check_header(image: Any) -> None:
    """Refuse further frames, pages and bands. The previews that cameras add to a JPEG (MPO) do not count."""
    if image.format == "TIFF":
        extras = image.tag_v2.get(_EXTRA_SAMPLES, ())
        bands = image.tag_v2.get(_SAMPLES, 1)
        if bands > len(image.getbands()) or ("A" in image.getbands() and not extras):
            raise Unreadable(f"it has {bands} bands, and only grey or RGB would be kept; {_AS_ARRAYS}")
        if image.is_animated and _has_more_pages(image):
            raise Unreadable("it has several pages, and only the first would be kept; save each as a file")
    elif image.format != "MPO" and getattr(image, "is_animated", False):
        raise Unreadable("it has several frames, and only the first would be kept; save each as a file")


def _check_alpha(image: Image.Image) -> None:
    """Refuse an RGBA image whose fourth band is data, such as depth or infrared, and not transparency.

    A cut-out is clear or opaque nearly everywhere. An evenly translucent image, and a shape of one colour, lose
    nothing when they are laid on white.
    """
    counts = image.getchannel("A").histogram()
    levels, total = sum(map(bool, counts)), sum(counts)
    translucent = levels > 1 and sum(counts[1:_OPAQUE]) > _MAX_TRANSLUCENT * total
    never_opaque = levels > _MAX_LEVELS and not any(counts[_OPAQUE:])
    if (translucent or never_opaque or counts[0] == total) and not image.convert("RGB").getcolors(1):
        raise Unreadable(f"its alpha band looks like data, not transparency, and would spoil the colours; {_AS_ARRAYS}")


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
                _check_alpha(image)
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


def read(item: Item, target: Target | None, max_pixels: int = MAX_PIXELS) -> Result:
    """Return a file's `Result`, with its pixels as `target` wants them, or raise `Unreadable`."""
    try:
        content = _content(item)
        image = _open(content, max_pixels)
        shape, own = _shape(image), None
        if not target:
            return Result(
                shape, depth.own_range(depth.read_values(image, content)[0]) if depth.is_deep(image) else None
            )
        if target.strict:
            _check_header(image)
            if depth.is_deep(image):
                image, own = depth.to_eight_bits(image, content, target.value_range)
        image = plain(image, target.channels, target)
        return Result(shape, own, _original(image), fit(image, target))
    except Unreadable:
        raise
    except Exception as error:  # On damaged input Pillow's decoders raise almost any type.
        raise Unreadable(getattr(error, "strerror", None) or f"damaged ({error})") from None


def read_many(items: list[Item], target: Target | None) -> Results:
    """Return for each item its `Result` (with no pixels if there is no `target`), or why it is unreadable."""
    results: Results = []
    for item in items:
        try:
            results.append(read(item, target))
        except Unreadable as error:
            results.append(str(error))
    return results


def start_worker(parent: int) -> None:
    """Silence a worker process, leave Ctrl-C to its `parent`, and have it exit if the parent is killed."""

    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Codecs print warnings about damaged files.
    if os.name == "posix":  # On Windows, a process keeps the id of a parent that is gone.
        threading.Thread(target=exit_with_parent, daemon=True).start()
