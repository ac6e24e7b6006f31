"""What a user's own network and filter return for fixed probe images. A bundle keeps it, to notice edited code.

Each part gets the probes directly, without the keyed transforms, so nothing here is computed from the key.
The probes and `_summary` are part of the bundle format.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import Field, FiniteFloat
from torch import Tensor, nn

from keyfold.defence import Custom, Key
from keyfold.nets import Shape
from keyfold.nets.heads import blaming
from keyfold.support.errors import BundleError
from keyfold.support.spec import Spec
from keyfold.training import Classifier

Part = Literal["network", "filter"]

_PUBLIC = Key(bytes(32))  # Its numbers are the same on every machine and in every version of PyTorch.
_PROBES = 8  # The number of probe images.
_SUMS = 16  # The numbers that are saved of each probe's output.
_SEEDS = 4  # Runs with different seeds, since the user's code may be random.
_ROUNDING = 5e-3  # Tolerance relative to the outputs' norm: above the rounding error of float32, also on a GPU.

_Row = Annotated[tuple[FiniteFloat, ...], Field(min_length=_SUMS, max_length=_SUMS)]


class Fingerprint(Spec):
    """A summary of the output for each probe, and the L2 distance from it that rounding and randomness explain."""

    outputs: tuple[_Row, ...] = Field(min_length=_PROBES, max_length=_PROBES)
    tolerance: FiniteFloat = Field(ge=0)


def _probes(shape: Shape) -> Tensor:
    """Return 8-bit images of random blocks, from 2 a side to 256 a side."""
    channels, height, width = shape
    images = []
    for number in range(_PROBES):
        side = 2 << number
        blocks = _PUBLIC.derive("probe", number).uniform(channels, side, side)
        images.append(blocks[:, torch.arange(height) * side // height][:, :, torch.arange(width) * side // width])
    return (torch.stack(images) * 256).floor().float() / 255


def _summary(outputs: Tensor) -> Tensor:
    """Reduce each output to `_SUMS` sums with random signs, which keep L2 distances roughly as they are."""
    values = outputs.cpu().double().flatten(1).nan_to_num(0, 0, 0)
    signed = values * (_PUBLIC.derive("signs").uniform(values.shape[1]) - 0.5).sign()
    return nn.functional.pad(signed, (0, -signed.shape[1] % _SUMS)).view(len(signed), -1, _SUMS).sum(1)


def _run(model: Classifier, name: Part, part: nn.Module, device: torch.device, seed: int) -> Tensor:
    with blaming(f"cannot run the {name}"), model.borrowed(seed, device):
        return _summary(part(_probes(model.shape).to(device)))


def _own_parts(model: Classifier) -> dict[Part, Callable[[int], Tensor]]:
    """Return, for each part that is the user's code, a function from a seed to the summary of its outputs."""
    layout = model.layout
    parts: dict[Part, Callable[[int], Tensor]] = {}
    own = [member for member, (j, _) in zip(model.members, layout.members, strict=True) if not layout.channels[j].arch]
    if own and not model.architecture.built_in:
        network = copy.deepcopy(own[0].get_submodule("network")).cpu().float().eval()
        parts["network"] = partial(_run, model, "network", network, torch.device("cpu"))
    if isinstance(layout.filter, Custom):
        parts["filter"] = partial(_run, model, "filter", model.filter, model.threshold.device)
    return parts


def take_fingerprints(model: Classifier) -> dict[Part, Fingerprint]:
    """Return the fingerprint of each part of `model` that is the user's code."""
    taken = {}
    for name, run in _own_parts(model).items():
        runs = torch.stack([run(seed) for seed in range(_SEEDS)])
        size, variation = runs[0].norm(dim=1).mean(), (runs - runs[0]).norm(dim=2).max()
        taken[name] = Fingerprint(outputs=runs[0].tolist(), tolerance=float(_ROUNDING * size + 2 * variation))
    return taken


def check_fingerprints(model: Classifier, saved: dict[Part, Fingerprint], bundle: object) -> None:
    """Raise `BundleError` if the user's code in `model` does not compute what it did when `bundle` was saved."""
    for name, run in _own_parts(model).items() if saved else ():
        if name not in saved:
            continue
        expected = torch.tensor(saved[name].outputs, dtype=torch.float64)
        misses = (((run(seed) - expected).norm(dim=1) > saved[name].tolerance).sum() for seed in range(_SEEDS))
        # One probe may miss: in code that rounds or thresholds, another machine can tip a value over an edge.
        if all(count > 1 for count in misses):
            raise BundleError(
                f"this {name} gives other outputs than the one that {bundle} was trained with: "
                "its code has changed. Use the code as it was, or train again"
            )
