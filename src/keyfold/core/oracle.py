"""The only way an attack reaches a model."""

import enum
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keyfold.core.adapter import Adapter, ModelTraits
from keyfold.core.bpda import Forward
from keyfold.core.losses import Goal, Loss
from keyfold.core.probe import blaming_the_model, probe_model, watching_generators
from keyfold.core.replay import Replays, Work, replayable
from keyfold.core.shortcuts import SAME, Shortcuts, Survey, agrees, has_fast_bfloat16, keep_freed_memory
from keyfold.core.victim import GradientPath, Model, Response, Victim
from keyfold.support.errors import ModelError
from keyfold.support.images import to_float
from keyfold.support.seeds import fork_rng

SAMPLE = 4
"""How many images the oracle studies a model on."""

EOT_SAMPLES = 8
"""Over how many draws the gradient of a randomised view is averaged."""

VERDICT_DRAWS = 20
"""On how many fresh draws a randomised model is judged."""

_CLOSE = 0.04
_BFLOAT16_ERROR = 0.02
_WARM_UP_PASSES = 12


class Access(enum.IntEnum):
    """What an attacker may see. Each level includes those below it."""

    LABELS = 1
    SCORES = 2
    GRADIENTS = 3


class Gradient(NamedTuple):
    """A view's N×K logits, a loss on them (N, or N×J), and its gradient (N×C×H×W, or N×J×C×H×W)."""

    logits: Tensor
    loss: Tensor
    gradient: Tensor


class Oracle:
    """Runs a victim in chunks, enforces the attacker's access and averages over the victim's randomness.

    Get one from `open_oracle`. Made directly, it runs the victim as it stands, which suits a model in training.
    """

    def __init__(self, victim: Victim, device: torch.device, traits: ModelTraits | None = None) -> None:
        self.victim, self.device = victim, device
        self.traits = traits or ModelTraits(randomised=victim.randomised)
        self.path = next(iter(victim.gradient_paths().values()), None)
        self.access = Access.GRADIENTS if self.path else Access.SCORES if self.shows_scores else Access.LABELS
        self.classes, self.randomised = self.traits.classes, self.traits.randomised
        self.eot_samples = 1
        self.chunk, self._busy = 1 << 30, 0
        self._exact: AbstractContextManager[object] = nullcontext()
        self._reduced: Shortcuts | None = None
        self._survey = Survey()
        self._sample = torch.empty(0)
        self._replays: Replays | None = None

    @property
    def shows_scores(self) -> bool:
        """Whether a query returns more than the decision."""
        return self.traits.outputs != "decisions"

    def _reduction(self, count: int) -> Shortcuts | None:
        # In a small pass the casts cost more than bfloat16 saves.
        return self._reduced if count >= self._busy else None

    def settles(self, count: int) -> bool:
        """Tell whether the logits that come with the gradient of `count` images settle the decision."""
        return self.path is not None and self.path.faithful and not (self._reduction(count) or self.randomised)

    def bfloat16_error(self, logits: Tensor) -> Tensor | float:
        """Return how far bfloat16 may have moved the margins of N×K logits that came with a gradient."""
        return _BFLOAT16_ERROR * logits.std(1) if self._reduction(len(logits)) else 0.0

    def tune(self, sample: Tensor, *, shortcuts: bool, reduce: bool, gradients: bool) -> None:
        """Size the passes on a few images, and with `shortcuts` keep the speed-ups that the model bears."""
        self._sample = sample
        keep_freed_memory()
        with self._survey, self._same_draw():
            expected = self.victim.respond(sample).scores
        self.chunk, self._busy = self._survey.chunk(sample), self._survey.busy(sample)
        gradients = gradients and self.traits.gradient == "own"
        if shortcuts and expected is not None:
            # cuDNN multiplies in TF32 by default, so on a GPU two layouts differ by more than float32 rounding.
            tolerance = SAME if self.device.type == "cpu" else 50 * SAME
            for mode in (Shortcuts(norms) for norms in (self._survey.norms, {})):
                if self._matches(self._scores, mode, expected, tolerance, backward=gradients):
                    self._exact = mode
                    break
        if self.path:
            self._adopt(self.path, reduce=shortcuts and reduce and gradients)
        ordinary = self.traits == ModelTraits(classes=self.classes, batch_size=len(sample))
        if shortcuts and sample.is_cuda and ordinary and replayable(self.victim):
            self._replays = Replays(_WARM_UP_PASSES)

    def _scores(self, images: Tensor) -> Tensor:
        scores = self.victim.respond(images).scores
        assert scores is not None
        return scores

    def _matches(
        self, forward: Forward, mode: Shortcuts, expected: Tensor, tolerance: float, *, backward: bool
    ) -> bool:
        def shortened(images: Tensor) -> Tensor:
            images = images.detach().requires_grad_(backward)
            with torch.set_grad_enabled(backward):
                with self._same_draw(), mode:
                    logits = forward(images)
                # Activation checkpointing runs the layers again in the backward pass, where no shortcut applies.
                if logits.requires_grad:
                    torch.autograd.grad(logits.sum(), images, allow_unused=True)
            return logits.detach()

        return agrees(shortened, self._sample, expected, tolerance)

    def _same_draw(self) -> AbstractContextManager[None]:
        return fork_rng(0, self.device) if self.randomised else nullcontext()

    def _adopt(self, path: GradientPath, *, reduce: bool) -> None:
        self.path, self._reduced = path, None
        reduce = reduce and self.traits.gradient == "own" and has_fast_bfloat16(self.device)
        reduce = reduce and isinstance(self._exact, Shortcuts)
        if not (reduce or self.randomised):
            return
        with torch.no_grad(), self._same_draw(), watching_generators(self.victim, self.device) as drew:
            expected = path.logits(self._sample)
        if self.randomised:
            # Only a path that is not the model itself can have averaged the randomness out.
            averaged = not (path.faithful or drew) and agrees(path.logits, self._sample, expected, SAME)
            self.eot_samples = 1 if averaged else EOT_SAMPLES
        if reduce and isinstance(self._exact, Shortcuts):
            mode = Shortcuts(self._exact.norms, reduced=True)
            self._reduced = mode if self._matches(path.logits, mode, expected, _CLOSE, backward=True) else None

    def through(self, path: GradientPath, *, reduce: bool = True) -> "Oracle":
        """Return an oracle that takes gradients from `path`, in float32 unless `reduce`. The decision stays."""
        other = copy(self)
        other._adopt(path, reduce=reduce)
        return other

    def limited(self, access: Access) -> "Oracle":
        """Return an oracle that shows no more than `access`."""
        other = copy(self)
        other.access = min(access, self.access)
        return other

    def _pieces(self, count: int, *, pad: bool = False) -> Iterator[tuple[slice | Tensor, int]]:
        """Yield the rows of each pass and how many of them count. Kernels are built for each batch size, so use few.

        A GPU rounds a size up, and a CPU down, unless it may `pad`: a few spare rows cost less than another pass.
        """
        start = 0
        while start < count:
            padded = size = min(self.chunk, count - start)
            if self.device.type != "cpu":
                # Spare rows are nearly free in a network, but not in a server or other foreign code.
                padded = min(self.chunk, max(16, 1 << (size - 1).bit_length())) if self._survey.activations else size
            elif size > 16:
                padded = size + -size % 8 if pad and size + 8 <= self.chunk else size - size % 8
                size = min(size, padded)
            if padded == size:
                yield slice(start, start + size), size
            else:
                yield torch.arange(start, start + padded, device=self.device).clamp_(max=count - 1), size
            start += size

    @torch.no_grad()
    def respond(self, images: Tensor, *, plain: bool = False) -> Response:
        """Return the real decision on N images, and the scores as logits if the attacker may see them.

        `plain` takes no shortcut: the model runs exactly as its owner would run it.
        """
        labels, scores = [], []
        for rows, size in self._pieces(len(images)):
            piece = images[rows]
            response = self.victim.respond(piece) if plain else Response(*self._run("respond", self._respond, piece))
            labels.append(response.labels[:size])
            if response.scores is not None and self.access >= Access.SCORES:
                scores.append(response.scores[:size])
        return Response(torch.cat(labels), torch.cat(scores) if scores else None)

    def _respond(self, images: Tensor) -> Any:
        with self._exact:
            return self.victim.respond(images)

    def _run(self, name: object, work: Work, *inputs: Tensor) -> Sequence[Any]:
        """Return `work(*inputs)`. A GPU replays the small passes that it meets often under one `name`."""
        size = len(inputs[0])
        if self._replays is None or 2 * size > self.chunk:
            return work(*inputs)
        return self._replays.run((name, size, len(inputs)), work, *inputs)

    def hit_rate(self, images: Tensor, goal: Goal, draws: int = VERDICT_DRAWS, *, plain: bool = False) -> Tensor:
        """Return the share of fresh draws on which each image meets the goal: 0 or 1 unless the model is random."""
        hits = [goal.met(self.respond(images, plain=plain).labels) for _ in range(draws if self.randomised else 1)]
        return torch.stack(hits).float().mean(0)

    def right_rate(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return the share of draws on which each image gets its label. A rejection is a miss."""
        return self.hit_rate(images, Goal(labels, labels), plain=True)

    def logits(self, images: Tensor) -> Tensor:
        """Return the view's N×K logits, without a gradient."""
        path = self._granted_path()
        with torch.no_grad(), self._exact:
            return torch.cat([path.logits(images[rows])[:size] for rows, size in self._pieces(len(images))]).float()

    def gradient(self, images: Tensor, goal: Goal, loss: Loss) -> Gradient:
        """Return the gradient of `loss` with respect to the images alone. Where it is not finite, it is 0."""
        parts, mode = [], self._reduction(len(images)) or self._exact
        # A recording reads the mode's copies of the weights, so its name must keep the mode alive.
        name, work = (self.path, mode, loss), partial(self._differentiate, mode, loss)
        # A model that was never studied is in training, where spare rows would shift its batch statistics.
        for rows, size in self._pieces(len(images), pad=len(self._sample) > 0):
            inputs = [part[rows] for part in (images, goal.labels, goal.targets) if part is not None]
            samples = [self._run(name, work, *inputs) for _ in range(self.eot_samples)]
            mean = (
                samples[0]
                if self.eot_samples == 1
                else [torch.stack(part).mean(0) for part in zip(*samples, strict=True)]
            )
            parts.append([part[:size] for part in mean])
        return Gradient(*(parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))))

    def _granted_path(self) -> GradientPath:
        if self.path is None or self.access < Access.GRADIENTS:
            raise ModelError("this attacker has no access to gradients")
        return self.path

    def _differentiate(
        self, mode: AbstractContextManager[object], loss: Loss, images: Tensor, *goal: Tensor
    ) -> Gradient:
        path = self._granted_path()
        images = images.detach().requires_grad_()
        with torch.enable_grad():
            with mode:
                logits = path.logits(images)
            values = loss(logits.float(), Goal(*goal))
            totals = values.reshape(len(values), -1).sum(0).unbind()
            gradients = [
                torch.autograd.grad(total, images, retain_graph=total is not totals[-1], materialize_grads=True)[0]
                if total.requires_grad
                else torch.zeros_like(images)
                for total in totals
            ]
        gradient = gradients[0] if values.ndim == 1 else torch.stack(gradients, 1)
        return Gradient(logits.detach().float(), values.detach(), gradient.nan_to_num(0, 0, 0).contiguous())


@contextmanager
def open_oracle(
    model: Model,
    images: Tensor,
    seed: int = 0,
    *,
    tune: bool = True,
    reduce: bool = True,
    gradients: bool = True,
    repeats: int = 0,
    traits: ModelTraits | None = None,
) -> Iterator[Oracle]:
    """Yield an oracle for `model`, which is followed to its device and left as it was, as are the global generators.

    `images` are checked images like those to come. Pass `tune=False` for work too small to repay the shortcuts,
    `reduce=False` to keep gradients in float32 where the hardware has bfloat16, and `gradients=False` if none will be
    taken. The model is probed, with `repeats` as in `probe_model`, unless its `traits` are known.
    """
    sample = to_float(images[:SAMPLE])
    with torch.inference_mode(False):
        with fork_rng(seed, sample.device):
            victim = Adapter(model, sample)
        device = victim.device or images.device
        with victim.borrowed(seed, device):
            sample = sample.to(device, copy=True)
            victim.traits = traits or probe_model(victim, sample, repeats=repeats, gradient=gradients)
            oracle = Oracle(victim, device, victim.traits)
            with blaming_the_model(sample):
                oracle.tune(sample, shortcuts=tune, reduce=reduce, gradients=gradients)
            try:
                yield oracle
            finally:
                if victim.traits.stateful:
                    victim.restore_buffers()
