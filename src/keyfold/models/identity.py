"""Digests of the inputs of a computation, which name its checkpoints and cache entries."""

import hashlib

import torch
from torch import nn

from keyfold import __version__
from keyfold.defence import Custom
from keyfold.nets import build_network
from keyfold.support.images import to_float
from keyfold.support.seeds import fork_rng
from keyfold.training.batches import apply_transform
from keyfold.training.planning import Plan


def digest_of(*parts: object) -> str:
    """Return a digest of tensors, modules (their layers, weights and masks) and values with a faithful `repr`."""
    digest = hashlib.sha256(__version__.encode())
    for part in parts:
        tensors = [part] if isinstance(part, torch.Tensor) else []
        if isinstance(part, nn.Module):
            tensors = [*part.parameters(), *part.buffers()]
        digest.update(repr(part.shape if isinstance(part, torch.Tensor) else part).encode() + b"\0")
        for tensor in tensors:
            digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def plan_digest(plan: Plan, device: torch.device) -> str:
    """Return a digest of all that decides a plan's outcome. A user's code enters by its layers and outputs."""
    data, layout = plan.data, plan.recipe.layout
    parts: list[object] = [plan.recipe.model_dump_json(), data.train.fingerprint, data.val.fingerprint, data.classes]
    probe = to_float(data.train.images[:4]).cpu()
    with fork_rng(0, device), torch.no_grad():
        if not plan.architecture.built_in:
            network = build_network(plan.architecture, data.preprocessing.shape, len(data.classes))
            parts += [network, network(probe).half()]
        if isinstance(layout.filter, Custom):
            parts.append(layout.filter.build(data.preprocessing.shape)(probe.to(device)))
        if plan.recipe.transform:
            # Many draws, since a random transform may seldom do anything.
            parts += [digest_of(apply_transform(plan.recipe.transform, probe)) for _ in range(64)]
    return digest_of(*parts, data.preprocessing)
