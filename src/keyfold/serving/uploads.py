"""From a request's body to pixels. Nothing that a client sends is written to disk."""

import logging
import re
import warnings
from typing import Any

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from keyfold.data import Preprocessing
from keyfold.imaging import pixels
from keyfold.serving.limits import Refusal

_HEADER_BYTES = 1024  # How much of a part's headers is searched for its file name.
_BINARY = re.compile(rb"[\x00-\x08]")  # Bytes that no text holds.


class TooManyPixels(Refusal):
    """The files of a request decode to more pixels than were allowed."""


def silence_parsers() -> None:
    """Keep malformed uploads out of the log, and out of Python's ever-growing record of warnings already shown."""
    for name in ("python_multipart", "PIL"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", module=r"PIL\.")


def check_count(count: int, most: int) -> None:
    """Refuse a request of no images, or of more than `most`."""
    if not count:
        raise Refusal(400, "the request holds no image")
    if count > most:
        raise Refusal(413, f"a request may hold at most {most:,} images")


def split_form(body: bytes, boundary: bytes, most: int) -> list[bytes]:
    """Return the content of each part of a multipart form, in order, whatever the parts are called."""
    parts: list[bytearray] = []
    headers: list[bytearray] = []
    ended = False

    def begin() -> None:
        parts.append(bytearray())
        headers.append(bytearray())
        check_count(len(parts), most)

    def finish() -> None:
        nonlocal ended
        ended = True

    if not boundary:
        raise Refusal(400, "the form's Content-Type names no boundary")
    callbacks: Any = {
        "on_part_begin": begin,
        "on_header_value": lambda data, start, end: headers[-1].extend(data[start:end]),
        "on_header_end": lambda: headers[-1].extend(b"\n"),
        "on_part_data": lambda data, start, end: parts[-1].extend(data[start:end]),
        "on_end": finish,
    }
    try:
        MultipartParser(boundary, callbacks).write(body)
    except FormParserError:
        ended = False
    if not ended:
        raise Refusal(400, "the multipart form is malformed or cut short")
    for values, part in zip(headers, parts, strict=True):
        _refuse_text_field(bytes(values[:_HEADER_BYTES]), part)
    return [bytes(part) for part in parts]


def _refuse_text_field(header_values: bytes, content: bytearray) -> None:
    """Refuse a part that has no file name and holds text. Some clients send an image with no file name."""
    for kind, options in map(parse_options_header, header_values.splitlines()):
        if kind.lower() == b"form-data" and b"filename" not in options and not _BINARY.search(content):
            name = options.get(b"name", b"").decode(errors="replace")[:80]
            raise Refusal(400, f"the form's field {name!r} holds text, not a file: send image files only")


def decode(files: list[bytes], preprocessing: Preprocessing, max_pixels: int) -> bytes:
    """Return N image files as N×C×H×W bytes. Their headers must promise no more than `max_pixels` in all."""
    if preprocessing.channels not in (1, 3):
        raise Refusal(415, f"the model takes {preprocessing.channels} channels, which no image file has: send pixels")
    target, decoded, left = preprocessing.target(), [], max_pixels
    for number, file in enumerate(files, 1):
        try:
            (_, height, width), *_, content = pixels.read(file, target, left)
        except pixels.TooLarge:
            raise TooManyPixels(413, f"image {number} takes the request over {max_pixels:,} pixels") from None
        except pixels.Unreadable as error:
            raise Refusal(400, f"cannot read image {number}: {error}") from None
        left -= height * width
        decoded.append(content)
    return b"".join(decoded)
