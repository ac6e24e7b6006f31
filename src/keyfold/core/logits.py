"""What a model returns, and the logits behind it. Attacks, audits and training all read outputs through here."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from keyfold.core.bpda import Forward
from keyfold.core.dispatch import LAYERS, OperatorWatcher, operator_name, tensors_in
from keyfold.core.shortcuts import Interception
from keyfold.support.errors import ModelError
from keyfold.support.images import shape_text

Outputs = Literal["logits", "probabilities", "squashed", "decisions"]
"""`squashed` scores come from logits through some other function that can saturate, such as tanh or log(softmax)."""

_SMOOTH = frozenset({"softmax", "safe_softmax", "sigmoid", "hardsigmoid", "exp", "tanh"})
_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)
_HARD = frozenset({"argmax", "max", "amax", "topk", "sort", "argsort", "gt", "ge", "lt", "le", "sign", "round"})
_LOWEST_LOGIT, _LEAST_PROBABILITY = -1e4, 1e-37  # Floors that keep logits finite in float32.
_DECISION_MARGIN = 50.0  # The logit that a bare decision is given, against 0 for the other classes.


class WrongRowCount(ModelError):
    """A model returned something other than one row for each image."""


def output_rows(output: Any, count: int) -> Tensor:
    """Take a tensor of `count` rows out of whatever a model returned: N×K, or N×1 for one score or label an image."""
    if hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, Mapping):
        if "logits" not in output and len(output) != 1:
            raise ModelError(f"the model returns a dict of {', '.join(map(str, output))}, with no 'logits'")
        output = output["logits"] if "logits" in output else next(iter(output.values()))
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if isinstance(output, np.ndarray):
        output = torch.tensor(output)
    if not isinstance(output, Tensor):
        raise ModelError(f"the model must return logits, but returns {type(output).__name__}")
    rows: Tensor = output.dequantize() if output.is_quantized else output
    if rows.ndim == 2 and rows.shape[0] == count and rows.shape[1]:
        return rows
    squeezed = count == 1 and output.ndim < 2
    if not (squeezed or (output.ndim and output.shape[0] == count and set(output.shape[2:]) <= {1})):
        raise WrongRowCount(
            f"the model must return one logit for each class, {count}×K, but returns {shape_text(output.shape)}"
        )
    return rows.reshape(count, -1)


def _widened(rows: Tensor, kind: Outputs) -> Tensor:
    """Turn one score an image, that of class 1, into a score for each of two classes."""
    rows = rows.float()
    if rows.shape[1] > 1:
        return rows
    return torch.cat([1 - rows if kind == "probabilities" else torch.zeros_like(rows), rows], 1)


def labels_of(rows: Tensor, kind: Outputs) -> Tensor:
    """Return the N classes that a model's output rows stand for."""
    if kind == "decisions" and rows.shape[1] == 1:
        return rows[:, 0].long()
    return _widened(rows, kind).argmax(1)


def as_logits(rows: Tensor, kind: Outputs) -> Tensor:
    """Return N×K finite logits from the output rows alone, as someone who can only query the model would."""
    scores = _widened(rows, kind)
    if kind == "probabilities":
        return scores.clamp_min(_LEAST_PROBABILITY).log()
    return scores if kind == "logits" else scores.clamp_min(_LOWEST_LOGIT)


class _Source(NamedTuple):
    """Where a tensor comes from: the one set of `logits` (`None` if several), and the last `squashing` operator."""

    logits: Tensor | None
    squashing: str
    tensor: Tensor  # Holding it keeps its id from being used again.


class _Tail(OperatorWatcher):
    """Follows the scores of `count` images from the last layer through softmax, sigmoid, argmax and their like."""

    def __init__(self, count: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.count = count
        self.sources: dict[int, _Source] = {}
        self.saw_layers = False

    def _is_scores(self, tensor: Tensor) -> bool:
        rows = tensor.ndim > 0 and tensor.shape[0] == self.count and set(tensor.shape[2:]) <= {1}
        return rows and tensor.is_floating_point()

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, name = operator(*args, **kwargs), operator_name(operator)
        self.saw_layers |= name in LAYERS or name in ("sum", "mean")
        if name in LAYERS:
            return result
        given = tensors_in(args)
        known = [self.sources[id(tensor)] for tensor in given if id(tensor) in self.sources]
        squashes = name in _SMOOTH or name in _HARD
        if known:
            logits = [source.logits for source in known]
            logits += [t for t in given if id(t) not in self.sources and self._is_scores(t) and t.min() < t.max()]
            only = logits[0] if all(other is logits[0] for other in logits) else None
        elif squashes and self._is_scores(given[0]):
            only = given[0]
        else:
            return result
        for tensor in tensors_in(result):
            self.sources[id(tensor)] = _Source(only, name if squashes else known[-1].squashing, tensor)
        return result


def could_be_squashed(rows: Tensor) -> bool:
    """Tell whether output rows could be anything but logits, judging by their values."""
    values = rows.float()
    return bool((values >= 0).all() | (values <= 0).all() | (values.abs() <= 1).all() | values.isneginf().any())


def are_probabilities(rows: Tensor) -> bool:
    """Tell whether each of N×K rows sums to 1, or to 100."""
    totals = rows.float().sum(1)
    return bool((rows >= 0).all()) and any(bool(((totals / whole - 1).abs() < 1e-2).all()) for whole in (1, 100))


def find_outputs(forward: Forward, images: Tensor) -> Outputs:
    """Run `forward`, which returns output rows, and tell what they are from their values and its last operators."""
    with _Tail(images.shape[0]) as tail:
        rows = forward(images)
    squashing = source.squashing if (source := tail.sources.get(id(rows))) else None
    values, single = rows.float(), rows.shape[1] == 1
    if (values >= 0).all():
        one_class = (values == values.round()).all() and (single or (values.sum(1) == 1).all())
        if one_class and squashing not in _SMOOTH and (squashing or not tail.saw_layers or not single):
            return "decisions"
        if single and values.max() <= 1 and squashing != "tanh" and (squashing or not tail.saw_layers):
            return "probabilities"
        if not single and (squashing or are_probabilities(values)):
            return "probabilities"
    return "squashed" if squashing or values.isneginf().any() else "logits"


def _in_double_precision(forward: Forward, images: Tensor, rows: Tensor) -> Tensor:
    """Return the logarithm of a mix of several softmaxes, which underflow much later in float64."""

    def softmax(input: Tensor, dim: int = -1, **_: Any) -> Tensor:
        return torch.softmax(input.double() if input.shape[-1] == rows.shape[1] else input, dim)

    with suppress(RuntimeError, TypeError), Interception(dict.fromkeys(_SOFTMAXES, softmax)):
        rows = forward(images)
    return rows.clamp_min(torch.finfo(rows.dtype).tiny).log().float()


def unsquashed(forward: Forward, kind: Outputs) -> Forward:
    """Turn a function that returns output rows into one that returns logits, exact even where the rows saturate."""

    def logits(images: Tensor) -> Tensor:
        if kind == "logits":
            return as_logits(forward(images), kind)
        with _Tail(images.shape[0]) as tail:
            rows = forward(images)
        labels, source = labels_of(rows, kind), tail.sources.get(id(rows))
        inner = None if source is None or source.logits is None else source.logits.reshape(rows.shape[0], -1)
        inner = None if inner is None else _widened(inner, "logits").clamp_min(_LOWEST_LOGIT)
        if kind == "decisions":
            count = max(rows.shape[1], int(labels.max()) + 1, 2 if inner is None else inner.shape[1])
            shown = _DECISION_MARGIN * F.one_hot(labels.clamp_min(0), count).float()
        elif kind == "probabilities" and inner is None and rows.shape[1] > 1 and (rows < _LEAST_PROBABILITY).any():
            shown = _in_double_precision(forward, images, rows)
        else:
            shown = as_logits(rows, kind)
        if inner is None or inner.shape != shown.shape:
            return shown
        # Later operators may reorder the classes. Use the inner logits only where they give the model's decision.
        agree = inner.argmax(1) == labels
        return inner if not torch.compiler.is_compiling() and agree.all() else torch.where(agree[:, None], inner, shown)

    return logits
