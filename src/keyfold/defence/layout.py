"""Which blocks a model has. A layout is public: only the key says what its keyed blocks do."""

import math
from typing import Any, Self

import torch
from pydantic import Field, field_validator, model_validator
from torch import Tensor, nn

from keyfold.defence.aggregation import AggregationName
from keyfold.defence.filters import Custom, Filter, NoFilter, Outliers
from keyfold.defence.key import Key
from keyfold.defence.scramblers import Scrambler, SignFlips
from keyfold.defence.transforms import DCT, Basis, Projection, Transform
from keyfold.nets import Shape
from keyfold.support.errors import require
from keyfold.support.spec import Spec

MOST_MEMBERS = 256
LONGEST_KEYED_SIDE = 1024
_MOST_MASK_VALUES = 1 << 24


class KeyedTransform(nn.Module):
    """One classifier's secret preprocessing of N×C×H×W images: transform, keyed processing, inverse transform."""

    def __init__(self, basis: Basis, change: nn.Module) -> None:
        super().__init__()
        self.basis, self.change = basis, change

    def forward(self, images: Tensor) -> Tensor:
        # bfloat16 would bury a small perturbation under the rounding of the large coefficients.
        with torch.autocast(images.device.type, enabled=False):
            seen: Tensor = self.basis(images, self.change)
        return seen


class Channel(Spec):
    """A transform, and `classifiers` networks behind it, each with its own draw of the keyed processing.

    `arch` names a built-in network to use here in place of the recipe's.
    """

    transform: Transform = DCT()
    scrambler: Scrambler | None = None
    classifiers: int = Field(default=1, ge=1, le=MOST_MEMBERS)
    arch: str | None = None

    @property
    def keyed(self) -> bool:
        """Whether what its networks see depends on the key."""
        # With nothing in between, a transform that loses nothing is undone exactly.
        return self.scrambler is not None or (isinstance(self.transform, Projection) and self.transform.keep < 1)

    def keyed_transform(self, shape: Shape, channel_key: Key | None, classifier: int) -> nn.Module:
        """Return the preprocessing of network number `classifier`, given this channel's own key."""
        if not self.keyed:
            return nn.Identity()
        assert channel_key is not None
        basis = self.transform.build(shape[1], shape[2], channel_key.derive("transform"))
        own = channel_key.derive("classifier", classifier)
        return KeyedTransform(basis, self.scrambler.build(basis.size, own) if self.scrambler else nn.Identity())


class Selection(Spec):
    """Block 5: only `count` of the classifiers answer. The key fixes which, or each image draws them `fresh`."""

    count: int = Field(ge=1)
    fresh: bool = False


class Layout(Spec):
    """The blocks of a model. The default is one network and nothing else.

    `reject` is the share of clean validation images that the model may decline. `noise` is the deviation, in pixel
    units, of Gaussian noise drawn afresh for each query. With `tone`, each network learns a tone curve for its input;
    `None` leaves that to the recipe's threats.
    """

    filter: Filter = NoFilter()
    channels: tuple[Channel, ...] = Field(default=(Channel(),), min_length=1, max_length=MOST_MEMBERS)
    selection: Selection | None = None
    aggregation: AggregationName = "probabilities"
    reject: float = Field(default=0.0, ge=0, le=0.5)
    noise: float = Field(default=0.0, ge=0, le=1)
    tone: bool | None = False

    @field_validator("filter", mode="before")
    @classmethod
    def _wrap_function(cls, value: Any) -> Any:
        return Custom(function=value) if callable(value) else value

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        count = len(self.members)
        require(count <= MOST_MEMBERS, f"{count} classifiers are more than the limit of {MOST_MEMBERS}")
        selected = self.selection.count if self.selection else count
        require(selected <= count, f"the selection is more than the {count} classifiers")
        return self

    @classmethod
    def kda(cls, channels: int = 3, **blocks: Any) -> "Layout":
        """Return the paper's section 4: its filter, and sign flips in the DCT's V, H and D bands in turn."""
        require(1 <= channels <= MOST_MEMBERS, f"channels must be from 1 to {MOST_MEMBERS}, not {channels}")
        flips = tuple(Channel(scrambler=SignFlips(bands="VHD"[index % 3])) for index in range(channels))
        return cls(filter=Outliers(), channels=flips).but(**blocks)

    @property
    def members(self) -> list[tuple[int, int]]:
        """The channel of each network, and its number there."""
        return [(j, i) for j, channel in enumerate(self.channels) for i in range(channel.classifiers)]

    @property
    def keyed(self) -> bool:
        """Whether a model of this layout needs a key."""
        return any(channel.keyed for channel in self.channels) or bool(self.selection and not self.selection.fresh)

    def unkeyed(self) -> "Layout":
        """Return the control: as many networks, the same filter and the same randomness for each query, and no key."""
        plain = tuple(Channel(arch=self.channels[j].arch) for j, _ in self.members)
        if self.selection and not self.selection.fresh:
            return self.but(channels=plain[: self.selection.count], selection=None)
        return self.but(channels=plain)

    def check_size(self, shape: Shape) -> None:
        """Refuse images so large that the masks would take minutes, or gigabytes, to make."""
        keyed, side = sum(self.channels[j].keyed for j, _ in self.members), max(shape[1:])
        require(
            not keyed or (side <= LONGEST_KEYED_SIDE and keyed * side**2 <= _MOST_MASK_VALUES),
            f"{keyed} keyed classifiers take images of up to "
            f"{min(LONGEST_KEYED_SIDE, math.isqrt(_MOST_MASK_VALUES // max(keyed, 1)))} pixels a side, not {side}",
        )

    def open_band(self, shape: Shape) -> tuple[Basis, Tensor] | None:
        """Return the transform and the H×W coefficients that every channel is known to pass unchanged, if any."""
        keyed = [channel for channel in self.channels if channel.keyed]
        if not keyed or any(not one.transform.fixed or one.transform != keyed[0].transform for one in keyed):
            return None
        touched = torch.stack([one.scrambler.region(shape[1:]) for one in keyed if one.scrambler]).any(0)
        return None if touched.all() else (keyed[0].transform.build(shape[1], shape[2], Key(bytes(32))), ~touched)


def channel_key(key: Key | None, channel: int) -> Key | None:
    """Return all of the secret that channel number `channel` needs."""
    return key.derive("channel", channel) if key else None
