"""Fits a plan to the time that the user has, and tells them the plan before it starts."""

import torch

from keyfold.nets.imagenet import SOURCE
from keyfold.support.checkpoints import Checkpoints
from keyfold.support.images import shape_text
from keyfold.support.progress import duration_text, note, notes_are_shown
from keyfold.training.planning import Plan
from keyfold.training.trainer import BRIEF_TIMING, epoch_seconds

# The epochs take this share of the time. The rest is for reading, checkpoints and the error of the estimate:
# a long run has been a fifth slower than its first steps.
_TRAINING_SHARE = 0.8
# Steps are timed for this share of the time. With only a few, a moment of other work has cost a quarter of the epochs.
_TIMING_SHARE = 0.005
# Beyond this, more epochs only overfit.
_LONGEST_RUN = 200


def scheduled(plan: Plan, device: torch.device, minutes: float | None, checkpoints: Checkpoints) -> Plan:
    """Return `plan` with as many epochs as fit into `minutes`. They are settled once, and kept in `checkpoints`."""
    if minutes is None and not notes_are_shown():
        return plan
    seconds = epoch_seconds(plan, device, max(BRIEF_TIMING, _TIMING_SHARE * 60 * (minutes or 0)))
    if minutes is not None:
        fitting = max(1, min(_LONGEST_RUN, int(_TRAINING_SHARE * 60 * minutes / seconds)))
        saved = checkpoints.read("plan") or {"epochs": torch.tensor(fitting)}
        checkpoints.write("plan", saved)
        plan = plan.lasting(int(saved["epochs"]))
    note(_describe(plan, seconds * (plan.recipe.epochs or 1)))
    if minutes is not None and seconds > 60 * minutes:
        note("Even one epoch takes longer than --minutes allows. A smaller --size or network is faster.")
    return plan


def _describe(plan: Plan, seconds: float) -> str:
    recipe = plan.recipe
    used = {
        "your transform": recipe.transform,
        "crops": recipe.crop != 1,
        "shifts": recipe.shift,
        "mirroring": recipe.flip,
        "light, contrast, noise, blur and small turns": recipe.distort,
    }
    start = f"from {SOURCE}" if recipe.pretrained else "from scratch" if plan.architecture.built_in else "as given"
    return (
        f"Plan: '{recipe.name}' with {recipe.arch} {start}, on {len(plan.data.train):,} images of "
        f"{shape_text(plan.data.preprocessing.shape)}, for {recipe.epochs} epochs.\n"
        f"Augmentation: {', '.join(name for name, on in used.items() if on) or 'none'}.\n"
        f"Expected time: about {duration_text(seconds)}."
    )
