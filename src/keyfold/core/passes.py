"""How to run a model fastest: the batch size, the shortcuts that are safe for it, and CUDA graphs."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from keyfold.core.bpda import Forward
from keyfold.core.replay import Replays, Work
from keyfold.core.shortcuts import SAME, Shortcuts, Survey, agrees, has_fast_bfloat16
from keyfold.core.victim import Victim
from keyfold.support.memory import keep_freed_memory
from keyfold.support.seeds import fork_rng

# bfloat16 is dropped if it moves the logits by more than this share of their spread.
_BFLOAT16_TOLERANCE = 0.04
# Recording a CUDA graph pays only for a pass that comes up this often.
_PASSES_BEFORE_REPLAY = 12


class Tuning(NamedTuple):
    """What `Passes.tune` chose. `folds` tells whether batch norms are folded, or is `None` if no shortcut is safe."""

    chunk: int
    compute_bound: int
    folds: bool | None


def scores_of(victim: Victim) -> Forward:
    """Return the scores of a `victim` that shows them, as a function of the images."""
    return lambda images: cast(Tensor, victim.respond(images).scores)


class Passes:
    """Runs a model's batches. Until they are tuned they run whole and unchanged, as a model in training needs."""

    def __init__(self, device: torch.device, *, randomised: bool) -> None:
        self.device, self._randomised = device, randomised
        self.chunk = 1 << 30
        """The most images in one pass."""
        self.compute_bound = 0
        """The smallest batch that is compute-bound."""
        self.exact: AbstractContextManager[object] = nullcontext()
        """The shortcuts that leave the logits as they are."""
        self.for_predictions = False
        """Whether the scores go to the user. Their rounding must then stay what it was in earlier releases."""
        self.sample = torch.empty(0)
        self._survey = Survey()
        self._replays: Replays | None = None

    def tune(self, victim: Victim, sample: Tensor, *, shortcuts: bool, backward: bool) -> Tuning:
        """Choose the batch size and, with `shortcuts`, those that keep the logits of `sample` and its `backward`."""
        with Survey() as survey, self.same_randomness():
            expected = victim.respond(sample).scores
        self.adopt(tuning := Tuning(survey.chunk(sample), survey.compute_bound(sample), None), survey, sample)
        if not shortcuts or expected is None:
            return tuning
        # cuDNN multiplies in TF32 by default, so on a GPU two layouts differ by more than float32 rounding.
        tolerance = SAME if self.device.type == "cpu" else 50 * SAME
        for folds in (True, False):
            mode = self._shortcuts(survey, folds=folds)
            if self._matches(scores_of(victim), mode, expected, tolerance, backward=backward):
                self.exact = mode
                return tuning._replace(folds=folds)
        return tuning

    def adopt(self, tuning: Tuning, survey: Survey, sample: Tensor) -> None:
        """Run passes as `tuning` says, on the weights that `survey` saw."""
        keep_freed_memory()
        self.chunk, self.compute_bound, self._survey, self.sample = tuning.chunk, tuning.compute_bound, survey, sample
        self.exact = nullcontext() if tuning.folds is None else self._shortcuts(survey, folds=tuning.folds)

    def record_graphs(self) -> None:
        """Replay the small passes that recur, as CUDA graphs."""
        self._replays = Replays(_PASSES_BEFORE_REPLAY)

    def _shortcuts(self, survey: Survey, *, folds: bool) -> Shortcuts:
        return Shortcuts(survey.norms if folds else {}, direct=self.for_predictions)

    def exact_for(self, count: int) -> AbstractContextManager[object]:
        """Return `exact`, unless a pass of `count` images is too small to repay intercepting its calls."""
        too_small = count < self.compute_bound and self.device.type == "cpu"
        return nullcontext() if too_small and not self.for_predictions else self.exact

    def in_bfloat16(self, logits: Forward, *, backward: bool = True) -> Shortcuts | None:
        """Return shortcuts that also use bfloat16, if the hardware has it and `logits` stay close."""
        if not (isinstance(self.exact, Shortcuts) and has_fast_bfloat16(self.device)):
            return None
        with torch.no_grad(), self.same_randomness():
            expected = logits(self.sample)
        mode = Shortcuts(self.exact.norms, reduced=True)
        return mode if self._matches(logits, mode, expected, _BFLOAT16_TOLERANCE, backward=backward) else None

    def _matches(
        self, forward: Forward, mode: Shortcuts, expected: Tensor, tolerance: float, *, backward: bool
    ) -> bool:
        def shortened(images: Tensor) -> Tensor:
            images = images.detach().requires_grad_(backward)
            with torch.set_grad_enabled(backward):
                with self.same_randomness(), mode:
                    logits = forward(images)
                # Activation checkpointing runs the layers again in the backward pass, where no shortcut applies.
                if logits.requires_grad:
                    torch.autograd.grad(logits.sum(), images, allow_unused=True)
            return logits.detach()

        return agrees(shortened, self.sample, expected, tolerance)

    def same_randomness(self) -> AbstractContextManager[None]:
        """Give a randomised model the same randomness in every such block."""
        return fork_rng(0, self.device) if self._randomised else nullcontext()

    def batches(self, count: int, *, pad: bool = False) -> Iterator[tuple[slice | Tensor, int]]:
        """Yield the rows of each pass, and how many of them are not padding.

        Each new batch size builds new kernels, so sizes are rounded: up to a power of 2 on a GPU, and to a multiple
        of 8 on a CPU (up with `pad`, else down).
        """
        start = 0
        while start < count:
            padded = size = min(self.chunk, count - start)
            if self.device.type != "cpu":
                # Padding is nearly free in a network, but not in a server or other foreign code.
                padded = min(self.chunk, max(16, 1 << (size - 1).bit_length())) if self._survey.activations else size
            elif size > 16:
                padded = size + -size % 8 if pad and size + 8 <= self.chunk else size - size % 8
                size = min(size, padded)
            if padded == size:
                yield slice(start, start + size), size
            else:
                yield torch.arange(start, start + padded, device=self.device).clamp_(max=count - 1), size
            start += size

    def run(self, name: object, work: Work, *inputs: Tensor) -> Sequence[Any]:
        """Return `work(*inputs)`. On a GPU, a small pass that recurs under a `name` other than `None` is replayed."""
        size = len(inputs[0])
        if self._replays is None or name is None or 2 * size > self.chunk:
            return work(*inputs)
        return self._replays.run((name, size, len(inputs)), work, *inputs)
