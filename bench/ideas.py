"""Networks and objectives that the recipe search tries. Those that won have moved into keyfold."""

import torch
import torch.nn.functional as F
from torch import nn

from keyfold.core.losses import LOSSES, log_odds, margin
from keyfold.core.search import Search
from keyfold.nets.tiled import tiled
from keyfold.support.checkpoints import Checkpoints
from keyfold.training import Adversarial
from keyfold.training.loop import TrainingRun, fit
from keyfold.training.objectives import Online


def altered(shape, classes, *, activation=nn.Hardswish, norm=False):
    """Return `tiled-16` with another activation, or with a batch norm after each convolution."""
    layers = []
    for layer in tiled(shape, classes, width=16):
        layers.append(activation() if isinstance(layer, nn.Hardswish) else layer)
        if norm and isinstance(layer, nn.Conv2d):
            layers.append(nn.BatchNorm2d(layer.out_channels))
    return nn.Sequential(*layers)


class FreeStep(Online):
    """The backward pass that trains the weights also gives the stored perturbation one more step."""

    def loss(self, batch, examples):
        def step(gradient):
            radius = self.threats[0].radius
            stored = self.memories[0].recall(batch)
            moved = batch.images + radius * (stored + self.settings.step_size * gradient.sign()).clamp(-1, 1)
            self.memories[0].store(batch, (moved.clamp(0, 1) - batch.images) / radius)

        examples.requires_grad_().register_hook(step)
        return super().loss(batch, examples)


class MixedLosses(Online):
    """Half the images are attacked with the margin, and half with cross-entropy."""

    def examples(self, batch, state):
        def mixed(logits, goal):
            coin = torch.rand(len(logits), generator=state.generator, device=logits.device) < 0.5
            return torch.where(coin, margin(logits, goal), log_odds(logits, goal))

        try:
            LOSSES["ce"] = mixed
            return super().examples(batch, state)
        finally:
            LOSSES["ce"] = log_odds


class CrossEntropyAttack(Online):
    """The control for TRADES: its loss, on examples that climb cross-entropy and not the KL divergence."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.search_type = Search


class Smoothed(Online):
    """Label smoothing."""

    def loss(self, batch, examples):
        return F.cross_entropy(self.model(examples), batch.labels, label_smoothing=0.2)


class Bounded(Online):
    """A loss that gives up on images which cannot be made robust: generalised cross-entropy."""

    power = 0.5

    def loss(self, batch, examples):
        surprise = F.cross_entropy(self.model(examples), batch.labels, reduction="none")
        return ((1 - (-self.power * surprise).exp()) / self.power).mean()


class PerturbedWeights(Online):
    """Adversarial weight perturbation (Wu et al., 2020): the gradient is taken at slightly worse weights."""

    def loss(self, batch, examples):
        weights = {name: weight for name, weight in self.model.named_parameters() if weight.ndim > 1}
        gradients = torch.autograd.grad(super().loss(batch, examples), list(weights.values()))
        worse = {
            name: weight + 0.005 * weight.detach().norm() * gradient / (gradient.norm() + 1e-12)
            for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
        }
        return F.cross_entropy(torch.func.functional_call(self.model, worse, examples), batch.labels)


class Diverse(Online):
    """Adaptive diversity promoting (Pang et al., 2019): the networks are to rank the wrong classes differently."""

    def loss(self, batch, examples):
        logits = torch.stack([member(examples) for member in self.model.members], 1)
        labels = batch.labels[:, None].expand(-1, logits.shape[1])
        wrong = F.normalize(logits.scatter(2, labels[..., None], -torch.inf).softmax(2), dim=2).float()
        volume = (wrong @ wrong.mT + 1e-3 * torch.eye(logits.shape[1], device=logits.device)).float().logdet()
        return F.cross_entropy(logits.mT, labels) - 0.05 * volume.mean()


def diversify(model, data, device):
    """Tune a trained model's networks together, with the diversity loss, on a third of the images."""
    recipe = model.recipe.but(epochs=1, learning_rate=0.002)
    run = TrainingRun(recipe, data.train[: len(data.train) // 3], data.val[:0], Checkpoints())
    device = torch.device(device)
    objective = Diverse(model, recipe.but(examples=Adversarial(steps=2, warm=False, ramp=0)), 0, device)
    fit("the diversity", model, objective, run, 0, device)
