"""Proves images robust, with the cheapest bound that will do for each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from keyfold.bounds.layers import Box
from keyfold.bounds.propagation import Bounds, can_bound
from keyfold.bounds.tracing import Traced
from keyfold.core.logits import as_logits
from keyfold.core.losses import Goal
from keyfold.core.oracle import Oracle
from keyfold.core.shortcuts import SAME, agrees
from keyfold.support.errors import Unprovable
from keyfold.threats import Norm, Threat

# A network with more neurons gets interval bounds alone. CROWN's cost grows with their square.
_MOST_NEURONS = 60_000
_NEURONS_AT_ONCE = 1 << 20
_ASCENT = 10  # Steps on the slopes.
# Slopes are optimised for an image whose bound misses by less than this share of its distance from the clean margin.
_CLOSE = 0.35
_VERY_CLOSE, _MOST_CASES = 0.2, 300  # Likewise for branching, and the most cases that it bounds.


class _Verdict(IntEnum):
    OPEN, WORTH_BRANCHING, PROVED = range(3)


class Proofs(NamedTuple):
    """Marks on N images: those that are proved, and those that branching might prove if it were allowed."""

    proved: Tensor
    worth_branching: Tensor


@contextmanager
def _ieee_float32() -> Iterator[None]:
    """Keep matrix products and convolutions from using TF32 or bfloat16, whatever the caller has allowed."""
    backends: Any = torch.backends
    kinds = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv]
    before = [kind.fp32_precision for kind in kinds]
    try:
        for kind in kinds:
            kind.fp32_precision = "ieee"
        yield
    finally:
        for kind, precision in zip(kinds, before, strict=True):
            kind.fp32_precision = precision


class Prover:
    """Bounds the oracle's model under `threats`. Raises `Unprovable` if that fails or is hopeless on `sample`."""

    def __init__(self, oracle: Oracle, threats: Sequence[Threat], sample: Tensor) -> None:
        if unbounded := [str(threat) for threat in threats if not can_bound(threat)]:
            raise Unprovable(f"there are bounds for L∞, L2 and L1, and none for {unbounded[0]}")
        traits, self._threats = oracle.traits, cast(Sequence[Norm], threats)
        if traits.randomised or traits.batch_dependent or traits.stateful:
            raise Unprovable("its answer depends on more than the image")
        self._rising, forward = oracle.victim.provable_parts()
        self._steps = Traced(forward, sample).steps()
        with _ieee_float32():
            labels, scores = oracle.respond(sample, plain=True)
            if scores is None or not agrees(self._logits, sample, scores - scores.mean(1, keepdim=True), 10 * SAME):
                raise Unprovable("its trace does not give its own scores")
            bounds = self._bounds(sample, self._threats[0])
            self._neurons, margins = max(1, bounds.neurons), _least(bounds.margins(labels, deep=False), labels)
        if self._neurons > _MOST_NEURONS and not (margins > 0).any():
            raise Unprovable(
                f"it has {self._neurons:,} neurons, and CROWN is affordable up to {_MOST_NEURONS:,}. Interval bounds "
                f"grow with each layer, and miss by {float(-margins.max()):.2g} logits or more"
            )

    def _bounds(self, images: Tensor, threat: Norm) -> Bounds:
        return Bounds(self._steps, images, threat, self._rising, rounding=True)

    def _logits(self, images: Tensor) -> Tensor:
        """Return the trace's own logits, less their mean."""
        values = [(self._rising(images) if self._rising else images)[:, None]]
        for step in self._steps:
            values.append(step.layer.interval(*(Box(values[one], values[one]) for one in step.inputs)).lower)
        logits = as_logits(values[-1].flatten(1), "logits")
        return logits - logits.mean(1, keepdim=True)

    @property
    def batch(self) -> int:
        """How many images to give `prove` at once."""
        return max(1, min(256, _NEURONS_AT_ONCE // self._neurons))

    def prove(self, images: Tensor, labels: Tensor, worthwhile: Tensor, *, branching: bool) -> Proofs:
        """Bound the images under every threat. Only `worthwhile` ones get more than interval bounds."""
        verdicts = torch.full_like(labels, _Verdict.PROVED)
        with _ieee_float32():
            clean = Goal(labels).margin(self._logits(images))
            verdicts[~(clean > 0)] = _Verdict.OPEN
            for threat in self._threats:
                if len(rows := verdicts.nonzero()[:, 0]):
                    bounds, own = self._bounds(images[rows], threat), labels[rows]
                    for at in (_least(bounds.margins(own, deep=False), own) <= 0).nonzero()[:, 0].tolist():
                        row, one, found = rows[at], slice(at, at + 1), _Verdict.OPEN
                        if worthwhile[row] and self._neurons <= _MOST_NEURONS:
                            found = _closer(bounds.take(one), own[one], float(clean[row]), branching=branching)
                        verdicts[row] = min(found, int(verdicts[row]))
        return Proofs(verdicts == _Verdict.PROVED, verdicts == _Verdict.WORTH_BRANCHING)


def _closer(bounds: Bounds, label: Tensor, clean: float, *, branching: bool) -> _Verdict:
    """Bound one image by CROWN, then with optimised slopes, then by branching, for as long as it comes close."""
    bounds.tighten()
    for ascent, close in ((0, _CLOSE), (_ASCENT, _VERY_CLOSE)):
        margins = bounds.margins(label, ascent=ascent)
        least = float(_least(margins, label))
        if least > 0:
            return _Verdict.PROVED
        if not -least < close * (clean - least):
            return _Verdict.OPEN
    if not branching:
        return _Verdict.WORTH_BRANCHING
    bounds.tighten(_ASCENT // 2)
    classes = (~(margins[0] > 0)).index_fill(0, label, False).nonzero()[:, 0]
    return _Verdict.PROVED if bounds.branch(label, classes, _ASCENT // 2, _MOST_CASES) else _Verdict.OPEN


def _least(margins: Tensor, labels: Tensor) -> Tensor:
    """Return the least of N×K margins over the wrong classes. One that is not a number counts as lost."""
    return margins.nan_to_num(-torch.inf, -torch.inf, -torch.inf).scatter(1, labels[:, None], torch.inf).amin(1)
