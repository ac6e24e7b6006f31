"""The only way an attack reaches a model."""

import enum
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keyfold.core.adapter import Adapter, ModelTraits
from keyfold.core.losses import Goal, Loss
from keyfold.core.passes import Passes, scores_of
from keyfold.core.probe import blaming_the_model, probe_model, watching_generators
from keyfold.core.recognition import Probed, Recognition
from keyfold.core.replay import can_replay
from keyfold.core.shortcuts import SAME, Shortcuts, agrees
from keyfold.core.victim import GradientPath, Model, Response, Victim
from keyfold.support.errors import ModelError, require
from keyfold.support.images import to_float
from keyfold.support.seeds import fork_rng
from keyfold.threats import Threat

SAMPLE = 4
"""How many images a model is probed on."""

EOT_SAMPLES = 8
"""Over how many samples a randomised model's gradient is averaged (expectation over transformation)."""

VERDICT_DRAWS = 20
"""How often a randomised model is run, with fresh randomness, to judge an image."""

# bfloat16 moves a margin by up to about this many standard deviations of the logits.
_BFLOAT16_ERROR = 0.02


class Access(enum.IntEnum):
    """What an attacker may see. Each level includes those below it."""

    LABELS = 1
    SCORES = 2
    GRADIENTS = 3


class Gradient(NamedTuple):
    """N×K logits, a loss on them (N, or N×J), and its gradient (N×C×H×W, or N×J×C×H×W)."""

    logits: Tensor
    loss: Tensor
    gradient: Tensor


class Oracle:
    """Runs a victim in chunks, enforces the attacker's access and averages over the victim's randomness.

    Get one from `open_oracle`. One that is constructed directly is not probed or tuned, which suits training.
    """

    def __init__(self, victim: Victim, device: torch.device, traits: ModelTraits | None = None) -> None:
        self.victim, self.device = victim, device
        self.traits = traits or ModelTraits(randomised=victim.randomised)
        self.path = next(iter(victim.gradient_paths(None).values()), None)
        self.shows_scores = self.traits.outputs != "decisions"
        self.access = Access.GRADIENTS if self.path else Access.SCORES if self.shows_scores else Access.LABELS
        self.classes, self.randomised = self.traits.classes, self.traits.randomised
        self.passes, self.eot_samples = Passes(device, randomised=self.randomised), 1
        self._bfloat16: Shortcuts | None = None
        self._bfloat16_labels: Shortcuts | None = None

    @property
    def granted_path(self) -> GradientPath:
        """The gradient path, if this attacker may use it."""
        if self.path is None or self.access < Access.GRADIENTS:
            raise ModelError("this attacker has no access to gradients")
        return self.path

    def _bfloat16_for(self, count: int) -> Shortcuts | None:
        # In a small pass the casts cost more than bfloat16 saves.
        return self._bfloat16 if count >= self.passes.compute_bound else None

    def settles(self, count: int) -> bool:
        """Tell whether the logits of a gradient pass on `count` images are sure to give the model's decision."""
        return self.path is not None and self.path.faithful and not (self._bfloat16_for(count) or self.randomised)

    def bfloat16_error(self, logits: Tensor) -> Tensor | float:
        """Return how far bfloat16 may have moved the margins of N×K logits that came with a gradient."""
        return _BFLOAT16_ERROR * logits.std(1) if self._bfloat16_for(len(logits)) else 0.0

    def through(self, path: GradientPath, *, reduce: bool = True) -> "Oracle":
        """Return an oracle that takes gradients from `path`, in bfloat16 if `reduce` and that is accurate."""
        other, passes = copy(self), self.passes
        other.path = path
        other._bfloat16 = passes.in_bfloat16(path.logits) if reduce and self.traits.gradient == "own" else None
        if self.randomised:
            with torch.no_grad(), passes.same_randomness(), watching_generators(self.victim, self.device) as drew:
                expected = path.logits(passes.sample)
            # A path that gives the same logits each time has averaged over the randomness itself.
            averaged = not (path.faithful or drew) and agrees(path.logits, passes.sample, expected, SAME)
            other.eot_samples = 1 if averaged else EOT_SAMPLES
        return other

    def under(self, threat: Threat, name: str | None = None, *, reduce: bool = True) -> "Oracle":
        """Return an oracle for the victim's gradient path of this `name`, or else its best one under `threat`."""
        paths = self.victim.gradient_paths(threat)
        require(name is None or name in paths, f"the model has no gradient path '{name}' under {threat}")
        return self.through(paths[name or next(iter(paths))], reduce=reduce) if paths else self

    def limited(self, access: Access) -> "Oracle":
        """Return an oracle that shows no more than `access`."""
        other = copy(self)
        other.access = min(access, self.access)
        return other

    def with_rough_labels(self) -> "Oracle":
        """Return an oracle of labels alone, whose `rough` answers come from bfloat16 if that is fast and accurate."""
        other = self.limited(Access.LABELS)
        if self.shows_scores and not self.randomised:
            other._bfloat16_labels = self.passes.in_bfloat16(scores_of(self.victim), backward=False)
        return other

    def answers_roughly(self, count: int) -> bool:
        """Tell whether a `rough` answer on `count` images may differ from the model's own near a boundary."""
        return self._bfloat16_labels is not None and count >= self.passes.compute_bound

    @torch.no_grad()
    def respond(self, images: Tensor, *, plain: bool = False, rough: bool = False) -> Response:
        """Return the real decision on N images, and the scores as logits if the attacker may see them.

        `plain` takes no shortcut: the model runs exactly as its owner would run it.
        """
        labels, scores = [], []
        reduced = self._bfloat16_labels if rough and self.answers_roughly(len(images)) else None
        name, work = ("respond", reduced), partial(self._respond, reduced)
        for rows, size in self.passes.batches(len(images)):
            piece = images[rows]
            decided, scored = self.victim.respond(piece) if plain else self.passes.run(name, work, piece)
            labels.append(decided[:size])
            if scored is not None and self.access >= Access.SCORES:
                scores.append(scored[:size])
        return Response(torch.cat(labels), torch.cat(scores) if scores else None)

    def _respond(self, reduced: Shortcuts | None, images: Tensor) -> Any:
        with reduced or self.passes.exact_for(len(images)):
            return self.victim.respond(images)

    def hit_rate(self, images: Tensor, goal: Goal, draws: int = VERDICT_DRAWS, *, plain: bool = False) -> Tensor:
        """Return the share of fresh draws on which each image meets the goal: 0 or 1 unless the model is random."""
        passes = self.copies(len(images), draws if self.randomised else 1)
        labels = [self.respond(_tiled(images, copies), plain=plain).labels.view(copies, -1) for copies in passes]
        return goal.met(torch.cat(labels)).float().mean(0)

    def copies(self, count: int, draws: int) -> list[int]:
        """Share out `draws` of each of `count` images: return how many copies of them each pass should hold."""
        most = max(1, self.passes.chunk // max(1, count)) if self.victim.draws_per_image else 1
        return [min(most, draws - done) for done in range(0, draws, most)]

    def right_rate(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return the share of draws on which each image gets its label. A rejection is a miss."""
        return self.hit_rate(images, Goal(labels, labels), plain=True)

    def logits(self, images: Tensor) -> Tensor:
        """Return the gradient path's N×K logits, without a gradient."""
        path, batches = self.granted_path, self.passes.batches(len(images))
        with torch.no_grad(), self.passes.exact:
            return torch.cat([path.logits(images[rows])[:size] for rows, size in batches]).float()

    def gradient(self, images: Tensor, goal: Goal, loss: Loss) -> Gradient:
        """Return the gradient of `loss` with respect to the images alone. Where it is not finite, it is 0."""
        parts, mode = [], self._bfloat16_for(len(images)) or self.passes.exact_for(len(images))
        # A CUDA graph reads the mode's copies of the weights, so its name must keep the mode alive. A user's own loss
        # is never replayed, since it may read from the device or change between calls.
        name = (self.path, mode, loss) if getattr(loss, "__module__", "").startswith("keyfold.") else None
        work = partial(self._differentiate, mode, loss)
        # An untuned model is in training, where padding would shift its batch statistics.
        for rows, size in self.passes.batches(len(images), pad=len(self.passes.sample) > 0):
            inputs = [part[rows] for part in (images, goal.labels, goal.targets) if part is not None]
            passes = self.copies(count := len(inputs[0]), self.eot_samples)
            samples = [self.passes.run(name, work, *(_tiled(part, copies) for part in inputs)) for copies in passes]
            if self.eot_samples > 1:
                samples = [[torch.cat(part).unflatten(0, (-1, count)).mean(0) for part in zip(*samples, strict=True)]]
            parts.append([part[:size] for part in samples[0]])
        return Gradient(*(parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))))

    def _differentiate(
        self, mode: AbstractContextManager[object], loss: Loss, images: Tensor, *goal: Tensor
    ) -> Gradient:
        images = images.detach().requires_grad_()
        with torch.enable_grad():
            with mode:
                logits = self.granted_path.logits(images)
            values = loss(logits.float(), Goal(*goal))
            totals = (values.sum(),) if values.ndim == 1 else values.sum(0).unbind()
            gradients = [
                torch.autograd.grad(total, images, retain_graph=total is not totals[-1], materialize_grads=True)[0]
                if total.requires_grad
                else torch.zeros_like(images)
                for total in totals
            ]
        gradient = gradients[0] if values.ndim == 1 else torch.stack(gradients, 1)
        return Gradient(logits.detach().float(), values.detach(), gradient.nan_to_num(0, 0, 0).contiguous())


def _tiled(rows: Tensor, copies: int) -> Tensor:
    return rows if copies == 1 else torch.cat([rows] * copies)


@contextmanager
def open_oracle(
    model: Model,
    images: Tensor,
    seed: int = 0,
    *,
    tune: bool = True,
    gradients: bool = True,
    repeats: int = 0,
    traits: ModelTraits | None = None,
    remember: bool = False,
    for_predictions: bool = False,
) -> Iterator[Oracle]:
    """Yield an oracle for `model`, on the model's device. The model and the global generators are left as they were.

    `images` are a sample of those to come. Pass `tune=False` for work too small to repay the shortcuts, and
    `gradients=False` if none will be taken. The model is probed, with `repeats` as in `probe_model`, unless its
    `traits` are known. With `remember`, an ordinary model is probed only when it is new or has changed.
    `for_predictions` is as in `Passes`. Take gradients from `oracle.under(threat)`.
    """
    sample = to_float(images[:SAMPLE])
    with torch.inference_mode(False):
        with fork_rng(seed, sample.device):
            victim = Adapter(model, sample)
        device = victim.device or images.device
        with victim.borrowed(seed, device):
            sample = sample.to(device, copy=True)
            recognition = Recognition(victim, sample, (tune, gradients, repeats)) if remember else None
            traits = recognition.known.traits if recognition and recognition.known else traits
            victim.traits = traits or probe_model(victim, sample, repeats=repeats, gradient=gradients)
            oracle = Oracle(victim, device, victim.traits)
            oracle.passes.for_predictions = for_predictions
            ordinary = victim.traits == ModelTraits(classes=oracle.classes, batch_size=len(sample))
            if not (recognition and recognition.restore_tuning(oracle.passes)):
                backward = gradients and victim.traits.gradient == "own"
                with blaming_the_model(sample):
                    tuning = oracle.passes.tune(victim, sample, shortcuts=tune, backward=backward)
                if recognition and ordinary:
                    recognition.remember(Probed(victim.traits, tuning))
            if tune and ordinary and can_replay(victim, device):
                oracle.passes.record_graphs()
            try:
                yield oracle
            finally:
                if victim.traits.stateful:
                    victim.restore_buffers()
