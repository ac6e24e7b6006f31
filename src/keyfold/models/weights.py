"""Weights from a safetensors file, or from a PyTorch file that holds tensors and no objects."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from keyfold.data.source import listed, reading
from keyfold.nets.heads import HEADS, resize_head
from keyfold.support.errors import ModelError
from keyfold.support.images import shape_text

SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
_STATE_KEYS = ("state_dict", "model_state_dict", "model", "net")  # Where checkpoints usually hold the weights.


def read_weights(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a file by name. Nothing in it is run."""
    with reading(path, "weights", ModelError):
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError):  # PyTorch's own message suggests loading it unrestricted.
            raise ValueError(
                "it is damaged, or holds Python objects, which are never loaded; "
                "save it with torch.save(model.state_dict(), path)"
            ) from None
        while isinstance(saved, Mapping) and (keys := [k for k in _STATE_KEYS if isinstance(saved.get(k), Mapping)]):
            saved = saved[keys[0]]
        if not (isinstance(saved, Mapping) and all(isinstance(name, str) for name in saved)):
            raise ValueError("it holds no state dict")
        return {name: value for name, value in saved.items() if isinstance(value, Tensor)}


def _unwrapped(weights: dict[str, Tensor], wanted: set[str]) -> dict[str, Tensor]:
    """Drop the prefixes that DataParallel, torch.compile and Lightning put before every name."""
    stripped = weights
    while not wanted & stripped.keys():
        if len({name.partition(".")[0] for name in stripped}) != 1 or not all("." in name for name in stripped):
            return weights
        stripped = {name.partition(".")[2]: value for name, value in stripped.items()}
    return stripped


def load_weights(network: nn.Module, path: Path) -> None:
    """Load every tensor of `network` from `path`. Its head takes the number of classes that the file has."""
    weights = _unwrapped(read_weights(path), set(network.state_dict()))
    for name, layer in network.named_modules():
        saved = weights.get(f"{name}.weight".lstrip("."))
        if isinstance(layer, HEADS) and saved is not None and not nn.parameter.is_lazy(layer.weight):
            shape = layer.weight.shape
            # A hidden layer of another width is caught below, since the next layer then takes other inputs.
            if saved.shape != shape and saved.shape[1:] == shape[1:]:
                resize_head(layer, len(saved))
    problems = [
        f"{name} is {shape_text(weights[name].shape)} in the file and {shape_text(own.shape)} in the network"
        for name, own in network.state_dict().items()
        if name in weights and not nn.parameter.is_lazy(own) and weights[name].shape != own.shape
    ]
    if not problems:
        missing, extra = network.load_state_dict(weights, strict=False)
        problems += [f"the file lacks {listed(missing, 3)}"] if missing else []
        problems += [f"the network has no {listed(extra, 3)}"] if extra else []
    if problems:
        raise ModelError(f"the weights in {path} do not fit the network: {'; '.join(problems[:3])}")
