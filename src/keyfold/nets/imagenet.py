"""The networks for photographs: ResNet18, laid out to train fast from published ImageNet weights."""

import functools
import hashlib
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from keyfold.nets.classic import residual_blocks
from keyfold.nets.layers import Shape, Tiles
from keyfold.support.errors import ModelError, require

SMALL, LARGE = "resnet14-imagenet", "resnet18-imagenet"
IMAGENET_STAGES = {SMALL: 3, LARGE: 4}
"""The stages of ResNet18 that each network keeps. The last holds three quarters of the weights."""

SOURCE = "timm/resnet18.a1_in1k"
"""The weights' repository on the Hugging Face hub (Wightman et al., 2021; Apache 2.0)."""

_REVISION = "491b427b45c94c7fb0e78b5474cc919aff584bbf"
_SHA256 = "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# The stem shrinks its input four times, so images with a shorter side than this are taken at twice their size.
_SMALL_SIDE = 48


class _ImageNetInput(nn.Module):
    """Standardises grey or colour images, and pads their 2×2 tiles for a 4×4 convolution.

    That convolution computes what the usual strided 7×7 one does, and its backward pass is far faster.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, *, doubled: bool) -> None:
        super().__init__()
        self.doubled, self.tiles = doubled, Tiles()
        self.register_buffer("mean", torch.tensor(MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(STD).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        standard = (images - self.mean) / self.std
        tiles = standard[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) if self.doubled else self.tiles(standard)
        return F.pad(tiles, (2, 1, 2, 1))


def imagenet_resnet(shape: Shape, classes: int, *, stages: int) -> nn.Sequential:
    """Return the network with random weights. `load_imagenet_weights` puts the published ones in."""
    require(shape[0] in (1, 3), f"a pretrained network takes grey or colour images, not {shape[0]} channels")
    stem = [_ImageNetInput(doubled=min(shape[1:]) < _SMALL_SIDE), nn.Conv2d(12, 64, 4, bias=False), nn.BatchNorm2d(64)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32 * 2**stages, classes)]
    return nn.Sequential(*stem, nn.MaxPool2d(3, 2, 1), nn.ReLU(), *residual_blocks(nn.ReLU, stages), *head)


@functools.cache
def published_weights() -> dict[str, Tensor]:
    """Return the weights from the hub's cache, or fetch them. Raise `ModelError` if they cannot be had."""
    from huggingface_hub import hf_hub_download

    advice = "To train from scratch instead, pass --no-pretrained (pretrained=False)"
    try:
        content = Path(hf_hub_download(SOURCE, "model.safetensors", revision=_REVISION)).read_bytes()
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        raise ModelError(
            f"cannot fetch {SOURCE} from the Hugging Face hub ({type(error).__name__}). {advice}"
        ) from None
    if hashlib.sha256(content).hexdigest() != _SHA256:
        raise ModelError(f"the hub's cache holds a damaged copy of {SOURCE}: delete it there. {advice}")
    return safetensors.torch.load(content)


def load_imagenet_weights(network: nn.Module) -> None:
    """Give all but the head of an `imagenet_resnet` the published weights."""
    published = published_weights()
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)]
    names = ["conv1", "bn1"]
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        parts = (f"{block}.{part}" for part in ("conv1", "bn1", "conv2", "bn2", "downsample.0", "downsample.1"))
        names += [name for name in parts if f"{name}.weight" in published]
    stem = F.pixel_unshuffle(F.pad(published["conv1.weight"], (1, 0, 1, 0)), 2)
    weights = published | {"conv1.weight": stem}
    for layer, name in zip(layers, names, strict=False):
        layer.load_state_dict({part: weights[f"{name}.{part}"] for part in layer.state_dict()})
