"""Refuse files that hold more than one grey or RGB picture, since the rest would be lost."""

from typing import Any

from PIL import Image

from keyfold.imaging.target import Unreadable

_SUBFILE_TYPE, _SAMPLES, _EXTRA_SAMPLES = 254, 277, 338  # TIFF tags
_PREVIEW_OR_MASK = 0b101
_MAX_PREVIEWS = 32  # The most TIFF pages that are looked at.
_OPAQUE = 250  # Alpha from this value up counts as opaque.
_MAX_TRANSLUCENT = 0.75  # Alpha is data if a larger share of the pixels is translucent,
_MAX_LEVELS = 16  # or if it is nowhere opaque and has more levels than this.
_AS_ARRAYS = "pass all the bands as arrays, or save the file without the others"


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


def check_header(image: Any) -> None:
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


def check_alpha(image: Image.Image) -> None:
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
