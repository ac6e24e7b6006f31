"""Random changes of training images that keep their labels. All are batched, and draw only from `generator`."""

import math

import torch
from torch import Tensor

from keyfold.support.images import warped

# The strongest distortions, on pixels in [0, 1]. Each applies with this chance, and at least one always does.
_TURN_DEGREES, _BLUR_PIXELS, _LEAST_CONTRAST, _LEAST_LIGHT, _BRIGHTNESS, _NOISE = 10, 1.1, 0.4, 0.5, 0.2, 0.12
_CHANCE = 0.25
# A robust network for photographs loses most on faint ones, so their contrast is cut this many times as often.
_CONTRAST_IN_PHOTOGRAPHS = 2.5
# A crop's aspect ratio differs from the image's by a factor of up to e to this power.
_LOG_ASPECT = 0.2


def _uniform(count: int, images: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(count, len(images), generator=generator, device=images.device)


def gather_pixels(images: Tensor, places: Tensor) -> Tensor:
    """Return images whose pixels are those at `places` (N×1×H·W)."""
    return images.flatten(2).gather(2, places.expand(-1, images.shape[1], -1)).view(images.shape)


def shifted(images: Tensor, shift: int, flip: bool, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Shift and mirror each image at random. Return the images, with their edges extended, and `Batch.places`."""
    count, _, height, width = images.shape
    moves = torch.randint(-shift, shift + 1, (2, count, 1), generator=generator, device=images.device)
    down = torch.arange(height, device=images.device) + moves[0]
    across = torch.arange(width, device=images.device) + moves[1]
    if flip:
        mirrored = torch.rand(count, 1, generator=generator, device=images.device) < 0.5
        across = torch.where(mirrored, across.flip(1), across)

    def flat(rows: Tensor, columns: Tensor) -> Tensor:
        return (rows[:, :, None] * width + columns[:, None]).view(count, 1, -1)

    # Places wrap around where the image is extended, so that they can be undone.
    shown = gather_pixels(images, flat(down.clamp(0, height - 1), across.clamp(0, width - 1)))
    return shown, flat(down % height, across % width)


def cropped(images: Tensor, least_area: float, generator: torch.Generator) -> Tensor:
    """Cut a random box of at least the share `least_area` from each image, and stretch it to the image's size."""
    area, aspect, across, down = _uniform(4, images, generator)
    area, aspect = least_area + (1 - least_area) * area, (_LOG_ASPECT * (2 * aspect - 1)).exp()
    width, height, zero = (area * aspect).sqrt().clamp(max=1), (area / aspect).sqrt().clamp(max=1), 0 * area
    return warped(images, width, zero, (1 - width) * (2 * across - 1), zero, height, (1 - height) * (2 * down - 1))


def _gaussian(length: int, deviation: Tensor) -> Tensor:
    """Return the N×1×L×L matrices that blur along one axis, for N×1×1×1 deviations in pixels."""
    place = torch.arange(length, device=deviation.device)
    exponents = -(place[:, None] - place).square() / (2 * deviation.clamp_min(0.05).square())
    # The floor keeps the weights clear of subnormal numbers, which are slow.
    return torch.softmax(exponents.clamp_min(-30), -1)


def distorted(images: Tensor, generator: torch.Generator, *, photographs: bool = False) -> tuple[Tensor, Tensor]:
    """Turn, blur, relight or add noise to each image, as another camera or another day would.

    Return the images and `Batch.gain`.
    """
    draws, coins = _uniform(12, images, generator)[..., None, None, None].chunk(2)
    if photographs:
        coins[3] /= _CONTRAST_IN_PHOTOGRAPHS  # The coins are in the order in which `signed` is unpacked.
    applies = (coins < _CHANCE) | (coins == coins.amin(0))
    # The root favours strong distortions, since weak ones teach little.
    signed = (2 * draws - 1).sign() * (2 * draws - 1).abs().sqrt() * applies
    (turn, brightness), (blur, contrast, light, noise) = signed[:2], signed[2:].abs()
    height, width = images.shape[2:]
    angle = turn.flatten() * math.radians(_TURN_DEGREES)
    cos, sin, zero = angle.cos(), angle.sin(), 0 * angle
    images = warped(images, cos, -sin * height / width, zero, sin * width / height, cos, zero)

    images = _gaussian(height, blur * _BLUR_PIXELS) @ images @ _gaussian(width, blur * _BLUR_PIXELS).mT
    contrast, light = 1 - contrast * (1 - _LEAST_CONTRAST), 1 - light * (1 - _LEAST_LIGHT)
    images = images.mean((1, 2, 3), keepdim=True).lerp(images, contrast) * light + brightness * _BRIGHTNESS
    images.addcmul_(noise * _NOISE, torch.empty_like(images).normal_(generator=generator))
    return images.clamp_(0, 1), contrast * light
