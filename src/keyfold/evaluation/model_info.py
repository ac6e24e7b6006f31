"""What an audit learns of a model, and which of its test images it takes, before any attack."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from keyfold.core.adapter import ModelTraits
from keyfold.core.oracle import open_oracle
from keyfold.core.victim import Model
from keyfold.data import Data, Preprocessing, Split, load_data, load_test, read_images
from keyfold.data.decoding import shape_of
from keyfold.evaluation.conventions import fit_conventions
from keyfold.evaluation.provenance import Provenance, provenance_of, weights_digest
from keyfold.models.identity import digest_of
from keyfold.support.errors import DataError, require
from keyfold.support.images import REJECTED, check_images, check_labels, to_float
from keyfold.support.seeds import generator_for
from keyfold.training.classifier import Classifier, classifier_in

_BATCH = 512
_PROBES = 16  # The scores of so many images, and of as many of noise, identify a model.
_REPEATED_VALUES = 1 << 20  # About how many pixel values of one image the probe may rerun to find rare randomness.
_CHANCE_IMAGES = 2048  # The most images on which clean accuracy is compared with chance.
_FEWEST_FOR_CHANCE = 10  # With fewer images, that comparison is skipped.


@dataclass(frozen=True)
class ModelInfo:
    """A model under audit, and its data. `identity` is `None` if nothing tells this model from another."""

    data: Data
    device: torch.device
    traits: ModelTraits
    classifier: Classifier | None
    """The keyfold model that it is, or that it wraps."""
    keyed: bool
    identity: str | None
    unlabelled: bool
    copyable: bool
    """Whether anyone could retrain it exactly: it has no key, and was trained with a chosen seed."""
    provenance: Provenance


def unlabelled_data(
    images: Tensor,
    classes: tuple[str, ...],
    preprocessing: Preprocessing | None = None,
    files: tuple[str, ...] | None = None,
) -> Data:
    """Return `images` as a test set whose labels are all 0, until the model's own predictions replace them."""
    split = Split(images, torch.zeros(len(images), dtype=torch.long, device=images.device), sources=files)
    return Data(split[:0], split[:0], split, classes, preprocessing or shape_of(images))


def bare_classifier(model: Model) -> Classifier | None:
    """Return `model` if it is a keyfold model itself, and not a wrapper around one."""
    return own if (own := classifier_in(model)) is model else None


def on_the_same_files(loaded: Mapping[str, Data]) -> dict[str, Data]:
    """Narrow each test split to the files that all have, in one order. Each keeps its own size and preprocessing."""
    files = [data.test.sources for data in loaded.values() if data.test.sources is not None]
    if len(files) < len(loaded) or len(set(files)) == 1:
        return dict(loaded)
    common = set(files[0]).intersection(*files)
    shared, narrowed = [file for file in dict.fromkeys(files[0]) if file in common], {}
    for (name, data), own in zip(loaded.items(), files, strict=True):
        rows = {file: row for row, file in enumerate(own)}
        narrowed[name] = replace(data, test=data.test[torch.tensor([rows[file] for file in shared], dtype=torch.long)])
    return narrowed


def audit_data(model: Model, source: Any, *, unlabelled: bool) -> Data:
    """Load `source` as `model` takes it. If that is a keyfold model, its test split holds nothing that it has seen."""
    own = bare_classifier(model)
    if unlabelled and not isinstance(source, Data):
        if isinstance(source, str | os.PathLike):
            source = read_images([source], own.preprocessing if own else None)[1]
        images = check_images(next(iter(source)) if isinstance(source, tuple | Split) else source)
        source = unlabelled_data(images, own.classes if own else ())
    if isinstance(source, Tensor) or (isinstance(source, tuple | list) and len(source) == 2 and source[1] is None):
        raise DataError("the images have no labels: pass (images, labels), or unlabelled=True to use the model's own")
    if own:
        names = source.classes if unlabelled else own.classes  # Labels that will be replaced need not match.
        data = load_data(source, preprocessing=own.preprocessing, classes=names, trained_on=own.trained_on)
        return replace(data, classes=own.classes)
    return source if isinstance(source, Data) else load_test(source)


def prepare_audit(
    model: Model, data: Data, *, limit: int | None, unlabelled: bool, allow_chance: bool, seed: int
) -> ModelInfo:
    """Take the test images of what `audit_data` has loaded, see what the model shows, and stop if it only guesses."""
    require(limit is None or limit >= 1, f"the limit must be 1 image or more, not {limit}")
    bare, data = bare_classifier(model), _check_any(data)
    images = data.test.sample(limit).images
    declared = getattr(model, "identity", None)
    repeats = 0 if isinstance(declared, str) else max(16, min(256, _REPEATED_VALUES // images[0].numel()))
    with open_oracle(model, images, seed, tune=False, repeats=repeats) as oracle:
        own = classifier_in(oracle.victim)
        if own and (own.shape, own.class_count) != (images.shape[1:], oracle.classes):
            own = None
        if own and not bare:
            data = _check_any(load_data(replace(data, prepared=False), trained_on=own.trained_on))
        if not (unlabelled or bare or isinstance(declared, str)):
            if oracle.classes and len(data.classes) != oracle.classes and not all(map(str.isdecimal, data.classes)):
                raise DataError(
                    f"the data has {len(data.classes)} named classes and the model has {oracle.classes} unnamed "
                    "outputs, so they cannot be matched: name the class folders by the model's indices"
                )
            data = fit_conventions(oracle, data, inputs=not allow_chance)
        test = data.test.sample(limit)
        images, labels = test
        asked = test if unlabelled else test.sample(_CHANCE_IMAGES)
        parts = asked.images.split(_BATCH)
        decisions = torch.cat([oracle.respond(to_float(part.to(oracle.device))).labels for part in parts])
        probes = to_float(images[:_PROBES].to(oracle.device))
        noise = torch.rand(probes.shape, generator=generator_for(0)).to(oracle.device)
        # A server declares its identity, which saves queries.
        known = declared if isinstance(declared, str) else oracle.respond(torch.cat([probes, noise])).scores
        identity = None if known is None else digest_of(known, oracle.victim, getattr(model, "key_check", None))
    decisions = decisions.to(labels.device)
    count = oracle.classes or max(len(data.classes), int(decisions.max()) + 1, 2)
    if unlabelled:
        # A rejected image stays a miss, whichever label it is given.
        labels = decisions.masked_fill(decisions == REJECTED, 0)
    else:
        labels = check_labels(labels, len(images), oracle.classes)
        if not allow_chance:
            _check_above_chance(decisions, asked.labels, min(count, max(2, len(data.classes))))
    names = (*data.classes, *map(str, range(len(data.classes), count)))
    data = replace(data, test=replace(test, images=images, labels=labels), classes=names)
    copyable = own is not None and own.seeded and not oracle.victim.keyed
    about = provenance_of(model, own, weights_digest(model, oracle.victim), data)
    return ModelInfo(
        data, oracle.device, oracle.traits, own, oracle.victim.keyed, identity, unlabelled, copyable, about
    )


def _check_any(data: Data) -> Data:
    if not len(data.test):
        raise DataError("there are no test images: the data has none that the model was not trained on")
    return data


def _check_above_chance(decisions: Tensor, labels: Tensor, classes: int) -> None:
    accuracy, chance = float((decisions == labels).float().mean()), 1 / classes
    # On unbalanced data, one answer for every image scores well above chance, and no attack changes it.
    constant = len(decisions.unique()) == 1 < len(labels.unique())
    if len(labels) >= _FEWEST_FOR_CHANCE and (constant or accuracy <= chance + min(0.05, max(chance / 2, 0.02))):
        verdict = (
            "with one answer for all, no better than chance" if constant else f"about chance for {classes} classes"
        )
        raise DataError(
            f"clean accuracy is {accuracy:.1%} on {len(labels)} images, {verdict}, so an "
            "audit would mean nothing. Likely causes: the network expects standardised input (--mean, --std), its "
            "weights were not loaded (--weights), the classes are in another order, the images have the wrong "
            "size, or the logits are not the first of its outputs. To go on anyway: --allow-chance"
        )
