"""Differential evolution over the places and colours of a few pixels."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from keyfold.attacks.base import Attack
from keyfold.attacks.giving_up import Patience, Progress
from keyfold.attacks.random_search import paint
from keyfold.core.oracle import Access
from keyfold.core.search import Search

_SCALE = 0.5  # Differential evolution's F: a mutation is 1 to 2 times this share of a difference of two members.
_FRESH_SHARE = 0.4  # The share of mutated pixels that are drawn anew.
_MOST_AT_ONCE = 32  # The most members of each image's population that are queried at once.
_LEAST_SPAN = 400  # The fewest queries between two checks for progress.
_PATIENCE = Patience(window=1, reserve=3)


class _OnePixelState(Progress):
    genes: Tensor  # The population: each member's pixels, as height, width and colour in [0, 1].
    margin: Tensor  # Each member's margin.
    start: Tensor  # The genes of the caller's start.


@dataclass(frozen=True)
class OnePixel(Attack):
    """The one-pixel attack (Su et al., 2019), for as many pixels as the L0 budget allows.

    A `population` evolves for `steps` generations, or until an image has cost `queries`. It reads scores, or with
    `labels_only` nothing but the decision. With `give_up`, an image stops once its margin is out of reach.
    Given a `start`, the first candidate is that image, and the others share some of its pixels.

        kf.attack(model, x, y, kf.L0(3), OnePixel())
    """

    population: int = 400
    steps: int = 10
    queries: int | None = None
    labels_only: bool = False
    give_up: bool = True

    norms = ("l0",)

    @property
    def access(self) -> Access:  # type: ignore[override]
        return Access.LABELS if self.labels_only else Access.SCORES

    def run(self, search: Search) -> None:
        state = search.begin(_OnePixelState)
        left = self.population * (self.steps + 1)
        left = left if self.queries is None else min(left, self.queries // search.repeats)
        pixels = int(min(search.norm.radius, search.norm.widest(search.origin.shape)))
        state.genes = self._newcomers(search, self.population, pixels)
        if search.start is not None:
            state.start = self._genes_of(search, search.start, pixels)
            state.genes = self._near(search, state.start, state.genes)
            state.genes[:, 0] = state.start
        state.margin = search.origin.new_full((len(search), self.population), math.inf)
        # A small population improves too rarely to be judged by one generation.
        asked, span = 0, self.population * -(-max(_LEAST_SPAN, left // 11) // self.population)
        while asked < left:
            # A generation is bred and judged in parts, so that a broken image leaves at once and memory stays flat.
            first = asked % self.population
            fan = search.fan(min(_MOST_AT_ONCE, self.population - first, left - asked))
            part = slice(first, first + fan)
            if asked < self.population:
                children = state.genes[:, part]
            elif self.labels_only:
                # Labels rank no failure above another, so breeding would only lose variety.
                children = self._newcomers(search, fan, pixels)
                children = children if search.start is None else self._near(search, state.start, children)
            else:
                children = self._bred(search, state.genes, state.margin, part)
            margin = search.query(self._render(search, children)).margin
            fitter = margin <= state.margin[:, part]
            state.genes[:, part] = torch.where(fitter[..., None, None], children, state.genes[:, part])
            state.margin[:, part] = torch.where(fitter, margin, state.margin[:, part])
            asked += fan
            hopeless = None
            if self.give_up and asked % span == 0:
                least = state.margin.amin(1)
                hopeless = _PATIENCE.exhausted(search, state, least, asked // span - 1, left // span, None)
            if not search.retire(hopeless):
                return

    @staticmethod
    def _newcomers(search: Search, count: int, pixels: int) -> Tensor:
        """Return N×`count`×`pixels` rows of height, width and colour, all in [0, 1]. Colours lean to the extremes."""
        genes = search.rand(len(search), count, pixels, 2 + search.origin.shape[1])
        genes[..., 2:] = (genes[..., 2:] * 5 - 2).clamp(0, 1)
        return genes

    @staticmethod
    def _genes_of(search: Search, images: Tensor, pixels: int) -> Tensor:
        """Return the N×`pixels` genes of the pixels in which `images` differ most from the originals."""
        height, width = images.shape[2:]
        places = (images - search.origin).abs().sum(1).flatten(1).topk(pixels).indices
        colours = images.flatten(2).gather(2, places[:, None].expand(-1, images.shape[1], -1)).transpose(1, 2)
        centres = torch.stack([(places // width + 0.5) / height, (places % width + 0.5) / width], 2)
        return torch.cat([centres, colours], 2)

    @staticmethod
    def _near(search: Search, start: Tensor, genes: Tensor) -> Tensor:
        """Give each candidate a random share of the start's pixels, and keep at least one of its own."""
        draw = search.rand(*genes.shape[:3], 1)
        kept = (draw < search.rand(*genes.shape[:2], 1, 1)) & (draw < draw.amax(2, keepdim=True))
        return torch.where(kept, start[:, None], genes)

    def _bred(self, search: Search, genes: Tensor, margin: Tensor, part: slice) -> Tensor:
        """Mutate the fittest by the difference of two others, and cross the result with each parent by pixel."""
        count, fan = len(search), part.stop - part.start
        image = torch.arange(count, device=genes.device)[:, None]
        one, other = (genes[image, search.randint(self.population, count, fan)] for _ in range(2))
        fittest = genes[image, margin.argmin(1, keepdim=True)]
        mutants = (fittest + _SCALE * (1 + search.rand(count, fan, 1, 1)) * (one - other)).clamp(0, 1)
        # Without fresh pixels the population soon holds only copies of the fittest.
        fresh = search.rand(count, fan, genes.shape[2], 1) < _FRESH_SHARE
        mutants = torch.where(fresh, self._newcomers(search, fan, genes.shape[2]), mutants)
        draw = search.rand(count, fan, genes.shape[2], 1)
        mutated = (draw < 1 / genes.shape[2]) | (draw == draw.amin(2, keepdim=True))
        return torch.where(mutated, mutants, torch.where(draw > 0.9, genes[:, part], fittest))

    @staticmethod
    def _render(search: Search, genes: Tensor) -> Tensor:
        height, width = search.origin.shape[2:]
        down = (genes[..., 0] * height).long().clamp(max=height - 1)
        across = (genes[..., 1] * width).long().clamp(max=width - 1)
        return paint(search.origin[:, None], down * width + across, genes[..., 2:])
