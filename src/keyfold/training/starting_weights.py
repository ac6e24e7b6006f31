"""Which weights a training starts from. An audit's surrogates must start from the same ones."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from keyfold.nets import Architecture

PUBLISHED = "published"
"""The pretrained weights of a `timm:` or `hf:` network."""
UNKNOWN = "unknown"
"""The model comes from a bundle format that does not record them."""


def weights_digest(state: Mapping[str, object]) -> str:
    """Return a digest of a state dict's tensors. Their names and order do not count, as wrappers change those."""
    tensors = (value for value in state.values() if isinstance(value, Tensor) and not nn.parameter.is_lazy(value))
    values = (tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy() for tensor in tensors)
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(value.data).digest() for value in values))).hexdigest()


def starting_weights(architecture: Architecture) -> str | None:
    """Return the digest of the weights that new networks get, `PUBLISHED`, or `None` if their code makes them."""
    source = architecture.source
    if isinstance(source, nn.Module):
        return weights_digest(source.state_dict())
    return getattr(source, "starting_weights", None)
