"""The state that every attack shares: the active images, the best candidate so far, and the generator."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from keyfold.core.losses import Goal, Loss, floored
from keyfold.core.oracle import Gradient, Oracle
from keyfold.support.images import per_image
from keyfold.threats import Norm, Threat

_QUERY_REPEATS = 3  # A query to a randomised model is made this often, and each repeat counts against the budget.
# A randomised model must be fooled 16 times in a row before the search stops on an image. Most fail an early round.
_CONFIRMATIONS = (1, 3, 12)
_CPU_TOLERANCE, _GPU_TOLERANCE = 1e-5, 2e-3  # How far rounding can move a margin, as a share of the largest logit.
_CLEARLY_NEARER = 0.998  # A minimal search verifies a success only within this share of the best distance so far.


class GradientPass(NamedTuple):
    """The result of one gradient pass on the N active images. The margin is negative where the logits meet the goal."""

    logits: Tensor
    loss: Tensor
    gradient: Tensor
    margin: Tensor
    fooled: Tensor


class Answer(NamedTuple):
    """Which queries met the goal, and their margins. With labels alone, the margin is 0 if it was met and else 1."""

    fooled: Tensor
    margin: Tensor


class State:
    """Base of an attack's per-image state. Each attribute is a tensor with one row for each active image."""

    point: Tensor  # The current iterate.

    def keep(self, rows: Tensor) -> None:
        """Drop all rows but these."""
        vars(self).update({name: value[rows] for name, value in vars(self).items()})


class TargetedState(State):
    """The state of an attack that `Search.in_turn` aims at several classes."""

    target: Tensor
    turn: Tensor
    """The index of `target` in the list of classes to try."""


AnyState = TypeVar("AnyState", bound=State)
AnyTargetedState = TypeVar("AnyTargetedState", bound=TargetedState)


class Search:
    """One attack's run over one shard of images. It keeps the best of the points (see `Threat`) that are tried.

    An attack keeps its per-image tensors in the `State` that `begin` returns. `retire` drops finished images from
    that state and from `origin` and `goal`, so each pass holds only images that still need work.

    With `stop_early` an image is finished at its first success within the budget. Without, it takes every step.
    A `minimal` search keeps the nearest success; another keeps the candidate of least margin.
    """

    def __init__(
        self,
        oracle: Oracle,
        images: Tensor,
        goal: Goal,
        threat: Threat,
        generator: torch.Generator,
        *,
        minimal: bool = False,
        stop_early: bool = True,
        eight_bit: bool = False,
        start: Tensor | None = None,
    ) -> None:
        self.oracle, self.threat, self.generator = oracle, threat, generator
        self.minimal, self.stop_early, self.eight_bit = minimal, stop_early, eight_bit
        self.images, self._goal, self._start = images, goal, start
        self.origin, self.goal = images, goal
        self.confidence = 0.0  # The margin in logits by which a success must win.
        self.repeats = _QUERY_REPEATS if oracle.randomised else 1  # What each point costs in `query`.
        self.best = threat.identity(images).clone()
        self.queries = torch.zeros(len(images), dtype=torch.long, device=images.device)
        self._cost = images.new_full((len(images),), math.inf)  # The distance or the margin of `best`.
        self._index = self._all_rows = torch.arange(len(images), device=images.device)
        self._state, self._copies = State(), 1

    def __len__(self) -> int:
        return len(self._index)

    @property
    def norm(self) -> Norm:
        """The threat, for an attack that works only in norms."""
        assert isinstance(self.threat, Norm)
        return self.threat

    def _unfinished(self, rows: Tensor) -> Tensor:
        if not self.stop_early or self.threat.budget is None:
            return torch.ones_like(rows, dtype=torch.bool)
        return ~self.threat.allows(self._cost[rows]) if self.minimal else self._cost[rows] > -math.inf

    def begin(self, kind: type[AnyState] = State, copies: int = 1) -> AnyState:  # type: ignore[assignment]
        """Make every unfinished image active, `copies` times over. Return an empty state of this `kind`."""
        index = self._unfinished(self._all_rows).nonzero()[:, 0] if self.stop_early else self._all_rows
        self._index, self._copies = index.repeat(copies), copies
        self.origin, self.goal = self.images[self._index], self._goal[self._index]
        self._state = state = kind()
        return state

    def in_turn(self, kind: type[AnyTargetedState], targets: Sequence[Tensor]) -> Iterator[AnyTargetedState]:
        """Call `begin` for each of `targets`, which are N classes each, and yield the state with its `target` set.

        When few images are left, a pass has room to spare, so copies of each image try several targets at once.
        """
        done = 0
        while done < len(targets) and (left := int(self._unfinished(self._all_rows).sum())):
            copies = max(1, min(len(targets) - done, self.oracle.passes.chunk // (2 * left)))
            state = self.begin(kind, copies)
            state.turn = done + torch.arange(len(self), device=self.images.device) // left
            state.target = torch.stack(list(targets))[state.turn, self._index]
            done += copies
            yield state

    def retire(self, done: Tensor | None = None) -> bool:
        """Drop the images that are finished or marked in `done`. Return whether any remain."""
        if done is None and not self.stop_early:
            return len(self) > 0
        staying = self._unfinished(self._index)
        keep = (staying if done is None else staying & ~done).nonzero()[:, 0]
        if len(keep) < len(self):
            self._index, self.origin, self.goal = self._index[keep], self.origin[keep], self.goal[keep]
            self._state.keep(keep)
        return len(keep) > 0

    def active(self, values: Tensor) -> Tensor:
        """Return the active images' rows of a tensor that covers the whole shard."""
        return values[self._index]

    @property
    def start(self) -> Tensor | None:
        """The caller's starting points for the active images, if any."""
        return None if self._start is None else self.active(self._start)

    @property
    def nearest(self) -> Tensor:
        """In a minimal search, the distance of each active image's nearest success, or infinity."""
        return self.active(self._cost)

    def targets(self, count: int) -> list[Tensor]:
        """Return the classes to aim the shard's images at in turn: the targets, or the `count` likeliest wrong ones."""
        if self._goal.targets is not None:
            return [self._goal.targets]
        return list(self._goal.top_targets(self.oracle.logits(self.images), count).T)

    def rand(self, *shape: int) -> Tensor:
        """Return uniform numbers in [0, 1)."""
        return torch.rand(shape, generator=self.generator, device=self.images.device)

    def randn(self, *shape: int) -> Tensor:
        """Return standard normal numbers."""
        return torch.randn(shape, generator=self.generator, device=self.images.device)

    def randint(self, high: int, *shape: int) -> Tensor:
        """Return integers in [0, `high`)."""
        return torch.randint(high, shape, generator=self.generator, device=self.images.device)

    def full(self, value: float) -> Tensor:
        """Return `value` once for each active image."""
        return self.images.new_full((len(self),), value)

    def differentiate(self, points: Tensor, loss: Loss, aim: Goal | None = None) -> Gradient:
        """Differentiate `loss` at `points`, for `aim` or else the goal, and judge nothing."""
        self._charge(self._index, self.oracle.eot_samples)
        if isinstance(self.threat, Norm):
            return self.oracle.gradient(points, aim or self.goal, loss)
        with torch.enable_grad():
            images = self.threat.render(self.origin, leaf := points.detach().requires_grad_())
        found = self.oracle.gradient(images.detach(), aim or self.goal, loss)
        return found._replace(gradient=torch.autograd.grad(images, leaf, found.gradient)[0])

    def gradient(self, points: Tensor, loss: Loss, aim: Goal | None = None, *, offer: bool = True) -> GradientPass:
        """Call `differentiate`, and tell how close `points` are to the goal. With `offer`, they are candidates too."""
        logits, values, gradient = self.differentiate(points, loss, aim)
        margin = self.goal.margin(logits).nan_to_num(math.inf) + self.confidence
        fooled = self.goal.met(logits.argmax(1)) & (margin <= -self.margin_tolerance(logits))
        if offer:
            fooled = self._verify_and_record(points, logits, fooled, margin)
        return GradientPass(logits, values, gradient, margin, fooled)

    def _charge(self, rows: Tensor, queries: int) -> None:
        self.queries.index_add_(0, rows, torch.full_like(rows, queries))

    def margin_tolerance(self, logits: Tensor) -> Tensor | float:
        """Return the margin by which a success must clear the boundary: more than batching or TF32 can move it."""
        if logits.is_cpu and not self.minimal:
            return 0.0
        share = _CPU_TOLERANCE if logits.is_cpu else _GPU_TOLERANCE
        return logits.abs().where(logits == floored(logits), 0).amax(1) * share

    def overshoot(self, logits: Tensor, growth: Tensor | float) -> Tensor:
        """Overshoot the boundary by the margin tolerance plus 1e-4 logit deviations times `growth`."""
        return self.margin_tolerance(logits) + 1e-4 * growth * floored(logits).std(1)

    def _verify_and_record(self, points: Tensor, logits: Tensor, fooled: Tensor, margin: Tensor) -> Tensor:
        """Record a gradient pass, and return which points succeed. Where its logits may be wrong, query the model."""
        points = self._snapped(points)
        if (self.oracle.settles(len(points)) and not self.eight_bit) or not (self.stop_early or self.minimal):
            self._record(points, fooled, margin)
            return fooled
        if self.eight_bit or not self.oracle.granted_path.faithful:
            unsure = torch.ones_like(fooled)
        elif self.minimal:
            unsure = fooled & (self.threat.distance(self.origin, points) < self.nearest * _CLEARLY_NEARER)
        else:
            unsure = fooled | (margin < self.oracle.bfloat16_error(logits))
        confirmed = self._confirm(points, unsure)
        self._record(points, confirmed, margin)
        return torch.where(unsure, confirmed, fooled)

    def _confirm(self, points: Tensor, marks: Tensor) -> Tensor:
        """Return which of the marked points fool the real model every time that it is asked."""
        rows = marks.nonzero()[:, 0]
        for draws in _CONFIRMATIONS if self.oracle.randomised else (1,):
            if len(rows):
                rows = rows[self._judge_often(points[rows], rows, draws).fooled.all(0)]
        return torch.zeros_like(marks).index_fill_(0, rows, True)

    def images_at(self, origin: Tensor, points: Tensor) -> Tensor:
        """Return the images that the model sees for `points`."""
        return (self.threat.render_eight_bit if self.eight_bit else self.threat.render)(origin, points)

    def _judge(self, points: Tensor, rows: Tensor) -> Answer:
        """Ask the real model about `points`, which belong to the active images `rows`."""
        images = points if isinstance(self.threat, Norm) else self.images_at(self.origin[rows], points)
        (labels, scores), goal = self.oracle.respond(images, rough=True), self.goal[rows]
        fooled = goal.met(labels)
        if self.oracle.answers_roughly(len(images)):
            # A success beyond the budget only steers the search. One within it would end it, so it is checked.
            final = fooled & self.threat.allows(self.threat.distance(self.origin[rows], points))
            if final.any():
                fooled[final] = goal[final].met(self.oracle.respond(images[final]).labels)
        if scores is None:
            return Answer(fooled, (~fooled).float())
        margin = goal.margin(scores).nan_to_num(math.inf) + self.confidence
        clear = -margin if self.minimal else margin.abs()
        return Answer(fooled & (clear >= self.margin_tolerance(scores)), margin)

    def _judge_often(self, points: Tensor, rows: Tensor, draws: int) -> Answer:
        """Return `draws` answers about each point, stacked."""
        if draws == 1:
            return Answer(*(part[None] for part in self._judge(points, rows)))
        passes = self.oracle.copies(len(rows), draws)
        answers = [self._judge(torch.cat([points] * copies), rows.repeat(copies)) for copies in passes]
        return Answer(*(torch.cat(part).view(draws, -1) for part in zip(*answers, strict=True)))

    def _snapped(self, points: Tensor, origin: Tensor | None = None) -> Tensor:
        if not self.eight_bit:
            return points
        return self.threat.snap(self.origin if origin is None else origin, points, keep_budget=not self.minimal)

    def _record(self, points: Tensor, fooled: Tensor, margin: Tensor) -> None:
        if self.minimal:
            cost = torch.where(fooled, self.threat.distance(self.origin, points), math.inf)
        else:
            cost = torch.where(fooled, -math.inf, margin) if self.stop_early else margin
        earlier = self.active(self._cost)
        better = cost < earlier if self.minimal else cost <= earlier
        self._cost.scatter_reduce_(0, self._index, torch.where(better, cost, earlier), "amin")
        if self._copies > 1:
            # Every copy of an image must write the same point: that of one which has the least cost.
            claims = torch.where(
                better & (cost == self.active(self._cost)), torch.arange(len(self), device=cost.device), -1
            )
            winner = self.active(torch.full_like(self._all_rows, -1).scatter_reduce_(0, self._index, claims, "amax"))
            points, better = points[winner], winner >= 0
        if points.is_cpu:
            self.best[self._index[better]] = points[better]
        else:  # a mask as an index would make the host wait for the device
            self.best[self._index] = torch.where(per_image(better, points), points, self.active(self.best))

    def conclude(self, points: Tensor) -> None:
        """Store `points` as the results without a forward pass; `run_attack` verifies them."""
        points = self._snapped(points)
        if self.stop_early and not self.oracle.randomised and (close := self.active(self._cost) < 0).any():
            # These images have a success within the margin tolerance. Replace it only with a point that tests better.
            self.query(points, where=close)
            self._charge(self._index[close], -1)  # Checking a result is not one of the attack's passes.
            points = torch.where(per_image(close, points), self.active(self.best), points)
        self.best[self._index] = points

    def afford(self, budget: int, questions: int = 1) -> bool:
        """Retire the images that are finished or lack the budget for `questions` more points. Tell if any remain."""
        return self.retire(self.active(self.queries) + questions * self.repeats > budget)

    def fan(self, most: int) -> int:
        """Return how many points for each image, up to `most`, to query at once so that the batch is efficient."""
        return max(1, min(most, -(-2 * self.oracle.passes.chunk // len(self))))

    def query(self, points: Tensor, *, offer: bool = True, where: Tensor | None = None) -> Answer:
        """Ask the real model about one point for each active image, or about J each (N×J×C×H×W).

        The answer is N or N×J. Images not marked in `where` are not asked about, and count as not fooled.
        """
        if points.ndim == self.best.ndim:
            fooled, margin = self.query(points[:, None], offer=offer, where=where)
            return Answer(fooled[:, 0], margin[:, 0])
        count, fan = points.shape[:2]
        all_rows = torch.arange(count, device=points.device)
        asked = all_rows if where is None else where.nonzero()[:, 0]
        if self.eight_bit:
            points = self._snapped(points.flatten(0, 1), self.origin.repeat_interleave(fan, 0)).view(points.shape)
        fooled, margin = points.new_zeros((count, fan), dtype=torch.bool), points.new_full((count, fan), math.inf)
        if len(asked):
            flat, rows = (points if where is None else points[asked]).flatten(0, 1), asked.repeat_interleave(fan)
            answer = self._judge_often(flat, rows, self.repeats)
            if self.repeats > 1:
                hits, margins = (part.float().mean(0) for part in answer)
                answer = Answer(hits > 0.5, margins)
            fooled[asked], margin[asked] = answer.fooled.view(-1, fan), answer.margin.view(-1, fan)
            self._charge(self._index[asked], fan * self.repeats)
        if offer:
            # The least margin wins, among the points that fool the model if there are any.
            eligible = fooled | ~fooled.any(1, keepdim=True)
            pick = all_rows, margin.nan_to_num().where(eligible, math.inf).argmin(1)
            sure = self.minimal or not self.oracle.randomised
            self._record(
                points[pick], fooled[pick] if sure else self._confirm(points[pick], fooled[pick]), margin[pick]
            )
        return Answer(fooled, margin)
