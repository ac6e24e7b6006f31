"""Notices when a model's gradients say nothing, and finds views through which they do."""

import torch
from torch import Tensor

from keyfold.core.losses import Goal, log_odds
from keyfold.core.oracle import Oracle
from keyfold.core.tuning import Forward
from keyfold.core.unmasking import past_preprocessing, through_rounding
from keyfold.core.victim import View

Routes = dict[str, Oracle]
"""Oracles of one model by the name of the view that each differentiates."""

_PROBES = 8
_SMOOTHING_DRAWS = 4


def _gradient(logits: Forward, images: Tensor, labels: Tensor) -> Tensor | None:
    images = images.detach().requires_grad_()
    try:
        with torch.enable_grad():
            return torch.autograd.grad(log_odds(logits(images).float(), Goal(labels)).sum(), images)[0]
    except (RuntimeError, NotImplementedError, TypeError):  # autograd cannot follow this model at all
        return None


def dead_gradients(oracle: Oracle, images: Tensor, labels: Tensor) -> Tensor:
    """Mark the images whose gradient is missing, all zero, or anywhere not finite."""
    assert oracle.view is not None
    marks = [labels.new_zeros(0, dtype=torch.bool)]
    for first in range(0, len(images), oracle.chunk):
        part = slice(first, first + oracle.chunk)
        gradient = _gradient(oracle.view.logits, images[part], labels[part])
        values = torch.zeros_like(images[part]).flatten(1) if gradient is None else gradient.flatten(1)
        marks.append(~values.isfinite().all(1) | (values == 0).all(1))
    return torch.cat(marks)


def _working(oracle: Oracle, views: dict[str, View], images: Tensor, labels: Tensor, *, reduce: bool) -> Routes:
    routes = {}
    for name, view in views.items():
        route = oracle.through(view, reduce=reduce)
        assert route.view is not None
        gradient = _gradient(route.view.logits, images[:_PROBES], labels[:_PROBES])
        if gradient is not None and gradient.nan_to_num(0, 0, 0).any():
            routes[name] = route
    return routes


def own_routes(oracle: Oracle, images: Tensor, labels: Tensor, norm: str) -> Routes:
    """Return the model's views that are of use in `norm`, without those that give no gradient on the first images."""
    views = {name: view for name, view in oracle.victim.views().items() if not (view.same_signs and norm == "linf")}
    return _working(oracle, views, images, labels, reduce=True)


def unmasking_routes(oracle: Oracle, images: Tensor, labels: Tensor, spread: float) -> Routes:
    """Return the views that pass rounding, skip preprocessing, or average over noise of deviation `spread`."""
    plain = next(iter(oracle.victim.views().values()))
    unrounded = through_rounding(plain.logits)

    def smoothed(points: Tensor) -> Tensor:
        noisy = ((points + spread * torch.randn_like(points)).clamp(0, 1) for _ in range(_SMOOTHING_DRAWS))
        return torch.stack([unrounded(draw) for draw in noisy]).mean(0)

    views = {
        "through rounding": View(unrounded, plain.faithful),
        "past preprocessing": View(past_preprocessing(plain.logits), plain.faithful),
        "smoothed": View(smoothed, faithful=False),
    }
    routes = _working(oracle, views, images, labels, reduce=False)
    # A view whose gradient points where the plain one's does would only repeat the work.
    usual = _gradient(plain.logits, images[:_PROBES], labels[:_PROBES])
    for name in ("through rounding", "past preprocessing"):
        other = _gradient(views[name].logits, images[:_PROBES], labels[:_PROBES]) if name in routes else None
        if usual is not None and other is not None and torch.equal(usual.sign(), other.sign()):
            del routes[name]
    return routes
