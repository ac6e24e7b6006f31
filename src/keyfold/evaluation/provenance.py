"""What a report is about, so that a reviewer can tell it from any other."""

import hashlib
from datetime import UTC, datetime

from pydantic import BaseModel
from torch import Tensor, nn

from keyfold.core.victim import Model
from keyfold.data import Data
from keyfold.models.onnx_models import OnnxModel
from keyfold.support.checkpoints import packed
from keyfold.training.classifier import Classifier


class Provenance(BaseModel):
    """The model, the data and the run. A field is `None` where the caller's objects do not tell."""

    network: str
    weights_sha256: str | None
    data: str | None
    split: str
    data_sha256: str
    """A digest of the audited images and their labels, in order."""
    input_shape: tuple[int, int, int]
    command: str | None = None
    date: str


def weights_digest(model: Model, victim: nn.Module) -> str | None:
    """Return the digest of an ONNX model, or of the state of a module as a safetensors file. No key is in either."""
    if isinstance(model, OnnxModel):
        return model.sha256
    state = (model if isinstance(model, nn.Module) else victim).state_dict().items()
    tensors = {
        name: value.dequantize() if value.is_quantized else value for name, value in state if isinstance(value, Tensor)
    }
    return hashlib.sha256(packed(tensors)).hexdigest() if tensors else None


def provenance_of(model: Model, own: Classifier | None, weights: str | None, data: Data) -> Provenance:
    """Describe an audit of `model`, which is or wraps `own`, on the test split of `data`."""
    network = getattr(model, "__name__", type(model).__name__)
    if own:
        network = f"{own.recipe.arch}, trained by the recipe '{own.recipe.name}' for {' and '.join(own.recipe.threats)}"
    whole = "the test split" if len(data.train) else "the images given"
    channels, height, width = data.test.images.shape[1:]
    return Provenance(
        network=network,
        weights_sha256=weights,
        data=data.name,
        split="the images that the model was not trained on" if own else whole,
        data_sha256=data.test.fingerprint,
        input_shape=(channels, height, width),
        date=datetime.now(UTC).isoformat(timespec="seconds"),
    )
