"""Bounds on margins: by intervals (Gowal et al., 2018), by CROWN, and with optimised slopes (Xu et al., 2021)."""

import math
from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from keyfold.bounds.layers import Affine, Box, Lines, Nonlinear
from keyfold.bounds.tracing import Step
from keyfold.core.bpda import Forward
from keyfold.threats import Norm

_WEIGHTS_AT_ONCE = 1 << 20  # The most weights on any layer in one backward pass.
_MOST_WORK = 1 << 27  # A layer keeps its interval bounds if its loose neurons times the neurons before it exceed this.
_FIRST_STEP, _STEP_DECAY, _MOMENTUM = 0.4, 0.85, 0.6  # Of the ascent on the slopes.
_LOWER_LINE_LOSS = 0.2  # What a ReLU's lower line is taken to lose, as a share of what its upper line would.


@dataclass
class Choices:
    """What a backward pass is free to choose, by the number of the ReLU's step. All are B×R×S."""

    slopes: dict[int, Tensor] = field(default_factory=dict)
    splits: dict[int, Tensor] = field(default_factory=dict)
    """Positive where a neuron is taken to be on, and negative where off. The size scales its multiplier."""
    multipliers: dict[int, Tensor] = field(default_factory=dict)
    weights: dict[int, Tensor] = field(default_factory=dict)
    """The weights on the outputs in the last pass."""

    def take(self, rows: Tensor) -> "Choices":
        """Return the choices of some rows of the batch."""
        return Choices(*({number: part[rows] for number, part in held.items()} for held in vars(self).values()))


class Bounds:
    """The box of every layer's outputs, for B `images` under `threat`. `rising` is applied to each value first.

    With `rounding`, the boxes and bounds also hold for the network as float32 computes it.
    """

    def __init__(
        self, steps: Sequence[Step], images: Tensor, threat: Norm, rising: Forward | None, *, rounding: bool
    ) -> None:
        self._steps, self._rounding = dict(enumerate(steps, 1)), rounding
        self._threat, self._radius = threat, threat.radius * (1 + 2e-6) + 2e-7
        ends = ((images + change).clamp(0, 1) for change in (-self._radius, self._radius))
        lower, upper = (end[:, None] for end in (map(rising, ends) if rising else ends))
        # The curve's own rounding is that of its largest term.
        slack = 2e-5 * (rounding and rising is not None)
        self.boxes, self._errors = {0: Box(lower - slack, upper + slack)}, dict[int, Tensor]()
        self._centre = None if threat.is_box or rising else images.flatten(1)
        # Where the threat is a box, steps on single values only move that box, so a backward pass can stop after them.
        leading = takewhile(lambda number: self._is_chained(number) and self._centre is None, self._steps)
        self._root = max(leading, default=0)
        for number in self._steps:
            self._advance(number)

    def _is_chained(self, number: int) -> bool:
        users = [other for other, step in self._steps.items() if number - 1 in step.inputs]
        return self._steps[number].per_value and users == [number]

    def __len__(self) -> int:
        return len(self.boxes[0].lower)

    @property
    def neurons(self) -> int:
        """How many inputs the activations of one image have."""
        return sum(self._width(step.inputs[0]) for step in self._steps.values() if isinstance(step.layer, Nonlinear))

    def _width(self, number: int) -> int:
        return self.boxes[number].lower.shape[1:].numel()

    def take(self, rows: Tensor | slice) -> "Bounds":
        """Return the bounds of some images."""
        other = copy(self)
        other.boxes = {number: box.take(rows) for number, box in self.boxes.items()}
        other._errors = {number: error[rows] for number, error in self._errors.items()}
        other._centre = None if self._centre is None else self._centre[rows]
        return other

    def _advance(self, number: int) -> None:
        """Bound a step by intervals, and keep what was known of it already."""
        layer, given = self._steps[number].layer, [self.boxes[one] for one in self._steps[number].inputs]
        box = layer.interval(*given)
        if self._rounding and (error := layer.error(box, *given)) is not None:
            box, self._errors[number] = Box(box.lower - error, box.upper + error), error.flatten(1)
        known = self.boxes.get(number)
        self.boxes[number] = box if known is None else Box(box.lower.fmax(known.lower), box.upper.fmin(known.upper))

    def margins(self, labels: Tensor, *, deep: bool = True, ascent: int = 0) -> Tensor:
        """Return B×K lower bounds on the lead of each image's label over every class. Its own is 0.

        Without `deep`, it is an interval bound: only the layers after the last activation are passed backwards.
        """
        last, weights = len(self._steps), self._leads(labels)
        return self._lowest(last, weights, ascent) if deep else self._backward(last, weights, None, Choices())

    def _leads(self, labels: Tensor) -> Tensor:
        last = len(self._steps)
        classes = torch.eye(max(2, self._width(last)), device=labels.device)
        # A single logit is that of class 1, against 0 for class 0.
        return (classes[labels][:, None] - classes)[..., -self._width(last) :]

    def branch(self, label: Tensor, classes: Tensor, ascent: int, most: int) -> bool:
        """Tell whether one image's `label` is proved to lead `classes`, in `most` cases of its ReLUs being on or off.

        Each case is a row of the batch. A Lagrange multiplier holds a neuron to its side (Wang et al., 2021).
        """
        weights, choices = self._leads(label)[0, classes, None], Choices()
        cases = self.take(torch.zeros_like(classes))
        while (most := most - len(cases)) >= 0:
            left = (~(cases._lowest(len(self._steps), weights, ascent, choices)[:, 0] > 0)).nonzero()[:, 0]
            if not (len(left) and choices.slopes):
                return not len(left)
            rows = left.repeat(2)
            cases, weights, choices = cases.take(rows), weights[rows], choices.take(rows)
            cases._split(choices, torch.arange(len(rows), device=rows.device)[:, None] < len(left))
        return False

    def _split(self, choices: Choices, on: Tensor) -> None:
        """In each case, switch the ReLU whose lines lose the most `on` or off."""
        losses = []
        for number in choices.slopes:
            layer, weights = cast(Nonlinear, self._steps[number].layer), choices.weights[number][:, 0]
            gap = layer.lines(self.boxes[self._steps[number].inputs[0]]).upper_offset
            losses.append(gap * torch.maximum(-weights, _LOWER_LINE_LOSS * weights))
        worst = torch.cat(losses, 1).argmax(1)
        widths = [loss.shape[1] for loss in losses]
        for number, chosen in zip(choices.slopes, F.one_hot(worst, sum(widths)).bool().split(widths, 1), strict=True):
            source, weights = self._steps[number].inputs[0], choices.weights[number]
            (lower, upper), shape = (end.flatten(1) for end in self.boxes[source]), self.boxes[source].lower.shape
            chosen = chosen & (lower < 0) & (upper > 0)
            self.boxes[source] = Box(
                lower.masked_fill(chosen & on, 0).view(shape), upper.masked_fill(chosen & ~on, 0).view(shape)
            )
            split = (chosen * (2 * on - 1))[:, None] * weights.abs()
            choices.splits[number] = choices.splits.get(number, 0) + split
            choices.multipliers.setdefault(number, torch.zeros_like(split))

    def tighten(self, ascent: int = 0) -> None:
        """Bound the loose inputs of each activation in turn by a backward pass, with `ascent` steps on its slopes."""
        exact = self._centre is None  # Intervals lose nothing before the first activation.
        for number, step in self._steps.items():
            if isinstance(step.layer, Nonlinear):
                if not exact:
                    self._tighten_step(step.inputs[0], step.layer, ascent)
                exact = False
            self._advance(number)

    def _tighten_step(self, number: int, user: Nonlinear, ascent: int) -> None:
        """Move each loose neuron's end that is nearer to 0. If that leaves it loose, move its other end too."""
        shape, (lower, upper) = self.boxes[number].lower.shape, (end.flatten(1).clone() for end in self.boxes[number])
        widths, nearer = [self._width(one) for one in range(self._root, number + 1)], lower + upper > 0
        size = max(1, _WEIGHTS_AT_ONCE // (len(self) * max(widths)))
        for raising in (nearer, ~nearer):
            loose = user.loose(self.boxes[number])
            if not (count := int(loose.sum(1).max())) or count * sum(widths) > _MOST_WORK:
                return
            for neurons in loose.float().topk(count).indices.split(size, 1):
                up = raising.gather(1, neurons)
                units = lower.new_zeros(*neurons.shape, widths[-1])
                least = self._lowest(number, units.scatter_(2, neurons[..., None], 2.0 * up[..., None] - 1), ascent)
                lower.scatter_(1, neurons, least.where(up, -math.inf).fmax(lower.gather(1, neurons)))
                upper.scatter_(1, neurons, (-least).where(~up, math.inf).fmin(upper.gather(1, neurons)))
            self.boxes[number] = Box(lower.view(shape).clone(), upper.view(shape).clone())

    def _lowest(self, number: int, weights: Tensor, ascent: int, choices: Choices | None = None) -> Tensor:
        """Return B×R lower bounds on B×R×S `weights` times the outputs of a step. `choices` are improved in place."""
        lines, choices = dict[int, Lines](), choices or Choices()
        loose: dict[int, Tensor] = {}
        for one, step in self._steps.items():
            if one <= number and isinstance(step.layer, Nonlinear):
                lines[one] = step.layer.lines(box := self.boxes[step.inputs[0]])
                if ascent and step.layer.optimised:
                    loose[one], usual = step.layer.loose(box)[:, None], lines[one].lower_slope[:, None]
                    choices.slopes[one] = (
                        choices.slopes.get(one, usual).where(loose[one], usual).expand(*weights.shape[:2], -1)
                    )
        best, headings = weights.new_full(weights.shape[:2], -torch.inf), defaultdict[int, Any](float)
        free = [(choices.slopes, one, loose[one], 1.0) for one in loose]
        free += [(choices.multipliers, one, split != 0, math.inf) for one, split in choices.splits.items()]
        for turn in range(ascent if free else 0):
            with torch.enable_grad():
                leaves = [held[one].requires_grad_() for held, one, *_ in free]
                found = self._backward(number, weights, lines, choices)
                if not found.requires_grad:  # The ReLUs so far all lie on other branches.
                    break
                gradients = torch.autograd.grad(found.sum(), leaves, materialize_grads=True)
            best = best.fmax(found.detach())
            for index, ((held, one, movable, most), gradient) in enumerate(zip(free, gradients, strict=True)):
                headings[index] = _MOMENTUM * headings[index] + gradient
                move = headings[index].sign() * (movable * (_FIRST_STEP * _STEP_DECAY**turn))
                held[one] = (held[one].detach() + move).clamp_(0, most)
        return best.fmax(self._backward(number, weights, lines, choices))

    def _backward(self, number: int, weights: Tensor, lines: dict[int, Lines] | None, choices: Choices) -> Tensor:
        """Pass `weights` back to the images. With no `lines`, stop at the outputs of activations."""
        pending, total = {number: weights}, weights.new_zeros(weights.shape[:2])
        while pending:
            weights = pending.pop(number := max(pending))
            step = self._steps.get(number)
            if step is None or number <= self._root or (lines is None and isinstance(step.layer, Nonlinear)):
                total = total + self._least_in(number, weights)
                continue
            if number in self._errors:
                total = total - _dot(weights.abs(), self._errors[number])
            if isinstance(step.layer, Affine):
                parts, constant = step.layer.backward(weights)
            else:
                assert lines is not None
                own, falling = lines[number], weights.clamp_max(0)
                constant = _dot(weights, own.lower_offset) + _dot(falling, own.upper_offset - own.lower_offset)
                slope = choices.slopes.get(number, own.lower_slope[:, None])
                passed = (weights * slope).addcmul_(falling, own.upper_slope[:, None] - slope)
                choices.weights[number] = weights.detach()
                if number in choices.splits:
                    passed = passed - choices.splits[number] * choices.multipliers[number]
                parts = [step.layer.routed(passed, self.boxes[step.inputs[0]])]
            total = total + constant
            for source, part in zip(step.inputs, parts, strict=True):
                pending[source] = pending[source] + part if source in pending else part
        return total

    def _least_in(self, number: int, weights: Tensor) -> Tensor:
        lower, upper = (end.flatten(1) for end in self.boxes[number])
        least = _dot(weights, lower) + _dot(weights.clamp_max(0), upper - lower)
        if number or self._centre is None:
            return least
        spread = self._threat.dual(weights.flatten(0, 1)).view_as(least)
        return least.maximum(_dot(weights, self._centre) - self._radius * spread)


def _dot(weights: Tensor, values: Tensor) -> Tensor:
    """Multiply B×R×S weights with B×S values."""
    return (weights @ values[..., None])[..., 0]


def can_bound(threat: object) -> bool:
    """Tell whether bounds exist for `threat`: it must be a convex ball."""
    return isinstance(threat, Norm) and not threat.sparse


def interval_loss(bounds: Bounds, labels: Tensor) -> Tensor:
    """Return an upper bound on the mean cross-entropy within the budget."""
    return F.cross_entropy(-bounds.margins(labels, deep=False), labels)
