import numpy as np
import pytest
import torch
from scipy import ndimage

import keyfold as kf
from keyfold.training import Adversarial, augmentation, objectives
from keyfold.training.augmentation import cropped, distorted


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def quick(data, recipe="robust", **changes):
    settings = {"arch": "tiny", "epochs": 1, "seed": 0, "device": "cpu", "threat": "linf:0.1", "allow_chance": True}
    return kf.train(data.train[:256], recipe, **settings | changes)


def test_a_crop_is_a_box_inside_the_image_with_at_least_the_least_area():
    place = (torch.arange(64) + 0.5) / 64
    ramps = torch.stack([place.expand(64, 64), place[:, None].expand(64, 64)]).expand(500, 2, 64, 64)
    crops = cropped(ramps, 0.35, seeded())
    width, height = (crops[:, 0, 0, 48] - crops[:, 0, 0, 16]) * 2, (crops[:, 1, 48, 0] - crops[:, 1, 16, 0]) * 2
    assert 0.349 < (width * height).min() < 0.37 and 0.9 < (width * height).max() < 1.001
    assert (crops[:, 0, 0].diff() > 0).all(), "a box that left the image would repeat its edge"


def test_the_blur_is_scipys_gaussian_filter():
    image, matrix = torch.rand(24, 24, generator=seeded()), augmentation._gaussian(24, torch.tensor(1.1))
    expected = ndimage.gaussian_filter(image.numpy(), 1.1)
    np.testing.assert_allclose((matrix @ image @ matrix.T)[5:-5, 5:-5], expected[5:-5, 5:-5], atol=1e-4)


def test_distortions_change_every_image_and_go_both_ways():
    images = 0.3 + 0.4 * torch.rand(400, 3, 12, 16, generator=seeded())
    changed, _ = distorted(images, seeded(1))
    brighter = changed.mean((1, 2, 3)) - images.mean((1, 2, 3))
    assert changed.min() >= 0 and changed.max() <= 1 and brighter.min() < -0.2 and brighter.max() > 0.15
    assert ((changed - images).flatten(1).abs().amax(1) > 1e-3).float().mean() > 0.95


def test_the_gain_is_the_factor_by_which_a_smooth_pattern_is_scaled():
    # The pattern has no mean, and the same noise and turn are drawn for it as for the flat images.
    flat = torch.full((300, 1, 40, 40), 0.5)
    pattern = 0.01 * torch.linspace(-1, 1, 40).expand_as(flat)
    (plain, gain), (marked, _) = (distorted(images, seeded(2)) for images in (flat, flat + pattern))
    sizes = [part[..., 10:-10, 10:-10].flatten(1).norm(dim=1) for part in (marked - plain, pattern)]
    assert gain.min() < 0.35 and gain.max() == 1
    torch.testing.assert_close(sizes[0] / sizes[1], gain.flatten(), atol=0, rtol=0.1)


def test_photographs_are_made_faint_more_often():
    images = torch.rand(500, 3, 4, 4, generator=seeded())
    usual, photographs = (distorted(images, seeded(), photographs=one)[1] < 1 for one in (False, True))
    assert photographs.float().mean() > usual.float().mean() + 0.2


def test_most_of_a_batch_gets_the_budget_a_tail_gets_more_and_the_distorted_get_none(small_data, monkeypatch):
    seen, loss = [], objectives.Online.loss
    monkeypatch.setattr(objectives.Online, "loss", lambda *call: seen.append(call[2] - call[1].images) or loss(*call))
    quick(small_data, examples=Adversarial(ramp=0, tail=0.25), batch_size=16, epochs=2, distort=0.25)
    sizes = torch.stack([kf.Linf().size(change) for change in seen])
    assert not sizes[:, 12:].any() and sizes[:, :12].min() > 0.0999 and 0.18 < sizes.max() < 0.2001
    assert float((sizes[:, :12] > 0.1001).float().mean()) == pytest.approx(0.25, abs=0.07)


def test_without_a_tone_curve_the_distorted_are_attacked_in_proportion_to_their_gain(small_data, monkeypatch):
    seen, loss = [], objectives.Online.loss
    monkeypatch.setattr(objectives.Online, "loss", lambda *call: seen.append(call[1:]) or loss(*call))
    quick(small_data, examples=Adversarial(ramp=0), tone=False)
    sizes = torch.cat([kf.Linf().size(examples - batch.images) for batch, examples in seen])
    torch.testing.assert_close(sizes, 0.1 * torch.cat([batch.gain.flatten() for batch, _ in seen]))
    assert sizes.min() < 0.05 < 0.0999 < sizes.median()


def test_the_robust_recipe_withstands_more_light_and_a_larger_budget(trained, small_data):
    model, (images, labels) = trained("robust"), small_data.test
    clean, lit = ((model.predict((images / 255 + up).clamp(0, 1)).labels == labels).float().mean() for up in (0, 0.15))
    assert lit > clean - 0.1
    assert 1 - kf.attack(model, images, labels, "linf:0.125", seed=0).success.float().mean() > 0.5 * clean


def test_a_users_transform_makes_the_training_images(small_data, monkeypatch):
    seen, loss = [], objectives.Objective.loss
    monkeypatch.setattr(objectives.Objective, "loss", lambda *call: seen.append(call[2]) or loss(*call))
    quick(small_data, "plain", transform=lambda image: torch.full_like(image, 0.25), distort=0)
    assert seen and all((batch == 0.25).all() for batch in seen)


@pytest.mark.parametrize(
    ("transform", "cause"),
    [(lambda x: x[:, :9], "keep the shape"), (lambda x: x * 9, r"\[0, 1\]"), (lambda x: x.convert("L"), "transform")],
)
def test_a_transform_that_cannot_work_is_named(small_data, transform, cause):
    with pytest.raises(kf.KeyfoldError, match=cause):
        quick(small_data, "plain", transform=transform)
