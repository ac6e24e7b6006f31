"""A model as an attacker meets it: a decision, perhaps scores, perhaps differentiable views."""

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from keyfold.core.errors import ModelError
from keyfold.core.images import shape_text
from keyfold.core.seeds import fenced_globals

Model = Callable[..., Any]
"""Any callable from N×C×H×W images in [0, 1] to N×K logits, bare or in a tuple, a dict or `.logits`."""


class Response(NamedTuple):
    """What a query returns: N labels (`REJECTED` where the model declines), and N×K scores if it shows any."""

    labels: Tensor
    scores: Tensor | None


@dataclass(frozen=True)
class View:
    """A differentiable function from images to logits. It is `faithful` if its top class is always the decision."""

    logits: Callable[[Tensor], Tensor]
    faithful: bool = True
    same_signs: bool = False
    """Whether its gradient always has the signs of the first view's, so that it adds nothing in L∞."""


class Victim(nn.Module):
    """Base of models whose decision, scores and gradients need not be one function.

    By default all three come from `forward`. Override `respond` to vote, reject or hide scores, and `views` to say
    where gradients come from, if from anywhere.
    """

    randomised: bool = False
    """Set this if answers vary in a way that two queries may not show."""

    eight_bit: bool = False
    """Set this if the model only ever sees 8-bit images."""

    def respond(self, images: Tensor) -> Response:
        """Answer a query of N×C×H×W images in [0, 1]."""
        scores = self(images)
        return Response(scores.argmax(1), scores)

    def views(self) -> dict[str, View]:
        """Return the differentiable views by name, the most useful first."""
        return {"logits": View(self)}

    @property
    def device(self) -> torch.device | None:
        """Where the weights are, if there are any."""
        return next((tensor.device for tensor in itertools.chain(self.parameters(), self.buffers())), None)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Hold every module in evaluation mode for the block, then put each flag back as it was."""
        modes = [(module, module.training) for module in self.modules()]
        try:
            self.eval()
            yield
        finally:
            for module, training in modes:
                module.training = training

    @contextmanager
    def borrowed(self, seed: int, device: torch.device) -> Iterator[None]:
        """Evaluate for the block, with seeded generators and without the caller's gradients or autocast."""
        with (
            torch.no_grad(),
            fenced_globals(seed, device),
            self.evaluating(),
            torch.autocast(device.type, enabled=False),
        ):
            yield


class _Foreign(Victim):
    """Any callable, as a victim."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.calls_user_code = not isinstance(model, nn.Module)
        self.inner = nn.ModuleList()
        self.input_dtype = torch.float32
        if isinstance(model, nn.Module):
            self.input_dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)

    def forward(self, images: Tensor) -> Tensor:
        # The copy protects the caller's images from a model that normalises in place.
        output = self.model(images.to(self.input_dtype, copy=True))
        return logits_of(output, len(images)).to(images.device, torch.float32)

    def discover(self, sample: Tensor) -> None:
        """Find the modules that a plain function calls, so that their modes and device are respected too."""
        modes: dict[nn.Module, bool] = {}
        thread = threading.get_ident()

        def found(module: nn.Module, _: object) -> None:
            if threading.get_ident() == thread and module not in modes:
                modes.update({part: part.training for part in module.modules() if part not in modes})
                self.inner.append(module.eval())

        try:
            with register_module_forward_pre_hook(found), torch.no_grad():
                self.model(sample.clone())
        except RuntimeError:
            if self.device in (None, sample.device):
                raise
        finally:
            for module, training in modes.items():
                module.training = training


def as_victim(model: Model, sample: Tensor) -> Victim:
    """Return `model` as a victim. A plain function is called once, on the float images `sample`."""
    if isinstance(model, Victim):
        return model
    if not callable(model):
        raise ModelError(f"a model must be callable, from images to logits; got {type(model).__name__}")
    victim = _Foreign(model)
    if not isinstance(model, nn.Module):
        victim.discover(sample)
    return victim


def logits_of(output: Any, count: int) -> Tensor:
    """Take the `count`×K logits out of whatever a model returned."""
    if hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, Mapping):
        if "logits" not in output and len(output) != 1:
            raise ModelError(f"the model returns a dict of {', '.join(map(str, output))}, with no 'logits'")
        output = output["logits"] if "logits" in output else next(iter(output.values()))
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if isinstance(output, np.ndarray):
        output = torch.tensor(output)
    if not isinstance(output, Tensor):
        raise ModelError(f"the model must return logits, but returns {type(output).__name__}")
    if output.ndim != 2 or output.shape[0] != count or output.shape[1] < 2:
        raise ModelError(
            f"the model must return one logit for each of two or more classes, {count}×K, "
            f"but returns {shape_text(output.shape)}"
        )
    return output
