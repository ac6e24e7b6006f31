"""`audit`: from a model and its data to a report."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from keyfold.attacks.run import shard_size
from keyfold.core.adapter import Adapter
from keyfold.core.oracle import SAMPLE
from keyfold.core.probe import NO_GRADIENT
from keyfold.core.victim import Model
from keyfold.data import Split
from keyfold.data.inputs import check_outside
from keyfold.distributed import parallel_map
from keyfold.evaluation.efforts import ATTACKERS, CARRIED, attackers_named, effort_named
from keyfold.evaluation.model_info import ModelInfo, holds_key, prepare_audit
from keyfold.evaluation.report import Report
from keyfold.evaluation.shards import AuditConfig, ShardResult, audit_shard
from keyfold.evaluation.surrogates import Surrogates, lack_of_data, lack_of_skill, train_control, train_surrogates
from keyfold.evaluation.tally import tally
from keyfold.evaluation.white_box import LATE_SHARE
from keyfold.models.identity import digest_of
from keyfold.support.checkpoints import Checkpoints
from keyfold.support.errors import DataError, require
from keyfold.support.files import PathLike
from keyfold.support.images import to_float
from keyfold.support.progress import note, progress
from keyfold.support.seeds import fork_rng
from keyfold.training import Classifier
from keyfold.training.recipe import Threats, budgeted

_LARGEST_SHARD = {"cpu": 500, "cuda": 5000}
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
        stated = [one for each in models.values() if isinstance(each, Classifier) for one in each.recipe.threats]
        require(stated, "this model states no threat of its own: give one, such as linf:8/255")
        threat = stated
    threats = budgeted(threat)
    options: dict[str, Any] = {"limit": limit, "unlabelled": unlabelled, "allow_chance": allow_chance, "seed": seed}
    infos = {name: prepare_audit(each, data, **options) for name, each in models.items()}
    for info in infos.values():
        for one in threats:
            one.check_shape(info.data.test.images.shape[1:])
    if len({info.data.test.hashes.numpy().tobytes() for info in infos.values()}) > 1:
        raise DataError("these models were trained on different parts of the data, so they share no test set: give one")
    if control:
        keyed = {name: each for name, each in models.items() if isinstance(each, Classifier) and each.layout.keyed}
        require(keyed, "a control is a keyed bundle's recipe without its key, and there is no keyed bundle here")
        for name, original in keyed.items():
            if lack := lack_of_data(original, infos[name].data):
                raise DataError(f"a control cannot be trained: {lack}")
            twin = models[f"{name}, no key"] = train_control(original, infos[name].data, infos[name].device)
            infos[f"{name}, no key"] = prepare_audit(twin, infos[name].data, **options)
    reports = []
    for name, each in models.items():
        started, info = time.perf_counter(), infos[name]
        own = info.classifier or each
        made, lack = None, None if given.alike else lack_of_data(own, info.data)
        if "transfer" in wanted and not lack:
            made = given if given.alike else train_surrogates(own, info.data, threats, level, info.device)
            lack = lack_of_skill(each, made, info.data)
        not_run = _not_run(info, wanted, lack)
        running = [attacker for attacker in wanted if attacker not in not_run]
        copyable = isinstance(own, Classifier) and own.seeded and not info.keyed
        running += ["white_box"] if copyable and "transfer" in running else []
        running += ["without_key"] if {"transfer", "label_queries"} <= set(running) else []
        layout = own.layout if isinstance(own, Classifier) else None
        order = tuple(attacker for attacker in _ORDER if attacker in running)
        hidden = _unpictured(info, given)
        config = AuditConfig(each, info.traits, threats, order, level, seed, info.device, made, layout, hidden)
        shards = _run_shards(name, config, info, checkpoints)
        report = tally(name, config, info, shards, wanted, not_run, copyable=copyable, unlabelled=unlabelled)
        report.seconds = round(time.perf_counter() - started, 2)
        reports.append(report)
    reports[0].compared_with = reports[1:]
    return reports[0]


def _name_of(model: Model) -> str:
    return model.recipe.name if isinstance(model, Classifier) else getattr(model, "__name__", type(model).__name__)


def _unpictured(info: ModelInfo, given: Surrogates) -> tuple[str, ...]:
    """Return the attackers whose examples would show something of a user's key."""
    sample = to_float(info.data.test.images[:SAMPLE].to(info.device))
    with fork_rng(0, info.device):
        borrowed = any(holds_key(Adapter(surrogate, sample)) for surrogate in given)
    return ("white_box",) * info.keyed + ("transfer", "without_key") * borrowed


def _not_run(info: ModelInfo, wanted: Sequence[str], no_transfer: str | None) -> dict[str, str]:
    """Return the wanted figures that cannot be measured, each with the reason."""
    reasons = {
        "white_box": NO_GRADIENT if info.traits.gradient == "none" else None,
        "transfer": no_transfer,
        "score_queries": "the model shows no scores" if info.traits.outputs == "decisions" else None,
    }
    not_run = {attacker: reason for attacker in wanted if (reason := reasons.get(attacker))}
    parts = [part for part in CARRIED["without_key"] if part in ATTACKERS]
    missing = [part for part in parts if part not in wanted or part in not_run]
    if missing and any(part in wanted for part in parts):
        not_run["without_key"] = f"it needs {' and '.join(missing)}"
    return not_run


def _run_shards(name: str, config: AuditConfig, info: ModelInfo, folder: PathLike | None) -> list[ShardResult]:
    test = info.data.test
    size = min(_LARGEST_SHARD.get(config.device.type, 500), shard_size(test.images, config.device))
    shards = {first: test[first : first + size] for first in range(0, len(test), size)}
    results = _run_missing(name, config, shards, _checkpoints(config, info, folder))
    # Masking is the model's, so where it has cost one shard much, those that saw no sign of it must escalate too.
    if any(result.doubts.get("escalated", 0) > LATE_SHARE * len(result.right) for result in results.values()):
        config = replace(config, masked=True)
        calm = {first: shards[first] for first, result in results.items() if "escalated" not in result.doubts}
        results |= _run_missing(name, config, calm, _checkpoints(config, info, folder)) if calm else {}
    return [results[first] for first in shards]


def _run_missing(name: str, config: AuditConfig, shards: dict[int, Split], kept: Checkpoints) -> dict[int, ShardResult]:
    results: dict[int, ShardResult] = {}
    for first in shards:
        if saved := kept.read(f"shard {first}"):
            results[first] = ShardResult.model_validate_json(saved["json"].numpy().tobytes())
    if results:
        note(f"Going on with the audit of {name}: {len(results)} shards are done already.")
    jobs = [shard for shard in shards.items() if shard[0] not in results]
    with progress(f"Auditing {name}", sum(map(len, shards.values()))) as advance:
        advance(sum(len(result.right) for result in results.values()))
        for number, result in parallel_map(audit_shard, config, jobs, config.device):
            first = jobs[number][0]
            content = bytearray(result.model_dump_json().encode())
            kept.write(f"shard {first}", {"json": torch.frombuffer(content, dtype=torch.uint8)})
            results[first] = result
            advance(len(result.right))
    return results


def _checkpoints(config: AuditConfig, info: ModelInfo, folder: PathLike | None) -> Checkpoints:
    """Return a place for this model, data and settings alone, or none if they cannot be told from others."""
    others = tuple(config.surrogates or ())
    if folder is None or info.identity is None or not all(isinstance(other, nn.Module) for other in others):
        return Checkpoints()
    settings = (config.threats, config.attackers, config.effort, config.seed, config.device.type, config.masked)
    place = Path(folder) / digest_of(info.identity, info.data.test.fingerprint, settings, *others)
    return Checkpoints(place)
