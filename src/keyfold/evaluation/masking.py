"""Notices when a model's gradients mislead, and finds views through which they do not."""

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

Routes = dict[str, Oracle]
"""Oracles of one model by the name of the view that each differentiates."""

_SMOOTHING_DRAWS = 4
_FINITE_DIFFERENCE = 1e-3


def _by_chunk(oracle: Oracle, work: Callable[[Tensor, Tensor], Tensor], images: Tensor, labels: Tensor) -> Tensor:
    """Apply `work` to each chunk. Calls with the same images meet the same draws of a randomised model."""
    with fork_rng(0, oracle.device):
        return torch.cat(list(map(work, images.split(oracle.chunk), labels.split(oracle.chunk))))


def _gradients(oracle: Oracle, view: GradientPath, images: Tensor, labels: Tensor) -> Tensor:
    return _by_chunk(oracle, lambda *chunk: input_gradient(view.logits, *chunk), images, labels).flatten(1)


def _unmasking_views(oracle: Oracle) -> dict[str, GradientPath]:
    assert isinstance(oracle.victim, Adapter)
    kinds: tuple[GradientKind, ...] = ("straight through", "past preprocessing")
    return {
        kind: next(iter(oracle.victim.gradient_paths(kind).values()))
        for kind in kinds
        if kind != oracle.traits.gradient
    }


def dead_gradients(oracle: Oracle, images: Tensor, labels: Tensor) -> Tensor:
    """Mark the images whose gradient is missing, all zero, or anywhere not finite."""
    assert oracle.path is not None
    return ~_gradients(oracle, oracle.path, images, labels).any(1)


def misleading_gradients(oracle: Oracle, points: Tensor, labels: Tensor) -> Tensor:
    """Mark the points at which the gradient disagrees with a finite difference, or with the straight-through one."""
    view = oracle.path
    assert view is not None
    gradient = _gradients(oracle, view, points, labels)
    step = _FINITE_DIFFERENCE * gradient.sign().view_as(points)
    ends = (points + step).clamp(0, 1), (points - step).clamp(0, 1)
    up, down = (_by_chunk(oracle, lambda x, y: log_odds(view.logits(x), Goal(y)), end, labels) for end in ends)
    ratio = (up - down) / (gradient * (ends[0] - ends[1]).flatten(1)).sum(1)
    through = _gradients(oracle, next(iter(_unmasking_views(oracle).values())), points, labels)
    apart = through.any(1) & (F.cosine_similarity(gradient, through, eps=1e-30) < 0.99)
    return apart | ~((ratio > 0.5) & (ratio < 2))


def own_routes(oracle: Oracle, norm: str) -> Routes:
    """Return the model's views that are of use in `norm`."""
    gradient_paths = oracle.victim.gradient_paths().items()
    return {name: oracle.through(view) for name, view in gradient_paths if not (view.same_signs and norm == "linf")}


def unmasking_routes(oracle: Oracle, images: Tensor, labels: Tensor, spread: float) -> Routes:
    """Return the views that pass rounding, skip preprocessing, or average over noise of deviation `spread`.

    A view that on each of `images` gives no gradient, or the usual one, would only repeat work and is left out.
    """
    usual = oracle.path
    assert usual is not None

    def smoothed(points: Tensor) -> Tensor:
        noisy = ((points + spread * torch.randn_like(points)).clamp(0, 1) for _ in range(_SMOOTHING_DRAWS))
        return torch.stack([usual.logits(draw) for draw in noisy]).mean(0)

    gradient_paths, known = {}, [_gradients(oracle, usual, images, labels)]
    for name, view in _unmasking_views(oracle).items():
        gradient = _gradients(oracle, view, images, labels)
        new = [(gradient.sign() != other.sign()).float().mean(1) > 0.01 for other in known]
        if (gradient.any(1) & torch.stack(new).all(0)).any():
            gradient_paths[name] = view
            known.append(gradient)
    gradient_paths["smoothed"] = GradientPath(smoothed, faithful=False)
    return {name: oracle.through(view, reduce=False) for name, view in gradient_paths.items()}
