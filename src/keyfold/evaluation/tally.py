"""From the shards' per-image outcomes to a report: its figures, and what to know before trusting them."""

import platform
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import betaincinv

from keyfold import __version__
from keyfold.core.oracle import VERDICT_DRAWS
from keyfold.evaluation.efforts import CARRIED, FIGURES
from keyfold.evaluation.model_info import ModelInfo
from keyfold.evaluation.report import ClassRow, Finding, PerImage, Report
from keyfold.evaluation.shards import PICTURES, AuditConfig, ShardResult
from keyfold.evaluation.white_box import CURVE_IMAGES

Floats = NDArray[np.float64]
Shards = Sequence[ShardResult]

_QUERY_POINTS = 24  # On the chart of success against queries.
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


def interval(share: float, count: int) -> tuple[float, float]:
    """Return the exact 95% interval (Clopper and Pearson) of a `share` of `count` images."""
    hits = share * count
    low = float(betaincinv(hits, count - hits + 1, 0.025)) if hits > 0 else 0.0
    high = float(betaincinv(hits + 1, count - hits, 0.975)) if hits < count else 1.0
    return low, high


class _Outcomes:
    """The shards, joined: arrays of N images for each threat and attacker."""

    def __init__(self, config: AuditConfig, shards: Shards, *, copyable: bool) -> None:
        self.threats = [str(threat) for threat in config.threats]
        self.shards, self.attackers, self.copyable = shards, config.attackers, copyable
        self.right: Floats = np.concatenate([shard.right for shard in shards]).round(4)

    def _joined(self, field: str, sources: Sequence[tuple[str, str]]) -> NDArray[Any]:
        """Return a field of `Outcome`, with a row for each source and a column for each image."""
        rows = ([getattr(shard.outcomes[threat][name], field) for shard in self.shards] for threat, name in sources)
        return np.stack([np.concatenate(row) for row in rows])

    def _sources(self, figure: str, threats: Sequence[str]) -> list[tuple[str, str]]:
        """Return the pairs of a threat and an attacker whose examples count against `figure`."""
        counted = CARRIED[figure] + (("white_box",) if self.copyable and "transfer" in CARRIED[figure] else ())
        return [(threat, attacker) for threat in threats for attacker in self.attackers if attacker in counted]

    def held(self, figure: str, threats: Sequence[str]) -> Floats:
        """Return the share of draws on which each image is right and withstands the worst attack that counts."""
        worst = self._joined("fooled", self._sources(figure, threats)).max(0)
        held: Floats = np.minimum(self.right, 1 - worst).round(4)
        return held

    def broken_by(self, figure: str) -> list[str | None]:
        sources = self._sources(figure, self.threats)
        worst, methods = self._joined("fooled", sources).argmax(0), self._joined("method", sources)
        names = [(sources[best][0], methods[best, row]) for row, best in enumerate(worst)]
        return [method and f"{method}, {threat}" for threat, method in names]

    def success_by_queries(self, attacker: str, budget: int) -> list[tuple[int, float]]:
        """Return query counts, and the share of rightly classified images that the attacker had broken by each."""
        fooled, passes = (self._joined(field, self._sources(attacker, self.threats)) for field in ("fooled", "passes"))
        cost = np.where(fooled > 0.5, passes, np.inf).min(0)[self.right > 0.5]
        counts = np.unique(np.geomspace(1, budget, _QUERY_POINTS).round().astype(int))
        return [(int(count), float((cost <= count).sum() / max(1, len(cost)))) for count in counts]


def findings(info: ModelInfo, signs: Mapping[str, int], escalations: Sequence[int]) -> list[Finding]:
    """Return the findings, given how many images showed each sign of masking, and how many each escalation broke."""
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


def tally(
    name: str, config: AuditConfig, info: ModelInfo, shards: Shards, wanted: Sequence[str], not_run: dict[str, str]
) -> Report:
    """Return the report on one model."""
    outcomes = _Outcomes(config, shards, copyable=info.copyable)
    labels, classes = info.data.test.labels.cpu().numpy(), info.data.classes
    measured = [figure for figure in FIGURES if figure in config.attackers and figure in (*wanted, "without_key")]
    held = {figure: outcomes.held(figure, outcomes.threats) for figure in measured}
    columns = {"clean": outcomes.right} | held
    signs = sum((Counter(shard.findings) for shard in shards), Counter[str]())
    escalations = [count for shard in shards for count in shard.escalation_breaks.values()]
    pictures = [picture for shard in shards for picture in shard.pictures]
    return Report(
        model=name,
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
        not_run=not_run,
        intervals={column: interval(float(values.mean()), len(labels)) for column, values in columns.items()},
        worst_draw={
            column: float((values == 1).mean()) for column, values in columns.items() if config.traits.randomised
        },
        by_threat={
            threat: {figure: float(outcomes.held(figure, [threat]).mean()) for figure in measured}
            for threat in outcomes.threats
        },
        findings=findings(info, signs, escalations),
        effort=config.effort.name,
        queries=config.effort.queries,
        seed=config.seed,
        versions={
            "keyfold": __version__,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "python": platform.python_version(),
            "device": torch.cuda.get_device_name(config.device) if config.device.type == "cuda" else config.device.type,
        },
        curve_images=min(CURVE_IMAGES, len(shards[0].right)),
        accuracy_by_budget=shards[0].curves if "white_box" in measured else {},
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
                accuracy={column: float(values[labels == label].mean()) for column, values in columns.items()},
            )
            for label in np.unique(labels)
        ],
        attacks=[run for shard in shards for run in shard.runs],
        per_image=PerImage(
            label=labels.tolist(),
            clean=outcomes.right.tolist(),
            robust={figure: values.tolist() for figure, values in held.items()},
            broken_by={figure: outcomes.broken_by(figure) for figure in measured},
        ),
        pictures=[
            picture for threat in outcomes.threats for picture in [p for p in pictures if p.threat == threat][:PICTURES]
        ],
    )
