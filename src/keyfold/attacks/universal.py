"""One patch that works across images, places, and small changes of angle and light (Brown et al., 2017)."""

import math
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from keyfold.attacks.base import Attack
from keyfold.core.losses import Goal, log_odds
from keyfold.core.oracle import Access, open_oracle
from keyfold.core.probe import NO_GRADIENT
from keyfold.core.search import Search
from keyfold.core.victim import Model
from keyfold.support.errors import DataError, ModelError, require
from keyfold.support.images import check_images, check_labels, from_levels, to_float, to_uint8, warped
from keyfold.support.progress import progress
from keyfold.support.seeds import fresh_seed, generator_for
from keyfold.threats import Patch, Threat, parse_threat

_DEGREES, _LIGHT = 15, 0.2  # A patch is turned by up to this much, and its light changes by up to this share.
_BATCH, _FIRST_STEP, _MOMENTUM = 32, 0.1, 0.9


def _stuck_on(threat: Patch, images: Tensor, patch: Tensor, generator: torch.Generator) -> Tensor:
    """Put the C×S×S `patch` on each image, at a random place, angle and light. It is cut to its upright square."""
    count, channels = images.shape[:2]
    angle, light = 2 * torch.rand(2, count, generator=generator, device=images.device) - 1
    cos, sin, zero = (angle * math.radians(_DEGREES)).cos(), (angle * math.radians(_DEGREES)).sin(), 0 * angle
    lit = (patch * (1 + _LIGHT * light[:, None, None, None])).clamp(0, 1)
    turned = warped(F.pad(lit, (0, 0, 0, 0, 0, 1), value=1), cos, -sin, zero, sin, cos, zero, fill="zeros")
    inside = threat.covered(images, threat.random_corner(images, generator)).expand_as(images)
    under = images[inside].view(count, *patch.shape)
    return images.masked_scatter(inside, (turned[:, :channels] + (1 - turned[:, channels:]) * under).clamp(0, 1))


@dataclass(frozen=True, eq=False)
class Sticker(Attack):
    """Puts one C×S×S `patch` on each image once, at a random place, angle and light."""

    patch: Tensor

    norms = ("patch",)
    access = Access.LABELS

    def __post_init__(self) -> None:
        check_images(self.patch[None])

    @property
    def settings(self) -> dict[str, Any]:
        return {"degrees": _DEGREES, "light": _LIGHT}

    def run(self, search: Search) -> None:
        threat, _ = cast(Patch, search.threat), search.begin()
        side = threat.side(search.origin.shape)
        require(self.patch.shape == (search.origin.shape[1], side, side), f"the patch is not the square of {threat}")
        search.query(_stuck_on(threat, search.origin, to_float(self.patch).to(search.origin), search.generator))


def universal_patch(
    model: Model,
    images: Any,
    threat: Threat | str,
    *,
    target: int | None = None,
    steps: int = 300,
    seed: int | None = None,
) -> Sticker:
    """Make one patch that changes the model's answers on `images`, or turns them into the class `target`.

    Measure it on other images, with `attack(model, others, labels, threat, sticker)`. Its 8-bit pixels are
    `sticker.patch`. Each of the `steps` is a gradient pass on 32 images.
    """
    images, threat = check_images(images), parse_threat(threat)
    require(
        threat.name in Sticker.norms and threat.budget, f"a universal patch needs a threat like patch:5, not {threat}"
    )
    require(steps >= 1, f"steps must be 1 or more, not {steps}")
    if not len(images):
        raise DataError("there are no images to make a patch on")
    threat.check_shape(images.shape[1:])
    square, seed = cast(Patch, threat), fresh_seed() if seed is None else seed
    with open_oracle(model, images, seed) as opened, progress("Making the patch", steps) as advance:
        if opened.traits.gradient == "none":
            raise ModelError(f"a universal patch cannot be made, as {NO_GRADIENT}")
        oracle, generator, side = opened.under(threat), generator_for(seed, opened.device), square.side(images.shape)
        aim = None if target is None else check_labels([target], 1, oracle.classes, "targets").to(oracle.device)
        parts = images.split(oracle.passes.chunk)
        answers = torch.cat([oracle.logits(to_float(part.to(oracle.device))).argmax(1) for part in parts])
        patch = torch.rand(images.shape[1], side, side, generator=generator, device=oracle.device)
        heading = torch.zeros_like(patch)
        for step in range(steps):
            rows = torch.randint(len(images), (_BATCH,), generator=generator, device=oracle.device)
            batch = to_float(images[rows.to(images.device)].to(oracle.device))
            with torch.enable_grad():
                shown = _stuck_on(square, batch, patch.requires_grad_(), generator)
            goal = Goal(answers[rows], None if aim is None else aim.expand(_BATCH))
            # The loss flattens once an image is fooled, so the patch serves the others.
            seen = oracle.gradient(shown.detach(), goal, lambda logits, goal: F.logsigmoid(log_odds(logits, goal)))
            heading = heading.lerp(torch.autograd.grad(shown, patch, seen.gradient)[0], 1 - _MOMENTUM)
            patch = (patch.detach() + _FIRST_STEP * (1 - step / steps) * heading.sign()).clamp(0, 1)
            advance(1)
    return Sticker(from_levels(to_uint8(patch)).cpu())
