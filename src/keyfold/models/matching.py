"""Find the `Preprocessing` that gives the same pixels as another library's transform."""

from collections.abc import Callable, Iterable

import numpy as np
from PIL import Image
from torch import Tensor

from keyfold.data import Preprocessing
from keyfold.imaging.geometry import fit

_PROBES = ((97, 131), (149, 83), (64, 64), (301, 422), (523, 350))  # heights and widths
_TOLERANCE = 0.5
"""The mean difference in grey levels. It allows for rounding; on noise, another filter or crop is far above it."""


def matching_preprocessing(
    candidates: Iterable[Preprocessing], transform: Callable[[Image.Image], Tensor]
) -> Preprocessing | None:
    """Return the first candidate that agrees on images of noise with `transform`, which gives C×H×W in 0 to 255."""
    rng = np.random.default_rng(0)
    probes = [Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)) for size in _PROBES]
    expected: dict[int, Tensor] = {}

    def agrees(candidate: Preprocessing, index: int) -> bool:
        probe = probes[index].convert("L" if candidate.channels == 1 else "RGB")
        if index not in expected:
            expected[index] = transform(probe)
        if expected[index].shape != candidate.shape:
            return False
        own = np.frombuffer(fit(probe, candidate.target()), np.uint8)
        return bool(np.abs(expected[index].float().numpy().ravel() - own).mean() < _TOLERANCE)

    return next((one for one in candidates if all(agrees(one, index) for index in range(len(probes)))), None)
