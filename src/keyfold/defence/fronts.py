"""What a transfer attacker can build from KDA's public layout, without the key."""

import torch
from torch import Tensor, nn

from keyfold.core.bpda import straight_through
from keyfold.core.victim import SurrogateFront
from keyfold.defence.key import Key
from keyfold.defence.layout import Layout
from keyfold.nets import Shape

_KEYS = 32  # How many guessed keys the gradient is sampled from.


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


def surrogate_fronts(layout: Layout, shape: Shape) -> dict[str, SurrogateFront]:
    """Return gradients averaged over random keys, and gradients confined to the band that no channel scrambles."""
    if not any(channel.keyed for channel in layout.channels):
        return {}
    # A network that was trained behind no key is the one that any key disturbs least.
    fronts = {"random keys": SurrogateFront(_RandomKeys(layout, shape), plain=True)}
    band = layout.open_band(shape)
    return fronts | ({"open band": SurrogateFront(_OpenBand(*band))} if band else {})
