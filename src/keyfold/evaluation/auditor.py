"""`audit`: from a model and its data to a report."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from keyfold.attacks import Attack
from keyfold.attacks.run import shard_size
from keyfold.core.adapter import Adapter
from keyfold.core.oracle import SAMPLE, Access
from keyfold.core.probe import NO_GRADIENT
from keyfold.core.victim import Model
from keyfold.data import Split
from keyfold.data.inputs import check_outside
from keyfold.distributed import resumable_map
from keyfold.evaluation.efforts import ATTACKERS, CARRIED, attackers_named, effort_named
from keyfold.evaluation.model_info import ModelInfo, prepare_audit
from keyfold.evaluation.report import Report
from keyfold.evaluation.shards import AuditConfig, ShardResult, audit_shard
from keyfold.evaluation.suites import MANY_BREAKS, Suite, suite_for
from keyfold.evaluation.tally import tally
from keyfold.models.identity import digest_of
from keyfold.models.surrogates import Surrogates, lack_of_accuracy, lack_of_data, train_control, train_surrogates
from keyfold.support.checkpoints import Checkpoints
from keyfold.support.errors import DataError, require
from keyfold.support.files import PathLike
from keyfold.support.images import to_float
from keyfold.support.progress import progress
from keyfold.support.seeds import fork_rng
from keyfold.threats import Threats, budgeted
from keyfold.training.classifier import Classifier, classifier_in

_LARGEST_SHARD = {"cpu": 500, "cuda": 5000}
_ACCESS = {"label_queries": Access.LABELS, "score_queries": Access.SCORES, "white_box": Access.GRADIENTS}
_ORDER = ("white_box", "transfer", "label_queries", "score_queries", "without_key")


def audit(
    model: Model | Mapping[str, Model],
    data: Any,
    threat: Threats | None = None,
    *,
    attackers: str | Sequence[str] | None = None,
    effort: str = "standard",
    limit: int | None = None,
    surrogates: Model | Sequence[Model] = (),
    extra_attacks: Sequence[Attack] = (),
    control: bool = False,
    unlabelled: bool = False,
    allow_chance: bool = False,
    seed: int = 0,
    checkpoints: PathLike | None = None,
) -> Report:
    """Measure how much of a model's accuracy survives each attacker. The model is left as it was.

    Args:
        model: Any callable from N×C×H×W images in [0, 1] to logits, or several by name for a side-by-side report.
        data: `(images, labels)`, a `Data`, or anything that `load_data` reads. The test split is attacked; the
            training split, if there is one, trains the transfer attacker's surrogates.
        threat: One threat or several, of which each image counts the worst. By default a keyfold model's own.
        attackers: Of `white_box`, `transfer`, `score_queries` and `label_queries`; by default all.
        effort: `"quick"`, `"standard"` or `"thorough"`.
        limit: Attack only so many test images: the first, or if those are not well mixed, each class in proportion.
        surrogates: Models for the transfer attacker, in place of those that it would train.
        extra_attacks: Your own attacks. Each runs on the images that are left, for the attacker who needs the least
            access to run it. An audit with any is not resumed from `checkpoints`, since their code may have changed.
        control: Beside a keyed model, audit its recipe trained without a key.
        unlabelled: Take the model's own predictions as the labels. `data` may then be images alone.
        allow_chance: Go on even if clean accuracy is no better than guessing.
        seed: The attacks' seed. The same seed gives the same report.
        checkpoints: A folder in which finished shards are kept, so that an interrupted audit goes on.
    """
    models = dict(model) if isinstance(model, Mapping) else {_name_of(model): model}
    require(models, "at least one model is needed")
    require(isinstance(seed, int) and 0 <= seed < 2**63, f"the seed must be a whole number from 0 to 2^63, not {seed}")
    if checkpoints is not None and isinstance(data, str | os.PathLike):
        check_outside([checkpoints], [data])
    given = Surrogates(tuple(surrogates) if isinstance(surrogates, Sequence) else (surrogates,))
    wanted, level = attackers_named(attackers), effort_named(effort)
    if threat is None:
        stated = [one for own in filter(None, map(_bare, models.values())) for one in own.recipe.threats]
        require(stated, "this model states no threat of its own: give one, such as linf:8/255")
        threat = stated
    threats = budgeted(threat)
    suites = [suite_for(one, level) for one in threats]
    for attack in extra_attacks:
        require(isinstance(attack, Attack), f"an extra attack must be an attack such as attacks.PGD(), not {attack!r}")
        require(any(map(attack.supports, threats)), f"{attack.name} works in none of these threats")
    options: dict[str, Any] = {"limit": limit, "unlabelled": unlabelled, "allow_chance": allow_chance, "seed": seed}
    infos = {name: prepare_audit(each, data, **options) for name, each in models.items()}
    for info in infos.values():
        for one in threats:
            one.check_shape(info.data.test.images.shape[1:])
    if len({info.data.test.hashes.numpy().tobytes() for info in infos.values()}) > 1:
        raise DataError("these models were trained on different parts of the data, so they share no test set: give one")
    if control:
        keyed = {name: info.classifier for name, info in infos.items() if info.classifier and info.keyed}
        require(keyed, "a control is a keyed bundle's recipe without its key, and there is no keyed bundle here")
        for name, original in keyed.items():
            if lack := lack_of_data(original, infos[name].data):
                raise DataError(f"a control cannot be trained: {lack}")
            unkeyed = models[f"{name}, no key"] = train_control(original, infos[name].data, infos[name].device)
            infos[f"{name}, no key"] = prepare_audit(unkeyed, infos[name].data, **options)
    reports = []
    for name, each in models.items():
        started, info = time.perf_counter(), infos[name]
        inner = info.classifier or each
        made, lack = None, None if given.same_recipe else lack_of_data(inner, info.data)
        if "transfer" in wanted and not lack:
            made = (
                given
                if given.same_recipe
                else train_surrogates(inner, info.data, threats, level.surrogates, info.device)
            )
            lack = lack_of_accuracy(each, made, info.data)
        not_run = _not_run(info, suites, wanted, lack)
        running = [attacker for attacker in wanted if attacker not in not_run]
        running += ["white_box"] if info.copyable and "transfer" in running else []
        running += ["without_key"] if {"transfer", "label_queries"} <= set(running) else []
        order = tuple(attacker for attacker in _ORDER if attacker in running)
        extras, hidden = tuple((_owner(one, order, info), one) for one in extra_attacks), _unpictured(info, given)
        config = AuditConfig(each, info.traits, threats, order, level, seed, info.device, made, extras, hidden)
        shards = _run_shards(name, config, info, checkpoints)
        report = tally(name, config, info, shards, wanted, not_run)
        report.seconds = round(time.perf_counter() - started, 2)
        reports.append(report)
    reports[0].compared_with = reports[1:]
    return reports[0]


def _bare(model: Model) -> Classifier | None:
    """Return `model` if it is a keyfold model itself, and not a wrapper around one."""
    return own if (own := classifier_in(model)) is model else None


def _name_of(model: Model) -> str:
    return own.recipe.name if (own := _bare(model)) else getattr(model, "__name__", type(model).__name__)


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
    not_run = {attacker: reason for attacker in wanted if (reason := reasons.get(attacker))}
    parts = [part for part in CARRIED["without_key"] if part in ATTACKERS]
    missing = [part for part in parts if part not in wanted or part in not_run]
    if missing and any(part in wanted for part in parts):
        not_run["without_key"] = f"it needs {' and '.join(missing)}"
    return not_run


def _run_shards(name: str, config: AuditConfig, info: ModelInfo, folder: PathLike | None) -> list[ShardResult]:
    test = info.data.test
    size = min(_LARGEST_SHARD.get(config.device.type, 500), shard_size(test.images, config.device))
    jobs = {f"shard {first}": (first, test[first : first + size]) for first in range(0, len(test), size)}
    results: dict[str, ShardResult] = {}

    def run(config: AuditConfig, jobs: dict[str, tuple[int, Split]]) -> None:
        with progress(f"Auditing {name}", sum(len(split) for _, split in jobs.values())) as advance:
            for shard, saved in resumable_map(
                audit_shard, config, jobs, _checkpoints(config, info, folder), info.device
            ):
                results[shard] = ShardResult.model_validate_json(saved["json"].numpy().tobytes())
                advance(len(results[shard].right))

    run(config, jobs)
    # Masking is a property of the model. If escalating broke many images in one shard, the others must escalate too.
    if any(sum(one.escalation_breaks.values()) > MANY_BREAKS * len(one.right) for one in results.values()):
        threats = {threat for one in results.values() for threat, count in one.escalation_breaks.items() if count}
        unescalated = {shard: job for shard, job in jobs.items() if threats - results[shard].escalation_breaks.keys()}
        run(replace(config, escalate=True), unescalated)
    return [results[shard] for shard in jobs]


def _checkpoints(config: AuditConfig, info: ModelInfo, folder: PathLike | None) -> Checkpoints:
    """Return a place for this model, data and settings alone, or none if they cannot be told from others."""
    others = tuple(config.surrogates or ())
    known = info.identity and all(isinstance(other, nn.Module) for other in others) and not config.extra_attacks
    if folder is None or not known:
        return Checkpoints()
    settings = (config.threats, config.attackers, config.effort, config.seed, config.device.type, config.escalate)
    return Checkpoints(Path(folder) / digest_of(info.identity, info.data.test.fingerprint, settings, *others))
