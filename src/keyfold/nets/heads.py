"""The last layer of a user's network: finding it, and replacing it for another number of classes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from keyfold.core.logits import find_outputs, output_rows, unsquashed
from keyfold.nets.layers import Shape
from keyfold.support.errors import KeyfoldError, ModelError, first_line
from keyfold.support.images import shape_text

HEADS = (nn.Linear, nn.Conv2d)


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turn whatever a user's or a library's code raises into a `ModelError` that starts with `what`."""
    try:
        yield
    except KeyfoldError:
        raise
    except Exception as error:
        cause = first_line(error)
        raise ModelError(f"{what}: {type(error).__name__}: {cause}") from error


def resize_head(layer: nn.Linear | nn.Conv2d, classes: int) -> None:
    """Give `layer` new, random weights for `classes` outputs."""
    layer.weight = nn.Parameter(layer.weight.new_empty(classes, *layer.weight.shape[1:]))
    if layer.bias is not None:
        layer.bias = nn.Parameter(layer.bias.new_empty(classes))
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", classes)
    layer.reset_parameters()


def fit_head(model: nn.Module, shape: Shape, classes: int, name: str) -> None:
    """Check that `model` takes images of `shape` (C×H×W), and give it a new last layer if it needs `classes`."""
    called: list[nn.Linear | nn.Conv2d] = []

    def rows(images: Tensor) -> Tensor:
        return output_rows(model(images), len(images))

    def count_classes() -> int:
        images = torch.zeros(2, *shape)
        with torch.no_grad(), blaming(f"{name} fails on images of {shape_text(shape)} (C×H×W)"):
            return unsquashed(rows, find_outputs(rows, images))(images).shape[1]

    with ExitStack() as stack:
        for layer in model.modules():
            stack.callback(setattr, layer, "training", layer.training)
            if isinstance(layer, HEADS):
                stack.enter_context(layer.register_forward_hook(lambda layer, *_: called.append(layer)))
        model.eval()
        if (own := count_classes()) == classes:
            return
        if called and max(2, len(called[-1].weight)) == own:
            resize_head(called[-1], classes)
            if count_classes() == classes:
                return
    raise ModelError(
        f"{name} has {own:,} classes where the data has {classes:,}, and does not end in a layer that can be replaced; "
        "write a factory that takes (shape, classes)"
    )
