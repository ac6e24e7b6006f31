"""What a model offers an attacker: a decision, perhaps scores, and perhaps gradients."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from keyfold.support.errors import ModelError, Unprovable
from keyfold.support.seeds import fork_rng
from keyfold.threats import Threat

Model = Callable[..., Any]
"""Any callable from N×C×H×W images in [0, 1] to N×K logits, bare or in a tuple, a dict or `.logits`."""


class Response(NamedTuple):
    """What a query returns: N labels (`REJECTED` where the model declines), and N×K scores if it shows any."""

    labels: Tensor
    scores: Tensor | None


@dataclass(frozen=True)
class GradientPath:
    """A differentiable function from images to logits, from which attacks take their gradients."""

    logits: Callable[[Tensor], Tensor]
    faithful: bool = True
    """Whether its top class is always the model's decision. If not, every step also asks `respond`."""


class SurrogateFront(NamedTuple):
    """Preprocessing that the transfer attacker puts before its surrogates, or with `plain` its undefended ones."""

    module: nn.Module
    plain: bool = False


class Victim(nn.Module):
    """Base of defended models, whose decision, scores and gradients need not be one function.

    By default all three come from `forward`, which maps N×C×H×W images in [0, 1] to N×K logits.
    """

    randomised: bool = False
    """Set this if answers vary between queries. The probe finds most randomness by itself."""

    draws_per_image: bool = False
    """Set this if each image of a batch gets its own randomness. Repeated draws then share a pass."""

    eight_bit: bool = False
    """Set this if the model only ever sees 8-bit images."""

    keyed: bool = False
    """Set this if the model holds a secret. Reports then show no example that was made with its gradients."""

    def __init_subclass__(cls) -> None:
        # An override under the former name would be ignored, and the model overrated through the wrong gradients.
        if "views" in vars(cls):
            raise TypeError(f"{cls.__name__}.views is now called gradient_paths(self, threat)")

    def respond(self, images: Tensor) -> Response:
        """Answer a query. Override this to vote, to reject images or to hide the scores. It alone decides success."""
        scores = self(images)
        return Response(scores.argmax(1), scores)

    def gradient_paths(self, threat: Threat | None) -> dict[str, GradientPath]:
        """Return by name the paths that are of use under `threat`, the best first. `None` stands for any threat.

        An attack takes the first, and an audit tries all. Return none if the model has no gradients.
        """
        return {"logits": GradientPath(self)}

    def adaptive_stages(self, threat: Threat, steps: int) -> Sequence[Any]:
        """Return `keyfold.Stage`s, of about `steps` steps each, with attacks that are made for this defence."""
        return ()

    def surrogate_fronts(self, shape: tuple[int, int, int]) -> dict[str, SurrogateFront]:
        """Return by name what the transfer attacker can build, for C×H×W images, from the defence's public design."""
        return {}

    def provable_parts(self) -> tuple[Callable[[Tensor], Tensor] | None, Callable[[Tensor], Tensor]]:
        """Return a rising function of each pixel value, or `None`, and the function from its output to the logits.

        Certified bounds trace the second, and hold only if the top logit is the decision.
        """
        if type(self).respond is not Victim.respond or self.eight_bit:
            raise Unprovable("its decision need not be its top logit")
        return None, self

    @property
    def device(self) -> torch.device | None:
        """Where the weights are, if there are any."""
        return next((tensor.device for tensor in itertools.chain(self.parameters(), self.buffers())), None)

    @contextmanager
    def borrowed(self, seed: int, device: torch.device) -> Iterator[None]:
        """Run the block in evaluation mode, with seeded generators, and with gradients and autocast off."""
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


class QueryOnly(Victim):
    """Base of victims that define `respond` and have no gradients, so only the query and transfer attackers apply."""

    def forward(self, images: Tensor) -> Tensor:
        if (scores := self.respond(images).scores) is None:
            raise ModelError("the model shows labels and no scores")
        return scores

    def gradient_paths(self, threat: Threat | None) -> dict[str, GradientPath]:
        return {}


def set_evaluation(model: nn.Module) -> None:
    """Call `model.eval()`, skipping any exported program inside it, which raises an error as its mode is fixed."""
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
