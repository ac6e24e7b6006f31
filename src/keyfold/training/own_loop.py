"""Adversarial training inside a loop of the user's own."""

from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from keyfold.core.adapter import forward_replaced
from keyfold.core.logits import as_logits, output_rows
from keyfold.core.losses import Goal
from keyfold.core.oracle import Oracle
from keyfold.core.search import Search
from keyfold.core.victim import Victim, evaluating
from keyfold.support.errors import require
from keyfold.support.images import check_images, check_labels, to_float
from keyfold.support.seeds import generator_for
from keyfold.threats import Threats, budgeted
from keyfold.training.attack_steps import STEP_FROM_RANDOM, short_attack


def _logits(network: Any, images: Tensor) -> Tensor:
    return as_logits(output_rows(network(images), images.shape[0]), "logits")


class _Attacked(Victim):
    """A network without its data-parallel wrappers, which would wait for gradients of the weights after each pass."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        uncompiled = getattr(network, "_orig_mod", network)
        self.network = uncompiled.module if isinstance(uncompiled, DistributedDataParallel) else network
        self._wrappers = [part for part in self.network.modules() if isinstance(part, DistributedDataParallel)]

    def forward(self, images: Tensor) -> Tensor:
        with ExitStack() as stack:
            for wrapper in self._wrappers:
                stack.enter_context(forward_replaced(wrapper, wrapper.module))
            return _logits(self.network, images.clone())


class AdversarialLoss(nn.Module):
    """Cross-entropy on examples from the attack step of the `robust` recipe.

        criterion = kf.AdversarialLoss(kf.Linf(4 / 255))
        loss = criterion(network, images, labels)

    The network takes N×C×H×W images in [0, 1] and returns logits. It is attacked in evaluation mode, so batch norm's
    statistics come from the pass that gives the loss alone. Randomness comes from PyTorch's global generator.

    Args:
        threat: One threat, or several that share each batch.
        steps: The steps of the attack. Add some if robust accuracy collapses during training.
        ramp: The budget rises from 0 over this many calls with the network in training mode.
        label_smoothing: As in `torch.nn.CrossEntropyLoss`.
    """

    def __init__(self, threat: Threats, *, steps: int = 1, ramp: int = 0, label_smoothing: float = 0.0) -> None:
        super().__init__()
        require(isinstance(steps, int) and steps >= 1, f"steps must be a whole number, 1 or more, not {steps!r}")
        require(ramp >= 0, f"ramp counts calls, so it cannot be {ramp}")
        self.threats, self.steps, self.ramp, self.label_smoothing = budgeted(threat), steps, ramp, label_smoothing
        self.calls = 0
        """How far the ramp has got. It is part of `state_dict`."""

    def get_extra_state(self) -> Tensor:
        """Return the count of calls, for `state_dict`."""
        return torch.tensor(self.calls)

    def set_extra_state(self, state: Tensor) -> None:
        """Take the count of calls from `load_state_dict`."""
        self.calls = int(state)

    def forward(self, network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Return the loss to minimise. `labels` are N classes."""
        # The attack differentiates inside the call and branches on values, so a compiler must leave it as it is.
        attack = torch.compiler.disable(self.examples) if torch.compiler.is_compiling() else self.examples
        logits = _logits(network, attack(network, images, labels))
        return F.cross_entropy(logits, labels.long(), label_smoothing=self.label_smoothing)

    def examples(self, network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Return the attacked images alone, for a loss of your own."""
        require(isinstance(network, nn.Module), "the first argument is the network: criterion(network, images, labels)")
        self.calls += network.training
        share, victim = min(1, max(1, self.calls) / self.ramp) if self.ramp else 1, _Attacked(network)
        with torch.inference_mode(False), torch.no_grad(), evaluating(victim):
            made, labels = to_float(check_images(images)).clone(), check_labels(labels, len(images)).clone()
            oracle, seed = Oracle(victim, made.device), int(torch.randint(1 << 62, ()))
            generator, count = generator_for(seed, made.device), len(self.threats)
            for number, threat in enumerate(self.threats):
                threat.check_shape(made.shape[1:])
                rows, scaled = slice((number + seed) % count, None, count), threat.scaled(share)
                if len(labels[rows]) and scaled.radius:
                    search = Search(oracle, made[rows], Goal(labels[rows]), scaled, generator, stop_early=False)
                    short_attack(scaled, self.steps, STEP_FROM_RANDOM * 2 / (self.steps + 1)).run(search)
                    made[rows] = scaled.render(search.images, search.best)
        return made.to(images.dtype) if images.is_floating_point() else made
