"""Open the model that a user names: a bundle, a factory, a library's network, an ONNX file or a server."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from keyfold.core.victim import Model, Response, set_evaluation
from keyfold.data import Preprocessing
from keyfold.data.decoding import resized
from keyfold.models.architecture import LIBRARIES, NETWORKS, is_architecture, named_architecture
from keyfold.models.bundle import load
from keyfold.models.network import check_statistics
from keyfold.models.onnx_models import OnnxModel
from keyfold.models.remote import RemoteModel
from keyfold.models.weights import SUFFIXES
from keyfold.support.devices import choose_device
from keyfold.support.errors import ModelError, require
from keyfold.support.files import PathLike
from keyfold.support.seeds import fork_rng
from keyfold.training import Classifier
from keyfold.training.classifier import predict_in_batches


@dataclass(frozen=True)
class Opened:
    """A `model` of N×C×H×W images in [0, 1], with how files become its input and its class names, where known."""

    model: Model
    name: str
    preprocessing: Preprocessing | None
    classes: tuple[str, ...] | None

    def predict(self, images: Tensor) -> Response:
        """Return the labels of N images, and their N×K logits if the model shows them, on the CPU."""
        model = self.model
        return model.predict(images) if isinstance(model, Classifier) else predict_in_batches(model, images)


def open_model(
    spec: str,
    *,
    key: PathLike | None = None,
    weights: PathLike | None = None,
    arch: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    size: int | None = None,
    device: str | None = None,
) -> Opened:
    """Open a trained classifier, in evaluation mode and with its normalisation inside.

    `spec` is a bundle's folder, which may need its `key` file and its custom `arch` again; `package.module:factory`,
    `file.py:factory`, `timm:NAME` or `hf:NAME`, perhaps with other `weights`; an `.onnx` file; or the URL of a
    keyfold server. `mean` and `std` hold one value or one a channel, for a network that expects
    `(images - mean) / std`. `size` is the side of the images that a `timm:` or `hf:` network is to take.

    For a bundle, `weights` are those that its training started from; an audit's surrogates start from them too.
    """
    if spec.lower().startswith(("http://", "https://")):
        _refuse("a URL", "names a running server", key=key, weights=weights, arch=arch, mean=mean, std=std)
        server = RemoteModel(spec)
        _check_size("the server", server.metadata.preprocessing, size)
        return Opened(server, server.url, server.metadata.preprocessing, server.metadata.classes)
    path = Path(spec).expanduser()
    if is_architecture(spec) and not path.is_dir():
        _refuse(spec, "is not a bundle", key=key, arch=arch)
        architecture = named_architecture(spec, weights, mean, std)
        sides = (size, size) if size else None
        with fork_rng(0, torch.device("cpu")):
            # A factory's `shape` includes the number of channels, which only the data can tell.
            found = architecture.find((3, *sides) if sides and spec.startswith(LIBRARIES) else None)
        preprocessing = found.preprocessing and resized(found.preprocessing, sides)
        model = architecture.wrap(found).to(choose_device(device))
        set_evaluation(model)
        return Opened(model, f"{spec} ({Path(weights).name})" if weights else spec, preprocessing, found.classes)
    if spec and path.is_dir():
        _refuse(spec, "is a bundle, which holds its normalisation", mean=mean, std=std)
        bundle = load(path, key, arch=arch, weights=weights, device=device)
        _check_size(spec, bundle.preprocessing, size)
        return Opened(bundle, path.resolve().name, bundle.preprocessing, bundle.classes)
    if path.suffix.lower() == ".onnx" and path.is_file():
        _refuse(spec, "is an ONNX file", key=key, weights=weights, arch=arch)
        graph = OnnxModel(path, check_statistics(mean, std))
        return Opened(graph, path.name, *graph.describe())
    if path.suffix.lower() in SUFFIXES:
        raise ModelError(f"weights alone are no model: name the network as {NETWORKS}, and add --weights {spec}")
    problem = "is not a model" if spec and path.exists() else "does not exist"
    raise ModelError(f"{spec!r} {problem}; give a bundle's folder, an .onnx file, {NETWORKS}")


def _check_size(model: str, preprocessing: Preprocessing, size: int | None) -> None:
    own = preprocessing.shape[1:]
    require(not size or own == (size, size), f"{model} takes the size it was trained on, {own[0]}: leave out --size")


def _refuse(spec: str, reason: str, **options: object) -> None:
    """Refuse options that do not apply to this kind of model, rather than ignore them."""
    given = [f"--{name}" for name, value in options.items() if value is not None]
    require(not given, f"{spec} {reason}, so it takes no {' or '.join(given)}")
