"""SGD, AdamW and Muon behind one interface, with a learning rate that follows the share of the run that is done.

It calls PyTorch's functional optimisers: their classes import the compiler, which adds seconds to every run.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from keyfold.core.shortcuts import has_fast_bfloat16
from keyfold.support.checkpoints import Tensors
from keyfold.training.recipe import Recipe

_WARM_UP = 0.1
_MOMENTUM = 0.9
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 4
_SMALLEST_MATRIX = 16
_SGD: dict[str, Any] = {"momentum": _MOMENTUM, "dampening": 0, "nesterov": True, "maximize": False, "fused": True}
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False, "fused": True}


def orthogonalised(matrix: Tensor, *, reduced: bool = False) -> Tensor:
    """Return an M×N matrix with every singular value moved close to 1, in bfloat16 if `reduced`."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T, reduced=reduced).T
    matrix = matrix / (matrix.norm() + 1e-12)
    if not reduced:
        return _newton_schulz(matrix, _NEWTON_SCHULZ_STEPS)
    # The rounding errors of a Gram matrix grow with each step, so bfloat16 needs a fresh one each time.
    return functools.reduce(_newton_schulz, [1] * _NEWTON_SCHULZ_STEPS, matrix.bfloat16())


def _newton_schulz(matrix: Tensor, steps: int) -> Tensor:
    """Each step multiplies from the left by a polynomial in the Gram matrix, so all run on M×M matrices."""
    gram, (linear, cubic, quintic) = matrix @ matrix.T, _NEWTON_SCHULZ
    factors: list[Tensor] = []
    for _ in range(steps):
        gram = factors[-1] @ gram @ factors[-1] if factors else gram
        factors.append(torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic))
        factors[-1].diagonal().add_(linear)
    return functools.reduce(torch.matmul, factors) @ matrix


class Optimiser:
    """Steps `parameters` as a settled recipe says. Gains and biases do not decay.

    Muon (Jordan et al., 2024) is scaled to take Adam's learning rates, and leaves to Adam all but the inner matrices.
    """

    def __init__(self, parameters: list[nn.Parameter], recipe: Recipe) -> None:
        assert recipe.weight_decay is not None
        self.recipe, self.parameters = recipe, parameters
        # On the device, so that a recorded step follows the schedule.
        self.rate = torch.zeros((), device=parameters[0].device)
        inner = [weight for weight in parameters if weight.ndim > 1][1:-1] if recipe.optimiser == "muon" else []
        turned = {weight for weight in inner if min(len(weight), weight[0].numel()) >= _SMALLEST_MATRIX}
        self.groups: dict[tuple[str, float], list[nn.Parameter]] = {}
        for weight in parameters:
            rule = "muon" if weight in turned else recipe.optimiser.replace("muon", "adam")
            self.groups.setdefault((rule, recipe.weight_decay * (weight.ndim > 1)), []).append(weight)
        self.mean: dict[Tensor, Tensor] = {weight: torch.zeros_like(weight) for weight in parameters}
        adapted = [weight for (rule, _), weights in self.groups.items() if rule == "adam" for weight in weights]
        self.square: dict[Tensor, Tensor] = {weight: torch.zeros_like(weight) for weight in adapted}
        self.count: dict[Tensor, Tensor] = {weight: torch.zeros((), device=weight.device) for weight in adapted}

    def state(self) -> Tensors:
        """Return the live running averages by name."""
        kinds = {"mean": self.mean, "square": self.square, "count": self.count}
        return {
            f"{kind}{number}": tensor for kind, held in kinds.items() for number, tensor in enumerate(held.values())
        }

    def schedule(self, phase: float) -> None:
        """Set the rate for the share `phase` of the run. It rises over the first tenth, then falls to 0."""
        assert self.recipe.learning_rate is not None
        share = 1.0 if self.recipe.schedule == "constant" else min(phase / _WARM_UP, (1 - phase) / (1 - _WARM_UP))
        self.rate.fill_(self.recipe.learning_rate * share)

    @torch.no_grad()
    def step(self) -> None:
        """Apply the gradients and clear them."""
        rules = {"sgd": self._sgd, "adam": self._adam, "muon": self._muon}
        for (rule, decay), group in self.groups.items():
            weights: list[Tensor] = [weight for weight in group if weight.grad is not None]
            gradients = [weight.grad for weight in group if weight.grad is not None]
            if weights:
                rules[rule](weights, gradients, decay)
        for weight in self.parameters:
            weight.grad = None

    def _sgd(self, weights: list[Tensor], gradients: list[Tensor], decay: float) -> None:
        means: list[Tensor | None] = [self.mean[weight] for weight in weights]
        sgd(weights, gradients, means, lr=self.rate, weight_decay=decay, **_SGD)  # type: ignore[arg-type]

    def _adam(self, weights: list[Tensor], gradients: list[Tensor], decay: float) -> None:
        means, squares, counts = ([held[weight] for weight in weights] for held in (self.mean, self.square, self.count))
        adamw(weights, gradients, means, squares, [], counts, lr=self.rate, weight_decay=decay, **_ADAM)

    def _muon(self, weights: list[Tensor], gradients: list[Tensor], decay: float) -> None:
        means = [self.mean[weight] for weight in weights]
        torch._foreach_lerp_(means, gradients, 1 - _MOMENTUM)
        torch._foreach_lerp_(gradients, means, _MOMENTUM)
        torch._foreach_mul_(weights, 1 - self.rate * decay)
        for weight, gradient in zip(weights, gradients, strict=True):
            # The order of the columns does not matter, and this one needs no copy of a channels-last weight.
            gradient = gradient.movedim(1, -1)
            update = orthogonalised(gradient.flatten(1), reduced=weight.is_cuda and has_fast_bfloat16(weight.device))
            weight.movedim(1, -1).addcmul_(
                update.reshape(gradient.shape), self.rate, value=-0.2 * max(update.shape) ** 0.5
            )
