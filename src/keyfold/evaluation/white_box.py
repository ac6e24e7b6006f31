"""The attacker who has everything: a cascade over survivors that spends its passes on the close calls."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keyfold.attacks import APGD, FAB, FMN, PGD, Attack
from keyfold.core.losses import Goal
from keyfold.defence.tone_jumps import ToneJumps, curve_of, past_the_flats
from keyfold.evaluation.masking import Routes, dead_gradients, misleading_gradients, own_routes, unmasking_routes
from keyfold.evaluation.queries import score_attack
from keyfold.evaluation.runner import AuditShard
from keyfold.threats import Linf, Threat
from keyfold.training.objectives import scaled

CURVE_IMAGES = 100
LATE_SHARE = 0.02
"""If a late stage breaks more than this share of the images, the earlier ones cannot be trusted."""

_NAME = "white_box"
_LOWER, _HIGHER = (0.75, 0.5, 0.25), (1.5, 2.0)
_CLEARLY_MORE = 1.25
_SLOW_PROGRESS = 0.2


class WhiteBox:
    """Runs the cascade on one trial, then doubts it, and escalates if the gradients prove to be masked."""

    def __init__(self, trial: AuditShard) -> None:
        self.trial, self.effort, self.ledger = trial, trial.effort, trial.ledgers[_NAME]
        self.routes = own_routes(trial.oracle, trial.threat.norm)
        self.logits = trial.oracle.logits(trial.images)
        self.first_margin = Goal(trial.labels).margin(self.logits)
        self.misleading = torch.zeros_like(trial.suspects)
        self.sparse = trial.threat.norm == "l0"

    @property
    def still_robust(self) -> Tensor:
        return self.trial.still_robust(_NAME)

    def run(self) -> None:
        """Fill the trial's white-box ledger."""
        trial = self.trial
        if trial.threat.norm == "l2" and curve_of(trial.oracle.victim):
            self._strike(ToneJumps(self.effort.short), self.still_robust, next(iter(self.routes)), self.routes)
        if trial.oracle.traits.gradient != "own":
            trial.doubts.update(dead_gradients=len(trial.images))
        self._cascade(self.routes, self._find_suspects)
        still_robust = self.still_robust
        if not still_robust.any() or not trial.threat.radius:
            return
        if not trial.doubts["dead_gradients"]:
            marks = dead_gradients(trial.oracle, trial.images[still_robust], trial.labels[still_robust])
            trial.doubts.update(dead_gradients=int(marks.sum()))
        dead = trial.doubts["dead_gradients"]
        if dead or self._other_views_win() or self._unbounded_fails() or self._queries_win():
            self.escalate()
        elif self.sparse:
            # Gradients say little about which pixels to move, so in L0 random search is no mere check.
            self._query(self.still_robust, self.effort.queries)

    def _strike(self, method: Attack, marks: Tensor, via: str, routes: Routes, **options: Any) -> int:
        return self.trial.run_stage(_NAME, method, marks & self.still_robust, routes[via], via, **options)

    def _opening(self) -> Attack:
        return PGD(2 * self.effort.short) if self.sparse else APGD(self.effort.short)

    def _aimed(self, steps: int, top_targets: int) -> Attack:
        return FMN(2 * steps) if self.sparse else APGD(steps, loss="margin", candidates=top_targets)

    def _cascade(self, routes: Routes, before_checks: Callable[[], None] = lambda: None) -> None:
        effort, everyone = self.effort, self.still_robust
        for via in routes:
            # An image that a randomised model gets wrong on most draws would count as finished before it began.
            self._strike(self._opening(), everyone & (self.trial.right <= 0.5), via, routes, stop_early=False)
            self._strike(self._opening(), everyone, via, routes)
        for via in routes:
            self._strike(self._aimed(effort.short, effort.top_targets), everyone, via, routes)
        before_checks()
        # Models that were trained in L∞ are full of plateaus in L2, so there it is more than a last check.
        if self.trial.threat.norm == "l2":
            self._come_from_outside(routes, everyone)
        self._force_decisions(routes)
        self._press_close_calls(routes)
        if self.trial.threat.norm == "linf":
            self._come_from_outside(routes, self._checked())

    def _find_suspects(self) -> None:
        """Test the gradient of every survivor, so that the costly checks take each image that gives cause for them."""
        trial, rows = self.trial, self.still_robust.nonzero()[:, 0]
        if not len(rows) or not trial.threat.radius or trial.oracle.traits.gradient != "own":
            return
        self.misleading[rows] = misleading_gradients(trial.oracle, self.ledger.examples[rows], trial.labels[rows])
        taken = (self.first_margin - self.ledger.margin)[rows]
        trial.suspects[rows] = self.misleading[rows] | (taken < _SLOW_PROGRESS * taken.median())

    def _press_close_calls(self, routes: Routes) -> None:
        effort, close = self.effort, self.effort.close
        for _ in range(effort.rounds):
            before = int(self.still_robust.sum())
            for via in routes:
                self._strike(self._aimed(effort.long, 3 * effort.top_targets), self._close_calls(close), via, routes)
                again = PGD(effort.long, loss="margin") if self.sparse else APGD(effort.long)
                self._strike(again, self._close_calls(close), via, routes)
            late = before - int(self.still_robust.sum())
            if not late:
                return
            # Many late breaks show a rough loss, on which a wide margin is no sign of safety.
            close *= 4 if late > LATE_SHARE * before else 1

    def _gap(self) -> Tensor:
        """Return the margin that is left, as a share of the margin that the attacks took away."""
        return (self.ledger.margin / (self.first_margin - self.ledger.margin).clamp_min(1e-12)).nan_to_num(math.inf)

    def _close_calls(self, close: float) -> Tensor:
        return self._gap() < close

    def _come_from_outside(self, routes: Routes, marks: Tensor) -> None:
        """Cross the boundary anywhere, then walk back into the budget. This passes plateaus on which PGD stays put."""
        effort, tried = self.effort, int((marks & self.still_robust).sum())
        broken = sum(self._strike(FMN(2 * effort.short), marks, via, routes) for via in routes)
        broken += sum(self._strike(FAB(2 * effort.short, 1), self._checked(), via, routes) for via in routes)
        if not broken:
            return
        many = broken > LATE_SHARE * tried
        marks = self.still_robust if many else self._close_calls(2 * effort.close)
        for via in routes:
            for targets in (None, *Goal(self.trial.labels).top_targets(self.logits, effort.top_targets).T):
                self._strike(FMN(effort.long), marks, via, routes, targets=targets)
            self._strike(FAB(effort.long, effort.top_targets * (3 if many else 1)), marks, via, routes)

    def _force_decisions(self, routes: Routes) -> None:
        """Where the logits are fooled but a vote or a rejection still holds, drive every network to one wrong class."""
        for targets in Goal(self.trial.labels).top_targets(self.logits, self.effort.top_targets).T:
            for via in routes:
                method = PGD(2 * self.effort.short, give_up=False)
                self._strike(method, self.ledger.margin < 0, via, routes, targets=targets)

    def _unbounded_fails(self) -> bool:
        """With no budget at all, an attack that follows a sound gradient must win."""
        trial, route = self.trial, next(iter(self.routes.values()))
        method = PGD(30, step_size=0.1, random_start=False, give_up=False)
        _, fooled = trial.attempt(method, self.still_robust, route, threat=Linf(1.0), start=self.ledger.examples)
        failed = int((fooled == 0).sum())
        trial.doubts.update(unbounded=failed)
        return failed > 0

    def _checked(self) -> Tensor:
        """Mark the suspects, the closest calls and a sample of the rest."""
        still_robust, count = self.still_robust, self.trial.check_size
        closest = self._gap().masked_fill(~still_robust, math.inf).argsort()[:count]
        return self.trial.checked(still_robust).index_fill(0, closest, True) & still_robust

    def _unmasked(self, marks: Tensor) -> Routes:
        trial = self.trial
        # Half of what a perturbation at the budget moves one value by.
        spread = {"linf": trial.threat.radius, "l2": trial.threat.radius / trial.images[0].numel() ** 0.5, "l0": 0.1}
        return unmasking_routes(trial.oracle, trial.images[marks], trial.labels[marks], spread[trial.threat.norm] / 2)

    def _other_views_win(self) -> bool:
        """On a rough loss the gradient is alive but points astray, and a smoothed one takes more of the margin."""
        marks = self.trial.checked(self.still_robust)
        routes, taken = self._unmasked(marks), self.first_margin - self.ledger.margin
        for via in routes:
            self._strike(self._opening(), marks, via, routes, stop_early=False)
        better = marks & (self.first_margin - self.ledger.margin > _CLEARLY_MORE * taken)
        better_where_misled = self.misleading & (better | (marks & ~self.still_robust))
        if rough := 3 * int(better.sum()) > int(marks.sum()) or bool(better_where_misled.any()):
            self.trial.doubts.update(rough_gradients=int((better | better_where_misled).sum()))
        return rough

    def _query(self, marks: Tensor, queries: int, *, warm: bool = False) -> int:
        if not self.trial.oracle.shows_scores:
            return 0
        method, start = score_attack(self.trial.threat, queries), self.ledger.examples if warm else None
        return self.trial.run_stage(_NAME, method, marks, self.trial.oracle, start=start)

    def _queries_win(self) -> bool:
        """Try random search, which no masking deceives, on some of the images that are left."""
        if self.sparse:
            return False
        # A model with several views has jumps, such as a filter's, that no gradient shows and a long search finds.
        queries = self.effort.queries if len(self.routes) > 1 else self.effort.queries // 8 + 75
        broken = self._query(self._checked(), queries)
        self.trial.doubts.update(queries_win=broken)
        return broken > 0

    def overtaken(self) -> bool:
        """Tell whether an attacker who knows less has broken an image that this one could not."""
        resisted = (self.trial.right > 0.5) & (self.ledger.fooled <= 0.5)
        return any((resisted & (ledger.fooled > 0.5)).any() for ledger in self.trial.ledgers.values())

    def escalate(self) -> None:
        """Attack all that is left through views that undo masking, then by random search. It runs at most once."""
        trial, before = self.trial, int(self.still_robust.sum())
        if "escalated" in trial.doubts or not before:
            return
        routes = self._unmasked(self.still_robust)
        self._cascade(routes)
        if before - int(self.still_robust.sum()) > LATE_SHARE * before:
            self.routes = routes | self.routes
        self._query(self.still_robust, self.effort.queries * 5 // 2)
        self._query(self.still_robust & self._close_calls(self.effort.close), self.effort.queries, warm=True)
        trial.doubts.update(escalated=before - int(self.still_robust.sum()))

    def curve(self) -> list[tuple[float, float]]:
        """Return budgets and the accuracy at each, on the first images. Only the threat's own has the full cascade."""
        trial = self.trial
        first = torch.arange(len(trial.images), device=trial.images.device) < CURVE_IMAGES
        count, right = int(first.sum()), first & (trial.right > 0.5)
        held = right & torch.stack([ledger.fooled <= 0.5 for ledger in trial.ledgers.values()]).all(0)
        points = {0.0: int(right.sum()), trial.threat.radius: int(held.sum())}
        for shares, marks, lower in ((_LOWER, right & ~held, True), (_HIGHER, held, False)):
            for threat in (scaled(trial.threat, share) for share in shares):
                if threat.radius not in points:
                    broken = self._broken_at(threat, marks)
                    marks = broken if lower else marks & ~broken
                    points[threat.radius] = int((right & ~marks if lower else marks).sum())
        return [(budget, points[budget] / count) for budget in sorted(points)]

    def _broken_at(self, threat: Threat, marks: Tensor) -> Tensor:
        broken = torch.zeros_like(marks)
        if marks.any():
            route, method = past_the_flats(next(iter(self.routes.values())), threat, self._opening())
            broken[marks] = self.trial.attempt(method, marks, route, threat=threat)[1] > 0.5
        return broken
