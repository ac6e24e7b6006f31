"""Wraps any model as a `Victim` that takes any batch size, returns logits and has a working gradient."""

import itertools
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from keyfold.core.bpda import Forward, bpda
from keyfold.core.logits import Outputs, WrongRowCount, as_logits, labels_of, output_rows, unsquashed
from keyfold.core.victim import GradientPath, Model, Response, SurrogateFront, Victim, evaluating
from keyfold.support.errors import KeyfoldError, ModelError
from keyfold.support.images import REJECTED
from keyfold.threats import Threat

GradientKind = Literal["own", "straight through", "past preprocessing", "none"]

Rows = Sequence[Tensor | None]
_InnerCall = Callable[[Victim, Tensor], Tensor]


@dataclass(frozen=True)
class ModelTraits:
    """What `probe_model` finds out about a model."""

    outputs: Outputs = "logits"
    classes: int | None = None
    """The number of classes, if the outputs or the logits behind them show it."""
    batch_size: int | None = None
    """A batch size that is known to work. A batch that the model refuses is split or padded to this size."""
    stateful: bool = False
    """Whether a pass changes the model's buffers even in evaluation mode. They are then restored before each."""
    randomised: bool = False
    batch_dependent: bool = False
    """Whether an image's answer depends on the others in its batch. Each image is then run alone."""
    gradient: GradientKind = "own"
    """Which gradient works: autograd's own, one of the two kinds that `bpda` makes, or none."""


class Adapter(Victim):
    """Runs `model` as its `traits` say. A victim inside it keeps its gradient paths and its rejections."""

    def __init__(self, model: Model, sample: Tensor) -> None:
        super().__init__()
        if type(model).__name__ == "ExportedProgram":
            model = model.module()  # type: ignore[attr-defined]
        if not callable(model):
            raise ModelError(f"a model must be callable, from images to logits; got {type(model).__name__}")
        self.model, self.traits = model, ModelTraits()
        self.calls_user_code = not isinstance(model, nn.Module)
        self.called = nn.ModuleList()
        self._dtype = torch.float32
        self._refused_sizes: set[int] = set()
        self._saved_buffers: list[tuple[Tensor, Tensor]] = []
        if isinstance(model, nn.Module):
            self._save_buffers(model)
            self._dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
        else:
            self._find_called_modules(sample)
        self.victims = list(dict.fromkeys(_outermost_victims(self)))
        self.randomised = any(victim.randomised for victim in self.victims)
        self.draws_per_image = isinstance(model, Victim) and model.draws_per_image
        self.keyed = any(isinstance(part, Victim) and part.keyed for part in self.modules())
        self.eight_bit = any(victim.eight_bit for victim in self.victims)

    def _find_called_modules(self, sample: Tensor) -> None:
        """Find the modules that a plain function calls, so that they too are put in evaluation mode and restored."""
        thread, known = threading.get_ident(), set[nn.Module]()

        def found(*_: object) -> None:
            # Hooks miss a module whose `forward` is called directly, but the call stack shows it.
            selves = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
            callers = list(itertools.takewhile(lambda owner: owner is not self, selves))
            for module in reversed(callers) if threading.get_ident() == thread else ():
                if isinstance(module, nn.Module) and module not in known:
                    known.update(module.modules())
                    self.called.append(module)
                    self._save_buffers(module)
                    stack.enter_context(evaluating(module))

        # The call may fail, as on the wrong device. The probe calls again, and says why if that fails too.
        with ExitStack() as stack, torch.no_grad(), suppress(Exception):
            stack.enter_context(register_module_forward_pre_hook(found))
            self.model(sample.clone())
        self.restore_buffers()

    def _save_buffers(self, module: nn.Module) -> None:
        self._saved_buffers += [(one, one.clone()) for one in module.buffers() if not nn.parameter.is_lazy(one)]

    def restore_buffers(self) -> bool:
        """Undo changes to the model's buffers, such as a quantiser's observers make. Return whether there were any."""
        changed = [(buffer, saved) for buffer, saved in self._saved_buffers if not torch.equal(buffer, saved)]
        for buffer, saved in changed:
            buffer.data = saved.clone()
        return bool(changed)

    @property
    def device(self) -> torch.device | None:
        """Where the model's weights are, if it has any."""
        return self.model.device if isinstance(self.model, Victim) else super().device

    def _call(self, inner_call: _InnerCall, images: Tensor) -> Tensor:
        """Return the model's output rows, with each call of a victim inside it answered by `inner_call`."""
        if self.traits.stateful:
            self.restore_buffers()
        if isinstance(self.model, Victim):
            return inner_call(self.model, images)
        with ExitStack() as stack:
            for victim in self.victims:
                # While `inner_call` runs, the real `forward` is put back, since the victim's own methods call it.
                replacement = forward_replaced(victim, victim.forward)(partial(inner_call, victim))
                stack.enter_context(forward_replaced(victim, replacement))
            # The copy protects the caller's images from a model that normalises in place.
            output = self.model(images.to(self._dtype, copy=True))
        return output_rows(output, len(images)).to(images.device)

    def raw_outputs(self, images: Tensor) -> tuple[Tensor, list[Response]]:
        """Return the output rows of one batch as the model gives them, and the responses of the victims inside it."""
        inner: list[Response] = []

        def respond(victim: Victim, images: Tensor) -> Tensor:
            labels, scores = response = Response(*victim.respond(images))
            inner.append(response)
            return labels[:, None] if scores is None else scores

        return self._call(respond, images), inner

    def _respond(self, images: Tensor) -> Rows:
        (rows, inner), kind = self.raw_outputs(images), self.traits.outputs
        scores = None if kind == "decisions" else as_logits(rows, kind)
        if isinstance(self.model, Victim):
            return inner[0].labels, scores
        labels = labels_of(rows, kind)
        # A wrapper sees only the scores of the victim inside it, so carry over that victim's vote or rejection.
        if len(inner) == 1 and inner[0].scores is not None and len(inner[0].labels) == len(labels):
            own, top = inner[0].labels.to(labels.device), inner[0].scores.argmax(1).to(labels.device)
            labels = torch.where((own == REJECTED) | (top == labels), own, labels)
        return labels, scores

    def respond(self, images: Tensor) -> Response:
        """Return the model's decisions, and its scores as logits if it shows any."""
        labels, scores = self._in_batches(self._respond, images)
        assert labels is not None
        return Response(labels, scores)

    def gradient_paths(self, threat: Threat | None, gradient: GradientKind | None = None) -> dict[str, GradientPath]:
        """Return the gradient paths of the victims inside, or else the model's one, with the `gradient` that works."""
        inner = {victim: victim.gradient_paths(threat) for victim in self.victims}
        if not all(inner.values()):
            return {}
        names = dict.fromkeys(name for paths in inner.values() for name in paths) or ["logits"]
        return {name: self._path(name, inner, gradient or self.traits.gradient) for name in names}

    def _path(self, name: str, inner: dict[Victim, dict[str, GradientPath]], gradient: GradientKind) -> GradientPath:
        chosen = {victim: paths.get(name, next(iter(paths.values()))) for victim, paths in inner.items()}
        rows = partial(self._call, lambda victim, images: chosen[victim].logits(images))
        logits = unsquashed(rows, self.traits.outputs)
        if gradient in ("straight through", "past preprocessing"):
            logits = bpda(logits, skip_preprocessing=gradient == "past preprocessing")

        def batched(images: Tensor) -> Tensor:
            (joined,) = self._in_batches(lambda batch: (logits(batch),), images)
            assert joined is not None
            return joined

        return GradientPath(batched, all(path.faithful for path in chosen.values()))

    def adaptive_stages(self, threat: Threat, steps: int) -> Sequence[Any]:
        """Return the stages of the victims inside, without repeats."""
        return list(dict.fromkeys(stage for one in self.victims for stage in one.adaptive_stages(threat, steps)))

    def surrogate_fronts(self, shape: tuple[int, int, int]) -> dict[str, SurrogateFront]:
        """Return the fronts of the victims inside."""
        return {name: front for one in self.victims for name, front in one.surrogate_fronts(shape).items()}

    def provable_parts(self) -> tuple[Forward | None, Forward]:
        """Return the parts of the model if it is a victim. A wrapper is traced whole, if the victims inside allow."""
        inner = [victim.provable_parts() for victim in self.victims]
        if isinstance(self.model, Victim):
            return inner[0]
        return None, lambda images: output_rows(self.model(images.to(self._dtype, copy=True)), 1)

    def _in_batches(self, work: Callable[[Tensor], Rows], images: Tensor) -> Rows:
        count, size = len(images), self.traits.batch_size
        if self.traits.batch_dependent and count > 1:
            return _joined([self._in_batches(work, image) for image in images.split(1)], count)
        if count not in self._refused_sizes:
            try:
                return work(images)
            except Exception as error:
                if size in (None, count) or not may_be_batch_size(error):
                    raise
        assert size is not None
        # Halving finds a model's largest batch, if it has one, and ends at the size that is known to work.
        step = max(size, 1 << ((count - 1).bit_length() - 1)) if count > size else size
        if count < size:
            parts = [work(images[torch.arange(size, device=images.device) % count])]
        else:
            parts = [self._in_batches(work, part) for part in images.split(step)]
        self._refused_sizes.add(count)
        return _joined(parts, count)


def may_be_batch_size(error: Exception) -> bool:
    """Tell whether a model could have raised `error` because of the size of its batch."""
    return isinstance(error, WrongRowCount) or not isinstance(error, KeyfoldError)


def _joined(parts: Sequence[Rows], count: int) -> Rows:
    columns: Iterator[Any] = zip(*parts, strict=True)
    return [None if column[0] is None else torch.cat(column)[:count] for column in columns]


def _outermost_victims(module: nn.Module) -> Iterator[Victim]:
    for part in module.children():
        if isinstance(part, Victim):
            yield part
        else:
            yield from _outermost_victims(part)


@contextmanager
def forward_replaced(module: nn.Module, replacement: Forward) -> Iterator[None]:
    """Answer calls of `module` with `replacement` for the block."""
    earlier = {name: value for name, value in vars(module).items() if name == "forward"}
    vars(module)["forward"] = replacement
    try:
        yield
    finally:
        del vars(module)["forward"]
        vars(module).update(earlier)
