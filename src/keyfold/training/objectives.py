"""What the loop minimises: the loss on clean images, on stored examples, on fresh ones, or a denoiser's error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from keyfold.core.losses import Goal, Loss
from keyfold.core.oracle import Gradient, Oracle, open_oracle
from keyfold.core.probe import NO_GRADIENT
from keyfold.core.search import Search
from keyfold.data import Split
from keyfold.defence import Ensemble
from keyfold.defence.tone import THROUGH_THE_CURVE
from keyfold.support.errors import ModelError
from keyfold.support.seeds import generator_for
from keyfold.threats import Norm, Threat, parse_threat
from keyfold.training.attack_steps import short_attack
from keyfold.training.batches import Batch, PerturbationMemory, distorted_count
from keyfold.training.recipe import Adversarial, Recipe

# The tail reaches this many budgets, unless pixels would then change so much that classes overlap.
_LONGEST_TAIL, _LARGEST_CHANGE = 2.0, 0.35
_TRADES_NOISE = 0.001  # The deviation of the random start in the TRADES paper.


@dataclass(frozen=True)
class StepState:
    """A step's share of the budget, whether it is in the first epoch, and its random generator."""

    share: float
    first_epoch: bool
    generator: torch.Generator


class Objective:
    """Cross-entropy on the batch as it is. Other objectives change the `examples`, the `loss` or both."""

    threats: Sequence[Threat] = ()
    """What the model should come to withstand, which the loop checks on held-out images."""

    judged_by_accuracy = True
    """Whether validation accuracy can choose the best epoch."""

    ramp = 0.0
    """The share of the run over which the budget grows from 0."""

    def __init__(self, model: nn.Module, smoothing: float = 0.0) -> None:
        self.model, self.smoothing = model, smoothing

    def examples(self, batch: Batch, state: StepState) -> Tensor:
        """Return the images to show the model for this batch."""
        return batch.images

    def loss(self, batch: Batch, examples: Tensor) -> Tensor:
        """Return the number to minimise."""
        return F.cross_entropy(self.model(examples), batch.labels, label_smoothing=self.smoothing)

    def state(self) -> dict[str, Tensor]:
        """Return the live tensors that a checkpoint must hold."""
        return {}

    def add_attack_steps(self) -> None:
        """Make the examples stronger, after the model has overfitted them."""


class Denoising(Objective):
    """The squared error with which a filter restores images under noise of up to `deviation`."""

    def __init__(self, model: nn.Module, deviation: float) -> None:
        super().__init__(model)
        self.deviation = deviation

    def examples(self, batch: Batch, state: StepState) -> Tensor:
        noise = torch.empty_like(batch.images).normal_(generator=state.generator)
        level = noise.new_empty(len(noise), 1, 1, 1).uniform_(0, self.deviation, generator=state.generator)
        return (batch.images + level * noise).clamp_(0, 1)

    def loss(self, batch: Batch, examples: Tensor) -> Tensor:
        return F.mse_loss(self.model(examples), batch.images)


class Stored(Objective):
    """Cross-entropy on the batch and on `mix` times as many of the `stored` examples."""

    judged_by_accuracy = False  # The examples are meant to cost clean accuracy.

    def __init__(self, model: nn.Module, stored: Split, mix: float, device: torch.device) -> None:
        super().__init__(model)
        self.images, self.labels, self.mix = stored.images.to(device), stored.labels.to(device), mix

    def examples(self, batch: Batch, state: StepState) -> Tensor:
        count = math.ceil(self.mix * len(batch.labels))
        self._drawn = torch.randint(len(self.labels), (count,), generator=state.generator, device=self.labels.device)
        return torch.cat([batch.images, self.images[self._drawn]])

    def loss(self, batch: Batch, examples: Tensor) -> Tensor:
        return F.cross_entropy(self.model(examples), torch.cat([batch.labels, self.labels[self._drawn]]))


def _divergence(logits: Tensor, clean: Goal) -> Tensor:
    """Return the KL divergence of each of N×K logits from its soft label, which `clean` holds as log-probabilities."""
    return F.kl_div(logits.log_softmax(1), clean.labels, reduction="none", log_target=True).sum(1)


class _TrainingSearch(Search):
    """Stretches each image's change by its `stretch`, if there is one: a larger budget in the same pass."""

    stretch: Tensor | None = None

    def _stretched(self, points: Tensor) -> Tensor:
        return points if self.stretch is None else self.images.lerp(points, self.stretch).clamp_(0, 1)

    def differentiate(self, points: Tensor, loss: Loss, aim: Goal | None = None) -> Gradient:
        return super().differentiate(self._stretched(points), loss, aim)

    def conclude(self, points: Tensor) -> None:
        super().conclude(self._stretched(points))


class _TradesSearch(_TrainingSearch):
    """Makes an attack climb the KL divergence from the clean prediction, as TRADES (Zhang et al., 2019) does."""

    @cached_property
    def _clean(self) -> Tensor:
        return self.oracle.logits(self.images).log_softmax(1)

    def differentiate(self, points: Tensor, loss: Loss, aim: Goal | None = None) -> Gradient:
        return super().differentiate(points, _divergence, Goal(self.active(self._clean)))


class Online(Objective):
    """The loss on examples made against the model as it stands. Several threats share each batch equally.

    A `strength` below 1 is the share of each batch that is attacked, and one above multiplies the budgets. Training
    at a smaller budget would not do: a tone curve that is fitted to it gives no robustness at the full one.
    """

    def __init__(self, model: Ensemble, recipe: Recipe, count: int, device: torch.device) -> None:
        super().__init__(model, recipe.smoothing)
        settings = recipe.examples
        assert isinstance(settings, Adversarial) and recipe.batch_size
        self.settings, self.ramp = settings, settings.ramp
        # No tone curve can be flat at every brightness, and one that tries loses its gain.
        spared = distorted_count(recipe) if recipe.layout.tone else 0
        self.attacked = math.ceil(min(recipe.strength, 1) * (recipe.batch_size - spared))
        self.threats = threats = [parse_threat(threat).scaled(max(recipe.strength, 1)) for threat in recipe.threats]
        self.oracle = Oracle(model, device)
        # A head that starts at zero passes no gradient until its first update, so it is probed with other weights.
        zeros = [weight.data for weight in model.parameters() if weight.ndim > 1 and not weight.any()]
        for weight in zeros:
            weight.normal_(0, 0.1, generator=generator_for(0, device))
        with open_oracle(model, torch.rand(2, *model.shape, generator=generator_for(0)), tune=False) as probed:
            gradient = probed.traits.gradient
        for weight in zeros:
            weight.zero_()
        if gradient == "none":
            raise ModelError(f"adversarial training cannot run, as {NO_GRADIENT}")
        paths = model.gradient_paths(None) if gradient == "own" else probed.victim.gradient_paths(None)
        # A tone curve's flat parts hide what a pixel's jump would do. In L∞ both paths give the same signs.
        self.oracle.path = paths.get(THROUGH_THE_CURVE, next(iter(paths.values())))
        self.memories = [
            PerturbationMemory(count, model.shape, device) if settings.warm and isinstance(threat, Norm) else None
            for threat in threats
        ]
        self.steps = torch.tensor(settings.steps)
        self.search_type = _TradesSearch if settings.trades else _TrainingSearch

    def examples(self, batch: Batch, state: StepState) -> Tensor:
        count = self.attacked
        rows = self._deal(count, state.generator)
        jobs = zip(rows.clamp(max=count - 1), self.threats, self.memories, strict=True)
        made = torch.cat(
            [self._attack(batch[own], threat.scaled(state.share), memory, state) for own, threat, memory in jobs]
        )
        return torch.cat([torch.empty_like(made).index_copy_(0, rows.flatten(), made)[:count], batch.images[count:]])

    def _deal(self, count: int, generator: torch.Generator) -> Tensor:
        """Return the rows of the batch that each threat attacks, as a matrix. Rows from `count` on are padding.

        The rows that do not divide evenly go to random threats. The padding keeps all shapes the same in every step.
        """
        threats, device = len(self.threats), generator.device
        even = count - count % threats
        rows = torch.arange(even, device=device).view(threats, even // threats)
        if even == count:
            return rows
        turn = torch.randint(threats, (1,), generator=generator, device=device)
        return torch.cat([rows, even + (torch.arange(threats, device=device)[:, None] + turn) % threats], 1)

    def _attack(self, batch: Batch, threat: Threat, memory: PerturbationMemory | None, state: StepState) -> Tensor:
        if not threat.radius:
            return batch.images
        # Perturbations are remembered as a share of the budget, so that they grow with its ramp.
        unit = 1.0 if threat.sparse else threat.radius
        start = batch.images + memory.recall(batch) * unit if memory and not state.first_epoch else None
        if self.settings.trades and start is not None:
            # An image with no remembered perturbation would start where the divergence has no gradient.
            start += torch.empty_like(start).normal_(0, _TRADES_NOISE, generator=state.generator)
        search = self.search_type(
            self.oracle, batch.images, Goal(batch.labels), threat, state.generator, stop_early=False, start=start
        )
        search.stretch = stretch = self._stretch(batch, threat, state)
        steps = int(self.steps)
        # The more steps that a collapse has added, the finer each is.
        assert self.settings.step_size and self.settings.steps
        short_attack(threat, steps, self.settings.step_size * min(1, (self.settings.steps + 0.5) / steps)).run(search)
        if memory:
            memory.store(batch, (search.best - batch.images) / (unit if stretch is None else unit * stretch))
        return threat.render(batch.images, search.best)

    def _stretch(self, batch: Batch, threat: Threat, state: StepState) -> Tensor | None:
        """Return by how much each image's budget is multiplied: its gain, and for the share `tail` up to twice that.

        Under the whole budget, a faint image is so hard that the network also gets it wrong when it is clean.
        """
        if not threat.moves_every_pixel:
            return None
        if not self.settings.tail:
            return batch.gain
        change = threat.typical_change(batch.images.shape[1:]) / state.share
        most = max(1, min(_LONGEST_TAIL, _LARGEST_CHANGE / change))
        draw = torch.rand(len(batch.labels), 1, 1, 1, generator=state.generator, device=batch.images.device)
        return batch.gain * (1 + (most - 1) * (1 - draw / self.settings.tail).clamp_min(0))

    def loss(self, batch: Batch, examples: Tensor) -> Tensor:
        if not self.settings.trades:
            return super().loss(batch, examples)
        clean, attacked = self.model(torch.cat([batch.images, examples])).log_softmax(1).chunk(2)
        drift = F.kl_div(attacked, clean, reduction="batchmean", log_target=True)
        return F.nll_loss(clean, batch.labels) + self.settings.trades * drift

    def state(self) -> dict[str, Tensor]:
        remembered = {
            f"{name}{index}": tensor
            for index, memory in enumerate(self.memories)
            if memory
            for name, tensor in vars(memory).items()
        }
        return remembered | {"steps": self.steps}

    def add_attack_steps(self) -> None:
        self.steps += 2
