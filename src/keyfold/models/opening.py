"""From the way a user names a model to the model."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from keyfold.core.devices import Device, choose_device
from keyfold.core.errors import ModelError, require
from keyfold.core.files import PathLike
from keyfold.core.seeds import fenced_globals
from keyfold.core.victim import Model
from keyfold.data import Preprocessing
from keyfold.models import factory
from keyfold.models.architecture import Architecture, is_architecture
from keyfold.models.bundle import load, read_manifest
from keyfold.models.network import check_statistics, saved_statistics
from keyfold.models.onnx_models import OnnxModel
from keyfold.models.remote import RemoteModel
from keyfold.models.weights import SUFFIXES
from keyfold.nets import ARCHITECTURES, architecture_for
from keyfold.training import Classifier

_NETWORKS = "package.module:factory, file.py:factory, timm:NAME or hf:NAME"
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Opened:
    """A `model` of N×C×H×W images in [0, 1], with how files become its input and its class names, where known."""

    model: Model
    name: str
    preprocessing: Preprocessing | None
    classes: tuple[str, ...] | None


def open_model(
    spec: str,
    *,
    key: PathLike | None = None,
    weights: PathLike | None = None,
    arch: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    device: str | None = None,
) -> Opened:
    """Open a trained classifier, in evaluation mode and with its normalisation inside.

    `spec` is a bundle's folder, which may need its `key` file and its custom `arch` again; `package.module:factory`,
    `file.py:factory`, `timm:NAME` or `hf:NAME`, perhaps with other `weights`; an `.onnx` file; or the URL of a
    keyfold server. `mean` and `std` hold one value or one a channel, for a network that expects
    `(images - mean) / std`.

    For a bundle, `weights` are those that its training started from; an audit's look-alikes start from them too.
    """
    if spec.lower().startswith(("http://", "https://")):
        _refuse("a URL", "names a running server", key=key, weights=weights, arch=arch, mean=mean, std=std)
        server = RemoteModel(spec)
        return Opened(server, server.url, server.metadata.preprocessing, server.metadata.classes)
    path = Path(spec).expanduser()
    if is_architecture(spec) and not path.is_dir():
        _refuse(spec, "is not a bundle", key=key, arch=arch)
        architecture = _architecture(spec, weights, mean, std)
        with fenced_globals(0, _CPU):
            found = architecture.find()
        model = architecture.wrap(found).to(choose_device(device)).eval()
        return Opened(model, f"{spec} ({Path(weights).name})" if weights else spec, found.preprocessing, found.classes)
    if spec and path.is_dir():
        _refuse(spec, "is a bundle, which holds its normalisation", mean=mean, std=std)
        return _open_bundle(path, key, arch, weights, device)
    if path.suffix.lower() == ".onnx" and path.is_file():
        _refuse(spec, "is an ONNX file", key=key, weights=weights, arch=arch)
        graph = OnnxModel(path, check_statistics(mean, std))
        return Opened(graph, path.name, *graph.describe())
    if path.suffix.lower() in SUFFIXES:
        raise ModelError(f"weights alone are no model: name the network as {_NETWORKS}, and add --weights {spec}")
    problem = "is not a model" if spec and path.exists() else "does not exist"
    raise ModelError(f"{spec!r} {problem}; give a bundle's folder, an .onnx file, {_NETWORKS}")


def open_bundle(path: Path, *, key: PathLike | None, arch: str | None, device: Device) -> Classifier:
    """Open a bundle, whose own network, if it has one, `arch` names as for `open_model`."""
    model = _open_bundle(path, key, arch, None, device).model
    assert isinstance(model, Classifier)
    return model


def open_architecture(
    spec: str,
    *,
    weights: PathLike | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    pretrained: bool = True,
) -> tuple[Callable[[tuple[int, int, int], int], nn.Module], Preprocessing | None]:
    """Return an `arch` for `keyfold.train`, and the preprocessing that it was made for if that is known.

    `spec` is `package.module:factory`, `file.py:factory`, `timm:NAME` or `hf:NAME`. Each network starts from `weights`,
    or from the published ones if `pretrained`, with a new head where the number of classes differs.
    """
    architecture = replace(_architecture(spec, weights, mean, std), pretrained=pretrained)
    if not spec.startswith(("timm:", "hf:")):
        factory.find(spec)
        return architecture, None
    with fenced_globals(0, _CPU):
        return architecture, Architecture(spec, pretrained=False).find(classes=2).preprocessing


def _architecture(
    spec: str, weights: PathLike | None, mean: Sequence[float] | None, std: Sequence[float] | None
) -> Architecture:
    require(is_architecture(spec), f"{spec!r} names no network; give {_NETWORKS}")
    file = None if weights is None else Path(weights).expanduser()
    if file and not file.is_file():
        raise ModelError(f"the weights {file} {'are not a file' if file.exists() else 'do not exist'}")
    return Architecture(spec, file and file.resolve(), check_statistics(mean, std))


def _open_bundle(path: Path, key: PathLike | None, arch: str | None, start: PathLike | None, device: Device) -> Opened:
    manifest = read_manifest(path)
    recorded = manifest.recipe.arch
    if recorded in ARCHITECTURES:
        _refuse(str(path), "is a bundle of a built-in network", weights=start)
        model = load(path, key, device=device)
    else:
        # What a bundle records is only ever shown. It would otherwise choose code to run, or a repository to fetch.
        if arch is None or (recorded.startswith("timm:") and arch != recorded):
            spec = shlex.quote(recorded) if is_architecture(recorded) and recorded.isprintable() else "file.py:factory"
            raise ModelError(
                f"{path} was trained with the network {recorded!r}, which a bundle never opens by itself: "
                f"if you trust it, add --arch {spec}"
            )
        given = replace(_architecture(arch, start, None, None), statistics=saved_statistics(path / manifest.weights))
        model = load(path, key, arch=replace(given, weights=None, pretrained=False), device=device)
        # An audit's look-alikes must start as this model did, or the transfer attacker would be too weak.
        model.architecture = architecture_for(given)
    return Opened(model, path.resolve().name, model.preprocessing, model.classes)


def _refuse(spec: str, reason: str, **options: object) -> None:
    """An option that is silently ignored would leave the user with another model than they think."""
    given = [f"--{name}" for name, value in options.items() if value is not None]
    require(not given, f"{spec} {reason}, so it takes no {' or '.join(given)}")
