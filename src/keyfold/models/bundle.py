"""The bundle format: a private folder with `manifest.json` and one safetensors file. It holds no key, mask or code."""

import hashlib
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from pydantic import Field, ValidationError
from safetensors import SafetensorError
from torch import Tensor

from keyfold import __version__
from keyfold.core.checkpoints import Tensors, nested, packed, section
from keyfold.core.devices import Device, choose_device
from keyfold.core.errors import BundleError, KeyfoldError, ModelError, OutputError, SecretError
from keyfold.core.files import PathLike, check_folder, claim_folder, write_atomic
from keyfold.core.spec import Spec, explain
from keyfold.data import Preprocessing
from keyfold.defence import Custom, Key
from keyfold.defence.key import as_key
from keyfold.nets import ARCHITECTURES, Architecture, architecture_for
from keyfold.training import Classifier, Recipe
from keyfold.training.classifier import network_for
from keyfold.training.trainer import Arch

FORMAT = 1
MANIFEST = "manifest.json"
CHECKPOINTS = ".checkpoints"
OURS = (MANIFEST, "weights-*.safetensors", CHECKPOINTS)

_LARGEST_MANIFEST = 8 << 20
_LARGEST_WEIGHTS = 16 << 30


class Manifest(Spec):
    """What `manifest.json` holds. The recipe names the architecture; the weights' digest names their file."""

    format: Literal[1]
    keyfold: str
    recipe: Recipe
    classes: tuple[str, ...] = Field(min_length=2, max_length=100_000)
    preprocessing: Preprocessing
    key_check: str | None = Field(pattern="^[0-9a-f]{32}$")
    seeded: bool
    weights_sha256: str = Field(pattern="^[0-9a-f]{64}$")
    weights_bytes: int = Field(ge=8, le=_LARGEST_WEIGHTS)

    @property
    def weights(self) -> str:
        """The name of the weights' file."""
        return f"weights-{self.weights_sha256[:16]}.safetensors"


def key_path(bundle: PathLike) -> Path:
    """Return where a bundle's key lies by default: `model.key` beside `model/`."""
    folder = Path(bundle).absolute()
    folder = folder.resolve() if folder.name in ("", "..") else folder
    return folder.with_name(f"{folder.name}.key")


def check_vacant(folder: Path, *, overwrite: bool) -> None:
    """Raise `OutputError` if saving to `folder` would harm what is there."""
    check_folder(folder, OURS)
    if (folder / MANIFEST).exists():
        if not overwrite:
            raise OutputError(f"{folder} holds a trained model already: choose another folder, or ask to overwrite it")
        try:
            read_manifest(folder)
        except BundleError:
            raise OutputError(f"{folder} holds other work ({MANIFEST}); choose an empty or new folder") from None


def save(model: Classifier, path: PathLike, *, overwrite: bool = False) -> None:
    """Write `model` as a bundle, atomically, in a folder that only its owner can read.

    An earlier bundle there is replaced only with `overwrite`. If `train` made the key, it goes to `<path>.key` first.
    """
    if not isinstance(model, Classifier):
        raise ModelError(f"only a model from keyfold.train or keyfold.load can be saved, not {type(model).__name__}")
    folder = Path(path)
    content = packed(nested(model=model.state_dict(), data={"hashes": model.trained_on}))
    manifest = Manifest(
        format=FORMAT,
        keyfold=__version__,
        recipe=model.recipe,
        classes=model.classes,
        preprocessing=model.preprocessing,
        key_check=model.key_check,
        seeded=model.seeded,
        weights_sha256=hashlib.sha256(content).hexdigest(),
        weights_bytes=len(content),
    )
    check_vacant(folder, overwrite=overwrite)
    with claim_folder(folder, OURS, private=True):
        check_vacant(folder, overwrite=overwrite)
        beside = key_path(folder)
        if model.generated_key and not (beside.exists() and Key.load(beside) == model.generated_key):
            model.generated_key.save(beside)
        # The manifest goes last and names its own weights, so a kill at any moment leaves the old model or the new.
        write_atomic(folder / manifest.weights, content, private=True)
        write_atomic(folder / MANIFEST, manifest.model_dump_json(indent=2).encode() + b"\n", private=True)
        for stale in folder.glob("weights-*.safetensors"):
            if stale.name != manifest.weights:
                stale.unlink()


def _read(path: Path, most: int) -> bytes:
    if path.exists() and not (path.is_file() and path.resolve().parent == path.parent.resolve()):
        raise BundleError(f"{path} is not a plain file inside the bundle")
    try:
        if path.stat().st_size > most:
            raise BundleError(f"{path} is larger than it can be: the bundle is damaged")
        return path.read_bytes()
    except OSError as error:
        raise BundleError(f"cannot read {path}: {error.strerror}") from None


def read_manifest(path: PathLike) -> Manifest:
    """Return a bundle's checked manifest."""
    file = Path(path) / MANIFEST
    if not file.parent.is_dir():
        raise BundleError(f"there is no bundle at {path}: it must be the folder that training wrote")
    if (file.parent / CHECKPOINTS).is_dir() and not file.exists():
        raise BundleError(f"the training of {path} has not finished: run the same command again to go on")
    try:
        fields = json.loads(_read(file, _LARGEST_MANIFEST))
        version = fields["format"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise BundleError(f"{file} is cut short or is not a keyfold manifest") from None
    if isinstance(version, int) and version > FORMAT:
        raise BundleError(f"{path} has bundle format {version}, newer than this keyfold's {FORMAT}: upgrade keyfold")
    try:
        return Manifest.model_validate(fields)
    except ValidationError as error:
        raise BundleError(f"{file} is damaged: {explain(error)}") from None


def _read_weights(folder: Path, manifest: Manifest) -> Tensors:
    file = folder / manifest.weights
    content = _read(file, manifest.weights_bytes)
    if len(content) < manifest.weights_bytes:
        raise BundleError(f"{file} is truncated: it has {len(content):,} of {manifest.weights_bytes:,} bytes")
    if hashlib.sha256(content).hexdigest() != manifest.weights_sha256:
        raise BundleError(f"{file} is damaged: its checksum differs from the manifest's")
    try:
        return safetensors.torch.load(content)
    except (SafetensorError, KeyError, RuntimeError, ValueError):
        raise BundleError(f"{file} is not a safetensors file") from None


def _matching_key(folder: Path, manifest: Manifest, key: Key | PathLike | None) -> Key | None:
    if not manifest.recipe.layout.keyed:
        return None
    if key is None and not key_path(folder).exists():
        raise SecretError(f"{folder} needs its key: none was given, and there is no {key_path(folder)}")
    source = key_path(folder) if key is None else key
    found = as_key(source)
    if found.check != manifest.key_check:
        which = "this" if isinstance(source, Key) else str(source)
        raise SecretError(f"{which} is the wrong key: {folder} was trained with another")
    return found


def _check_size(folder: Path, manifest: Manifest, architecture: Architecture, weights: Tensors) -> None:
    """Refuse a manifest that asks for more weights than the file holds, before any memory goes to them."""
    layout, held = manifest.recipe.layout, sum(tensor.numel() for tensor in weights.values())
    needed = 0
    for j, channel in enumerate(layout.channels):
        if (channel.arch or architecture.name) in ARCHITECTURES:
            with torch.device("meta"):
                network = network_for(layout, j, architecture, manifest.preprocessing.shape, len(manifest.classes))
            needed += channel.classifiers * sum(math.prod(weight.shape) for weight in network.parameters())
        if needed > held:
            raise BundleError(f"{folder} is damaged: its weights do not fit the networks that its manifest describes")


def load(
    path: PathLike,
    key: Key | PathLike | None = None,
    *,
    arch: Arch = None,
    filter: Callable[[Tensor], Any] | None = None,
    device: Device = "cpu",
) -> Classifier:
    """Open a bundle, in evaluation mode. A keyed one needs `key`, or `<path>.key` beside it.

    A bundle never brings code with it: pass the `arch` or `filter` again if the model was trained with your own.
    """
    folder = Path(path)
    manifest = read_manifest(folder)
    recipe, key = manifest.recipe, _matching_key(folder, manifest, key)
    if arch is None and recipe.arch not in ARCHITECTURES:
        raise BundleError(
            f"{folder} was trained with the network {recipe.arch!r}, which is not built in: pass it as arch"
        )
    if isinstance(recipe.layout.filter, Custom):
        recipe = recipe.but(layout=recipe.layout.but(filter=Custom(function=filter)))
    architecture = architecture_for(recipe.arch if arch is None or recipe.arch in ARCHITECTURES else arch)
    weights = _read_weights(folder, manifest)
    try:
        _check_size(folder, manifest, architecture, weights)
        model = Classifier(recipe, architecture, manifest.classes, manifest.preprocessing, key)
        model.load_state_dict(section(weights, "model"))
        model.trained_on = weights["data/hashes"].long().flatten()
    except (RuntimeError, KeyError):
        raise BundleError(f"the weights in {folder} do not fit the network {architecture.name!r}") from None
    except ModelError:
        raise
    except KeyfoldError as error:
        raise BundleError(f"{folder} is damaged: {error}") from None
    model.seeded = manifest.seeded
    return model.to(choose_device(device))
