"""The other libraries behind one signature. Each is imported when it first runs."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Run = Callable[[nn.Module, Tensor, Tensor], Tensor]
"""From a model, images and labels to attacked images."""

CLASSES = 10


@dataclass(frozen=True)
class Peer:
    """One library's version of an attack. A slow one runs on `most` images at most."""

    name: str
    module: str
    run: Run
    most: float = math.inf


def adv_lib(function: str, *, most: float = math.inf, **settings: Any) -> Peer:
    """Call a function of adv-lib."""

    def run(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        found: Tensor = getattr(importlib.import_module("adv_lib.attacks"), function)(model, images, labels, **settings)
        return found

    return Peer("adv-lib", "adv_lib.attacks", run, most)


def foolbox(kind: str, budget: float | None = None, *, most: float = math.inf, **settings: Any) -> Peer:
    """Call an attack of Foolbox through `run`, which leaves out its final check."""

    def run(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        library = importlib.import_module("foolbox")
        wrapped = library.PyTorchModel(model, bounds=(0, 1), device=images.device)
        limit: dict[str, Any] = {} if budget is None else {"epsilon": budget}
        if kind == "HopSkipJumpAttack" and len(images) > 1:
            # Its own search for starting points ends the whole batch if it misses one.
            wrong = model(images).argmax(1) != labels[:, None]
            limit["starting_points"] = images[wrong.float().argmax(1)]
        found: Tensor = getattr(library.attacks, kind)(**settings).run(wrapped, images, labels, **limit)
        return found

    return Peer("Foolbox", "foolbox", run, most)


def torchattacks(kind: str, *, most: float = math.inf, **settings: Any) -> Peer:
    """Call an attack of torchattacks."""

    def run(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        found: Tensor = getattr(importlib.import_module("torchattacks"), kind)(model, **settings)(images, labels)
        return found

    return Peer("torchattacks", "torchattacks", run, most)


def autoattack(kind: str, *, most: float = math.inf, **settings: Any) -> Peer:
    """Call one member of AutoAttack."""

    def run(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        member = getattr(importlib.import_module("pyautoattack.autoattack"), kind)
        found: Tensor = member(model, device=images.device, **settings).perturb(images, labels)
        return found

    return Peer("AutoAttack", "pyautoattack.autoattack", run, most)


def art(kind: str, *, most: float = math.inf, **settings: Any) -> Peer:
    """Call an evasion attack of the Adversarial Robustness Toolbox."""

    def run(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        classifier = importlib.import_module("art.estimators.classification").PyTorchClassifier(
            model,
            nn.CrossEntropyLoss(),
            tuple(images.shape[1:]),
            CLASSES,
            clip_values=(0, 1),
            device_type="gpu" if images.is_cuda else "cpu",
        )
        # HopSkipJump attacks one image at a time, and batches its queries.
        options = {"batch_size": 128 if kind == "HopSkipJump" else len(images), "verbose": False} | settings
        options.pop({"FastGradientMethod": "verbose", "PixelAttack": "batch_size"}.get(kind, ""), None)
        method = getattr(importlib.import_module("art.attacks.evasion"), kind)(classifier, **options)
        one_hot = nn.functional.one_hot(labels, CLASSES).float()
        # Under NumPy 2 its HopSkipJump hands the model doubles.
        with model.register_forward_pre_hook(lambda _, given: given[0].float()):
            found = torch.from_numpy(method.generate(images.cpu().numpy(), one_hot.cpu().numpy())).to(images)
        # Its L0 attack goes through tanh and back, which would count every pixel as changed.
        return found.where((found - images).abs() > 1e-4, images) if kind == "CarliniL0Method" else found

    return Peer("ART", "art.attacks.evasion", run, most)
