import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from keyfold.data import Split
from keyfold.training import Recipe, batches
from keyfold.training.augmentation import shifted
from keyfold.training.batches import Batch, BatchLoader, PerturbationMemory

CPU = torch.device("cpu")
shapes = st.tuples(st.integers(1, 3), st.integers(3, 9), st.integers(3, 9))


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(shapes, st.integers(0, 2), st.booleans())
def test_an_augmented_image_is_a_crop_of_the_edge_padded_one(shape, shift, flip):
    images = torch.rand(6, *shape, generator=seeded(0))
    shown, _ = shifted(images, shift, flip, seeded(1))
    for image, result in zip(images.numpy(), shown.numpy(), strict=True):
        padded = np.pad(image, ((0, 0), (shift, shift), (shift, shift)), "edge")
        crops = np.lib.stride_tricks.sliding_window_view(padded, shape).reshape(-1, *shape)
        assert any(np.array_equal(result, one) or (flip and np.array_equal(result, one[..., ::-1])) for one in crops)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(shapes, st.integers(0, 1), st.booleans())
def test_a_stored_perturbation_stays_with_its_pixels_under_another_augmentation(shape, shift, flip):
    # The perturbation is a function of the pixel under it, so it must come back over the same pixel.
    planes, height, width = shape
    images = torch.zeros(5, planes, height + 4, width + 4)
    images[..., 2:-2, 2:-2] = torch.rand(5, *shape, generator=seeded(0))
    memory, rows = PerturbationMemory(5, images.shape[1:], CPU), torch.arange(5)
    first, places = shifted(images, shift, flip, seeded(1))
    memory.store(Batch(first, rows, rows, rows, places), first * 0.1)
    second, places = shifted(images, shift, flip, seeded(2))
    torch.testing.assert_close(
        memory.recall(Batch(second, rows, rows, rows, places)), second * 0.1, atol=0.1 / 254, rtol=1e-4
    )


def test_the_memory_is_one_byte_a_value_and_bounded(monkeypatch):
    assert PerturbationMemory(100, (3, 8, 8), CPU).codes.nbytes == 100 * 3 * 8 * 8
    monkeypatch.setattr(batches, "_MOST_REMEMBERED", 1000)
    memory, rows = PerturbationMemory(10**9, (1, 10, 10), CPU), torch.tensor([123_456_789])
    batch = Batch(torch.zeros(1, 1, 10, 10), rows, rows, rows)
    memory.store(batch, torch.ones(1, 1, 10, 10))
    assert memory.codes.nbytes == 1000
    torch.testing.assert_close(memory.recall(batch), torch.ones(1, 1, 10, 10))


@pytest.mark.parametrize("count", [32, 37])
def test_an_epoch_shows_no_image_twice_and_keeps_its_label(count):
    numbers = torch.arange(count)
    loader = BatchLoader(Split(numbers.to(torch.uint8).view(-1, 1, 1, 1), numbers), Recipe(batch_size=8), CPU)
    served = list(loader.epoch(seeded(0)))
    labels = torch.cat([batch.labels for batch in served])
    assert len(labels.unique()) == len(labels) == 32
    assert torch.equal((torch.cat([batch.images for batch in served]).flatten() * 255).round().long(), labels)
