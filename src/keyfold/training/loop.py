"""The one training loop."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from keyfold.core.replay import Replays, can_replay
from keyfold.core.shortcuts import has_fast_bfloat16
from keyfold.core.victim import Victim
from keyfold.data import Split
from keyfold.support.checkpoints import Checkpoints, Tensors, nested, section
from keyfold.support.errors import ModelError, require
from keyfold.support.memory import keeping_all_freed_memory
from keyfold.support.progress import note, progress
from keyfold.support.seeds import derive_seed, fork_rng, generator_for, seed_globals
from keyfold.threats import budgeted
from keyfold.training.batches import Batch, BatchLoader
from keyfold.training.history import report_epochs
from keyfold.training.objectives import Objective, Online, StepState
from keyfold.training.optimiser import Optimiser
from keyfold.training.recipe import Recipe
from keyfold.training.validation import BestWeights, attacked_count, copy_into, held_out_accuracy

# The first step is slow and is not counted. Validating an image costs about five times as much as training on it.
_TIMED_STEPS, _VALIDATION_COST = 4, 5
# The check for overfitting a short attack waits for the end of an epoch, and for this many steps in a long run.
_STEPS_BETWEEN_CHECKS, _FEWEST_CHECKS = 100, 8
# Training runs at least this many times as long as writing its checkpoints takes.
_WORK_PER_CHECKPOINT = 10
# An attack of fewer steps than this is overfitted if this share more of the images withstand it than withstand PGD-10.
_FEW_STEPS, _OVERFITTING_GAP = 5, 0.15
# On a GPU the budget rises in this many stairs, since each budget needs a CUDA graph of its own.
_STAIRS = 16


@dataclass(frozen=True)
class TrainingRun:
    """What the stages of one training run share: a settled recipe, the data, and where to keep checkpoints."""

    recipe: Recipe
    train: Split
    val: Split
    checkpoints: Checkpoints


def fit(name: str, part: nn.Module, objective: Objective, run: TrainingRun, seed: int, device: torch.device) -> Tensor:
    """Train `part` of the objective's model in place, going on from the checkpoint `name` if there is one.

    Every epoch has its own seed, so a resumed run repeats an unbroken one. Return the history for `report_epochs`.
    """
    with keeping_all_freed_memory(), torch.inference_mode(False), fork_rng(seed, device), _only(part, objective.model):
        (loop := _Loop(name, part, objective, run, device)).train(seed)
    objective.model.eval()
    return loop.history


def seconds_per_epoch(
    part: nn.Module, objective: Objective, run: TrainingRun, device: torch.device, timing: float
) -> float:
    """Time steps for about `timing` seconds, and return how long an epoch takes with its validation.

    The steps spoil the weights of `part`.
    """
    with keeping_all_freed_memory(), torch.inference_mode(False), fork_rng(0, device), _only(part, objective.model):
        loop, times = _Loop("", part, objective, run, device), [time.perf_counter()]
        for loss in itertools.chain.from_iterable(loop.steps(loop.epochs - 1, 0) for _ in range(_TIMED_STEPS)):
            float(loss)  # This waits for a GPU.
            times.append(time.perf_counter())
            if len(times) > _TIMED_STEPS and times[-1] - times[0] > timing:
                break
    step = statistics.median(later - earlier for earlier, later in itertools.pairwise(times[1:]))
    return step * (loop.loader.steps + _VALIDATION_COST * loop.attacked / loop.loader.size)


@contextmanager
def _only(part: nn.Module, model: nn.Module) -> Iterator[None]:
    """Freeze all of `model` but `part` for the block."""
    trained = set(part.parameters())
    frozen = [weight for weight in model.parameters() if weight.requires_grad and weight not in trained]
    try:
        for weight in frozen:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in frozen:
            weight.requires_grad_(True)


class _Loop:
    def __init__(
        self, name: str, part: nn.Module, objective: Objective, run: TrainingRun, device: torch.device
    ) -> None:
        recipe = run.recipe
        assert recipe.epochs
        self.name, self.part, self.objective, self.run, self.device = name, part, objective, run, device
        self.epochs = recipe.epochs
        self.recorded = can_replay(objective.model, device)
        self.loader = BatchLoader(run.train, recipe, device)
        self.total = self.epochs * self.loader.steps
        parameters = [weight for weight in part.parameters() if weight.requires_grad]
        require(parameters, "the network has no parameters that require a gradient, so nothing can be trained")
        self.optimiser = Optimiser(parameters, recipe)
        self.weights: Tensors = dict(part.state_dict())
        floats = {name: tensor for name, tensor in self.weights.items() if tensor.is_floating_point()}
        self.average = {name: tensor.clone() for name, tensor in floats.items()} if recipe.averaging else {}
        self.attacked = attacked_count(run.train, run.val) if isinstance(objective.model, Victim) else 0
        self.best = BestWeights(self.weights, self.attacked) if self.attacked else None
        self.history = torch.full((self.epochs, 3), math.nan)

    def _live(self) -> Tensors:
        """Return every tensor that a checkpoint must hold."""
        return nested(
            weights=self.weights,
            average=self.average,
            objective=self.objective.state(),
            best=self.best.state() if self.best else {},
            optimiser=self.optimiser.state(),
        ) | {"history": self.history}

    def train(self, seed: int) -> None:
        checkpoints, done = self.run.checkpoints, 0
        if saved := checkpoints.read(self.name):
            done = int(saved["epochs"])
            report_epochs(self.name, self.history.copy_(saved["history"]))
            if done == self.epochs:
                copy_into(self.weights, section(saved, "weights"))
                return
            copy_into(self._live(), saved)
            note(f"Going on with {self.name} after epoch {done} of {self.epochs}.")
        due = 0.0
        with progress(f"Training {self.name}", self.total) as advance:
            advance(done * self.loader.steps)
            for epoch in range(done, self.epochs):
                self._epoch(epoch, derive_seed(seed, epoch), advance)
                # An epoch that is hardly longer than writing its checkpoint is cheaper to repeat.
                if epoch + 1 < self.epochs and (start := time.monotonic()) >= due:
                    checkpoints.write(self.name, self._live() | {"epochs": torch.tensor(epoch + 1)})
                    due = start + _WORK_PER_CHECKPOINT * (time.monotonic() - start)
        self._finish()
        checkpoints.write(
            self.name, nested(weights=self.weights) | {"epochs": torch.tensor(self.epochs), "history": self.history}
        )

    def _epoch(self, epoch: int, seed: int, advance: Callable[[float], None]) -> None:
        total = torch.zeros((), device=self.device)
        for loss in self.steps(epoch, seed):
            total += loss
            advance(1)
        if not total.isfinite():
            raise ModelError(f"training diverged in epoch {epoch + 1}: the loss is not finite; lower the learning rate")
        self.history[epoch, 0] = float(total) / self.loader.steps
        if self.best:
            self._validate(self.best, epoch + 1)
        report_epochs(self.name, self.history)

    def steps(self, epoch: int, seed: int) -> Iterator[Tensor]:
        """Take the steps of one epoch, and yield the loss of each."""
        seed_globals(derive_seed(seed, "model"), self.device)
        generator, last = generator_for(seed, self.device), None
        self.objective.model.eval()
        self.part.train()
        for step, batch in enumerate(self.loader.epoch(generator), epoch * self.loader.steps):
            phase = (step + 0.5) / self.total
            state = StepState(self._budget_share(phase), epoch == 0, generator)
            self.optimiser.schedule(phase)
            if state != last:
                last, replays = state, Replays(generator=generator)
            work, tensors = partial(self._step, state), [part for part in vars(batch).values() if part is not None]
            [loss] = replays.run("step", work, *tensors) if self.recorded else work(*tensors)
            if self.average:
                share = max(1 / (self.run.recipe.averaging * self.total + 1), 8 / (step + 8))
                torch._foreach_lerp_(list(self.average.values()), [self.weights[name] for name in self.average], share)
            yield loss

    def _budget_share(self, phase: float) -> float:
        share = min(1.0, phase / self.objective.ramp) if self.objective.ramp else 1.0
        return math.ceil(share * _STAIRS) / _STAIRS if self.recorded else share

    def _step(self, state: StepState, *tensors: Tensor) -> list[Tensor]:
        """Train on the batch that `tensors` make up, and return its loss."""
        batch, objective = Batch(*tensors), self.objective
        attacks = isinstance(objective, Online)
        with torch.autocast(self.device.type, torch.bfloat16, has_fast_bfloat16(self.device), cache_enabled=False):
            if attacks:
                self.part.eval()
            examples = objective.examples(batch, state)
            if attacks:
                self.part.train()
            with torch.enable_grad():
                loss = objective.loss(batch, examples)
        loss.backward()
        with torch.autocast(self.device.type, enabled=False):
            self.optimiser.step()
        return [loss.detach()]

    def _accuracy(self, steps: int = 10) -> tuple[float, float]:
        assert isinstance(self.objective.model, Victim)
        threats = self.objective.threats or budgeted(self.run.recipe.threats)
        return held_out_accuracy(self.objective.model, self.run.val, self.attacked, threats, steps)

    def _score(self, epoch: int) -> float:
        """Return what the best epoch is chosen by: clean accuracy, and in adversarial training robust accuracy too."""
        _, clean, robust = self.history[epoch - 1].tolist()
        # With a geometric mean, no gain in clean accuracy makes up for a collapse.
        return math.sqrt(clean * robust) if self.objective.threats else float(clean)

    def _validate(self, best: BestWeights, done: int) -> None:
        """Judge the averaged weights if there are any, and strengthen the attack if the network has overfitted it."""
        live = {name: self.weights[name] for name in self.average}
        own = {name: tensor.clone() for name, tensor in live.items()}
        copy_into(live, self.average)
        clean, robust = self._accuracy()
        self.history[done - 1, 1:] = torch.tensor([clean, robust])
        best.offer(self.weights, self._score(done), robust, done)
        watched = bool(self.objective.threats) and done < self.epochs
        overfits = watched and self._overfits_its_attack(robust, done)
        copy_into(live, own)
        if watched and best.collapsed(robust):
            note(
                f"Held-out robust accuracy fell from {float(best.record[1]):.0%} to {robust:.0%} in epoch {done}: "
                "going back to the best weights, with a stronger attack."
            )
            copy_into(self.weights, best.weights)
            copy_into(self.average, best.weights)
            torch._foreach_zero_(list(self.optimiser.state().values()))
            self.objective.add_attack_steps()
        elif overfits:
            note(f"After epoch {done} the network overfits its training attack: going on with a stronger one.")
            self.objective.add_attack_steps()

    def _overfits_its_attack(self, robust: float, done: int) -> bool:
        """Catastrophic overfitting can begin before there is any robust accuracy to lose."""
        steps = int(self.objective.steps) if isinstance(self.objective, Online) else _FEW_STEPS
        # While the budget still rises, a longer attack does better in any case.
        between = math.ceil(min(_STEPS_BETWEEN_CHECKS, self.total / _FEWEST_CHECKS) / self.loader.steps)
        due = done / self.epochs > self.objective.ramp and not done % between
        return due and steps < _FEW_STEPS and self._accuracy(steps)[1] > robust + _OVERFITTING_GAP

    def _finish(self) -> None:
        copy_into({name: self.weights[name] for name in self.average}, self.average)
        if self.best and self.objective.judged_by_accuracy and self.best.clearly_beats(self._score(self.epochs)):
            note(f"Epoch {int(self.best.record[2])} did clearly better on validation images, so its weights are kept.")
            copy_into(self.weights, self.best.weights)
