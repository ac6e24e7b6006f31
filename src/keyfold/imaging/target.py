"""The decoder's settings and its errors."""

from typing import NamedTuple

Range = tuple[float, float]
"""The values that stand for black and for white."""


class Unreadable(Exception):
    """An image is refused. The message gives the reason, without the file's name."""


class TooLarge(Unreadable):
    """An image is over a limit."""


class Target(NamedTuple):
    """The fields of `Preprocessing`, as a tuple that a worker can unpickle without importing torch."""

    channels: int
    height: int
    width: int
    resize: str
    crop_fraction: float
    crop_rounding: str
    interpolation: str
    side_rounding: str
    fill: tuple[int, ...]
    transparency: str
    exif_rotation: bool
    value_range: Range | None
    strict: bool
