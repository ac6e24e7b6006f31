"""Image files that were misread, or read otherwise than the model's own library reads them."""

import pytest
import torch

from keyfold.data import Preprocessing


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("resize", ["crop", "squash"])
@pytest.mark.parametrize("rounding", ["nearest", "down"])
@pytest.mark.parametrize("fraction", [0.5, 0.875, 0.95, 1.0])
def test_an_encoded_image_decodes_to_the_same_pixels(channels, resize, rounding, fraction):
    preprocessing = Preprocessing(
        channels=channels, height=21, width=34, resize=resize, crop_fraction=fraction, crop_rounding=rounding
    )
    image = torch.randint(256, preprocessing.shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert torch.equal(preprocessing.decode(preprocessing.encode(image)), image)
