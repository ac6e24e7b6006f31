"""Images of more than 8 bits a value ("deep" ones), and their scaling to 8 bits.

NumPy is imported on use, since a worker that meets only 8-bit files has no need of it.
"""

import io
import math
import sys
from typing import TYPE_CHECKING, Any

from PIL import Image, ImageFile

from keyfold.imaging.target import Range, Unreadable

if TYPE_CHECKING:
    from numpy.typing import NDArray

FULL_RANGES = ((0, 65535), (0, 1))
"""What 16-bit and floating-point files mean when nothing says otherwise."""

_BITS, _PHOTOMETRIC, _PLANAR, _EXTRA_SAMPLES, _SAMPLE_FORMAT = 258, 262, 284, 338, 339  # TIFF tags


def is_deep(image: Any) -> bool:
    """Tell whether a file that is open, and not yet loaded, has more than 8 bits a value."""
    if image.mode[0] in "IF":
        return True
    if image.format == "JPEG" or image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        return bool(image.tag_v2[_BITS][0] == 16)
    if image.format == "PPM":
        return bool(image.tile[0][0] == "ppm" and image.tile[0][3][-1] == 65535)
    return image.format == "PNG" and ";16" in image.tile[0][3]


def _unpacked(content: bytes, rawmode: str) -> "NDArray[Any]":
    """Decode a file with another of Pillow's raw modes than its own."""
    import numpy as np

    image: Any = Image.open(io.BytesIO(content))
    if image.format == "PPM":
        image.tile = [ImageFile._Tile("raw", image.tile[0][1], image.tile[0][2], rawmode)]
    else:
        image.tile = [
            ImageFile._Tile(codec, box, offset, rawmode if isinstance(options, str) else (rawmode, *options[1:]))
            for codec, box, offset, options in image.tile
        ]
    return np.asarray(image)


def _colour_values(image: Any, content: bytes) -> "NDArray[Any]":
    """Pillow keeps only the upper byte of 16-bit colour. Reading with the byte order swapped gives the lower."""
    options = "RGB;16B" if image.format == "PPM" else image.tile[0][3]
    rawmode = options if isinstance(options, str) else options[0]
    if image.format == "TIFF" and (image.tag_v2.get(_PLANAR) == 2 or 1 in image.tag_v2.get(_EXTRA_SAMPLES, ())):
        raise Unreadable("16-bit colour in separate planes or with premultiplied alpha; save it as PNG")
    if rawmode == "LA;16B":
        return _unpacked(content, "RGBA").view(">u2")
    little = rawmode[-1] == "L" or (rawmode[-1] == "N" and sys.byteorder == "little")
    lower = _unpacked(content, rawmode[:-1] + ("B" if little else "L"))
    values = _unpacked(content, rawmode).astype("u2")
    values *= 256
    values += lower
    return values


def read_values(image: Any, content: bytes) -> "tuple[NDArray[Any], NDArray[Any] | None]":
    """Return a deep file's values, H×W or H×W×3, and its H×W alpha if it has any."""
    import numpy as np

    if image.mode[0] in "IF":
        values = np.asarray(image)
        if image.format == "TIFF" and image.mode == "I" and image.tag_v2.get(_SAMPLE_FORMAT, (1,))[0] == 1:
            values = values.view(np.uint32)  # Pillow has only signed 32-bit integers.
        return values, None
    values = _colour_values(image, content)
    if image.mode == "RGB":
        return values, None
    return values[..., 0] if values.shape[2] == 2 else values[..., :3], values[..., -1]


def own_range(values: "NDArray[Any]") -> Range:
    """Return the smallest usual range that holds `values`: up to 1 for floats, or that of 8, 10, 12... bits.

    Floats far from these, and negative values, are held by a power of two. A black image has the range (0, 0).
    """
    least, most = float(values.min()), float(values.max())
    if not math.isfinite(most - least):
        raise Unreadable("it holds NaN or infinite values")
    low = -(2.0 ** math.ceil(math.log2(-least))) if least < 0 else 0.0
    if most <= 0:
        return low, 0.0
    if values.dtype.kind == "f" and most <= 16:
        return low, 1.0 if 1 / 16 < most <= 1 else 2.0 ** math.ceil(math.log2(most))
    return low, 4.0 ** max(4, math.ceil(math.log2(most + 1) / 2)) - 1


def range_text(value_range: Range) -> str:
    """Write a range for a message."""
    return "{:,.10g} to {:,.10g}".format(*value_range)


def _scale(values: "NDArray[Any]", value_range: Range) -> Image.Image:
    low, high = value_range
    if values.dtype.kind == "f" or high - low < 255:
        return Image.fromarray(((values - low) * (255 / (high - low))).round().astype("u1"))
    return Image.fromarray(((values - float(low)) * (256 / (high - low + 1))).astype("u1"))  # the upper 8 bits


def to_eight_bits(image: Any, content: bytes, value_range: Range | None) -> tuple[Image.Image, Range]:
    """Return a deep file scaled from `value_range` to 8 bits, and its own range. By default that must be full."""
    values, alpha = read_values(image, content)
    own = own_range(values)
    held = f"its values run from {range_text((values.min().item(), values.max().item()))}"
    if value_range is None:
        if own not in (*FULL_RANGES, (0, 0)):
            raise Unreadable(f"{held}, and the model has no scale for such files; save it with 8 bits")
        value_range = own if any(own) else FULL_RANGES[0]
    elif values.min() < value_range[0] or values.max() > value_range[1]:
        raise Unreadable(f"{held}, outside the model's range of {range_text(value_range)}")
    scaled = _scale(values, value_range)
    if image.format == "TIFF" and image.tag_v2.get(_PHOTOMETRIC) == 0:  # 0 is white, which Pillow heeds only in 8 bits.
        scaled = scaled.point(lambda value: 255 - value)
    if alpha is not None:
        scaled.putalpha(_scale(alpha, FULL_RANGES[0] if alpha.max() > value_range[1] else (0, value_range[1])))
    scaled.info = {key: value for key, value in image.info.items() if key != "transparency"}
    return scaled, own


def upper_bits(image: Image.Image) -> Image.Image:
    """Return the upper 8 bits of 16-bit grey, or floats in [0, 1] times 255. Pillow's own conversion would clip."""
    import numpy as np

    values = np.asarray(image)
    if image.mode == "F":
        if not (values.min() >= 0 and values.max() <= 1):
            raise Unreadable("floating-point pixels outside [0, 1], so their scale is unknown")
        return Image.fromarray((values * 255).round().astype(np.uint8))
    if image.mode == "I" and image.format == "TIFF":
        raise Unreadable("signed or 32-bit integer pixels, so their scale is unknown; save it with 8 or 16 bits")
    return Image.fromarray((values >> 8).astype(np.uint8))
