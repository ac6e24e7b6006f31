"""Notices when a model's gradients mislead, and finds paths through which they do not."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from keyfold.core.adapter import Adapter, GradientKind
from keyfold.core.losses import Goal, log_odds
from keyfold.core.oracle import Oracle
from keyfold.core.probe import input_gradient
from keyfold.core.victim import GradientPath
from keyfold.support.seeds import fork_rng

_SMOOTHING_SAMPLES = 4  # The noisy copies that the smoothed path averages.
# Short enough for the loss to be linear, and long enough to stand out from float32 rounding.
_FINITE_DIFFERENCE = 1e-3


def _by_chunk(oracle: Oracle, work: Callable[[Tensor, Tensor], Tensor], images: Tensor, labels: Tensor) -> Tensor:
    """Apply `work` to each chunk. A randomised model gets the same randomness in each call."""
    with fork_rng(0, oracle.device):
        return torch.cat(list(map(work, images.split(oracle.passes.chunk), labels.split(oracle.passes.chunk))))


def _gradients(oracle: Oracle, path: GradientPath, images: Tensor, labels: Tensor) -> Tensor:
    return _by_chunk(oracle, lambda *chunk: input_gradient(path.logits, *chunk), images, labels).flatten(1)


def _other_kinds(oracle: Oracle) -> dict[str, GradientPath]:
    assert isinstance(oracle.victim, Adapter)
    kinds: tuple[GradientKind, ...] = ("straight through", "past preprocessing", "own")
    return {
        kind: next(iter(oracle.victim.gradient_paths(None, kind).values()))
        for kind in kinds
        if kind != oracle.traits.gradient
    }


def dead_gradients(oracle: Oracle, images: Tensor, labels: Tensor) -> int:
    """Count the images whose gradient is missing, all zero, or anywhere not finite."""
    return int((~_gradients(oracle, oracle.granted_path, images, labels).any(1)).sum())


def misleading_gradients(oracle: Oracle, points: Tensor, labels: Tensor) -> Tensor:
    """Mark the points at which the gradient disagrees with a finite difference, or with the straight-through one."""
    path = oracle.granted_path
    gradient = _gradients(oracle, path, points, labels)
    step = _FINITE_DIFFERENCE * gradient.sign().view_as(points)
    ends = (points + step).clamp(0, 1), (points - step).clamp(0, 1)
    up, down = (_by_chunk(oracle, lambda x, y: log_odds(path.logits(x), Goal(y)), end, labels) for end in ends)
    ratio = (up - down) / (gradient * (ends[0] - ends[1]).flatten(1)).sum(1)
    through = _gradients(oracle, next(iter(_other_kinds(oracle).values())), points, labels)
    apart = through.any(1) & (F.cosine_similarity(gradient, through, eps=1e-30) < 0.99)
    return apart | ~((ratio > 0.5) & (ratio < 2))


def unmasking_paths(oracle: Oracle, images: Tensor, labels: Tensor, noise: float) -> dict[str, Oracle]:
    """Return the paths that pass rounding, skip preprocessing, or average over noise of deviation `noise`.

    A path that on each of `images` gives no gradient, or the usual one, would only repeat work and is left out.
    """
    usual = oracle.granted_path

    def smoothed(points: Tensor) -> Tensor:
        noisy = ((points + noise * torch.randn_like(points)).clamp(0, 1) for _ in range(_SMOOTHING_SAMPLES))
        return torch.stack([usual.logits(copy) for copy in noisy]).mean(0)

    paths, known = {}, [_gradients(oracle, usual, images, labels)]
    for name, path in _other_kinds(oracle).items():
        gradient = _gradients(oracle, path, images, labels)
        new = [(gradient.sign() != other.sign()).float().mean(1) > 0.01 for other in known]
        if (gradient.any(1) & torch.stack(new).all(0)).any():
            paths[name] = path
            known.append(gradient)
    paths["smoothed"] = GradientPath(smoothed, faithful=False)
    return {name: oracle.through(path, reduce=False) for name, path in paths.items()}
