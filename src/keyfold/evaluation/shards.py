"""The audit of one shard of images: the unit of resuming, and of spreading over a cluster."""

import base64
import io
from collections import Counter
from dataclasses import dataclass
from itertools import islice

import torch
from PIL import Image
from pydantic import BaseModel
from torch import Tensor, nn

from keyfold.core.adapter import ModelTraits
from keyfold.core.losses import Goal
from keyfold.core.oracle import open_oracle
from keyfold.core.victim import Model
from keyfold.data import Split
from keyfold.defence import Layout
from keyfold.evaluation.efforts import Effort
from keyfold.evaluation.queries import query
from keyfold.evaluation.runner import AuditShard, Run
from keyfold.evaluation.surrogates import Surrogates
from keyfold.evaluation.transfer import transfer
from keyfold.evaluation.white_box import WhiteBox
from keyfold.support.images import to_float, to_uint8
from keyfold.support.seeds import derive_seed, seed_globals
from keyfold.threats import TINY, Threat

PICTURES = 6

_PICTURE_SIDE = 224


@dataclass(frozen=True)
class AuditConfig:
    """What every shard of an audit shares. `attackers` holds only those that can run, in the order that they do."""

    model: Model
    traits: ModelTraits
    threats: tuple[Threat, ...]
    attackers: tuple[str, ...]
    effort: Effort
    seed: int
    device: torch.device
    surrogates: Surrogates | None
    layout: Layout | None
    unpictured: tuple[str, ...]
    """The attackers whose examples are shaped by a key."""
    masked: bool = False
    """Whether another shard has shown that the model masks its gradients."""


class Outcome(BaseModel):
    """One attacker's own result under one threat, for each image."""

    fooled: list[float]
    """The share of fresh draws on which its example fools the model: 0 or 1 unless the model is randomised."""
    method: list[str | None]
    passes: list[int]


class ExamplePicture(BaseModel):
    """A broken image: the original, the change stretched to full contrast, and the example, as PNG data URIs."""

    threat: str
    attacker: str
    image: int
    label: int
    decision: int
    original: str
    change: str
    example: str


class ShardResult(BaseModel):
    """All that an audit keeps of a shard. `outcomes` is by threat, then by attacker."""

    right: list[float]
    outcomes: dict[str, dict[str, Outcome]]
    curves: dict[str, list[tuple[float, float]]]
    runs: list[Run]
    doubts: dict[str, int]
    pictures: list[ExamplePicture]


def audit_shard(config: AuditConfig, shard: tuple[int, Split], device: torch.device) -> ShardResult:
    """Run every attacker under every threat on a shard, given with the number of its first image."""
    first, split = shard
    _bring_copies(config, device)
    seed = derive_seed(config.seed, first)
    result = ShardResult(right=[], outcomes={}, curves={}, runs=[], doubts={}, pictures=[])
    doubts: Counter[str] = Counter()
    with open_oracle(config.model, split.images, seed, traits=config.traits) as oracle:
        images, labels = to_float(split.images.to(oracle.device)), split.labels.to(oracle.device)
        right = oracle.right_rate(images, labels)
        for threat in config.threats:
            trial = AuditShard(oracle, images, labels, right, threat, config.effort, derive_seed(seed, str(threat)))
            white_box = _attack(config, trial)
            if white_box and first == 0:
                result.curves[str(threat)] = white_box.curve()
            result.outcomes[str(threat)] = {attacker: _outcome(trial, attacker) for attacker in config.attackers}
            result.pictures += _pictures(trial, first, config.unpictured)
            result.runs += trial.runs
            doubts.update(trial.doubts)
    result.right, result.doubts = right.tolist(), dict(doubts)
    return result


def _attack(config: AuditConfig, trial: AuditShard) -> WhiteBox | None:
    white_box = WhiteBox(trial) if "white_box" in config.attackers else None
    if white_box:
        white_box.run()
    for attacker in config.attackers:
        if attacker == "transfer":
            assert config.surrogates is not None
            transfer(trial, config.surrogates, config.layout)
        elif attacker != "white_box":
            query(trial, attacker)
    if white_box and (config.masked or white_box.overtaken()):
        white_box.escalate()
    return white_box


def _bring_copies(config: AuditConfig, device: torch.device) -> None:
    """On a cluster a worker's copies of the models arrive on the CPU. Locally they are where they belong already."""
    if isinstance(config.model, nn.Module) and any(
        weight.device != device for weight in islice(config.model.parameters(), 1)
    ):
        for model in (config.model, *(config.surrogates or ())):
            if isinstance(model, nn.Module):
                model.to(device)


def _outcome(trial: AuditShard, attacker: str) -> Outcome:
    ledger = trial.ledgers[attacker]
    fooled = ledger.fooled.clamp_min(0)
    if trial.oracle.randomised:
        # The draws that picked an example favour it, so it is judged on new ones.
        seed_globals(derive_seed(trial.seed, "verdict", attacker), trial.oracle.device)
        fooled = trial.oracle.hit_rate(ledger.examples, Goal(trial.labels), plain=True)
    return Outcome(fooled=fooled.tolist(), method=ledger.method, passes=ledger.passes.tolist())


def _pictures(trial: AuditShard, first: int, unpictured: tuple[str, ...]) -> list[ExamplePicture]:
    """Picture the first breaks."""
    pictures: dict[int, ExamplePicture] = {}
    for attacker, ledger in reversed(trial.ledgers.items()):
        rows = ((ledger.fooled > 0.5) & (trial.right > 0.5)).nonzero()[:PICTURES, 0]
        if attacker in unpictured or not len(rows):
            continue
        decisions = trial.oracle.respond(ledger.examples[rows], plain=True).labels
        for row, decision in zip(rows.tolist(), decisions.tolist(), strict=True):
            if row not in pictures and len(pictures) < PICTURES:
                change = ledger.examples[row] - trial.images[row]
                pictures[row] = ExamplePicture(
                    threat=str(trial.threat),
                    attacker=attacker,
                    image=first + row,
                    label=int(trial.labels[row]),
                    decision=decision,
                    original=_png(trial.images[row]),
                    change=_png(0.5 + change / (2 * change.abs().max().clamp_min(TINY))),
                    example=_png(ledger.examples[row]),
                )
    return list(pictures.values())


def _png(image: Tensor) -> str:
    shown = image.permute(1, 2, 0) if len(image) == 3 else image.mean(0)
    picture, file = Image.fromarray(to_uint8(shown).cpu().numpy()), io.BytesIO()
    picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    picture.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
