"""Networks and objectives that the recipe search tries. Those that won have moved into keyfold."""

import torch
import torch.nn.functional as F
from torch import nn

from keyfold.core.losses import LOSSES, log_odds, margin
from keyfold.nets.layers import Centre
from keyfold.training.objectives import Online


class _FlattenLast(nn.Module):
    def forward(self, maps):
        return maps.permute(0, 2, 3, 1).flatten(1)


class Trim(nn.Module):
    def __init__(self, low, high):
        super().__init__()
        self.low, self.high = low, high

    def forward(self, images):
        return (((images - self.low) / (self.high - self.low)).clamp(0, 1) * 0.98 + images * 0.02) * 2 - 1


class Curve(nn.Module):
    def __init__(self, pieces=20, gain=3.0):
        super().__init__()
        self.logits, self.gain = nn.Parameter(torch.zeros(pieces)), gain

    def forward(self, images):
        pieces = len(self.logits)
        rises = 2 * (0.98 * (self.gain * self.logits).softmax(0) + 0.02 / pieces)
        starts = rises.cumsum(0) - rises - 1
        place = images.flatten() * pieces
        piece = place.detach().long().clamp_(0, pieces - 1)
        return torch.addcmul(starts.gather(0, piece), rises.gather(0, piece), place - piece).view(images.shape)


def network(
    shape, classes, *, layers, hidden=256, activation=nn.Hardswish, norm=False, block=2, dropout=0, front=Centre
):
    """`layers` lists (width, side, stride), after blocks of pixels have been stacked as planes."""
    parts, planes = [front(), nn.PixelUnshuffle(block)], shape[0] * block**2
    for width, side, stride in layers:
        parts += [nn.Conv2d(planes, width, side, stride, (side - 1) // 2, bias=not norm)]
        parts += [nn.BatchNorm2d(width), activation()] if norm else [activation()]
        planes = width
    body = nn.Sequential(*parts, _FlattenLast()).eval()
    features = body(torch.zeros(1, *shape)).shape[1]
    head = [nn.Linear(features, hidden), activation(), nn.Dropout(dropout), nn.Linear(hidden, classes)]
    made = nn.Sequential(body, *head)
    for layer in list(made.modules())[:-1]:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
    return made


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
