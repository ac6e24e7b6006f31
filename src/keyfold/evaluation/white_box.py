"""The attacker who has the weights: a suite's gradient stages, checks for masked gradients, and the escalation."""

from collections.abc import Callable
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from keyfold.attacks import PGD
from keyfold.attacks.base import Stage, stages_of
from keyfold.attacks.run import run_adaptively, run_attack
from keyfold.core.adapter import Adapter, GradientKind
from keyfold.core.losses import Goal, log_odds
from keyfold.core.oracle import Access, Oracle
from keyfold.core.probe import input_gradient
from keyfold.core.victim import GradientPath
from keyfold.evaluation.runner import WHITE_BOX, AuditShard, Paths
from keyfold.evaluation.suites import MANY_BREAKS, escalated_search, query_check
from keyfold.support.seeds import fork_rng
from keyfold.threats import Linf, Threat

CURVE_IMAGES = 100
"""On how many images accuracy is charted against the budget."""

# Another gradient path is clearly better on an image if it lowers the margin this many times as much.
_CLEARLY_MORE = 1.25
# An image is a suspect if the attacks lowered its margin by less than this share of the median image's.
_SLOW_PROGRESS = 0.2
# With no budget, any sound gradient reaches the boundary in these steps.
_UNBOUNDED = PGD(30, step_size=0.1, random_start=False, give_up=False)
_SMOOTHING_SAMPLES = 4  # The noisy copies that the smoothed path averages.
# Short enough for the loss to be linear, and long enough to stand out from float32 rounding.
_FINITE_DIFFERENCE = 1e-3


def _by_chunk(oracle: Oracle, work: Callable[[Tensor, Tensor], Tensor], images: Tensor, labels: Tensor) -> Tensor:
    """Apply `work` to each chunk. A randomised model gets the same randomness in each call."""
    with fork_rng(0, oracle.device):
        return torch.cat(list(map(work, images.split(oracle.passes.chunk), labels.split(oracle.passes.chunk))))


def _gradients(oracle: Oracle, path: GradientPath, images: Tensor, labels: Tensor) -> Tensor:
    return _by_chunk(oracle, lambda *chunk: input_gradient(path.logits, *chunk), images, labels).flatten(1)


def _other_kinds(oracle: Oracle) -> dict[str, GradientPath]:
    assert isinstance(oracle.victim, Adapter)
    kinds: tuple[GradientKind, ...] = ("straight through", "past preprocessing", "own")
    return {
        kind: next(iter(oracle.victim.gradient_paths(None, kind).values()))
        for kind in kinds
        if kind != oracle.traits.gradient
    }


def dead_gradients(oracle: Oracle, images: Tensor, labels: Tensor) -> int:
    """Count the images whose gradient is missing, all zero, or anywhere not finite."""
    return int((~_gradients(oracle, oracle.granted_path, images, labels).any(1)).sum())


def misleading_gradients(oracle: Oracle, points: Tensor, labels: Tensor) -> Tensor:
    """Mark the points at which the gradient disagrees with a finite difference, or with the straight-through one."""
    path = oracle.granted_path
    gradient = _gradients(oracle, path, points, labels)
    step = _FINITE_DIFFERENCE * gradient.sign().view_as(points)
    ends = (points + step).clamp(0, 1), (points - step).clamp(0, 1)
    up, down = (_by_chunk(oracle, lambda x, y: log_odds(path.logits(x), Goal(y)), end, labels) for end in ends)
    ratio = (up - down) / (gradient * (ends[0] - ends[1]).flatten(1)).sum(1)
    through = _gradients(oracle, next(iter(_other_kinds(oracle).values())), points, labels)
    apart = through.any(1) & (F.cosine_similarity(gradient, through, eps=1e-30) < 0.99)
    return apart | ~((ratio > 0.5) & (ratio < 2))


def unmasking_paths(oracle: Oracle, images: Tensor, labels: Tensor, noise: float) -> dict[str, Oracle]:
    """Return the paths that pass rounding, skip preprocessing, or average over noise of deviation `noise`.

    A path that on each of `images` gives no gradient, or the usual one, would only repeat work and is left out.
    """
    usual = oracle.granted_path

    def smoothed(points: Tensor) -> Tensor:
        noisy = ((points + noise * torch.randn_like(points)).clamp(0, 1) for _ in range(_SMOOTHING_SAMPLES))
        return torch.stack([usual.logits(copy) for copy in noisy]).mean(0)

    paths, known = {}, [_gradients(oracle, usual, images, labels)]
    for name, path in _other_kinds(oracle).items():
        gradient = _gradients(oracle, path, images, labels)
        new = [(gradient.sign() != other.sign()).float().mean(1) > 0.01 for other in known]
        if (gradient.any(1) & torch.stack(new).all(0)).any():
            paths[name] = path
            known.append(gradient)
    paths["smoothed"] = GradientPath(smoothed, faithful=False)
    return {name: oracle.through(path, reduce=False) for name, path in paths.items()}


class WhiteBox:
    """The white-box attacker on one shard."""

    def __init__(self, shard: AuditShard) -> None:
        self.shard, self.results, oracle = shard, shard.results[WHITE_BOX], shard.oracle
        offered = oracle.victim.gradient_paths(shard.threat)
        self.paths = {name: oracle.through(path, reduce=shard.effort.shortcuts) for name, path in offered.items()}
        self.escalation_breaks: int | None = None
        """How many images the escalation broke, if it has run."""
        shard.clean_logits, shard.suspects = oracle.logits(shard.images), self._suspects

    @property
    def _robust(self) -> Tensor:
        return self.shard.still_robust(WHITE_BOX)

    def run(self) -> None:
        """Run the defence's own stages and the suite's, then check the gradients on the images that are left."""
        shard, findings = self.shard, self.shard.findings
        adaptive = stages_of(shard.oracle.victim, shard.threat, shard.effort.short)
        first, last = ([stage for stage in adaptive if stage.takes_close_calls == late] for late in (False, True))
        shard.run(WHITE_BOX, (*first, *shard.suite.white_box, *last), self.paths)
        if shard.suite.opening.access < Access.GRADIENTS:
            return
        if shard.oracle.traits.gradient != "own":
            findings["dead_gradients"] = len(shard.images)
        # The checks run from the cheapest up, until one finds something.
        robust = self._robust
        for kind, check in (
            ("dead_gradients", partial(dead_gradients, shard.oracle, shard.images[robust], shard.labels[robust])),
            ("rough_gradients", self._other_paths_win),
            ("unbounded", self._unbounded_fails),
            ("queries_win", self._queries_win),
        ):
            if self._robust.any() and shard.threat.radius and not findings.total():
                findings[kind] = check()

    def escalate(self) -> None:
        """Run the suite again through paths that undo masking, then random search on all that is left."""
        shard, robust = self.shard, self._robust
        if self.escalation_breaks is None and robust.any() and shard.threat.radius:
            paths = self._unmasking_paths(robust)
            broken = shard.run(WHITE_BOX, shard.suite.white_box, paths)
            if broken > MANY_BREAKS * int(robust.sum()):
                self.paths = {**paths, **self.paths}
            self.escalation_breaks = broken + shard.run(WHITE_BOX, escalated_search(shard.suite, shard.effort), {})

    @cached_property
    def _misleading(self) -> Tensor:
        """Marks the robust images whose gradient misleads. All are tested, so that no figure depends on a sample."""
        shard, rows = self.shard, self._robust.nonzero()[:, 0]
        marks = torch.zeros_like(shard.labels, dtype=torch.bool)
        if len(rows) and shard.threat.radius and shard.oracle.traits.gradient == "own":
            marks[rows] = misleading_gradients(shard.oracle, self.results.examples[rows], shard.labels[rows])
        return marks

    def _suspects(self) -> Tensor:
        taken = self.shard.margin_taken()
        return self._misleading | (taken < _SLOW_PROGRESS * taken[self._robust].median())

    def _unmasking_paths(self, marks: Tensor) -> Paths:
        shard = self.shard
        noise = shard.threat.typical_change(shard.images.shape[1:]) / 2
        return unmasking_paths(shard.oracle, shard.images[marks], shard.labels[marks], noise)

    def _other_paths_win(self) -> int:
        """Count the sampled images on which a smoothed or BPDA gradient lowers the margin clearly more."""
        shard, taken = self.shard, self.shard.margin_taken()
        marks = shard.sample(self._robust)
        shard.run_stage(WHITE_BOX, Stage(shard.suite.opening, stop_early=False), marks, self._unmasking_paths(marks))
        better = marks & (shard.margin_taken() > _CLEARLY_MORE * taken)
        explained = self._misleading & marks & (better | ~self._robust)
        # A third of the sample is more than chance, and so is one image whose gradient was seen to mislead.
        return int((better | explained).sum()) if 3 * better.sum() > marks.sum() or explained.any() else 0

    def _unbounded_fails(self) -> int:
        """Count the images that resist PGD with no budget, which a sound gradient always breaks."""
        shard, robust, oracle = self.shard, self._robust, next(iter(self.paths.values()))
        images, goal, start = shard.images[robust], Goal(shard.labels[robust]), self.results.examples[robust]
        result = run_attack(oracle, images, goal, Linf(1.0), _UNBOUNDED, shard.next_seed(), start=start)
        return int((shard.oracle.hit_rate(result.images, goal) == 0).sum())

    def _queries_win(self) -> int:
        shard = self.shard
        broken = shard.run(WHITE_BOX, query_check(shard.suite, shard.effort, several_paths=len(self.paths) > 1), {})
        return broken if shard.suite.gradients_suffice else 0

    def withstood(self, count: int) -> list[float]:
        """Return the largest charted budget that each of the first `count` images withstands, or else 0.

        Only the threat's own budget has had the whole suite.
        """
        shard, radius = self.shard, self.shard.threat.radius
        right = (torch.arange(len(shard.images), device=shard.images.device) < count) & (shard.right > 0.5)
        held = right & (self.results.fooled <= 0.5)
        reach, broken, others = held.double() * radius, right & ~held, shard.threat.charted()
        for threat in (one for one in reversed(others) if one.radius < radius):
            holds = broken & ~self._broken_at(threat, broken)
            reach[holds], broken = threat.radius, broken & ~holds
        for threat in (one for one in others if one.radius > radius):
            held = held & ~self._broken_at(threat, held)
            reach[held] = threat.radius
        return reach[:count].tolist()

    def _broken_at(self, threat: Threat, marks: Tensor) -> Tensor:
        shard, broken, oracle = self.shard, torch.zeros_like(marks), next(iter(self.paths.values()))
        images, goal = shard.images[marks], Goal(shard.labels[marks])
        broken[marks] = run_adaptively(oracle, images, goal, threat, shard.suite.opening, shard.next_seed()).success
        return broken
