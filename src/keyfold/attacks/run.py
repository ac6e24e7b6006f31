"""Runs an attack in shards, and verifies its results. Success is decided here and nowhere else."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from keyfold.attacks.base import Attack, stages_of
from keyfold.attacks.catalogue import check_fit, default_method, method_named
from keyfold.core.losses import Goal
from keyfold.core.oracle import Access, Oracle, open_oracle
from keyfold.core.probe import NO_GRADIENT
from keyfold.core.search import Search
from keyfold.core.victim import Model
from keyfold.support.errors import DataError, ModelError, require
from keyfold.support.images import check_images, check_labels, to_float
from keyfold.support.progress import progress
from keyfold.support.seeds import derive_seed, fresh_seed, generator_for, seed_globals
from keyfold.threats import Norm, Threat, parse_threat

_ADAPTIVE_STEPS = 20  # What `attack` gives each of a defence's own stages.
# Below this many passes of one image, finding shortcuts costs more than they save.
_WORTH_TUNING = 8
# The probe's search for randomness takes about 1% of the attack's own passes.
_PASSES_PER_REPEAT, _MOST_REPEATS = 200, 64


@dataclass(frozen=True)
class AttackResult:
    """One row for each of N images, on the device that the images came from."""

    images: Tensor
    """N×C×H×W in [0, 1] and within the budget: the example, or where there is none, the best attempt."""

    success: Tensor
    """Whether the model's real decision meets the goal; for a randomised model, on most of 20 fresh draws."""

    distance: Tensor
    """The size of the change, as the threat measures it."""

    queries: Tensor
    """The model passes that the attack spent, without the checks of the clean image and the result."""

    method: list[str]
    """The name of the attack that made the image: the one that was asked for, or one that the defence supplies."""


def attack(
    model: Model,
    images: Any,
    labels: Any,
    threat: Threat | str,
    method: Attack | str | None = None,
    *,
    target: Any = None,
    start: Any = None,
    stop_early: bool = True,
    eight_bit: bool = False,
    adaptive: bool = True,
    seed: int | None = None,
) -> AttackResult:
    """Look for adversarial examples, and check each against the budget, the pixel range and the model's decision.

    Args:
        model: Any callable from images to logits. It is attacked as in evaluation, and left as it was.
        images: N×C×H×W, floats in [0, 1] or uint8.
        labels: The N true classes.
        threat: The norm and budget, such as `Linf(8 / 255)`. With no budget, the change is as small as can be found.
        method: An attack from `keyfold.attacks`, or its name. By default `PGD()`, `FMN()` with no budget,
            `PatchPGD()` for a patch, or `SpatialGrid()`.
        target: The class to reach, one for all images or N. By default any wrong class will do.
        start: N×C×H×W points to begin from, for the methods that can use them.
        stop_early: Stop each image at its first success. Pass False to make examples for training or transfer: every
            image, even one that the model gets wrong, then takes every step.
        eight_bit: Make examples that survive saving as PNG. The images must be 8-bit themselves.
        adaptive: After a gradient attack that stops early, also run the attacks that the model's defence supplies.
        seed: Makes the run repeatable.
    """
    images, threat = check_images(images), parse_threat(threat)
    method = default_method(threat) if method is None else method
    method = method_named(method) if isinstance(method, str) else method
    require(isinstance(method, Attack), f"the method must be an attack such as attacks.PGD(), not {method!r}")
    if start is not None and (start := check_images(start)).shape != images.shape:
        raise DataError("start must have the same shape as the images")
    require(start is None or isinstance(threat, Norm), f"start holds images, from which {threat} cannot begin")
    if not len(images):
        nothing = images.new_zeros(0, dtype=torch.float32)
        return AttackResult(to_float(images), nothing.bool(), nothing, nothing.long(), [])
    threat.check_shape(images.shape[1:])
    seed = fresh_seed() if seed is None else seed
    steps = getattr(method, "queries", None) or getattr(method, "steps", 1) * getattr(method, "places", 1)
    options: dict[str, Any] = {
        "tune": len(images) * steps >= _WORTH_TUNING,
        "repeats": min(_MOST_REPEATS, len(images) * steps // _PASSES_PER_REPEAT),
        "gradients": method.access == Access.GRADIENTS,
        "remember": method.access == Access.GRADIENTS,
    }
    with open_oracle(model, images, seed, **options) as oracle:
        labels = check_labels(labels, len(images), oracle.classes)
        if target is not None:
            target = torch.as_tensor(target)
            target = target if target.ndim else target.expand(len(images))
            target = check_labels(target, len(images), oracle.classes, "targets")
        # bfloat16 needs an extra float32 pass on the clean images, which costs more than it saves on a single step.
        oracle = oracle.under(threat, reduce=steps > 1) if options["gradients"] else oracle
        run = run_adaptively if adaptive and stop_early else partial(run_attack, stop_early=stop_early)
        return run(oracle, images, Goal(labels, target), threat, method, seed, start=start, eight_bit=eight_bit)


def run_adaptively(
    oracle: Oracle, images: Tensor, goal: Goal, threat: Threat, method: Attack, seed: int, **options: Any
) -> AttackResult:
    """Do what `run_attack` does. After a gradient attack, run the victim's adaptive stages, and keep what is better."""
    result = run_attack(oracle, images, goal, threat, method, seed, **options)
    eight_bit = options.get("eight_bit", False)
    stages = stages_of(oracle.victim, threat, _ADAPTIVE_STEPS) if method.access == Access.GRADIENTS else []
    stages = [stage for stage in stages if not stage.takes_close_calls]
    for stage, name in ((one, name) for one in stages for name in one.path_names(oracle.victim, threat)):
        rows = (~result.success | (threat.budget is None)).nonzero()[:, 0]
        if len(rows):
            path, aim = oracle.under(threat, name), goal.to(rows.device)[rows]
            other = run_attack(path, images[rows], aim, threat, stage.attack, seed, eight_bit=eight_bit)
            result.queries[rows] += other.queries
            better = other.success & (~result.success[rows] | (other.distance < result.distance[rows]))
            for field in ("images", "success", "distance"):
                getattr(result, field)[rows[better]] = getattr(other, field)[better]
            for row in rows[better].tolist():
                result.method[row] = stage.attack.name
    return result


def shard_size(images: Tensor, device: torch.device) -> int:
    """Return how many images one search holds at a time, which bounds its memory."""
    most, values = (512, 1 << 20) if device.type == "cpu" else (1 << 15, 1 << 25)
    return max(16, min(most, values // math.prod(images.shape[1:])))


def run_attack(
    oracle: Oracle,
    images: Tensor,
    goal: Goal,
    threat: Threat,
    method: Attack,
    seed: int,
    *,
    start: Tensor | None = None,
    stop_early: bool = True,
    eight_bit: bool = False,
) -> AttackResult:
    """Do what `attack` does, with checked inputs and an oracle that is open already."""
    check_fit(method, threat, oracle.access, targeted=goal.targets is not None)
    if method.access == Access.GRADIENTS and oracle.traits.gradient == "none" and threat.radius:
        others = "Square or SparseRS" if oracle.shows_scores else "RayS, HopSkipJump or OnePixel(labels_only=True)"
        raise ModelError(f"{method.name} cannot run, as {NO_GRADIENT}. Use a query attack: {others}")
    if method.access == Access.SCORES and not oracle.shows_scores:
        check_fit(method, threat, Access.LABELS, targeted=goal.targets is not None)
    eight_bit |= oracle.victim.eight_bit
    # Images that are wrong already are screened out first, unless the attack's own first pass is sure to find them.
    # On a GPU it is not: a clean image may be wrong by less than the margin tolerance.
    sees_clean = method.starts_clean and start is None and oracle.settles(len(images)) and oracle.device.type == "cpu"
    screen = stop_early and not sees_clean
    count, size, home = len(images), shard_size(images, oracle.device), images.device
    result = AttackResult(
        torch.empty(images.shape, device=home),
        torch.empty(count, dtype=torch.bool, device=home),
        torch.empty(count, device=home),
        torch.zeros(count, dtype=torch.long, device=home),
        [method.name] * count,
    )
    with progress(f"{method.name} {threat}", count) as advance:
        for first in range(0, count, size):
            shard, shard_seed = slice(first, first + size), derive_seed(seed, first)
            origin, aim = to_float(images[shard].to(oracle.device)), goal[shard].to(oracle.device)
            if eight_bit and ((origin * 255).round() / 255 - origin).abs().max() > 1e-6:
                raise DataError("8-bit examples need 8-bit images: pass uint8, or floats that are multiples of 1/255")
            seed_globals(derive_seed(shard_seed, "model"), oracle.device)
            pending = oracle.hit_rate(origin, aim) <= 0.5 if screen else torch.ones_like(aim.labels, dtype=torch.bool)
            found, points, queries = origin.clone(), threat.identity(origin).clone(), torch.zeros_like(aim.labels)
            if threat.radius and pending.any():
                search = Search(
                    oracle.limited(max(method.access, method.gains_from)),
                    origin[pending],
                    aim[pending],
                    threat,
                    generator_for(shard_seed, oracle.device),
                    minimal=method.minimal,
                    stop_early=stop_early,
                    eight_bit=eight_bit,
                    start=None if start is None else to_float(start[shard].to(oracle.device))[pending],
                )
                method.run(search)
                points[pending], queries[pending] = (best := _legal(search)), search.queries
                found[pending] = search.images_at(search.images, best)
            distance = threat.distance(origin, points)
            success = threat.allows(distance) & (oracle.hit_rate(found, aim, plain=True) > 0.5)
            result.images[shard], result.success[shard] = found, success
            result.distance[shard] = distance
            result.queries[shard] = queries if screen else queries * ~(success & (distance == 0) & stop_early)
            advance(len(origin))
    return result


def _legal(search: Search) -> Tensor:
    """Return the search's best candidates inside the budget and the pixel range, whatever the attack offered."""
    threat, origin, unchanged = search.threat, search.images, search.threat.identity(search.images)
    best = torch.where(search.best.isfinite(), search.best, unchanged)
    if search.minimal and search.oracle.access == Access.LABELS and not search.eight_bit:
        # Labels show no margin, so overshoot slightly: rounding in another batch could move the boundary.
        best = unchanged.lerp(best, 1.0005 if best.is_cpu else 1.005)
    if not search.eight_bit:
        return threat.confine(origin, best)
    return threat.snap(origin, threat.project(origin, best))
