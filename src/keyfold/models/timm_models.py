"""Networks from timm, by the name in its registry or by their repository on the Hugging Face hub."""

import math
from pathlib import Path
from typing import Any

from keyfold.data import Preprocessing
from keyfold.models.network import Found, matching_preprocessing
from keyfold.models.weights import load_weights
from keyfold.nets import Shape
from keyfold.nets.heads import blaming
from keyfold.support.errors import ModelError, needs_extra


def _class_names(network: Any) -> tuple[str, ...] | None:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if names := network.pretrained_cfg.get("label_names"):
        return tuple(map(str, names))
    if subset := infer_imagenet_subset(network):
        info = ImageNetInfo(subset)
        # The WordNet id is one more synonym, since ImageNet's folders are named by it.
        return tuple(f"{info.label_name_to_description(synset)}, {synset}" for synset in info.label_names())
    return None


def _preprocessing(config: dict[str, Any], *, exact: bool) -> Preprocessing:
    """Translate timm's data config, and check the result against timm's own transform."""
    from timm.data import create_transform

    channels, height, width = config["input_size"]
    mode, fraction = config["crop_mode"], config["crop_pct"]
    fill = [round(255 * value) for value in config["mean"]] if mode == "border" else [0]
    candidates = (
        Preprocessing(
            channels=channels,
            height=height,
            width=width,
            resize=mode if mode in ("squash", "border") else "crop",
            crop_fraction=crop_fraction,
            interpolation=config["interpolation"],
            side_rounding="nearest" if mode == "border" or height != width else "down",
            fill=tuple((3 * fill)[:3]),
            strict=True,
        )
        # The second is for a side such as 110 / 1.1, which timm rounds down to 99.
        for crop_fraction in (fraction, *(side / math.floor(side / fraction) for side in (height, width)))
    )
    if not exact or channels not in (1, 3):
        return next(candidates)
    found = matching_preprocessing(candidates, create_transform(**config, normalize=False))
    if not found:
        raise ModelError(f"keyfold cannot prepare images as timm's transform does for {config}")
    # timm's reader converts a file to RGB, and does nothing else.
    return found.model_copy(update={"transparency": "ignore", "exif_rotation": False})


def _load_at_any_size(network: Any, native: Any, weights: Path, size: tuple[int, int]) -> Any:
    """Return a network for images of `size` with `weights`, which were made for that size or for the native one."""
    try:
        load_weights(network, weights)
    except ModelError:
        if network is native or not hasattr(native, "set_input_size"):
            raise
        load_weights(native, weights)
        native.set_input_size(img_size=size)
        return native
    return network


def build(name: str, shape: Shape | None, classes: int | None, weights: Path | None, *, pretrained: bool) -> Found:
    """Make the network `name`, for images of `shape` (C×H×W) and `classes` classes if those are given.

    Without `classes` it is used as it was trained, so files are read exactly as timm reads them.
    """
    with needs_extra("timm"):
        import timm

    source = f"hf-hub:{name}" if "/" in name and ":" not in name else name
    if ":" not in source and not timm.is_model(source):
        raise ModelError(f"timm has no model {name!r}; timm.list_models(pretrained=True) lists them")
    with blaming(f"cannot open timm:{name}"):
        native: Any = timm.create_model(source, pretrained=pretrained)
        network, config = native, timm.data.resolve_model_data_config(native)
        size = shape[1:] if shape else tuple(config["input_size"][1:])
        if size != tuple(config["input_size"][1:]) and native.pretrained_cfg.get("fixed_input_size"):
            network = timm.create_model(source, pretrained=pretrained, img_size=size)
        if classes is None and not network.num_classes and pretrained:
            raise ModelError(f"timm:{name} has no trained classifier head; fine-tune it with --arch")
        names = _class_names(network) if pretrained else None
        if classes not in (None, network.num_classes):
            network.reset_classifier(classes)
        if weights:
            network = _load_at_any_size(network, native, weights, size)
        config["input_size"] = (config["input_size"][0], *size)
        preprocessing = _preprocessing(config, exact=classes is None)
    return Found(network, preprocessing, names, (tuple(config["mean"]), tuple(config["std"])))
