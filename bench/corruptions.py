"""Everyday changes of an image, made with Pillow and NumPy so that they share no code with training's augmentation."""

import io

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter


def _on_values(change):
    return lambda image: Image.fromarray((change(np.asarray(image) / 255).clip(0, 1) * 255).round().astype(np.uint8))


def _jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=75)
    return Image.open(file)


_random = np.random.default_rng(0)

CORRUPTIONS = {
    "+0.15": _on_values(lambda values: values + 0.15),
    "-0.15": _on_values(lambda values: values - 0.15),
    "light 0.6": _on_values(lambda values: values * 0.6),
    "contrast 0.5": lambda image: ImageEnhance.Contrast(image).enhance(0.5),
    "noise 0.05": _on_values(lambda values: _random.normal(values, 0.05)),
    "JPEG 75": _jpeg,
    "blur 1": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    "7°": lambda image: image.rotate(7, Image.Resampling.BILINEAR),
}


def corrupted(images, name):
    """Return N×C×H×W uint8 `images` under the corruption `name`."""
    arrays = [CORRUPTIONS[name](Image.fromarray(one)) for one in images.permute(0, 2, 3, 1).squeeze(3).numpy()]
    return torch.from_numpy(np.stack([np.atleast_3d(one) for one in arrays])).permute(0, 3, 1, 2)
