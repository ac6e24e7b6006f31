"""Tries the usual input conventions and class orders on a model from elsewhere, since nothing records its own."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from keyfold.core.oracle import Oracle
from keyfold.data import Data
from keyfold.models.network import Standardise, Statistics
from keyfold.nets import imagenet
from keyfold.support.errors import DataError
from keyfold.support.images import REJECTED, to_float

_IMAGES = 256  # The most images on which class orders and conventions are compared.
_CONVENTION_VALUES = 1 << 23  # Conventions are tried on fewer large images: about this many pixel values.
_FAR_BETTER = 0.1  # The gain in accuracy that shows another convention to be the model's own.
_CONVENTIONS: dict[str, Statistics] = {
    "values in [0, 1]": ((0,), (1,)),
    "values from 0 to 255": ((0,), (0.00392157,)),
    "values in [-1, 1]": ((0.5,), (0.5,)),
    "values in [-0.5, 0.5]": ((0.5,), (1,)),
    "ImageNet's mean and std": (imagenet.MEAN, imagenet.STD),
    "values from 0 to 255, less ImageNet's mean": (imagenet.MEAN, (0.00392157,)),
    "MNIST's mean and std": ((0.1307,), (0.3081,)),
}


def _class_orders(data: Data, outputs: int | None) -> dict[str, Tensor]:
    """Return ways to number the classes, each as the model's output for each label. The data's own comes first."""
    names, orders = data.classes, {"as given": torch.arange(len(data.classes))}
    if not data.prepared:  # Labels that the caller made are indices already.
        return orders
    used = torch.cat([split.labels.cpu() for split in (data.train, data.val, data.test)]).unique().tolist()
    numeric = all(name.isdecimal() for name in names)
    keys: dict[str, Callable[[str], str | int]] = {"sorted as text": str}
    keys |= {"sorted by value": int} if numeric else {"sorted ignoring case": str.casefold}
    for how, key in keys.items():
        ranked = sorted(used if numeric else range(len(names)), key=lambda label: key(names[label]))
        if outputs in (None, len(ranked)):
            orders[how] = torch.zeros(len(names), dtype=torch.long).index_put_(
                (torch.tensor(ranked),), torch.arange(len(ranked))
            )
    if outputs and max(used) >= outputs and len(orders) > 1:
        del orders["as given"]
    return orders


def _clearly_better(right: Tensor, usual: Tensor) -> bool:
    """McNemar's test at three standard deviations, on which of the same images two variants get right."""
    wins, losses = int((right & ~usual).sum()), int((usual & ~right).sum())
    return wins - losses >= 3 * math.sqrt(max(wins + losses, 1))


def _other_inputs(oracle: Oracle, images: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield how to ask for each convention, and the input that gives it to the network behind any `--mean`."""

    def column(values: tuple[float, ...]) -> Tensor:
        return images.new_tensor(values).view(-1, 1, 1)

    def text(values: tuple[float, ...]) -> str:
        return ",".join(f"{value:g}" for value in values)

    std, mean = (tuple(round(value, 3) for value in part.tolist()) for part in torch.std_mean(images, (0, 2, 3)))
    given = next((part for part in oracle.victim.modules() if isinstance(part, Standardise)), None)
    for name, (means, stds) in (_CONVENTIONS | {"the data's own mean and std": (mean, std)}).items():
        if len(means) in (1, images.shape[1]) and all(stds):
            standard = (images - column(means)) / column(stds)
            how = f"{name}: pass --mean {text(means)} --std {text(stds)}, or put (images - mean) / std in the model"
            yield how, standard if given is None else standard * given.std + given.mean
    if images.shape[1] == 3:
        yield "its colours in BGR order: put images.flip(1) in the model", images.flip(1)


def fit_conventions(oracle: Oracle, data: Data, *, inputs: bool) -> Data:
    """Return `data` with its classes in the order that fits the model.

    With `inputs`, raise `DataError` if the model does far better on images in another convention.
    """
    images, labels = data.test.sample(_IMAGES)
    images, labels = to_float(images.to(oracle.device)), labels.cpu()
    orders = _class_orders(data, oracle.classes)

    def best_order(decisions: Tensor) -> tuple[str, Tensor]:
        # A rejection says nothing against a convention, and inputs of higher contrast are rejected less.
        decisions, own = decisions.cpu(), labels[: len(decisions)]
        right = {how: (decisions == order[own]) | (decisions == REJECTED) for how, order in orders.items()}
        first, best = next(iter(right)), max(right, key=lambda how: int(right[how].sum()))
        how = best if first != "as given" or _clearly_better(right[best], right[first]) else first
        return how, right[how]

    how, right = best_order(oracle.respond(images).labels)
    few = max(32, _CONVENTION_VALUES // images[0].numel())
    usual = right[:few]
    if inputs and usual.float().mean() < 1 - _FAR_BETTER and not oracle.victim.eight_bit:
        tried = {}
        for option, other in _other_inputs(oracle, images[:few]):
            with suppress(Exception):  # The model may check the range of its input.
                tried[option] = best_order(oracle.respond(other).labels)[1]
        option = max(tried, key=lambda option: int(tried[option].sum()), default="")
        if option and _clearly_better(tried[option], usual):
            before, after = float(usual.float().mean()), float(tried[option].float().mean())
            if after - max(before, 1 / len(labels.unique())) >= _FAR_BETTER:
                raise DataError(
                    f"the model gets {before:.0%} of {len(usual)} images right as they are, and {after:.0%} with "
                    f"{option}. To go on anyway: --allow-chance"
                )
    return data if how == "as given" else _reordered(data, how, orders[how])


def _reordered(data: Data, how: str, order: Tensor) -> Data:
    splits = data.train, data.val, data.test
    # Labels that no image has share the number 0, so the ones in use are written last.
    used = torch.cat([split.labels.cpu() for split in splits]).unique().tolist()
    names = {int(order[label]): data.classes[label] for label in (*range(len(order)), *used)}
    classes = tuple(names[output] for output in range(len(names)))
    finding = (
        f"The model's outputs fit the class names {how} ({', '.join(classes[:5])}{', ...' * (len(classes) > 5)}), "
        "so the audit uses that order."
    )
    train, val, test = (replace(split, labels=order.to(split.labels.device)[split.labels]) for split in splits)
    findings = {**data.findings, "class_order": finding}
    return replace(data, train=train, val=val, test=test, classes=classes, findings=findings)
