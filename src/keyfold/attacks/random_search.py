"""Random search on scores: change a little, keep it if the margin falls. Square and Sparse-RS differ in the change."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from keyfold.attacks.base import Attack
from keyfold.attacks.giving_up import Patience, Progress
from keyfold.core.oracle import Access
from keyfold.core.search import Search
from keyfold.support.images import in_square, offsets_from, per_image
from keyfold.threats import Patch
from keyfold.threats.norm import l2_size, unit

# The shares of the query budget after which the change to each candidate shrinks, as in the Square paper.
_HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)


class _RandomSearchState(Progress):
    choice: Tensor  # The best change so far, in the form that `_render` reads.
    margin: Tensor


@dataclass(frozen=True)
class _RandomSearch(Attack):
    queries: int = 5000
    give_up: bool = True

    access = Access.SCORES

    def run(self, search: Search) -> None:
        state, steps = search.begin(_RandomSearchState), self.queries // search.repeats
        patience = Patience(window=max(50, steps // 25), reserve=2)
        if not steps:
            return
        state.choice = self._first(search)
        state.margin = search.query(self._render(search, state.choice)).margin
        for step in range(steps - 1):
            hopeless = patience.exhausted(search, state, state.margin, step, steps, None) if self.give_up else None
            if not search.retire(hopeless):
                return
            halvings = sum(step / steps > share for share in _HALVINGS)
            choice = self._changed(search, state.choice, halvings)
            margin = search.query(self._render(search, choice)).margin
            # Ties are taken, so that the search drifts across the plateaus of a model that rounds.
            better = margin <= state.margin
            state.choice = torch.where(per_image(better, choice), choice, state.choice)
            state.margin = torch.where(better, margin, state.margin)

    @abstractmethod
    def _first(self, search: Search) -> Tensor: ...

    @abstractmethod
    def _changed(self, search: Search, choice: Tensor, halvings: int) -> Tensor: ...

    @abstractmethod
    def _render(self, search: Search, choice: Tensor) -> Tensor: ...


def _signs(search: Search, *shape: int) -> Tensor:
    return search.randint(2, *shape) * 2.0 - 1


def _window(search: Search, side: int) -> tuple[Tensor, Tensor]:
    """Place a square on each image. Return every row's and column's offset into it: N×1×H×1 and N×1×1×W."""
    count, _, height, width = search.origin.shape
    corner = torch.cat([search.randint(length - side + 1, count, 1) for length in (height, width)], 1)
    return offsets_from(corner, (height, width))


def _bumps(search: Search, window: tuple[Tensor, Tensor], side: int) -> Tensor:
    """Fill each square with one peak, or two of opposite sign side by side or one above the other, of length 1."""
    kind, profiles = search.rand(len(search), 1, 1, 1), []
    for offset, split in zip(window, (kind < 0.2, kind > 0.5), strict=True):
        wave = ((offset + 0.5) * ((1 + (split & (side > 1))) * (math.pi / side))).sin()
        profiles.append(wave * wave.abs() * ((offset >= 0) & (offset < side)))
    return _unit_channels(profiles[0] * profiles[1])


@dataclass(frozen=True)
class Square(_RandomSearch):
    """The Square attack (Andriushchenko et al., 2020), on scores. L∞ and L2.

    No image costs more than `queries`. With `give_up`, an image stops once its margin is out of reach.

        kf.attack(model, x, y, kf.Linf(8 / 255), Square(queries=2000))
    """

    norms = ("linf", "l2")

    def _first(self, search: Search) -> Tensor:
        count, channels, height, width = search.origin.shape
        radius = search.norm.radius
        if search.start is not None:
            change = search.start - search.origin
            return radius * (change.sign() if search.norm.is_box else unit(change))
        if search.norm.is_box:
            return radius * _signs(search, count, channels, 1, width).expand(-1, -1, height, -1)
        side = max(1, min(height, width) // 5)
        down, across = (torch.arange(length, device=search.origin.device) for length in (height, width))
        tiles = _signs(search, count, channels, height // side + 1, width // side + 1)
        pattern = _bumps(search, ((down % side).view(1, 1, -1, 1), (across % side).view(1, 1, 1, -1)), side)
        return radius * unit(pattern * tiles[:, :, down // side][:, :, :, across // side])

    def _changed(self, search: Search, choice: Tensor, halvings: int) -> Tensor:
        count, channels, height, width = choice.shape
        least, shrink = (1, 2.0) if search.norm.is_box else (3, 1.75)
        side = min(height, width, max(least, round(math.sqrt(0.8 / shrink**halvings * height * width))))
        window, signs = _window(search, side), _signs(search, count, channels, 1, 1)
        inside = in_square(window, side)
        if search.norm.is_box:
            colour = search.norm.radius * signs
            # A square that changes nothing would waste a query, so it takes the opposite colour.
            same = ((choice == colour) | ~inside).flatten(1).all(1)
            return torch.where(inside, torch.where(per_image(same, colour), -colour, colour), choice)
        # In L2 the square gains about half the squared length of a second square, and what clipping had wasted.
        choice = self._render(search, choice) - search.origin
        held = choice * inside
        rest = (choice - held) * (1 - 0.3 * in_square(_window(search, side), side))
        before = _channel_lengths(choice).square()
        spare = (search.norm.radius**2 - before.sum(1, keepdim=True)) / channels
        mass = (before - _channel_lengths(rest).square() + spare).clamp_min(0)
        patch = _unit_channels(held).addcmul_(signs, _bumps(search, window, side), value=0.7)
        return rest.addcmul_(_unit_channels(patch), mass.sqrt())

    def _render(self, search: Search, choice: Tensor) -> Tensor:
        return (search.origin + choice).clamp_(0, 1)


def _channel_lengths(values: Tensor) -> Tensor:
    return l2_size(values.flatten(0, 1)).view(*values.shape[:2], 1, 1)


def _unit_channels(values: Tensor) -> Tensor:
    return values / _channel_lengths(values).clamp_min(1e-15)


def paint(origin: Tensor, places: Tensor, colours: Tensor) -> Tensor:
    """Set pixels of …×C×H×W images: `places` (…×P) index the H·W pixels, and `colours` are …×P×C."""
    channels = origin.shape[-3]
    canvas = origin.flatten(-2).expand(*places.shape[:-1], -1, -1)
    index = places.unsqueeze(-2).expand(*places.shape[:-1], channels, -1)
    return torch.unflatten(canvas.scatter(-1, index, colours.transpose(-1, -2)), -1, origin.shape[-2:])


@dataclass(frozen=True)
class SparseRS(_RandomSearch):
    """Sparse-RS (Croce et al., 2022), on scores: it moves a set of extreme-coloured pixels. L0, and L1.

    No image costs more than `queries`. With `give_up`, an image stops once its margin is out of reach.

        kf.attack(model, x, y, kf.L0(10), SparseRS())
    """

    give_up: bool = False

    norms = ("l0", "l1")

    def _random_pixels(self, search: Search, pixels: int) -> Tensor:
        """Return N×`pixels` rows of a place followed by a colour."""
        count, channels, height, width = search.origin.shape
        places = search.randint(height * width, count, pixels)
        present = search.origin.flatten(2).gather(2, places[:, None].expand(-1, channels, -1)).transpose(1, 2)
        # An extreme is drawn as often as it is far from the pixel, so no query repaints black with black.
        colours = search.rand(count, pixels, channels) >= (present if channels == 1 else 0.25 + present / 2)
        return torch.cat([places[..., None], colours], 2)

    def _first(self, search: Search) -> Tensor:
        pixels = search.norm.extreme_pixels(search.origin.shape)
        if search.start is None:
            return self._random_pixels(search, pixels)
        places = (search.start - search.origin).abs().sum(1).flatten(1).topk(pixels).indices
        colours = search.start.flatten(2).gather(2, places[:, None].expand(-1, search.origin.shape[1], -1))
        return torch.cat([places[..., None], colours.transpose(1, 2) > 0.5], 2)

    def _changed(self, search: Search, choice: Tensor, halvings: int) -> Tensor:
        moved = max(1, round(0.3 * choice.shape[1] / (1 + halvings)))
        slots = search.rand(*choice.shape[:2]).topk(moved).indices
        return choice.scatter(1, slots[..., None].expand(-1, -1, choice.shape[2]), self._random_pixels(search, moved))

    def _render(self, search: Search, choice: Tensor) -> Tensor:
        painted = paint(search.origin, choice[..., 0], choice[..., 1:].float())
        return painted if search.threat.sparse else search.threat.project(search.origin, painted)


@dataclass(frozen=True)
class PatchRS(SparseRS):
    """Sparse-RS for patches (Croce et al., 2022), on scores: it paints squares into a patch, and moves the patch.

    No image costs more than `queries`. With `give_up`, an image stops once its margin is out of reach.

        kf.attack(model, x, y, kf.Patch(5), PatchRS())
    """

    norms = ("patch",)  # type: ignore[assignment]

    def _first(self, search: Search) -> Tensor:
        patch, origin = cast(Patch, search.threat), search.origin
        if search.start is None:
            places = self._places(search, patch.random_corner(origin, search.generator))
            return torch.cat([places, self._colour(search).expand(-1, places.shape[1], -1)], 2)
        changed = (search.start - origin).abs().sum(1, keepdim=True)
        places = self._places(search, patch.best_corner(patch.window_sums(changed)))
        colours = search.start.flatten(2).transpose(1, 2).gather(1, places.expand(-1, -1, origin.shape[1]))
        return torch.cat([places, colours > 0.5], 2)

    def _changed(self, search: Search, choice: Tensor, halvings: int) -> Tensor:
        side, (height, width) = math.isqrt(choice.shape[1]), search.origin.shape[2:]
        # A quarter of the queries move the patch, at first anywhere and in the end by a pixel.
        reach = (max(height, width) * search.rand(len(search), 1) ** (1 + halvings / 3)).ceil()
        corner = torch.stack([choice[:, 0, 0] // width, choice[:, 0, 0] % width], 1)
        corner = (corner + ((2 * search.rand(len(search), 2) - 1) * reach).round().long()).clamp_min(0)
        places = self._places(search, corner.minimum(corner.new_tensor([height, width]) - side))
        brush = max(1, round(side * math.sqrt(0.6 / 1.6**halvings)))
        offsets = torch.arange(side, device=choice.device) - search.randint(side - brush + 1, len(search), 2, 1)
        inside = in_square((offsets[:, 0, :, None], offsets[:, 1, None, :]), brush).flatten(1)[..., None]
        colours, colour = choice[..., 1:], self._colour(search)
        same = ((colours == colour) | ~inside).flatten(1).all(1)
        painted = torch.where(inside, torch.where(per_image(same, colour), 1 - colour, colour), colours)
        moves = search.rand(len(search), 1, 1) < 0.25
        return torch.cat([places.where(moves, choice[..., :1]), colours.where(moves, painted)], 2)

    @staticmethod
    def _colour(search: Search) -> Tensor:
        return search.randint(2, len(search), 1, search.origin.shape[1])

    @staticmethod
    def _places(search: Search, corner: Tensor) -> Tensor:
        """Return the N×side²×1 places of the pixels of patches whose top left is `corner`."""
        along = torch.arange(cast(Patch, search.threat).side(search.origin.shape), device=corner.device)
        down, across = (corner[..., None] + along).unbind(1)
        return (down[:, :, None] * search.origin.shape[3] + across[:, None]).flatten(1)[..., None]
