"""The bundle format: a private folder with `manifest.json` and one safetensors file. It holds no key, mask or code."""

import hashlib
import shlex
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from keyfold import __version__
from keyfold.defence import Custom, Key
from keyfold.defence.key import as_key
from keyfold.models.architecture import NamedNetwork, is_architecture, named_architecture
from keyfold.models.fingerprint import check_fingerprints, take_fingerprints
from keyfold.models.manifest import CHECKPOINTS, FORMAT, MANIFEST, Manifest, part_of_bundle, read_manifest
from keyfold.models.network import saved_statistics
from keyfold.nets import ARCHITECTURES, Architecture, architecture_for
from keyfold.support.checkpoints import Tensors, laid_out_as_checkpoints, nested, packed, section
from keyfold.support.devices import Device, choose_device
from keyfold.support.errors import BundleError, KeyfoldError, ModelError, OutputError, SecretError, first_line, require
from keyfold.support.files import PathLike
from keyfold.support.output_folders import RECORD, OutputFolder, file_digest
from keyfold.support.seeds import fork_rng
from keyfold.training import Classifier
from keyfold.training.classifier import network_for
from keyfold.training.planning import Arch
from keyfold.training.starting_weights import UNKNOWN, starting_weights

_HEADER_BYTES_PER_TENSOR = 256  # An upper bound on a tensor's entry in a safetensors header, apart from its name.


def key_path(bundle: PathLike) -> Path:
    """Return where a bundle's key lies by default: `model.key` beside `model/`."""
    folder = Path(bundle).absolute()
    folder = folder.resolve() if folder.name in ("", "..") else folder
    return folder.with_name(f"{folder.name}.key")


class BundleFolder(OutputFolder):
    """A bundle's folder. The manifest's checksums tell which files keyfold wrote, so no separate list is kept."""

    kind = "bundle"

    def recognised(self) -> list[str]:
        try:
            manifest = read_manifest(self.path)
        except BundleError:
            return []
        intact = file_digest(self.path / manifest.weights) == manifest.weights_sha256
        return [MANIFEST, manifest.weights] if intact else [MANIFEST]

    def owns_subfolder(self, folder: Path) -> bool:
        return folder.name == CHECKPOINTS and laid_out_as_checkpoints(folder)


def check_vacant(folder: Path, *, overwrite: bool) -> None:
    """Raise `OutputError` if saving to `folder` would harm what is there."""
    if MANIFEST in BundleFolder(folder).check() and not overwrite:
        raise OutputError(
            f"{folder} holds a trained model already: choose another, or pass --overwrite (overwrite=True)"
        )


def _tensors(model: Classifier, hashes: Tensor) -> Tensors:
    """Return what the weights' file holds: float32 throughout, even if the model was cast since its training."""
    state = {name: value.float() if value.is_floating_point() else value for name, value in model.state_dict().items()}
    return nested(model=state, data={"hashes": hashes})


def save(model: Classifier, path: PathLike, *, overwrite: bool = False) -> None:
    """Write `model` as a bundle, atomically, in a folder that only its owner can read.

    An earlier bundle there is replaced only with `overwrite`. If `train` made the key, it goes to `<path>.key` first.
    """
    if not isinstance(model, Classifier):
        raise ModelError(f"only a model from keyfold.train or keyfold.load can be saved, not {type(model).__name__}")
    folder = Path(path)
    content = packed(_tensors(model, model.trained_on))
    manifest = Manifest(
        format=FORMAT,
        keyfold=__version__,
        recipe=model.recipe,
        classes=model.classes,
        preprocessing=model.preprocessing,
        key_check=model.key_check,
        seeded=model.seeded,
        images=len(model.trained_on),
        weights_sha256=hashlib.sha256(content).hexdigest(),
        weights_bytes=len(content),
        starting_weights=model.starting_weights,
        fingerprints=take_fingerprints(model),
    )
    beside = key_path(folder)
    if model.key_left_out and not (beside.exists() and Key.load(beside).check == model.key_check):
        raise SecretError(
            "this model came from a pickle, which leaves out its key, so the bundle could not be opened: "
            f"save the model that train returned, or put its key in {beside}"
        )
    check_vacant(folder, overwrite=overwrite)
    output = BundleFolder(folder)
    with output.locked(private=True):
        check_vacant(folder, overwrite=overwrite)
        if model.generated_key and not (beside.exists() and Key.load(beside) == model.generated_key):
            if beside.exists():
                raise OutputError(
                    f"{beside} holds another key, and a key is never overwritten: save to another folder, move that "
                    "file away, or train with it as the key"
                )
            model.generated_key.save(beside)
        # The manifest goes last and names its own weights, so a kill at any moment leaves the old model or the new.
        output.replace([(manifest.weights, content), (MANIFEST, manifest.content())], private=True)
        (folder / RECORD).unlink()


def _matching_key(folder: Path, manifest: Manifest, key: Key | PathLike | None) -> Key | None:
    if not manifest.recipe.layout.keyed:
        return None
    source = key_path(folder) if key is None else key
    if key is None and not key_path(folder).exists():
        raise SecretError(f"{folder} needs its key: none was given, and there is no {source}")
    found = as_key(source)
    if found.check != manifest.key_check:
        which = "this" if isinstance(source, Key) else str(source)
        raise SecretError(f"{which} is the wrong key: {folder} was trained with another")
    return found


def _misfit(folder: Path, manifest: Manifest) -> BundleError:
    return BundleError(f"the weights in {folder} do not fit the network {manifest.recipe.arch!r} that it describes")


def _check_size(folder: Path, manifest: Manifest, architecture: Architecture) -> None:
    """Refuse a manifest that asks for more weights than the file holds, before any memory goes to them."""
    file, layout, shape = folder / manifest.weights, manifest.recipe.layout, manifest.preprocessing.shape
    with part_of_bundle(file) as (_, size):
        if size != manifest.weights_bytes:
            state = "truncated" if size < manifest.weights_bytes else "damaged"
            raise BundleError(f"{file} is {state}: it has {size:,} bytes in place of {manifest.weights_bytes:,}")
    layout.check_size(shape)
    sizes: dict[str | None, int] = {}
    for j, channel in enumerate(layout.channels):
        if channel.arch not in sizes:
            # A user's own code may not work without real tensors, so one such network is made.
            allocation = torch.device("meta") if channel.arch or architecture.built_in else nullcontext()
            with fork_rng(0, torch.device("cpu")), allocation:
                network = network_for(layout, j, architecture, shape, len(manifest.classes))
            sizes[channel.arch] = sum(weight.nbytes for weight in network.parameters())
    if sum(channel.classifiers * sizes[channel.arch] for channel in layout.channels) > size:
        raise _misfit(folder, manifest)


def _read_weights(folder: Path, manifest: Manifest, expected: Tensors) -> Tensors:
    """Return the file's tensors. It is read only if its size is that of the `expected` ones."""
    file = folder / manifest.weights
    with part_of_bundle(file) as (opened, size):
        header = int.from_bytes(opened.read(8), "little")
        if header > sum(len(name.encode()) + _HEADER_BYTES_PER_TENSOR for name in expected):
            raise BundleError(f"{file} is not a safetensors file of this model")
        if size != 8 + header + sum(tensor.nbytes for tensor in expected.values()):
            raise _misfit(folder, manifest)
        opened.seek(0)
        content = opened.read(size)
    if hashlib.sha256(content).hexdigest() != manifest.weights_sha256:
        raise BundleError(f"{file} is damaged: its checksum differs from the manifest's")
    try:
        weights = safetensors.torch.load(content)
    except (SafetensorError, KeyError, RuntimeError, ValueError):
        raise BundleError(f"{file} is not a safetensors file") from None
    forms = [{name: (tensor.shape, tensor.dtype) for name, tensor in one.items()} for one in (weights, expected)]
    if forms[0] != forms[1]:
        raise _misfit(folder, manifest)
    return weights


def _architectures(
    folder: Path, manifest: Manifest, arch: Arch, weights: PathLike | None
) -> tuple[Architecture, Architecture]:
    """Return the network to put the bundle's weights in, and the one that an audit's surrogates start from."""
    recorded = manifest.recipe.arch
    if recorded in ARCHITECTURES:
        require(weights is None, f"{folder} is a bundle of a built-in network, so it takes no --weights")
        return architecture_for(recorded), architecture_for(recorded)
    # The recorded name is never opened, or a bundle could choose code to run or a repository to fetch.
    if arch is None or (isinstance(arch, str) and recorded.startswith("timm:") and arch != recorded):
        spec = shlex.quote(recorded) if is_architecture(recorded) and recorded.isprintable() else "file.py:factory"
        raise BundleError(
            f"{folder} was trained with the network {recorded!r}, which is not built in and which a bundle never "
            f"opens by itself: if you trust it, pass it as arch, or add --arch {spec}"
        )
    if isinstance(arch, str):
        statistics = saved_statistics(folder / manifest.weights)
        named = replace(named_architecture(arch, weights, None, None), statistics=statistics)
        empty, start = architecture_for(replace(named, weights=None, pretrained=False)), architecture_for(named)
    else:
        require(weights is None, "weights need an arch that is a name, such as file.py:factory")
        empty = start = architecture_for(arch)
    from_file = isinstance(start.source, NamedNetwork) and start.source.weights
    if from_file and manifest.starting_weights not in (UNKNOWN, starting_weights(start)):
        raise ModelError(f"{from_file} does not hold the weights that the training of {folder} started from")
    return empty, start


def load(
    path: PathLike,
    key: Key | PathLike | None = None,
    *,
    arch: Arch = None,
    filter: Callable[[Tensor], Any] | None = None,
    weights: PathLike | None = None,
    device: Device = "cpu",
) -> Classifier:
    """Open a bundle, in evaluation mode. A keyed one needs `key`, or `<path>.key` beside it.

    A bundle never brings code with it: pass the `arch` or `filter` again if the model was trained with your own.
    `arch` is what `train` takes. `weights` are those that the training started from, which an audit needs.
    """
    folder, where = Path(path), choose_device(device)
    manifest = read_manifest(folder)
    recipe, key = manifest.recipe, _matching_key(folder, manifest, key)
    architecture, start = _architectures(folder, manifest, arch, weights)
    if isinstance(recipe.layout.filter, Custom):
        recipe = recipe.but(layout=recipe.layout.but(filter=Custom(function=filter)))
    try:
        _check_size(folder, manifest, architecture)
        model = Classifier(recipe, architecture, manifest.classes, manifest.preprocessing, key)
        tensors = _read_weights(folder, manifest, _tensors(model, torch.empty(manifest.images, dtype=torch.long)))
        model.load_state_dict(section(tensors, "model"))
    except (RuntimeError, MemoryError) as error:
        cause = first_line(error) or "out of memory"
        raise BundleError(f"cannot build the model that {folder} describes: {cause}") from None
    except ModelError:
        raise
    except KeyfoldError as error:
        raise BundleError(f"{folder} is damaged: {error}") from None
    model.trained_on, model.seeded = tensors["data/hashes"], manifest.seeded
    model.architecture, model.starting_weights = start, manifest.starting_weights
    check_fingerprints(model.to(where), manifest.fingerprints, folder)
    return model
