"""The first half of DAT: examples from several attacks on local models."""

import torch
from torch import Tensor

from keyfold.attacks.catalogue import check_fit
from keyfold.attacks.run import attack
from keyfold.core.oracle import Access
from keyfold.core.victim import Model
from keyfold.data import Split
from keyfold.distributed import resumable_map
from keyfold.support.seeds import derive_seed, generator_for
from keyfold.threats import Threat, parse_threat
from keyfold.training.loop import TrainingRun
from keyfold.training.recipe import Diverse, Examples, Recipe

_Job = tuple[int, Examples, Threat, Split, Tensor | None, int]


def threats_of(recipe: Recipe, settings: Diverse) -> list[Threat]:
    """Return the threat of each of DAT's attacks, or raise `SettingError` if one cannot work in it."""
    own = parse_threat(recipe.threats[0]).scaled(recipe.strength)
    threats = [parse_threat(examples.threat or own) for examples in settings.attacks]
    for examples, threat in zip(settings.attacks, threats, strict=True):
        check_fit(examples.attack(), threat, Access.GRADIENTS, targeted=examples.targeted)
    return threats


def diverse_examples(local: list[Model], settings: Diverse, run: TrainingRun, seed: int, device: torch.device) -> Split:
    """Attack random training images on each local model, and return the examples with their true labels."""
    jobs: list[_Job] = []
    for number, (examples, threat) in enumerate(zip(settings.attacks, threats_of(run.recipe, settings), strict=True)):
        generator = generator_for(derive_seed(seed, number))
        order = torch.randperm(len(run.train), generator=generator)
        for owner, rows in enumerate(order[: examples.count].tensor_split(len(local))):
            split = run.train[rows]
            target = _wrong_classes(split.labels, run.train.labels, generator) if examples.targeted else None
            jobs.append((owner, examples, threat, split, target, derive_seed(seed, number, owner)))
    named = {f"examples {number}": job for number, job in enumerate(jobs)}
    made = dict(resumable_map(_generate, local, named, run.checkpoints, device))
    return Split(torch.cat([made[name]["images"] for name in named]), torch.cat([job[3].labels.cpu() for job in jobs]))


def _wrong_classes(labels: Tensor, all_labels: Tensor, generator: torch.Generator) -> Tensor:
    classes = int(all_labels.max()) + 1
    return (labels.cpu() + torch.randint(1, classes, labels.shape, generator=generator)) % classes


def _generate(local: list[Model], job: _Job, device: torch.device) -> dict[str, Tensor]:
    owner, examples, threat, (images, labels), target, seed = job
    model = local[owner]
    if isinstance(model, torch.nn.Module):
        model.to(device)
    result = attack(model, images, labels, threat, examples.attack(), target=target, stop_early=False, seed=seed)
    return {"images": result.images.cpu()}
