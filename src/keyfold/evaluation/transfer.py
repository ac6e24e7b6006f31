"""The attacker who makes examples on surrogates, at full budget, and tries them on the model."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from keyfold.attacks import PGD, Attack
from keyfold.core.bpda import straight_through
from keyfold.core.oracle import open_oracle
from keyfold.core.victim import Model, Victim
from keyfold.defence import Key, Layout
from keyfold.defence.tone import THROUGH_THE_CURVE
from keyfold.defence.tone_jumps import ToneJumps, curve_of
from keyfold.evaluation.runner import AuditShard
from keyfold.evaluation.surrogates import Surrogates
from keyfold.nets import Shape
from keyfold.support.errors import ModelError

_KEYS = 32
_KEYS_A_STEP = 3
_MOMENTUM = 0.9


class _Committee(Victim):
    """The mean logits of several models, each of which sees the images through `front`, and by `view` if it has it."""

    def __init__(
        self, models: Sequence[Victim], sample: Tensor, front: nn.Module | None = None, view: str = ""
    ) -> None:
        super().__init__()
        self.victims, self.front = nn.ModuleList(models), front or nn.Identity()
        self.place = sample.device
        self.views_of = [
            (
                (gradient_paths := model.gradient_paths()).get(view, next(iter(gradient_paths.values()))).logits,
                model.device or sample.device,
            )
            for model in models
        ]

    @property
    def device(self) -> torch.device:
        """Where the images are. Each model stays on its own device."""
        return self.place

    def forward(self, images: Tensor) -> Tensor:
        seen = self.front(images)
        return torch.stack([logits(seen.to(device)).to(images.device) for logits, device in self.views_of]).mean(0)


class _RandomKeys(nn.Module):
    """One of the layout's channels, under a key that changes with each pass."""

    def __init__(self, layout: Layout, shape: Shape) -> None:
        super().__init__()
        keyed = [channel for channel in layout.channels if channel.keyed]
        keys = (Key(bytes(32)).derive("guess", number) for number in range(_KEYS))
        self.lenses = nn.ModuleList(keyed[number % len(keyed)].lens(shape, key, 0) for number, key in enumerate(keys))

    def forward(self, images: Tensor) -> Tensor:
        seen: Tensor = self.lenses[int(torch.randint(_KEYS, ()))](images)
        return seen


class _OpenBand(nn.Module):
    """Passes images unchanged, and lets gradients back only in the coefficients marked in `band`."""

    band: Tensor

    def __init__(self, basis: nn.Module, band: Tensor) -> None:
        super().__init__()
        self.basis = basis
        self.register_buffer("band", band)

    def forward(self, images: Tensor) -> Tensor:
        return straight_through(images, self.basis(images, self.band.mul))


def _adapted(surrogate: Model, sample: Tensor) -> Victim:
    with open_oracle(surrogate, sample, tune=False) as oracle:
        if oracle.traits.gradient == "none":
            raise ModelError("a surrogate must be differentiable: an ONNX file or a server cannot be one")
        return oracle.victim


def _variants(
    surrogates: Surrogates, layout: Layout | None, sample: Tensor, norm: str
) -> Iterator[tuple[str, _Committee]]:
    alike, plain = ([_adapted(model, sample) for model in models] for models in (surrogates.alike, surrogates.plain))
    yield "look-alikes", (committee := _Committee(alike, sample))
    if norm != "linf" and curve_of(committee):
        yield THROUGH_THE_CURVE, _Committee(alike, sample, view=THROUGH_THE_CURVE)
    if plain:
        yield "plain", _Committee(plain, sample)
        yield "all surrogates", _Committee(alike + plain, sample)
    if layout and any(channel.keyed for channel in layout.channels):
        channels, height, width = sample.shape[1:]
        # A network that was trained behind no key is the one that any key disturbs least.
        front = _RandomKeys(layout, (channels, height, width))
        yield "random keys", _Committee(plain or alike, sample, front.to(sample.device))
        if band := layout.open_band((channels, height, width)):
            yield "open band", _Committee(alike, sample, _OpenBand(*band).to(sample.device))


def transfer(trial: AuditShard, surrogates: Surrogates, layout: Layout | None) -> None:
    """Fill the trial's transfer ledger. `layout` is the model's, which is public, if it is a keyfold model."""
    steps = 2 * trial.effort.short if trial.effort.short < 50 else trial.effort.short
    for via, committee in _variants(surrogates, layout, trial.images[:4], trial.threat.norm):
        with open_oracle(committee, trial.images, trial.seed) as oracle:
            if oracle.classes is not None and int(trial.labels.max()) >= oracle.classes:
                raise ModelError(f"the surrogates know {oracle.classes} classes, too few for these labels")
            # The verdict on a surrogate counts for nothing, so it is not worth many draws.
            oracle.randomised, oracle.eot_samples = False, min(oracle.eot_samples, _KEYS_A_STEP)
            methods: list[Attack] = [PGD(steps, momentum=_MOMENTUM)]
            if via == "look-alikes" and trial.effort.rounds > 1:
                methods.append(PGD(steps, momentum=_MOMENTUM, loss="margin"))
            if via == "look-alikes" and trial.threat.norm == "l2" and curve_of(committee):
                methods.append(ToneJumps(trial.effort.short))
            for method in methods:
                trial.run_stage("transfer", method, trial.still_robust("transfer"), oracle, via, stop_early=False)
