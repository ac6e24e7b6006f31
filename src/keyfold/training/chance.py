"""Refuses a trained model that does no better than guessing."""

import math

import torch
from torch import Tensor

from keyfold.data import Data, Split
from keyfold.support.errors import ModelError
from keyfold.training.classifier import Classifier

_IMAGES = 2000
# Both are numbers of standard errors, for one-sided tests at 2% and 1%.
_ABOVE_CHANCE, _BELOW_EFFECT = 2.05, 2.33
# Cohen's h. With two classes these are accuracies of 60% and 74%, and with ten, 17% and 29%.
_SMALL_EFFECT, _MEDIUM_EFFECT = 0.2, 0.5


def check_learned(model: Classifier, data: Data) -> None:
    """Raise `ModelError` if the model gives one answer for all images, or if they show that it is at chance."""
    train, val = _from_each_class(data.train), _from_each_class(data.val)
    scores = [model.predict(split.images).scores for split in (train, val) if len(split)]
    answers = torch.cat([part.argmax(1) for part in scores if part is not None])
    labels = torch.cat([train.labels, val.labels]).cpu()
    if len(answers.unique()) == 1:
        outcome = f"with one answer, '{data.classes[int(answers[0])]}', for every image"
    # A model that has learned anything does better on its training images, so more is asked of it there.
    elif at_chance(answers, labels, _MEDIUM_EFFECT):
        outcome = "at chance, even on the training images"
    elif at_chance(answers[len(train) :], labels[len(train) :], _SMALL_EFFECT):
        outcome = "at chance on the validation images"
    else:
        return
    raise ModelError(
        f"training ended {outcome}, so no model is kept. Likely causes: labels that do not belong to their images, "
        "images that are blank or too small, too few epochs, a learning rate that is far off, or a threat so large "
        "that it hides the classes (the recipe 'plain' has none)"
    )


def at_chance(answers: Tensor, labels: Tensor, effect: float) -> bool:
    """Tell whether N answers are not significantly better than guesses, and significantly short of `effect`.

    Each class weighs the same, so a common class hides nothing. A few images show neither, and give `False`.
    """
    classes, owners, counts = labels.unique(return_inverse=True, return_counts=True)
    if len(classes) < 2:
        return False
    weights = 1 / (len(classes) * counts[owners].double())
    accuracy = float(weights[answers == labels].sum())
    chance = float(weights[torch.isin(answers, classes)].sum()) / len(classes)
    # On the arcsine scale, the standard error does not depend on the accuracy.
    gain = 2 * (math.asin(math.sqrt(min(accuracy, 1))) - math.asin(math.sqrt(chance)))
    error = float(weights.norm())
    return gain < min(_ABOVE_CHANCE * error, effect - _BELOW_EFFECT * error)


def _from_each_class(split: Split) -> Split:
    """Return about `_IMAGES` images or fewer, spread evenly over the classes and within each."""
    if len(split) <= _IMAGES:
        return split
    classes = split.labels.argsort(stable=True).split(split.labels.unique(return_counts=True)[1].tolist())
    most = math.ceil(_IMAGES / len(classes))
    return split[torch.cat([rows[:: math.ceil(len(rows) / most)] for rows in classes])]
