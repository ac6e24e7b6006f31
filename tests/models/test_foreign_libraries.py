"""timm and transformers, with tiny random models in local folders, against the libraries' own pipelines."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import keyfold as kf
from keyfold.models.architecture import open_architecture
from keyfold.models.opening import open_model
from keyfold.support.errors import ModelError


@pytest.fixture
def timm():
    return pytest.importorskip("timm")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (211, 300, 3), np.uint8)).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def logits(opened, photo):
    return opened.model(opened.preprocessing.decode(photo)[None] / 255)


@pytest.mark.parametrize("name", ["test_resnet.r160_in1k", "test_vit.r160_in1k"])
def test_timm_agrees_with_its_own_transform(timm, tmp_path, photo, name):
    network = timm.create_model(name, num_classes=4).eval()
    safetensors.torch.save_file(network.state_dict(), tmp_path / "w.safetensors")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    opened = open_model(f"timm:{name}", weights=tmp_path / "w.safetensors", device="cpu")
    torch.testing.assert_close(logits(opened, photo), network(transform(Image.open(photo))[None]))
    assert opened.classes is None


def test_a_published_timm_model_gives_its_body_and_imagenets_names(timm, tmp_path):
    network = timm.create_model("test_resnet")
    timm.models.save_for_hf(network, tmp_path, safe_serialization=True)
    spec = f"timm:local-dir:{tmp_path}"
    assert open_model(spec).classes[0] == "tench, Tinca tinca, n01440764"
    made = open_architecture(spec)[0]((3, 32, 32), 3).network
    assert torch.equal(made.layer1[0].conv1.weight, network.layer1[0].conv1.weight)
    assert made.fc.out_features == 3


def test_a_timm_bundle_needs_its_name_again_and_no_download(timm, tmp_path):
    images, spec = torch.rand(12, 1, 32, 32), "timm:test_vit.r160_in1k"
    arch, preprocessing = open_architecture(spec, pretrained=False)
    assert preprocessing.shape == (3, 160, 160)
    model = kf.train((images, torch.arange(12) % 2), "plain", arch=arch, epochs=1, device="cpu", allow_chance=True)
    kf.save(model, tmp_path / "model")
    for wrong in (None, "timm:test_resnet"):
        with pytest.raises(ModelError, match=f"add --arch {spec}"):
            open_model(str(tmp_path / "model"), arch=wrong)
    opened = open_model(str(tmp_path / "model"), arch=spec, device="cpu")
    torch.testing.assert_close(opened.model(images), model(images))
    assert opened.model.architecture.source.pretrained


def test_an_unknown_timm_model(timm):
    with pytest.raises(ModelError, match="no model 'resnet19'"):
        open_model("timm:resnet19")


def save_vit(transformers, folder, processor=None, kind="ViTForImageClassification"):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTConfig(image_size=32, patch_size=8, id2label={0: "cat", 1: "dog", 2: "eel"}, **sizes)
    config.initializer_range = 0.3
    (model := getattr(transformers, kind)(config).eval()).save_pretrained(folder)
    (processor or transformers.ViTImageProcessor(size={"height": 32, "width": 32})).save_pretrained(folder)
    return model


CROPPED = {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ViT", {"size": {"height": 32, "width": 32}, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.3, 0.2, 0.4]}),
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.8}),
        ("DeiT", CROPPED | {"size": {"height": 40, "width": 40}}),
        ("Bit", CROPPED),
        ("MobileViT", CROPPED),
    ],
)
def test_transformers_agrees_with_its_own_processor(transformers, tmp_path, photo, family, settings):
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**settings)
    model = save_vit(transformers, tmp_path, processor)
    opened = open_model(f"hf:{tmp_path}", device="cpu")
    expected = model(**processor(Image.open(photo), return_tensors="pt")).logits
    torch.testing.assert_close(logits(opened, photo), expected, atol=1e-4, rtol=0)
    assert opened.classes == ("cat", "dog", "eel")


def test_a_bare_backbone_can_be_fine_tuned_but_not_audited(transformers, tmp_path):
    backbone = save_vit(transformers, tmp_path, kind="ViTModel")
    with pytest.raises(ModelError, match="no trained classifier"):
        open_model(f"hf:{tmp_path}")
    made = open_architecture(f"hf:{tmp_path}")[0]((3, 24, 24), 5)
    assert made(torch.rand(2, 3, 24, 24)).shape == (2, 5)
    assert torch.equal(made.network.model.vit.embeddings.cls_token, backbone.embeddings.cls_token)


def test_a_repositorys_code_is_never_run(transformers, tmp_path):
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}))
    with pytest.raises(ModelError, match="custom code"):
        open_model(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()
