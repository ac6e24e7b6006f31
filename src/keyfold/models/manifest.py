"""A bundle's `manifest.json`, which may come from anyone and is checked before anything is built from it."""

import hashlib
import json
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Literal

from pydantic import Field, ValidationError

from keyfold.data import Preprocessing
from keyfold.models.fingerprint import Fingerprint, Part
from keyfold.support.errors import BundleError
from keyfold.support.files import PathLike
from keyfold.support.spec import Spec, explain
from keyfold.training import Recipe
from keyfold.training.starting_weights import PUBLISHED, UNKNOWN

FORMAT = 3
MANIFEST = "manifest.json"
CHECKPOINTS = ".checkpoints"

# Limits that bound the time and memory spent on a hostile manifest.
_MAX_BYTES = 8 << 20
_MAX_OBJECTS = 10_000
_MAX_CLASSES = 100_000


class Manifest(Spec):
    """What `manifest.json` holds. The recipe names the architecture; the weights' digest names their file."""

    format: Literal[1, 2, 3]
    keyfold: str
    recipe: Recipe
    classes: tuple[str, ...] = Field(min_length=2, max_length=_MAX_CLASSES)
    preprocessing: Preprocessing
    key_check: str | None = Field(pattern="^[0-9a-f]{32}$")
    seeded: bool
    images: int = Field(ge=0, le=1 << 26)
    weights_sha256: str = Field(pattern="^[0-9a-f]{64}$")
    weights_bytes: int = Field(ge=8, le=16 << 30)
    starting_weights: str | None = Field(default=UNKNOWN, pattern=f"^([0-9a-f]{{64}}|{PUBLISHED}|{UNKNOWN})$")
    fingerprints: dict[Part, Fingerprint] = Field(default_factory=dict)

    @property
    def weights(self) -> str:
        """The name of the weights' file."""
        return f"weights-{self.weights_sha256[:16]}.safetensors"

    def content(self) -> bytes:
        """Return the file, with its own checksum."""
        fields = self.model_dump(mode="json")
        return json.dumps(fields | {"checksum": checksum_of(fields)}, indent=2, ensure_ascii=False).encode() + b"\n"


def checksum_of(fields: dict[str, Any]) -> str:
    """Return the digest of a manifest's other fields. One changed letter in a layout would give other masks."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


@contextmanager
def part_of_bundle(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """Yield one of a bundle's files, open, and its size. A link, a pipe or a device is refused."""
    try:
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode):
            raise BundleError(f"{path} is not a plain file inside the bundle")
        with path.open("rb") as file:
            yield file, status.st_size
    except OSError as error:
        raise BundleError(f"cannot read {path}: {error.strerror}") from None


def _fields_in(file: Path) -> dict[str, Any]:
    objects = items = 0

    def counted(fields: dict[str, Any]) -> dict[str, Any]:
        """Checking a value takes far more time and memory than reading it, so their number is limited."""
        nonlocal objects, items
        objects += 1
        items += len(fields) + sum(len(value) for value in fields.values() if isinstance(value, list))
        if objects > _MAX_OBJECTS or items > _MAX_CLASSES + _MAX_OBJECTS:
            raise BundleError(f"{file} describes more than any model holds: the bundle is damaged")
        return fields

    with part_of_bundle(file) as (opened, size):
        if size > _MAX_BYTES:
            raise BundleError(f"{file} is larger than it can be: the bundle is damaged")
        try:
            fields = json.loads(opened.read(size), object_hook=counted)
        except (ValueError, RecursionError):
            fields = None
    if not isinstance(fields, dict) or "format" not in fields:
        raise BundleError(f"{file} is cut short or is not a keyfold manifest")
    return fields


def read_manifest(path: PathLike) -> Manifest:
    """Return a bundle's checked manifest."""
    file = Path(path) / MANIFEST
    try:
        names = {entry.name for entry in file.parent.iterdir()}
    except (FileNotFoundError, NotADirectoryError):
        raise BundleError(f"there is no bundle at {path}: it must be the folder that training wrote") from None
    except OSError as error:
        raise BundleError(f"cannot read {path}: {error.strerror}") from None
    if CHECKPOINTS in names and MANIFEST not in names:
        raise BundleError(f"the training of {path} has not finished: run the same command again to go on")
    fields = _fields_in(file)
    version, checksum = fields["format"], fields.pop("checksum", None)
    if isinstance(version, int) and version > FORMAT:
        raise BundleError(f"{path} has bundle format {version}, newer than this keyfold's {FORMAT}: upgrade keyfold")
    try:
        if checksum != checksum_of(fields):
            raise BundleError(f"{file} is damaged or was edited: its checksum does not match")
        return Manifest.model_validate(fields)
    except ValidationError as error:
        raise BundleError(f"{file} is damaged: {explain(error)}") from None
    except (TypeError, RecursionError):
        raise BundleError(f"{file} is damaged: a field has the wrong form") from None
