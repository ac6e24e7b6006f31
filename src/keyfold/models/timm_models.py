"""Networks from timm, by the name in its registry or by their repository on the Hugging Face hub."""

from pathlib import Path
from typing import Any

from keyfold.core.errors import ModelError, needs_extra
from keyfold.data import Preprocessing
from keyfold.models.network import Found
from keyfold.models.weights import load_weights
from keyfold.nets import Shape
from keyfold.nets.heads import blaming


def _class_names(network: Any) -> tuple[str, ...] | None:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if names := network.pretrained_cfg.get("label_names"):
        return tuple(map(str, names))
    if subset := infer_imagenet_subset(network):
        info = ImageNetInfo(subset)
        # The WordNet id is one more synonym, since ImageNet's folders are named by it.
        return tuple(f"{info.label_name_to_description(synset)}, {synset}" for synset in info.label_names())
    return None


def build(name: str, shape: Shape | None, classes: int | None, weights: Path | None, *, pretrained: bool) -> Found:
    """Make the network `name`, for images of `shape` (C×H×W) and `classes` classes if those are given."""
    with needs_extra("timm"):
        import timm

    source = f"hf-hub:{name}" if "/" in name and ":" not in name else name
    if ":" not in source and not timm.is_model(source):
        raise ModelError(f"timm has no model {name!r}; timm.list_models(pretrained=True) lists them")
    with blaming(f"cannot open timm:{name}"):
        network: Any = timm.create_model(source, pretrained=pretrained)
        config = timm.data.resolve_model_data_config(network)
        channels, height, width = config["input_size"]
        if shape and shape[1:] != (height, width) and network.pretrained_cfg.get("fixed_input_size"):
            network = timm.create_model(source, pretrained=pretrained, img_size=shape[1:])
        if classes is None and not network.num_classes and pretrained:
            raise ModelError(f"timm:{name} has no trained classifier head; fine-tune it with --arch")
        names = _class_names(network) if pretrained else None
        if classes not in (None, network.num_classes):
            network.reset_classifier(classes)
        if weights:
            load_weights(network, weights)
        preprocessing = Preprocessing(
            channels=channels,
            height=height,
            width=width,
            resize="squash" if config["crop_mode"] == "squash" else "crop",
            crop_fraction=min(1.0, config["crop_pct"]),
            interpolation="bilinear" if config["interpolation"] == "bilinear" else "bicubic",
        )
    return Found(network, preprocessing, names, (tuple(config["mean"]), tuple(config["std"])))
