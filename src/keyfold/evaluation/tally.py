"""From the shards' per-image outcomes to a report: its figures, and what to know before trusting them."""

import os
import platform
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from scipy.special import betaincinv

from keyfold import __version__
from keyfold.core.oracle import VERDICT_DRAWS
from keyfold.data import Data
from keyfold.evaluation.corruptions import CORRUPTIONS
from keyfold.evaluation.efforts import FIGURES
from keyfold.evaluation.model_info import ModelInfo
from keyfold.evaluation.outcomes import Outcomes
from keyfold.evaluation.phases import ModelAudit
from keyfold.evaluation.report import ClassRow, Finding, PerImage, Report, Status
from keyfold.evaluation.runner import WHITE_BOX
from keyfold.evaluation.shards import PICTURES, ExamplePicture
from keyfold.evaluation.white_box import CURVE_IMAGES

_COLLAPSE = 0.5  # An everyday change collapses a model if it leaves less than this share of the lead over chance.
ENOUGH_IMAGES = 400  # With so many, the 95% interval of a figure is within 5 points.

_SIGNS = {
    "dead_gradients": "Gradients were zero, NaN or incomplete on {count} of the images, so the model masks them.",
    "unbounded": "With no limit on the change, a gradient attack still failed on {count} of the images tried. "
    "That is a sign of masked gradients, not of robustness.",
    "rough_gradients": "Smoothed or straight-through gradients did clearly better than the model's own on {count} of "
    "the images tried, so its own gradients are misleading.",
    "queries_win": "Query attacks broke {count} of the images that had resisted gradient attacks, "
    "so gradients alone would overrate this model.",
    "transfer_wins": "Transferred examples broke {count} of the images that had resisted the white-box attacks. "
    "They count in the white-box figure, which may still be too high: try the thorough effort.",
    "extra_attacks": "Your own attacks broke {count} of the images that had resisted the audit's.",
}

_CHECKS = {
    "dead_gradients": "Every image that resisted has a finite gradient that is not zero.",
    "rough_gradients": "Smoothed and straight-through gradients did no better than the model's own.",
    "unbounded": "With no limit on the change, a gradient attack broke every image.",
    "queries_win": "Query attacks broke none of the tried images that had resisted gradient attacks.",
    "transfer_wins": "No transferred example broke an image that had resisted the white-box attacks.",
}


def interval(share: float, count: int) -> tuple[float, float]:
    """Return the exact 95% interval (Clopper and Pearson) of a `share` of `count` images."""
    hits = share * count
    low = float(betaincinv(hits, count - hits + 1, 0.025)) if hits > 0 else 0.0
    high = float(betaincinv(hits + 1, count - hits, 0.975)) if hits < count else 1.0
    return low, high


def _signs(outcomes: Outcomes) -> Counter[str]:
    """Return for each check that ran how many images failed it."""
    signs = outcomes.wins.copy()
    for shard in outcomes.all_shards:
        signs.update(shard.findings)
    return signs


def _collapses(outcomes: Outcomes, classes: int) -> str:
    unattacked, chance = outcomes.unattacked, 1 / classes
    clean = float(outcomes.right[: unattacked.corrupted_images].mean())
    falls = [
        f"{accuracy:.0%} with {CORRUPTIONS[name].description}"
        for name, accuracy in unattacked.corruptions.items()
        if accuracy - chance < _COLLAPSE * (clean - chance) > 0
    ]
    return f"With no attacker, accuracy falls from {clean:.0%} to {', '.join(falls)}." if falls else ""


def findings(info: ModelInfo, outcomes: Outcomes, signs: Mapping[str, int]) -> list[Finding]:
    """Return the findings, given how many images showed each sign of masking."""
    escalations = [count for shard in outcomes.all_shards for count in shard.escalation_breaks.values()]
    found = {kind: text.format(count=signs[kind]) for kind, text in _SIGNS.items() if signs.get(kind)}
    if escalations:
        found["escalated"] = (
            "The audit escalated to straight-through and smoothed gradients and to random search, "
            f"which broke {sum(escalations)} more. An attack made for this model could break more still."
        )
    if info.traits.randomised:
        found["randomised"] = (
            f"The model is randomised. Gradients were averaged, and each figure is the mean of {VERDICT_DRAWS} fresh "
            "draws. An attacker can resubmit an image, so the worst of those draws stands beside it."
        )
    if info.traits.outputs != "logits" and info.traits.gradient != "none":
        shown = {"squashed": "scores that can saturate"}.get(info.traits.outputs, info.traits.outputs)
        found["softmax"] = f"The model returns {shown}, not logits. It was attacked through the logits behind them."
    if info.traits.batch_dependent:
        found["batch_dependent"] = (
            "The model's answer for an image depends on the others in its batch, so each image was run alone. "
            "In larger batches it may answer otherwise."
        )
    if collapses := _collapses(outcomes, len(info.data.classes)):
        found["brittle"] = collapses
    short = [
        f"{one} had the first {count:,}"
        for one in outcomes.shards
        if (count := outcomes.count(one)) < len(outcomes.right)
    ]
    if short:
        found["out_of_time"] = (
            f"The time did not allow every image: {', '.join(short)}. Each ran at full strength, and has its own "
            "interval. For all images, pass more --minutes."
        )
    if (count := len(info.data.test)) < ENOUGH_IMAGES:
        found["few_images"] = (
            f"With only {count} images, a figure can be off by {min(100, 98 / count**0.5):.0f} points. "
            f"Audit {ENOUGH_IMAGES} or more before you rely on it."
        )
    found |= info.data.findings
    if info.copyable:
        found["seeded"] = (
            "The model has no key and was trained with a chosen seed, so anyone who guesses the seed can retrain it "
            "exactly. Its white-box breaks therefore count under transfer too."
        )
    if info.unlabelled:
        found["unlabelled"] = (
            "The images have no labels, so the model's own predictions are used instead. "
            "The figures say how often its answer stays the same, not how often it is right."
        )
    return [Finding(kind=kind, text=text) for kind, text in found.items()]


def _file_names(data: Data) -> list[str] | None:
    """Return the names of the test files, without the path to the data's own folder."""
    folder = f"{Path(data.name or '')}{os.sep}"
    return None if data.test.sources is None else [source.removeprefix(folder) for source in data.test.sources]


def _pictures(outcomes: Outcomes, files: list[str] | None) -> list[ExamplePicture]:
    """Return the first few for each threat, preferring the examples of attackers who know less."""
    chosen = {(one.threat, one.image): one for shard in outcomes.all_shards for one in shard.pictures}
    named = [one.model_copy(update={"file": files and files[one.image]}) for _, one in sorted(chosen.items())]
    return [one for threat in outcomes.threats for one in [one for one in named if one.threat == threat][:PICTURES]]


def _status(audit: ModelAudit) -> list[Status] | None:
    if audit.certification is None or audit.certification.proved is None:
        return None
    marks = zip(audit.certification.proved.tolist(), audit.outcomes.broken().tolist(), strict=True)
    return ["proved" if proved else "broken" if broken else "open" for proved, broken in marks]


def _unproved(audit: ModelAudit) -> list[Finding]:
    tried = audit.certification.tried if audit.certification else 0
    text = f"The time allowed all bounds on only the first {tried:,} images. The others got intervals alone."
    return [Finding(kind="proofs_out_of_time", text=text)] if 0 < tried < len(audit.outcomes.right) else []


def tally(audit: ModelAudit, wanted: Sequence[str], seconds: float) -> Report:
    """Return the report on one model, as far as its audit has got."""
    config, info, outcomes = audit.config, audit.info, audit.outcomes
    labels, classes = info.data.test.labels.cpu().numpy(), info.data.classes
    not_run = audit.not_run | {one: "the audit has not got that far" for one in audit.waiting if one in wanted}
    parts = ("transfer", "label_queries")
    if (missing := [part for part in parts if part not in outcomes.shards]) and {*parts} & {*wanted}:
        not_run["without_key"] = f"it needs {' and '.join(missing)}"
    measured = [figure for figure in FIGURES if figure in outcomes.shards and figure in (*wanted, "without_key")]
    held = {figure: outcomes.held(figure, outcomes.threats) for figure in measured}
    columns = {"clean": outcomes.right} | held
    signs, files, status = _signs(outcomes), _file_names(info.data), _status(audit)
    return Report(
        model=audit.name,
        provenance=info.provenance,
        keyed=info.keyed,
        images=len(labels),
        threats=outcomes.threats,
        threat_descriptions={str(threat): threat.describe() for threat in config.threats},
        clean_accuracy=float(outcomes.right.mean()),
        robust_accuracy={
            figure: float(held[figure].mean()) if figure in held else None
            for figure in FIGURES
            if figure in held or figure in not_run
        },
        certified_accuracy=status.count("proved") / len(status) if status else None,
        not_run=not_run,
        attacked={figure: len(values) for figure, values in held.items()},
        intervals={column: interval(float(values.mean()), len(values)) for column, values in columns.items()},
        worst_draw={
            column: float((values == 1).mean()) for column, values in columns.items() if config.traits.randomised
        },
        by_threat={
            threat: {figure: float(outcomes.held(figure, [threat]).mean()) for figure in measured}
            for threat in outcomes.threats
        },
        corruptions=outcomes.unattacked.corruptions,
        corrupted_images=outcomes.unattacked.corrupted_images,
        findings=findings(info, outcomes, signs) + _unproved(audit),
        checks_passed=[text for kind, text in _CHECKS.items() if signs.get(kind) == 0],
        effort=config.effort.name,
        queries=config.effort.queries,
        seed=config.seed,
        seconds=round(seconds, 2),
        versions={
            "keyfold": __version__,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "python": platform.python_version(),
            "device": torch.cuda.get_device_name(config.device) if config.device.type == "cuda" else config.device.type,
        },
        curve_images=min(CURVE_IMAGES, outcomes.count(WHITE_BOX)),
        accuracy_by_budget={str(one): outcomes.accuracy_by_budget(one) for one in config.threats if WHITE_BOX in held},
        success_by_queries={
            attacker: outcomes.success_by_queries(attacker, config.effort.queries)
            for attacker in ("score_queries", "label_queries")
            if attacker in measured
        },
        classes=list(classes),
        per_class=[
            ClassRow(
                label=int(label),
                images=int((labels == label).sum()),
                accuracy={
                    column: float(own.mean())
                    for column, values in columns.items()
                    if len(own := values[labels[: len(values)] == label])
                },
            )
            for label in np.unique(labels)
        ],
        attacks=[run for shard in outcomes.all_shards for run in shard.runs],
        per_image=PerImage(
            file=files,
            label=labels.tolist(),
            clean=outcomes.right.tolist(),
            robust={figure: values.tolist() for figure, values in held.items()},
            status=status,
            broken_by={figure: outcomes.broken_by(figure) for figure in measured},
        ),
        pictures=_pictures(outcomes, files),
    )
