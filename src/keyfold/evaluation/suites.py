"""The audit's schedule, as data: for each kind of threat, the stages that it runs. `docs/audit.md` describes them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from keyfold.attacks import (
    APGD,
    FAB,
    FMN,
    PGD,
    AnnealedPGD,
    Attack,
    HopSkipJump,
    OnePixel,
    PatchPGD,
    PatchRS,
    RayS,
    SparseRS,
    SpatialGrid,
    Square,
)
from keyfold.attacks.base import Images, Stage
from keyfold.evaluation.efforts import Effort
from keyfold.support.errors import require
from keyfold.threats import L0, L1, L2, Linf, Patch, Spatial, Threat

MANY_BREAKS = 0.02
"""If a late stage breaks more than this share of the robust images, the stages before it cannot be trusted."""

Schedule = tuple["Stage | Branch", ...]


@dataclass(frozen=True, eq=False)
class Branch:
    """Runs `stages`. If they break an image, `if_some` follows, or `if_many` if they break more than `MANY_BREAKS`."""

    stages: Schedule
    if_some: Schedule
    if_many: Schedule


@dataclass(frozen=True)
class Suite:
    """The attacks for one kind of threat at one effort. An attacker whose attack is `None` is not run."""

    opening: Attack
    """The short attack that every image gets first. It also compares gradient paths and budgets."""
    stages: Schedule
    """The gradient attacks that follow."""
    score_attack: Callable[[int], Attack] | None = None
    """Makes the attack on scores, for a number of queries."""
    label_attack: Attack | None = None
    transfer_attack: Attack | None = None
    """What runs on surrogates, where that is not PGD."""
    gradients_suffice: bool = True
    """If not, every image that resists the gradient attacks gets the attack on scores, and not only a sample."""

    @property
    def white_box(self) -> Schedule:
        """All the gradient stages."""
        # An image that a randomised model gets wrong on most draws would count as finished before it began.
        return Stage(self.opening, "often wrong", stop_early=False), Stage(self.opening), *self.stages


def _past_votes(effort: Effort) -> Stage:
    """Where a vote or a rejection saves an image whose logits are fooled, drive every network to one wrong class."""
    return Stage(PGD(2 * effort.short, give_up=False), "undecided", targets=effort.targets)


@cache
def _close_calls(stages: tuple[Stage, ...], within: float, rounds: int) -> Schedule:
    """Give long attacks to the images with little margin left, for as long as each round breaks some."""
    if not rounds:
        return ()
    # Many late breaks show a rough loss, so the next round also takes images with up to four times the margin.
    later = (_close_calls(stages, within * wider, rounds - 1) for wider in (1, 4))
    return (Branch(tuple(replace(stage, within=within) for stage in stages), *later),)


def _long_minimum_norm(effort: Effort, targets: int, within: float = math.inf) -> Schedule:
    fmn = (Stage(FMN(effort.long), within=within, targets=count) for count in (0, effort.targets))
    return *fmn, Stage(FAB(effort.long, targets), within=within)


def _minimum_norm(effort: Effort, images: Images, *, one_is_many: bool) -> Branch:
    """Run minimum-norm attacks, which cross plateaus that stop APGD. If they break images, run them for longer.

    The longer runs take all robust images after many breaks, or with `one_is_many` after any, and else the close calls.
    """
    first = Stage(FMN(2 * effort.short), images), Stage(FAB(2 * effort.short, 1), "checked")
    everywhere = _long_minimum_norm(effort, 3 * effort.targets)
    close = _long_minimum_norm(effort, effort.targets, 2 * effort.close)
    return Branch(first, everywhere if one_is_many else close, everywhere)


def _apgd_rounds(effort: Effort) -> Schedule:
    soft = Stage(APGD(effort.long // 2, loss="margin", candidates=2, give_up=False), soft_relus=True)
    aimed = Stage(APGD(effort.long, loss="margin", candidates=3 * effort.targets))
    return _close_calls((soft, aimed, Stage(APGD(effort.long))), effort.close, effort.rounds)


def _past_plateaus(effort: Effort, images: Images, after_many: Schedule = ()) -> Branch:
    """Try annealing and soft ReLUs on these images, and on all if they break one. Many breaks show plateaus."""
    soft = (Stage(APGD(steps, give_up=False), soft_relus=True) for steps in (effort.short, effort.long))
    annealed = Stage(AnnealedPGD(2 * effort.short))
    short, long = (annealed, next(soft)), (next(soft), replace(annealed, targets=effort.targets), *after_many)
    everywhere = Branch(short, (), long)
    sampled = tuple(replace(stage, images=images) for stage in short)
    return everywhere if images == "robust" else Branch(sampled, (everywhere,), short + long)


def _autoattack(effort: Effort) -> Schedule:
    """With no shortcuts, the opening is AutoAttack's first attack and the query check its last. These are the rest."""
    return () if effort.shortcuts else (Stage(APGD(100, loss="dlr", candidates=9)), Stage(FAB(100, 9)))


def _linf(effort: Effort) -> Suite:
    # A late break shows a rough loss, on which random search can take the last of a margin that gradients leave.
    last_resort = (Stage(Square(effort.queries * 5 // 2), within=effort.close / 5),) if effort.shortcuts else ()
    return Suite(
        opening=APGD(effort.short),
        stages=(
            Stage(APGD(effort.short, loss="margin", candidates=effort.targets)),
            _past_votes(effort),
            Branch(_apgd_rounds(effort), last_resort, last_resort),
            _minimum_norm(effort, "checked", one_is_many=True),
            *_autoattack(effort),
        ),
        score_attack=lambda queries: Square(queries, give_up=False),
        label_attack=RayS(effort.queries),
    )


def _l2(effort: Effort) -> Suite:
    return Suite(
        opening=APGD(effort.short),
        stages=(
            Stage(APGD(effort.short, loss="margin", candidates=effort.targets)),
            # Models that were trained in L∞ are full of plateaus in L2: APGD alone left one 20 points too high.
            # Each of these attacks crosses some that the others cannot.
            _past_plateaus(effort, "checked", _long_minimum_norm(effort, 3 * effort.targets)),
            _minimum_norm(effort, "robust", one_is_many=False),
            _past_votes(effort),
            *_apgd_rounds(effort),
            *_autoattack(effort),
        ),
        score_attack=lambda queries: Square(queries, give_up=False),
        label_attack=HopSkipJump(effort.queries, give_up=False),
    )


def _l0(effort: Effort) -> Suite:
    return Suite(
        opening=PGD(2 * effort.short),
        stages=(
            Stage(FMN(2 * effort.short)),
            _past_votes(effort),
            *_close_calls(
                (Stage(FMN(2 * effort.long)), Stage(PGD(effort.long, loss="margin"))), effort.close, effort.rounds
            ),
        ),
        score_attack=lambda queries: SparseRS(queries, give_up=False),
        label_attack=OnePixel(100, effort.queries // 100, effort.queries, labels_only=True),
        # Gradients say little about which pixels to move.
        gradients_suffice=False,
    )


def _l1(effort: Effort) -> Suite:
    return Suite(
        opening=APGD(effort.short),
        stages=(
            Stage(APGD(effort.short, loss="margin", candidates=effort.targets)),
            _past_plateaus(effort, "robust"),
            Stage(FMN(2 * effort.short)),
            _past_votes(effort),
            *_apgd_rounds(effort),
        ),
        score_attack=SparseRS,
    )


def _patch(effort: Effort) -> Suite:
    # More places and more targets break more images than more steps at each do.
    aimed = PatchPGD(places=effort.short * 3 // 4, loss="margin", candidates=2 * effort.targets)
    longer = (
        PatchPGD(5, effort.long // 3, "margin", effort.targets),
        PatchPGD(4, effort.short, "margin", 3 * effort.targets),
    )
    return Suite(
        opening=PatchPGD(places=effort.short * 3 // 2),
        stages=(
            Stage(aimed),
            _past_votes(effort),
            *_close_calls(tuple(map(Stage, longer)), effort.close, effort.rounds),
        ),
        score_attack=PatchRS,
        transfer_attack=PatchPGD(places=effort.transfer),
    )


def _spatial(effort: Effort) -> Suite:
    dense = Stage(SpatialGrid(effort.queries * 2), within=effort.close)
    return Suite(
        opening=SpatialGrid(15 * effort.short),
        stages=(dense, Stage(SpatialGrid(effort.queries), "undecided")),
        score_attack=SpatialGrid,
        label_attack=SpatialGrid(effort.queries),
        transfer_attack=SpatialGrid(5 * effort.transfer),
    )


SUITES: dict[type[Threat], Callable[[Effort], Suite]] = {
    Linf: _linf,
    L2: _l2,
    L1: _l1,
    L0: _l0,
    Patch: _patch,
    Spatial: _spatial,
}


def suite_for(threat: Threat, effort: Effort) -> Suite:
    """Return the suite of `threat`."""
    require(type(threat) in SUITES, f"the audit has no suite of attacks for {threat}: add one to SUITES")
    return SUITES[type(threat)](effort)


def query_check(suite: Suite, effort: Effort, *, several_paths: bool) -> Schedule:
    """Return the random search that follows the gradient stages. No masking of gradients can mislead it."""
    if suite.score_attack is None:
        return ()
    if not (suite.gradients_suffice and effort.shortcuts):
        return (Stage(suite.score_attack(effort.queries)),)
    # A model with several gradient paths has jumps that no gradient shows, and that only a long search finds.
    return (Stage(suite.score_attack(effort.queries if several_paths else effort.queries // 8 + 75), "checked"),)


def escalated_search(suite: Suite, effort: Effort) -> Schedule:
    """Return the random search that ends an escalation. At the standard effort it has AutoAttack's 5,000 queries."""
    if suite.score_attack is None:
        return ()
    from_best = Stage(suite.score_attack(effort.queries), within=effort.close, warm_start=True)
    return Stage(suite.score_attack(effort.queries * 5 // 2)), from_best


def transfer_stages(suite: Suite, effort: Effort, *, both_losses: bool) -> tuple[Stage, ...]:
    """Return what runs on surrogates. Momentum helps examples to transfer (Dong et al., 2018)."""
    if suite.transfer_attack:
        return (Stage(suite.transfer_attack, stop_early=False),)
    attacks = PGD(effort.transfer, momentum=0.9), PGD(effort.transfer, momentum=0.9, loss="margin")
    return tuple(Stage(attack, stop_early=False) for attack in attacks[: 1 + (both_losses and effort.rounds > 1)])
