"""Training on photographs. Made-up weights stand in for the published ones, except in the test marked `download`."""

import functools
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import keyfold as kf
from keyfold.data import Split
from keyfold.models.surrogates import SurrogatePlans
from keyfold.nets import imagenet
from keyfold.training import planning
from keyfold.training.mirroring import mirroring_keeps_labels
from keyfold.training.planning import plan_training

CPU = torch.device("cpu")
NORM = ("running_mean", "running_var", "weight", "bias")


@functools.cache
def made_up_weights():
    generator, weights = torch.Generator().manual_seed(0), {}

    def add(conv, norm, outputs, inputs, side):
        weights[f"{conv}.weight"] = torch.randn(outputs, inputs, side, side, generator=generator) / side / inputs**0.5
        for part, low in zip(NORM, (-0.25, 0.75, 0.75, -0.25), strict=True):
            weights[f"{norm}.{part}"] = low + torch.rand(outputs, generator=generator) / 2
        weights[f"{norm}.num_batches_tracked"] = torch.tensor(0)

    add("conv1", "bn1", 64, 3, 7)
    for stage, width in enumerate((64, 128, 256, 512), 1):
        for block, inputs in ((f"layer{stage}.0", max(64, width // 2)), (f"layer{stage}.1", width)):
            add(f"{block}.conv1", f"{block}.bn1", width, inputs, 3)
            add(f"{block}.conv2", f"{block}.bn2", width, width, 3)
            if inputs != width:
                add(f"{block}.downsample.0", f"{block}.downsample.1", width, inputs, 1)
    return weights


def usual_resnet(weights, images, stages):
    """The pooled features of ResNet18, as He et al. lay it out."""

    def layer(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        return F.batch_norm(
            F.conv2d(x, kernel, None, stride, kernel.shape[2] // 2), *(weights[f"{norm}.{one}"] for one in NORM)
        )

    x = (images - torch.tensor([0.485, 0.456, 0.406])[:, None, None]) / torch.tensor([0.229, 0.224, 0.225])[
        :, None, None
    ]
    x = F.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage + 1}.{number}" for stage in range(stages) for number in range(2)):
        halves = f"{block}.downsample.0.weight" in weights
        y = layer(layer(x, f"{block}.conv1", f"{block}.bn1", 1 + halves).relu(), f"{block}.conv2", f"{block}.bn2")
        x = (y + (layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x)).relu()
    return x.mean((2, 3))


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(imagenet, "published_weights", made_up_weights)


def loaded(shape, stages=3):
    imagenet.load_imagenet_weights(network := imagenet.imagenet_resnet(shape, 2, stages=stages).eval())
    return network


def blobs(count, height, width):
    """Smooth random pictures that are reddish in class 0 and bluish in class 1."""
    labels = torch.arange(count) % 2
    images = F.interpolate(
        torch.rand(count, 3, 5, 5, generator=torch.Generator().manual_seed(1)), (height, width), mode="bilinear"
    )
    images[torch.arange(count), 2 * labels] += 1
    return Split((images * 127).byte(), labels)


@pytest.mark.parametrize(("shape", "stages"), [((3, 64, 64), 3), ((3, 50, 70), 4), ((1, 64, 64), 3), ((3, 32, 32), 3)])
def test_the_network_computes_what_the_usual_resnet_does(stand_in, shape, stages):
    images = torch.rand(2, *shape)
    seen = F.interpolate(images, scale_factor=2.0) if shape[1] < 48 else images
    with torch.no_grad():
        features = torch.nn.Sequential(*list(loaded(shape, stages))[:-1])(images)
    torch.testing.assert_close(features, usual_resnet(made_up_weights(), seen, stages), atol=1e-3, rtol=1e-3)


def test_mirroring_is_used_only_if_no_class_has_a_direction(stand_in):
    images, labels = blobs(64, 32, 32)
    assert mirroring_keeps_labels(network := loaded((3, 32, 32)), Split(images, labels))
    images[labels == 1, :, 12:20, :10] = 255
    assert not mirroring_keeps_labels(network, Split(images, labels))


def test_the_plan_follows_the_data(stand_in, small_data):
    photographs, digits = (plan_training(data, device="cpu").recipe for data in (blobs(64, 32, 32), small_data))
    assert (photographs.arch, photographs.pretrained, photographs.layout.tone) == ("resnet14-imagenet", True, False)
    assert (digits.arch, digits.pretrained, digits.flip, digits.crop) == ("tiled-32", False, False, 1)
    assert photographs.shift == 2 and photographs.flip and plan_training(blobs(64, 64, 64)).recipe.crop < 1
    assert plan_training(blobs(64, 32, 32), photographs).recipe == photographs, "a surrogate repeats the plan"


def test_a_folder_of_photographs_is_shrunk_and_its_bundle_opens_with_no_download(stand_in, keyfold, monkeypatch):
    for number, (image, label) in enumerate(zip(*blobs(40, 240, 240), strict=True)):
        Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(image.permute(1, 2, 0))).save(f"photos/{label}/{number}.png")
    monkeypatch.setattr(planning, "_CPU_PIXELS", 40 * 170**2 * planning._ENOUGH_EPOCHS / planning._USUAL_MINUTES)
    result = keyfold("train", "photos", "--recipe", "plain", "--epochs", 1, "--device", "cpu", "--allow-chance")
    assert result.status == 0 and "from timm/resnet18.a1_in1k" in result.err
    monkeypatch.setattr(imagenet, "published_weights", None)
    assert kf.load("model").preprocessing.shape == (3, 160, 160)
    assert keyfold("predict", "model", "photos/0").status == 0


@pytest.mark.parametrize(
    ("count", "minutes", "sides"),
    [(300, None, (224, 224)), (3000, None, (128, 128)), (3000, 30, (192, 128)), (50_000, 30, (128, 128))],
)
def test_few_photographs_or_more_minutes_keep_more_pixels(count, minutes, sides, monkeypatch):
    for bfloat16, side in zip((True, False), sides, strict=True):
        monkeypatch.setattr(planning, "has_fast_bfloat16", lambda _, bfloat16=bfloat16: bfloat16)
        assert planning.photograph_size(CPU, minutes).for_count(count).side == side


def test_surrogates_start_from_the_same_weights(stand_in):
    data = kf.load_data(blobs(40, 32, 32))
    model = kf.train(data, epochs=1, learning_rate=1e-9, allow_chance=True, device="cpu")
    for surrogate in SurrogatePlans(model, data, [kf.Linf(0.03)], 1, CPU).train():
        torch.testing.assert_close(*(one.members[0].network[1].weight for one in (surrogate, model)), atol=0.01, rtol=0)


def test_without_the_hub_the_error_names_the_way_to_train_from_scratch(monkeypatch, tmp_path):
    def unreachable(*_, **__):
        raise ConnectionError

    (tmp_path / "other").write_bytes(b"not the weights")
    for download, cause in ((unreachable, "cannot fetch"), (lambda *_, **__: tmp_path / "other", "damaged")):
        imagenet.published_weights.cache_clear()
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        with pytest.raises(kf.KeyfoldError, match=f"{cause}.*--no-pretrained"):
            kf.train(blobs(40, 32, 32))
    assert kf.train(blobs(40, 32, 32), pretrained=False, epochs=1, allow_chance=True).recipe.arch == "tiled-32"


def test_without_the_hub_an_audit_says_why_it_has_no_surrogates(monkeypatch):
    data = kf.load_data(blobs(40, 32, 32))
    with monkeypatch.context() as patch:
        patch.setattr(imagenet, "published_weights", made_up_weights)
        model = kf.train(data, epochs=1, allow_chance=True, device="cpu")
    imagenet.published_weights.cache_clear()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    report = kf.audit(model, data, attackers=["transfer"], effort="quick", allow_chance=True)
    assert "Hugging Face hub" in report.not_run["transfer"]


@pytest.mark.download
def test_the_published_weights_load_and_tell_clothes_apart(sample):
    images = F.interpolate(sample.train.images[:600] / 255, (64, 64), mode="bilinear")
    with torch.no_grad():
        features = torch.nn.Sequential(*list(loaded((1, 64, 64), 4))[:-1])(images)
    torch.testing.assert_close(
        features[:4], usual_resnet(imagenet.published_weights(), images[:4], 4), atol=1e-3, rtol=1e-3
    )
    nearest = torch.cdist(features[500:], features[:500]).argmin(1)
    assert (sample.train.labels[nearest] == sample.train.labels[500:600]).float().mean() > 0.55
    model, (images, labels) = (
        kf.train(blobs(64, 32, 32), "plain", seed=0, device="cpu"),
        blobs(100, 32, 32)[64:],
    )
    assert model.recipe.pretrained and (model.predict(images).labels == labels).float().mean() > 0.9
