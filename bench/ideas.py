"""Networks and objectives that the recipe search tries. Those that won have moved into keyfold."""

import torch
import torch.nn.functional as F
from torch import nn

from keyfold.core.losses import LOSSES, log_odds, margin
from keyfold.nets.layers import Centre
from keyfold.training.objectives import Online


def network(shape, classes, *, layers, hidden=128, activation=nn.SiLU, norm=True, unshuffle=False):
    """`layers` lists (width, side, stride)."""
    parts, planes = [Centre()], shape[0]
    if unshuffle:
        parts, planes = [*parts, nn.PixelUnshuffle(2)], planes * 4
    for width, side, stride in layers:
        parts += [nn.Conv2d(planes, width, side, stride, side // 2, bias=not norm)]
        parts += [nn.BatchNorm2d(width), activation()] if norm else [activation()]
        planes = width
    body = nn.Sequential(*parts, nn.Flatten()).eval()
    features = body(torch.zeros(1, *shape)).shape[1]
    return nn.Sequential(body, nn.Linear(features, hidden), activation(), nn.Linear(hidden, classes))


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

    def examples(self, batch, moment):
        def mixed(logits, goal):
            coin = torch.rand(len(logits), generator=moment.generator, device=logits.device) < 0.5
            return torch.where(coin, margin(logits, goal), log_odds(logits, goal))

        try:
            LOSSES["ce"] = mixed
            return super().examples(batch, moment)
        finally:
            LOSSES["ce"] = log_odds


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


class MoreBounded(Bounded):
    """The same, closer to the error rate."""

    power = 0.8


class WithClean(Online):
    """A quarter of each batch is shown clean."""

    def examples(self, batch, moment):
        examples = super().examples(batch, moment)
        examples[::4] = batch.images[::4]
        return examples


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
