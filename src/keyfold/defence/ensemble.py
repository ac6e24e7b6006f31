"""The blocks, put together as one module."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from keyfold.attacks.base import Stage
from keyfold.core.bpda import Forward, straight_through
from keyfold.core.victim import GradientPath, Response, SurrogateFront, Victim
from keyfold.defence.aggregation import Aggregation, mean_logits, mean_probabilities
from keyfold.defence.filters import Custom, NoFilter, Outliers, with_bpda
from keyfold.defence.key import Key
from keyfold.defence.layout import Layout, channel_key
from keyfold.defence.tone import ACROSS_THE_CURVE, THROUGH_THE_CURVE, ToneCurve, toned
from keyfold.defence.tone_jumps import SmallestToneJumps, ToneJumps
from keyfold.defence.tone_pgd import TonePGD
from keyfold.nets import Shape
from keyfold.support.errors import DataError, Unprovable
from keyfold.support.images import REJECTED, shape_text, to_float
from keyfold.support.seeds import query_generator
from keyfold.threats import Threat

_KEYS = 32  # How many guessed keys a transfer attacker's gradient is sampled from.
# PGD behind the tone curve takes the images with less than this share of their margin left, and so many targets.
_CLOSE_CALL, _TARGETS = 0.5, 3


class Member(nn.Module):
    """One network, behind its tone curve and its keyed transform. Bundles store the latter under the name `lens`."""

    def __init__(self, tone: nn.Module, lens: nn.Module, network: nn.Module) -> None:
        super().__init__()
        self.tone, self.lens, self.network = tone, lens, network

    def forward(self, images: Tensor, tone_path: str | None = None) -> Tensor:
        logits: Tensor = self.network(self.lens(toned(self.tone, images, tone_path)))
        return logits.float()


class Ensemble(Victim):
    """Filters N×C×H×W images in [0, 1], runs each network behind its keyed transform, and aggregates the logits.

    Calling it gives differentiable logits; `respond` gives the decision, which may be a rejection. What comes from
    the key is held in buffers that `state_dict` leaves out.
    """

    threshold: Tensor

    def __init__(
        self, layout: Layout, shape: Shape, classes: int, networks: Sequence[nn.Module], key: Key | None = None
    ) -> None:
        super().__init__()
        layout.check_size(shape)
        self.layout, self.shape, self.class_count = layout, shape, classes
        self.keyed = layout.keyed
        self.filter = layout.filter.build(shape)
        tone = ToneCurve if layout.tone else nn.Identity
        self.members = nn.ModuleList(
            Member(tone(), layout.channels[j].keyed_transform(shape, channel_key(key, j), i), network)
            for (j, i), network in zip(layout.members, networks, strict=True)
        )
        self._eligible = list(range(len(networks)))
        if layout.selection and not layout.selection.fresh:
            assert key is not None
            self._eligible = sorted(
                key.derive("selection").permutation(len(networks))[: layout.selection.count].tolist()
            )
        self._selected_count = layout.selection.count if layout.selection else len(networks)
        self.randomised = self._selected_count < len(self._eligible) or layout.noise > 0
        self.draws_per_image = self.randomised and not isinstance(layout.filter, Custom)
        self.aggregation = Aggregation(layout.aggregation, len(self._eligible), classes)
        self.register_buffer("threshold", torch.tensor(-torch.inf))

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.aggregation(*self._outputs(images), smooth=self.training)
        return scores

    def respond(self, images: Tensor) -> Response:
        logits, weight = self._outputs(images)
        scores = self.aggregation(logits, weight)
        labels = scores.argmax(1)
        if self.layout.reject:
            labels = torch.where(_support(logits, weight, labels) < self.threshold, REJECTED, labels)
        return Response(labels, scores)

    def support(self, images: Tensor) -> Tensor:
        """Return how firmly the networks back each of N decisions. Below `threshold`, the decision is a rejection."""
        logits, weight = self._outputs(images)
        return _support(logits, weight, self.aggregation(logits, weight).argmax(1))

    def gradient_paths(self, threat: Threat | None) -> dict[str, GradientPath]:
        """Return the true gradient, BPDA past the filter and the tone curve, and another way to aggregate.

        A path runs every network that a query could select, which gives the exact mean over the selections.
        """
        layout = self.layout
        faithful = not (self.randomised or layout.reject or layout.aggregation == "vote")
        past_filter = partial(self._path_logits, past_filter=True, tone_path=THROUGH_THE_CURVE if layout.tone else None)
        paths = {"aggregate": GradientPath(self._path_logits, faithful)}
        if not isinstance(layout.filter, NoFilter | Custom):
            paths["through the filter"] = GradientPath(past_filter, faithful)
        if layout.tone:
            through, across = (
                {name: GradientPath(partial(self._path_logits, tone_path=name), faithful)}
                for name in (THROUGH_THE_CURVE, ACROSS_THE_CURVE)
            )
            if threat is None or threat.is_box:
                # The curve keeps the sign of one network's gradient, and an L∞ attack uses only the sign.
                alone = len(self._eligible) == 1 and isinstance(layout.filter, NoFilter) and not layout.noise
                paths |= {} if threat and alone else through
            else:
                paths = (through if threat.sparse else across | through) | paths
        if len(self._eligible) > 1:
            logits = past_filter if isinstance(layout.filter, Outliers) else self._path_logits
            paths["each channel"] = GradientPath(partial(logits, other_aggregation=True), False)
        return paths

    def adaptive_stages(self, threat: Threat, steps: int) -> list[Stage]:
        """Return the attacks on any tone curve: jumps along it in L2 and L1, and PGD behind it in L∞."""
        jumps = SmallestToneJumps(steps) if threat.budget is None else ToneJumps(steps)
        behind = [Stage(TonePGD(5 * steps // 2), within=_CLOSE_CALL, targets=count) for count in (0, _TARGETS)]
        return [Stage(jumps, path=THROUGH_THE_CURVE), *behind] if self.layout.tone else []

    def surrogate_fronts(self, shape: Shape) -> dict[str, SurrogateFront]:
        """Return gradients averaged over random keys, and gradients confined to the band that no channel scrambles."""
        if not any(channel.keyed for channel in self.layout.channels):
            return {}
        # A network that was trained behind no key is the one that any key disturbs least.
        fronts = {"random keys": SurrogateFront(_RandomKeys(self.layout, shape), plain=True)}
        band = self.layout.open_band(shape)
        return fronts | ({"open band": SurrogateFront(_OpenBand(*band))} if band else {})

    def provable_parts(self) -> tuple[Forward | None, Forward]:
        """Return the tone curve and what follows it, if there is one network. Else the whole model is traced."""
        if self.layout.reject or self.layout.aggregation == "vote":
            raise Unprovable("it votes or rejects")
        if type(self).respond is not Ensemble.respond or self.eight_bit:
            return super().provable_parts()
        member, alone = cast(Member, self.members[0]), len(self.members) == 1 and self.layout.aggregation != "learned"
        if self.layout.tone and alone and isinstance(self.layout.filter, NoFilter) and not self.layout.noise:
            return member.tone, lambda tones: member.network(member.lens(tones))
        return None, self

    def _path_logits(self, images: Tensor, *, other_aggregation: bool = False, **options: Any) -> Tensor:
        logits, weight = self._outputs(images, draw=False, **options)
        if other_aggregation:
            return (mean_probabilities if self.layout.aggregation == "logits" else mean_logits)(logits, weight)
        scores: Tensor = self.aggregation(logits, weight, smooth=True)
        return scores

    def _outputs(
        self, images: Tensor, *, draw: bool = True, past_filter: bool = False, tone_path: str | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the M×N×K logits of the eligible networks, and their M×N×1 weights."""
        if images.shape[1:] != self.shape:
            raise DataError(f"the model takes images of N×{shape_text(self.shape)}, not {shape_text(images.shape)}")
        images = to_float(images.to(self.threshold.device))
        generator = query_generator(images.device) if self.layout.noise or (draw and self.randomised) else None
        if self.layout.noise:
            images = images + images.new_empty(images.shape).normal_(0, self.layout.noise, generator=generator)
        images = with_bpda(self.filter, images) if past_filter else self.filter(images)
        members = [self.members[index] for index in self._eligible]
        if not draw or self.training or self._selected_count == len(members):
            logits = torch.stack([member(images, tone_path) for member in members])
            return logits, torch.full_like(logits[..., :1], 1 / len(members))
        ranks = torch.rand(len(members), len(images), generator=generator, device=images.device).argsort(0)
        logits = images.new_zeros(len(members), len(images), self.class_count)
        for index, member in enumerate(members):
            rows = (ranks[index] < self._selected_count).nonzero()[:, 0]
            if len(rows):
                logits[index, rows] = member(images[rows])
        return logits, (ranks < self._selected_count)[..., None] / self._selected_count


def _support(logits: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """The mean log-probability of the decision, which one firmly dissenting network pulls far down."""
    return mean_logits(logits.log_softmax(2), weight).gather(1, labels[:, None])[:, 0]


class _RandomKeys(nn.Module):
    """One of the layout's channels, under a key that changes with each pass."""

    def __init__(self, layout: Layout, shape: Shape) -> None:
        super().__init__()
        keyed = [channel for channel in layout.channels if channel.keyed]
        keys = (Key(bytes(32)).derive("guess", number) for number in range(_KEYS))
        self.transforms = nn.ModuleList(
            keyed[number % len(keyed)].keyed_transform(shape, key, 0) for number, key in enumerate(keys)
        )

    def forward(self, images: Tensor) -> Tensor:
        seen: Tensor = self.transforms[int(torch.randint(_KEYS, ()))](images)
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
