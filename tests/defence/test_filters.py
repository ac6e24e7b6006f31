import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from keyfold.defence import Autoencoder, Custom, Layout, LocalMean, Median, Outliers
from keyfold.support.errors import ModelError, SettingError
from keyfold.threats import parse_threat
from keyfold.training.planning import plan_training


def naive(images, rule):
    result = np.empty_like(images)
    for n, c, y, x in np.ndindex(images.shape):
        window = images[n, c, max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2]
        result[n, c, y, x] = rule(window, images[n, c, y, x])
    return result


def papers_rule(window, centre):
    return (window.sum() - centre) / (window.size - 1) if abs(centre - np.median(window)) > 51 else centre


@pytest.mark.parametrize(
    ("block", "rule"),
    [
        (Median(), lambda window, _: np.median(window)),
        (LocalMean(), lambda window, _: window.mean()),
        (Outliers(threshold=0.2), papers_rule),
    ],
)
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.tuples(st.integers(1, 3), st.integers(2, 9), st.integers(2, 9)), st.sampled_from([1, 51]), st.integers(0, 99))
def test_a_filter_agrees_with_a_loop_over_windows(block, rule, shape, spacing, seed):
    # Levels 51 apart make ties, and differences that equal the threshold exactly.
    levels = np.random.default_rng(seed).integers(0, 255 // spacing + 1, (2, *shape)) * float(spacing)
    filtered = block.build(shape)(torch.from_numpy(levels).float() / 255)
    np.testing.assert_allclose(filtered, naive(levels, rule) / 255, atol=1e-6)


def test_the_papers_rule_removes_a_lone_pixel_and_nothing_else():
    clean = torch.linspace(0.2, 0.4, 64).view(1, 1, 8, 8)
    attacked = clean.clone()
    attacked[0, 0, 3, 4] = 1
    torch.testing.assert_close(Outliers(threshold=0.2).build((1, 8, 8))(attacked), clean)


def test_a_window_needs_two_pixels_a_side():
    with pytest.raises(SettingError, match="2×2"):
        Median().build((1, 1, 8))


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 7, 10)])
def test_the_autoencoder_keeps_any_shape(shape):
    assert Autoencoder().build(shape)(torch.zeros(2, *shape)).shape == (2, *shape)


def test_a_custom_filter_may_use_numpy_in_place_and_passes_gradients():
    def quantise(images):
        array = images.numpy()
        return np.round(array, out=array)

    images = torch.linspace(0, 1, 16).view(1, 1, 4, 4).requires_grad_()
    filtered = Custom(function=quantise).build((1, 4, 4))(images)
    filtered.sum().backward()
    assert torch.equal(images.flatten(), torch.linspace(0, 1, 16))
    assert torch.equal(filtered, images.round())
    assert torch.equal(images.grad, torch.ones_like(images))


def test_a_custom_filter_must_keep_the_shape():
    with pytest.raises(ModelError, match="shape"):
        Custom(function=lambda images: images[:, 0]).build((1, 4, 4))(torch.zeros(2, 1, 4, 4))


@pytest.mark.parametrize("threat", ["linf:0.03", "linf:0.1", "l2:1"])
def test_the_default_threshold_spares_the_budget_and_catches_a_planted_pixel(sample, threat):
    block = plan_training(sample, "kda", threats=threat).recipe.layout.filter
    images, module = sample.test.images[:200] / 255, block.build((1, 28, 28))
    change = parse_threat(threat).typical_change((1, 28, 28))
    # A chessboard of signs moves half of the values away from their medians.
    signs = 1 - 2 * ((torch.arange(28)[:, None] + torch.arange(28)) % 2)
    pushed = (images + change * signs).clamp(0, 1)
    assert (
        (module(pushed) != pushed).float().mean()
        < 0.001
        < 0.02
        < (Outliers(threshold=0.2).build((1, 28, 28))(pushed) != pushed).float().mean()
    )
    planted = images[images[:, 0, :3, :3].flatten(1).amax(1) == 0]
    planted[:, 0, 1, 1] = 1
    assert not module(planted)[:, 0, 1, 1].any()


def test_a_threshold_that_is_given_stays(sample):
    layout = Layout.kda(3, filter=Outliers(threshold=0.2))
    assert plan_training(sample, "kda", layout=layout).recipe.layout.filter.threshold == 0.2
