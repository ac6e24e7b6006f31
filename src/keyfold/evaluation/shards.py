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

from keyfold.attacks import Attack
from keyfold.attacks.base import Stage
from keyfold.core.adapter import ModelTraits
from keyfold.core.losses import Goal
from keyfold.core.oracle import open_oracle
from keyfold.core.victim import Model
from keyfold.data import Split
from keyfold.evaluation.black_box import query, transfer
from keyfold.evaluation.efforts import Effort
from keyfold.evaluation.runner import WHITE_BOX, AuditShard, Run
from keyfold.evaluation.white_box import WhiteBox
from keyfold.models.surrogates import Surrogates
from keyfold.support.checkpoints import Tensors
from keyfold.support.images import to_float, to_uint8
from keyfold.support.seeds import derive_seed, seed_globals
from keyfold.threats import Threat
from keyfold.threats.norm import TINY

PICTURES = 6  # How many examples a report shows for each threat.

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
    extra_attacks: tuple[tuple[str, Attack], ...]
    """The user's attacks, each with the attacker that it counts for."""
    unpictured: tuple[str, ...]
    """The attackers whose examples were made with a key, and so must not be pictured."""
    escalate: bool = False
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
    findings: dict[str, int]
    escalation_breaks: dict[str, int]
    pictures: list[ExamplePicture]


def audit_shard(config: AuditConfig, job: tuple[int, Split], device: torch.device) -> Tensors:
    """Run every attacker under every threat on a shard, given with the number of its first image."""
    first, split = job
    _move_to_device(config, device)
    seed = derive_seed(config.seed, first)
    result = ShardResult(right=[], outcomes={}, curves={}, runs=[], findings={}, escalation_breaks={}, pictures=[])
    with open_oracle(config.model, split.images, seed, traits=config.traits) as oracle:
        images, labels = to_float(split.images.to(oracle.device)), split.labels.to(oracle.device)
        right = oracle.right_rate(images, labels)
        for threat in config.threats:
            shard = AuditShard(oracle, images, labels, right, threat, config.effort, derive_seed(seed, str(threat)))
            white_box = _run_attackers(config, shard)
            if white_box and first == 0:
                result.curves[str(threat)] = white_box.curve()
            if white_box and white_box.escalation_breaks is not None:
                result.escalation_breaks[str(threat)] = white_box.escalation_breaks
            result.outcomes[str(threat)] = {attacker: _outcome(shard, attacker) for attacker in config.attackers}
            result.pictures += _pictures(shard, first, config.unpictured)
            result.runs += shard.runs
            result.findings = dict(Counter(result.findings) + shard.findings)
    result.right = right.tolist()
    return {"json": torch.frombuffer(bytearray(result.model_dump_json().encode()), dtype=torch.uint8)}


def _run_attackers(config: AuditConfig, shard: AuditShard) -> WhiteBox | None:
    """Run the attackers in turn. This is the one place where the audit escalates."""
    white_box = WhiteBox(shard) if WHITE_BOX in config.attackers else None
    for attacker in config.attackers:
        if white_box and attacker == WHITE_BOX:
            white_box.run()
        elif config.surrogates and attacker == "transfer":
            transfer(shard, config.surrogates)
        else:
            query(shard, attacker)
        for stage in (Stage(attack) for owner, attack in config.extra_attacks if owner == attacker):
            if stage.attack.supports(shard.threat):
                paths = white_box.paths if white_box and attacker == WHITE_BOX else {"": shard.oracle}
                if not shard.still_robust(attacker).any():
                    shard.record(attacker, stage, "", tried=0, broken=0, passes=0)
                broken = shard.run(attacker, (stage,), paths)
                shard.findings["extra_attacks"] += broken * (attacker == WHITE_BOX)
        if white_box and attacker != WHITE_BOX:
            # An attacker who knows less should break nothing that the white-box attacker could not.
            wins = (shard.right > 0.5) & (white_box.results.fooled <= 0.5) & (shard.results[attacker].fooled > 0.5)
            shard.findings["transfer_wins" if attacker == "transfer" else "queries_win"] += int(wins.sum())
        if white_box and (config.escalate or shard.findings.total()):
            white_box.escalate()
    return white_box


def _move_to_device(config: AuditConfig, device: torch.device) -> None:
    """On a cluster a worker's copies of the models arrive on the CPU. Locally they are where they belong already."""
    if isinstance(config.model, nn.Module) and any(
        weight.device != device for weight in islice(config.model.parameters(), 1)
    ):
        for model in (config.model, *(config.surrogates or ())):
            if isinstance(model, nn.Module):
                model.to(device)


def _outcome(shard: AuditShard, attacker: str) -> Outcome:
    results = shard.results[attacker]
    fooled = results.fooled.clamp_min(0)
    if shard.oracle.randomised:
        # The draws that picked an example favour it, so it is judged on new ones.
        seed_globals(derive_seed(shard.seed, "verdict", attacker), shard.oracle.device)
        fooled = shard.oracle.hit_rate(results.examples, Goal(shard.labels), plain=True)
    return Outcome(fooled=fooled.tolist(), method=results.method, passes=results.passes.tolist())


def _pictures(shard: AuditShard, first: int, unpictured: tuple[str, ...]) -> list[ExamplePicture]:
    """Return pictures of the first broken images, preferring the examples of the attackers who ran last."""
    pictures: dict[int, ExamplePicture] = {}
    for attacker, results in reversed(shard.results.items()):
        rows = ((results.fooled > 0.5) & (shard.right > 0.5)).nonzero()[:PICTURES, 0]
        if attacker in unpictured or not len(rows):
            continue
        decisions = shard.oracle.respond(results.examples[rows], plain=True).labels
        for row, decision in zip(rows.tolist(), decisions.tolist(), strict=True):
            if row not in pictures and len(pictures) < PICTURES:
                change = results.examples[row] - shard.images[row]
                pictures[row] = ExamplePicture(
                    threat=str(shard.threat),
                    attacker=attacker,
                    image=first + row,
                    label=int(shard.labels[row]),
                    decision=decision,
                    original=_png(shard.images[row]),
                    change=_png(0.5 + change / (2 * change.abs().max().clamp_min(TINY))),
                    example=_png(results.examples[row]),
                )
    return list(pictures.values())


def _png(image: Tensor) -> str:
    shown = image.permute(1, 2, 0) if len(image) == 3 else image.mean(0)
    picture, file = Image.fromarray(to_uint8(shown).cpu().numpy()), io.BytesIO()
    picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    picture.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
