"""`audit`: from a model and its data to a report."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from keyfold.attacks import Attack
from keyfold.core.adapter import Adapter
from keyfold.core.oracle import SAMPLE, Access
from keyfold.core.probe import NO_GRADIENT
from keyfold.core.victim import Model
from keyfold.data import Data
from keyfold.data.inputs import check_outside
from keyfold.evaluation.efforts import CERTIFIED, attackers_named, effort_named
from keyfold.evaluation.model_info import ModelInfo, audit_data, bare_classifier, on_the_same_files, prepare_audit
from keyfold.evaluation.phases import ORDER, ModelAudit
from keyfold.evaluation.report import Report
from keyfold.evaluation.shards import AuditConfig
from keyfold.evaluation.suites import Suite, suite_for
from keyfold.evaluation.tally import tally
from keyfold.evaluation.timetable import Timetable, usual_minutes
from keyfold.models.surrogates import SurrogatePlans, Surrogates, lack_of_data, train_control
from keyfold.support.errors import DataError, require
from keyfold.support.files import PathLike
from keyfold.support.images import to_float
from keyfold.support.progress import note
from keyfold.support.seeds import fork_rng
from keyfold.threats import Threats, budgeted

_ACCESS = {"label_queries": Access.LABELS, "score_queries": Access.SCORES, "white_box": Access.GRADIENTS}


def audit(
    model: Model | Mapping[str, Model],
    data: Any,
    threat: Threats | None = None,
    *,
    attackers: str | Sequence[str] | None = None,
    effort: str = "standard",
    minutes: float | None = None,
    limit: int | None = None,
    surrogates: Model | Sequence[Model] = (),
    extra_attacks: Sequence[Attack] = (),
    certify: bool = False,
    control: bool = False,
    unlabelled: bool = False,
    allow_chance: bool = False,
    seed: int = 0,
    checkpoints: PathLike | None = None,
    on_report: Callable[[Report], object] | None = None,
) -> Report:
    """Measure how much of a model's accuracy survives each attacker. The model is left as it was.

    Args:
        model: Any callable from N×C×H×W images in [0, 1] to logits, or several by name for a side-by-side report.
        data: `(images, labels)`, a `Data`, or anything that `load_data` reads. The test split is attacked; the
            training split, if there is one, trains the transfer attacker's surrogates. Models that take different
            images may each have their own `Data`, by name; the files that all of them hold are attacked.
        threat: One threat or several, of which each image counts the worst. By default a keyfold model's own.
        attackers: Of `white_box`, `transfer`, `score_queries` and `label_queries`; by default all that fit the time.
        effort: `"quick"`, `"standard"` or `"thorough"`.
        minutes: Fit the work into this time: an attacker gets fewer images, or is not run. By default it is 2.5 to 9
            for each model and threat, and unlimited for `attackers` that you name and at the thorough effort.
        limit: Attack only so many test images: the first, or if those are not well mixed, each class in proportion.
        surrogates: Models for the transfer attacker, in place of those that it would train.
        extra_attacks: Your own attacks. Each runs on the images that are left, for the attacker who needs the least
            access to run it. An audit with any is not resumed from `checkpoints`, since their code may have changed.
        certify: Also prove as many images robust as bounds can, in L∞, L2 and L1: `report.certified_accuracy`.
        control: Beside a keyed model, audit its recipe trained without a key.
        unlabelled: Take the model's own predictions as the labels. `data` may then be images alone.
        allow_chance: Go on even if clean accuracy is no better than guessing.
        seed: The attacks' seed. The same seed gives each image the same outcome.
        checkpoints: A folder in which finished shards are kept, so that an interrupted audit goes on.
        on_report: Is called with the report so far, whenever an attacker has finished and another is to come.
    """
    models = dict(model) if isinstance(model, Mapping) else {_name_of(model): model}
    require(models, "at least one model is needed")
    require(isinstance(seed, int) and 0 <= seed < 2**63, f"the seed must be a whole number from 0 to 2^63, not {seed}")
    require(minutes is None or minutes > 0, f"minutes must be above 0, not {minutes}")
    if checkpoints is not None and isinstance(data, str | os.PathLike):
        check_outside([checkpoints], [data])
    given = Surrogates(tuple(surrogates) if isinstance(surrogates, Sequence) else (surrogates,))
    wanted, level = attackers_named(attackers), effort_named(effort)
    if threat is None:
        stated = [one for own in filter(None, map(bare_classifier, models.values())) for one in own.recipe.threats]
        require(stated, "this model states no threat of its own: give one, such as linf:8/255")
        threat = stated
    threats = budgeted(threat)
    suites = [suite_for(one, level) for one in threats]
    for attack in extra_attacks:
        require(isinstance(attack, Attack), f"an extra attack must be an attack such as attacks.PGD(), not {attack!r}")
        require(any(map(attack.supports, threats)), f"{attack.name} works in none of these threats")
    options: dict[str, Any] = {"limit": limit, "unlabelled": unlabelled, "allow_chance": allow_chance, "seed": seed}
    infos = _prepare(models, data, options)
    for info in infos.values():
        for one in threats:
            one.check_shape(info.data.test.images.shape[1:])
    if control:
        _add_controls(models, infos, options)
    reports: list[Report] = []
    ends = time.monotonic() + 60 * (minutes or math.inf)
    for number, (name, each) in enumerate(models.items()):
        started, info = time.monotonic(), infos[name]
        inner = info.classifier or each
        not_run = _not_run(info, suites, wanted, None if given else lack_of_data(inner, info.data))
        running = [attacker for attacker in wanted if attacker not in not_run]
        running += ["white_box"] if info.copyable and "transfer" in running else []
        extras, hidden = tuple((_owner(one, running, info), one) for one in extra_attacks), _unpictured(info, given)
        count = len(info.data.test)
        config = AuditConfig(
            each, info.traits, threats, tuple(running), level, seed, info.device, None, extras, hidden, count
        )
        seconds = (ends - started) / (len(models) - number) if minutes else None
        timetable = _timetable(config, info, seconds, named=attackers is not None)
        planned = given or SurrogatePlans(inner, info.data, threats, level.surrogates, info.device)
        run = ModelAudit(name, config, info, planned, not_run, checkpoints, certify=certify)
        for attacker in run.run(timetable):
            if run.waiting or number + 1 < len(models):
                so_far = tally(run, wanted, time.monotonic() - started)
                if attacker in wanted:
                    note(f"{name}: {attacker} leaves {so_far.cell(attacker)}, of {so_far.cell('clean')} clean.")
                if on_report:
                    on_report(_side_by_side([*reports, so_far], complete=False))
        reports.append(tally(run, wanted, time.monotonic() - started))
    return _side_by_side(reports, complete=True)


def _timetable(config: AuditConfig, info: ModelInfo, seconds: float | None, *, named: bool) -> Timetable:
    """Return the timetable for the user's `seconds`, or else the default one, which spares what they have asked for."""
    running = [attacker for attacker in ORDER if attacker in config.attackers]
    asked = {*running} if named or not config.effort.shortcuts else {owner for owner, _ in config.extra_attacks}
    needed = {*asked, *running[:1], *["transfer"] * info.keyed}
    timetable = partial(Timetable, images=config.images, needed=needed, mixed=info.data.test.mixed)
    if seconds is not None:
        return timetable(seconds, unhurried=())
    usual = 60 * len(config.threats) * usual_minutes(len(info.data.train) + config.images)
    return timetable(math.inf if asked.issuperset(running) else usual, unhurried={*asked, CERTIFIED})


def _side_by_side(reports: list[Report], *, complete: bool) -> Report:
    return reports[0].model_copy(update={"compared_with": reports[1:], "complete": complete})


def _prepare(models: Mapping[str, Model], data: Any, options: dict[str, Any]) -> dict[str, ModelInfo]:
    """Load the data for each model, and make sure that all are tested on the same images."""
    own = (
        isinstance(data, Mapping)
        and data.keys() == models.keys()
        and all(isinstance(one, Data) for one in data.values())
    )
    unlabelled = options["unlabelled"]
    loaded = {
        name: audit_data(each, data[name] if own else data, unlabelled=unlabelled) for name, each in models.items()
    }
    infos = {name: prepare_audit(models[name], one, **options) for name, one in on_the_same_files(loaded).items()}
    tests = [info.data.test for info in infos.values()]
    by_file = all(test.sources is not None for test in tests)
    if len({test.sources if by_file else test.hashes.numpy().tobytes() for test in tests}) > 1:
        raise DataError("these models were trained on different parts of the data, so they share no test set: give one")
    return infos


def _add_controls(models: dict[str, Model], infos: dict[str, ModelInfo], options: dict[str, Any]) -> None:
    keyed = {name: info.classifier for name, info in infos.items() if info.classifier and info.keyed}
    require(keyed, "a control is a keyed bundle's recipe without its key, and there is no keyed bundle here")
    for name, original in keyed.items():
        data, title = infos[name].data, f"{name}, no key"
        if lack := lack_of_data(original, data):
            raise DataError(f"a control cannot be trained: {lack}")
        unkeyed = models[title] = train_control(original, data, infos[name].device)
        infos[title] = prepare_audit(unkeyed, audit_data(unkeyed, data, unlabelled=options["unlabelled"]), **options)


def _name_of(model: Model) -> str:
    return own.recipe.name if (own := bare_classifier(model)) else getattr(model, "__name__", type(model).__name__)


def _owner(attack: Attack, running: Sequence[str], info: ModelInfo) -> str:
    """Return the attacker with the least access that can run `attack`. Its breaks count for stronger ones too."""
    blind = attack.access == Access.SCORES and info.traits.outputs == "decisions"
    require(not blind, f"{attack.name} needs scores, and the model shows none")
    able = [name for name, access in _ACCESS.items() if name in running and access >= attack.access]
    require(able, f"{attack.name} needs {attack.access.name.lower()}, and no attacker who has them is run")
    return able[0]


def _unpictured(info: ModelInfo, given: Surrogates) -> tuple[str, ...]:
    """Return the attackers whose examples would show something of a user's key."""
    sample = to_float(info.data.test.images[:SAMPLE].to(info.device))
    with fork_rng(0, info.device):
        borrowed = any(Adapter(surrogate, sample).keyed for surrogate in given)
    return ("white_box",) * info.keyed + ("transfer", "without_key") * borrowed


def _not_run(
    info: ModelInfo, suites: Sequence[Suite], wanted: Sequence[str], no_transfer: str | None
) -> dict[str, str]:
    """Return the wanted figures that cannot be measured, each with the reason."""
    reasons = {
        "white_box": NO_GRADIENT if info.traits.gradient == "none" else None,
        "transfer": no_transfer,
        "score_queries": "the model shows no scores" if info.traits.outputs == "decisions" else None,
    }
    for attacker, field in (("score_queries", "score_attack"), ("label_queries", "label_attack")):
        if not all(getattr(suite, field) for suite in suites):
            reasons[attacker] = "there is no such attack for these threats"
    return {attacker: reason for attacker in wanted if (reason := reasons.get(attacker))}
