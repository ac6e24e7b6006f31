"""A model as an attacker meets it: a decision, perhaps scores, perhaps differentiable views."""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from keyfold.support.seeds import fork_rng

Model = Callable[..., Any]
"""Any callable from N×C×H×W images in [0, 1] to N×K logits, bare or in a tuple, a dict or `.logits`."""


class Response(NamedTuple):
    """What a query returns: N labels (`REJECTED` where the model declines), and N×K scores if it shows any."""

    labels: Tensor
    scores: Tensor | None


@dataclass(frozen=True)
class GradientPath:
    """A differentiable function from images to logits. It is `faithful` if its top class is always the decision."""

    logits: Callable[[Tensor], Tensor]
    faithful: bool = True
    same_signs: bool = False
    """Whether its gradient always has the signs of the first view's, so that it adds nothing in L∞."""


class Victim(nn.Module):
    """Base of models whose decision, scores and gradients need not be one function.

    By default all three come from `forward`. Override `respond` to vote, reject or hide scores, and
    `gradient_paths` to say where gradients come from.
    """

    randomised: bool = False
    """Set this if answers vary in a way that two queries may not show."""

    eight_bit: bool = False
    """Set this if the model only ever sees 8-bit images."""

    def respond(self, images: Tensor) -> Response:
        """Answer a query of N×C×H×W images in [0, 1]."""
        scores = self(images)
        return Response(scores.argmax(1), scores)

    def gradient_paths(self) -> dict[str, GradientPath]:
        """Return the differentiable views by name, the most useful first."""
        return {"logits": GradientPath(self)}

    @property
    def device(self) -> torch.device | None:
        """Where the weights are, if there are any."""
        return next((tensor.device for tensor in itertools.chain(self.parameters(), self.buffers())), None)

    @contextmanager
    def borrowed(self, seed: int, device: torch.device) -> Iterator[None]:
        """Evaluate for the block, with seeded generators and without the caller's gradients or autocast."""
        # Compiled code would compile again for each batch size, and hides its operators from the probe.
        compiler_loaded = "torch._dynamo" in sys.modules
        with (
            torch.no_grad(),
            fork_rng(seed, device),
            evaluating(self),
            torch.compiler.set_stance("force_eager") if compiler_loaded else nullcontext(),
            torch.autocast(device.type, enabled=False),
        ):
            yield


def set_evaluation(model: nn.Module) -> None:
    """Do what `model.eval()` does, also if it holds an exported program, whose mode is fixed and which refuses."""
    try:
        model.eval()
    except NotImplementedError:
        model.training = False
        for part in model.children():
            set_evaluation(part)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Hold every module of `model` in evaluation mode for the block, then put each flag back as it was."""
    # A frozen TorchScript module has no flag.
    modes = [(module, module.training) for module in model.modules() if hasattr(module, "training")]
    try:
        set_evaluation(model)
        yield
    finally:
        for module, training in modes:
            module.training = training
