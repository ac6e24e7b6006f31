"""Finds out what a model is: its outputs, batch limits, randomness and gradient. Nothing else guesses at these."""

import pickle
import random
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from keyfold.core.adapter import Adapter, GradientKind, ModelTraits, may_be_batch_size
from keyfold.core.bpda import Forward
from keyfold.core.logits import Outputs, are_probabilities, could_be_squashed, find_outputs
from keyfold.core.losses import Goal, log_odds
from keyfold.core.shortcuts import SAME, agrees
from keyfold.core.victim import Victim
from keyfold.support.errors import KeyfoldError, ModelError, first_line
from keyfold.support.images import shape_text
from keyfold.support.seeds import fork_rng, generator_for

NO_GRADIENT = "the model gives no gradients, even with rounding, quantisation and no_grad passed straight through"

_USUAL_BATCH_SIZES = (1, 2, 8, 16, 32, 64, 128, 256)
_MOST_VALUES_IN_A_BATCH = 1 << 24  # No larger batch is tried in the search for a size that works.
_REPEATS_IF_UNSURE = 32  # Passes that tell rare randomness from dependence on the batch.
_ROUNDING = re.compile("round|floor|ceil|trunc|sign|dynamic")
# BPDA replaces a gradient that exists if one FGSM step of this size raises the loss this many times as much.
_TEST_STEP, _CLEARLY_MORE = 4 / 255, 1.1
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def probe_model(model: Adapter, sample: Tensor, *, repeats: int = 0, gradient: bool = True) -> ModelTraits:
    """Run `model` on a few float images, and set and return its traits.

    Randomness shows in the generators that a pass draws from. `repeats` further passes look for randomness from
    elsewhere. Without `gradient`, the gradient is not tried.
    """
    with blaming_the_model(sample):
        with watching_generators(model, sample.device) as drew:
            batch, rows = _first_pass(model, sample)
        model.traits = ModelTraits(batch_size=len(batch), stateful=model.restore_buffers())
        model.traits = traits = replace(model.traits, outputs=_outputs(model, batch, rows))
        if rows.isnan().any() or rows.isposinf().any():
            raise ModelError("the model returns NaN or infinite scores on clean images")
        if drew and not model.randomised:
            # A first pass may draw for another reason, as a lazy layer does for its weights.
            with watching_generators(model, sample.device) as drew:
                model.raw_outputs(batch)
        randomised, batch_dependent = _variation(model, batch, rows, repeats, drew=bool(drew))
        classes = None if traits.outputs == "decisions" and rows.shape[1] == 1 else max(2, rows.shape[1])
        model.traits = replace(traits, classes=classes, randomised=randomised, batch_dependent=batch_dependent)
        if gradient:
            model.traits = replace(model.traits, gradient=_working_gradient(model, sample))
    return model.traits


@contextmanager
def blaming_the_model(sample: Tensor) -> Iterator[None]:
    """Turn what a model raises on images like `sample` into a `ModelError`."""
    try:
        yield
    except (KeyfoldError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, ValueError, AssertionError, IndexError) as error:
        cause = first_line(error)
        raise ModelError(f"the model fails on images of {shape_text(sample.shape[1:])}: {cause}") from error


def _first_pass(model: Adapter, sample: Tensor) -> tuple[Tensor, Tensor]:
    """Return a batch of the sample's images whose size the model takes, and its output rows."""
    try:
        return sample, model.raw_outputs(sample)[0]
    except Exception as error:
        if not may_be_batch_size(error):
            raise
        # A model that takes one size only tends to name it when it fails.
        named = (int(number) for number in re.findall(r"\b\d{1,4}\b", str(error)[-500:]))
        for size in sorted({*named, *_USUAL_BATCH_SIZES} - {0, len(sample)}):
            if size * sample[0].numel() <= _MOST_VALUES_IN_A_BATCH:
                batch = sample[torch.arange(size, device=sample.device) % len(sample)]
                with suppress(Exception):
                    return batch, model.raw_outputs(batch)[0]
        raise


def _outputs(model: Adapter, batch: Tensor, rows: Tensor) -> Outputs:
    if isinstance(model.model, Victim) and rows.shape[1] > 1:
        return "probabilities" if are_probabilities(rows) else "logits"
    if isinstance(model.model, Victim) and not rows.is_floating_point():
        return "decisions"
    return find_outputs(lambda images: model.raw_outputs(images)[0], batch) if could_be_squashed(rows) else "logits"


@contextmanager
def watching_generators(model: nn.Module | None, device: torch.device) -> Iterator[list[object]]:
    """Yield a list that ends up holding the generators that the block drew from: the global ones and the model's."""
    parts = () if model is None else model.modules()
    held = [value for part in parts for value in vars(part).values() if isinstance(value, _GENERATORS)]
    held = [generator for generator in held if not isinstance(generator, random.SystemRandom)]

    def states() -> dict[object, object]:
        _, words, *position = np.random.get_state()
        found: dict[object, object] = {
            "torch": torch.get_rng_state().numpy().tobytes(),
            "numpy": (np.asarray(words).tobytes(), position),
            "random": random.getstate(),
        }
        if device.type != "cpu":
            found[device] = torch.get_device_module(device).get_rng_state(device).numpy().tobytes()
        for own in held:
            found[own] = own.get_state().numpy().tobytes() if isinstance(own, torch.Generator) else pickle.dumps(own)
        return found

    before, drew = states(), list[object]()
    yield drew
    drew += [generator for generator, state in states().items() if state != before[generator]]


def _variation(model: Adapter, batch: Tensor, rows: Tensor, repeats: int, *, drew: bool) -> tuple[bool, bool]:
    """Tell whether the model is randomised, and whether an image's answer depends on the rest of its batch."""

    def raw_outputs(images: Tensor) -> Tensor:
        return model.raw_outputs(images)[0].float().nan_to_num(neginf=-1e4)

    def varies(count: int) -> bool:
        return any(not agrees(raw_outputs, batch, expected, SAME) for _ in range(count))

    # Batch norm is the usual cause, and randomness would hide it from the comparison below.
    norms = (part for part in model.modules() if isinstance(part, nn.modules.batchnorm._BatchNorm))
    dependent = any(norm.running_mean is None for norm in norms)
    expected, kept = rows.float().nan_to_num(neginf=-1e4), len(batch) // 2
    if drew or model.randomised:
        return True, dependent
    if kept:
        # The batch keeps its size, since kernels for another size round differently.
        others = torch.cat([batch[:kept], (1 - batch[kept:]) / 2])
        if not agrees(lambda images: raw_outputs(images)[:kept], others, expected[:kept], SAME):
            randomised = varies(max(repeats, _REPEATS_IF_UNSURE))
            return randomised, dependent or not randomised
    return varies(repeats), dependent


def input_gradient(logits: Forward, images: Tensor, labels: Tensor | None = None) -> Tensor:
    """Return the gradient of the loss at `images`, with zeros for an image on which it is missing or not finite.

    Without `labels`, the model's own decisions are used.
    """
    images = images.detach().requires_grad_()
    try:
        with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            scores = logits(images).float()
            loss = log_odds(scores, Goal(scores.argmax(1) if labels is None else labels))
            (gradient,) = torch.autograd.grad(loss.sum(), images)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError):  # autograd cannot follow this model at all
        return torch.zeros_like(images)
    return gradient.where(gradient.isfinite().flatten(1).all(1).view(-1, 1, 1, 1), 0)


class GradientCuts(TorchFunctionMode):
    """Notices calls that may cut off a part of the gradient: rounding, or a result that autograd does not follow."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.ndim > 1 and any(getattr(arg, "requires_grad", 0) for arg in args):
            self.found |= not result.requires_grad or bool(_ROUNDING.search(getattr(func, "__name__", "")))
        return result


def _working_gradient(model: Adapter, sample: Tensor) -> GradientKind:
    """Return the first kind of gradient that is not zero, or BPDA's if that raises the loss clearly more."""
    if not model.gradient_paths(None):
        return "none"
    kinds: tuple[GradientKind, ...] = ("own", "straight through", "past preprocessing")
    logits = {kind: next(iter(model.gradient_paths(None, kind).values())).logits for kind in kinds}
    with GradientCuts() as cuts:
        own = input_gradient(logits["own"], sample)
    # A `Victim` chooses its own gradient paths, and TorchScript hides its calls.
    scripted = any(isinstance(part, torch.jit.ScriptModule) for part in model.modules())
    if own.any() and (isinstance(model.model, Victim) or not (cuts.found or scripted)):
        return "own"
    if own.any():
        seeded = fork_rng(0, sample.device)(logits["own"])

        def gain(gradient: Tensor) -> Tensor:
            before, after = map(seeded, (sample, (sample + _TEST_STEP * gradient.sign()).clamp(0, 1)))
            return (log_odds(after, goal := Goal(before.argmax(1))) - log_odds(before, goal)).sum().clamp_min(0)

        through = input_gradient(logits["straight through"], sample)
        return "straight through" if gain(through) > _CLEARLY_MORE * gain(own) else "own"
    # The sample's own images may lie on a plateau.
    noisy = sample.lerp(torch.rand(sample.shape, generator=generator_for(0)).to(sample.device), 0.5)
    return next((kind for kind in kinds if any(input_gradient(logits[kind], x).any() for x in (sample, noisy))), "none")
