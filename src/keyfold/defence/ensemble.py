"""The blocks, put together as one module."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from keyfold.core.bpda import straight_through
from keyfold.core.victim import GradientPath, Response, Victim
from keyfold.defence.aggregation import Aggregation, mean_logits, mean_probabilities
from keyfold.defence.filters import Custom, NoFilter, Outliers, with_bpda
from keyfold.defence.key import Key
from keyfold.defence.layout import Layout, channel_key
from keyfold.defence.tone import THROUGH_THE_CURVE, ToneCurve
from keyfold.nets import Shape
from keyfold.support.errors import DataError
from keyfold.support.images import REJECTED, shape_text, to_float
from keyfold.support.seeds import query_generator


class Member(nn.Module):
    """One network, behind its tone curve and its lens. With `straight`, gradients ignore the curve's slope."""

    def __init__(self, tone: nn.Module, lens: nn.Module, network: nn.Module) -> None:
        super().__init__()
        self.tone, self.lens, self.network = tone, lens, network

    def forward(self, images: Tensor, straight: bool = False) -> Tensor:
        toned = straight_through(self.tone(images.detach()), images) if straight else self.tone(images)
        logits: Tensor = self.network(self.lens(toned))
        return logits.float()


class Ensemble(Victim):
    """Filters N×C×H×W images in [0, 1], shows each network its own view, and aggregates to N×K logits.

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
        self.filter = layout.filter.build(shape)
        tone = ToneCurve if layout.tone else nn.Identity
        self.members = nn.ModuleList(
            Member(tone(), layout.channels[j].lens(shape, channel_key(key, j), i), network)
            for (j, i), network in zip(layout.members, networks, strict=True)
        )
        self._eligible = list(range(len(networks)))
        if layout.selection and not layout.selection.fresh:
            assert key is not None
            self._eligible = sorted(
                key.derive("selection").permutation(len(networks))[: layout.selection.count].tolist()
            )
        self._drawn = layout.selection.count if layout.selection else len(networks)
        self.randomised = self._drawn < len(self._eligible) or layout.noise > 0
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

    def gradient_paths(self) -> dict[str, GradientPath]:
        """Besides the aggregate: through the filter or the curve, and with the networks weighed otherwise.

        A view runs every network that a query could draw, which is the exact mean over the draws.
        """
        layout = self.layout
        faithful = not (self.randomised or layout.reject or layout.aggregation == "vote")
        paths = {"aggregate": GradientPath(self._view, faithful)}
        if not isinstance(layout.filter, NoFilter | Custom):
            paths["through the filter"] = GradientPath(partial(self._view, through=True), faithful)
        if layout.tone:
            alone = len(self._eligible) == 1 and isinstance(layout.filter, NoFilter) and not layout.noise
            paths[THROUGH_THE_CURVE] = GradientPath(partial(self._view, straight=True), faithful, same_signs=alone)
        if len(self._eligible) > 1:
            paths["each channel"] = GradientPath(
                partial(self._view, through=isinstance(layout.filter, Outliers), otherwise=True), False
            )
        return paths

    def _view(
        self, images: Tensor, *, through: bool = False, otherwise: bool = False, straight: bool = False
    ) -> Tensor:
        logits, weight = self._outputs(
            images, draw=False, through=through, straight=straight or (through and bool(self.layout.tone))
        )
        if otherwise:
            return (mean_probabilities if self.layout.aggregation == "logits" else mean_logits)(logits, weight)
        scores: Tensor = self.aggregation(logits, weight, smooth=True)
        return scores

    def _outputs(
        self, images: Tensor, *, draw: bool = True, through: bool = False, straight: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the M×N×K logits of the eligible networks, and their M×N×1 weights."""
        if images.shape[1:] != self.shape:
            raise DataError(f"the model takes images of N×{shape_text(self.shape)}, not {shape_text(images.shape)}")
        images = to_float(images.to(self.threshold.device))
        generator = query_generator(images.device) if self.layout.noise or (draw and self.randomised) else None
        if self.layout.noise:
            images = images + images.new_empty(images.shape).normal_(0, self.layout.noise, generator=generator)
        images = with_bpda(self.filter, images) if through else self.filter(images)
        members = [self.members[index] for index in self._eligible]
        if not draw or self.training or self._drawn == len(members):
            logits = torch.stack([member(images, straight) for member in members])
            return logits, torch.full_like(logits[..., :1], 1 / len(members))
        ranks = torch.rand(len(members), len(images), generator=generator, device=images.device).argsort(0)
        logits = images.new_zeros(len(members), len(images), self.class_count)
        for index, member in enumerate(members):
            rows = (ranks[index] < self._drawn).nonzero()[:, 0]
            if len(rows):
                logits[index, rows] = member(images[rows])
        return logits, (ranks < self._drawn)[..., None] / self._drawn


def _support(logits: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """The mean log-probability of the decision, which one firmly dissenting network pulls far down."""
    return mean_logits(logits.log_softmax(2), weight).gather(1, labels[:, None])[:, 0]
