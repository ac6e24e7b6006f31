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
from keyfold.evaluation.runner import WHITE_BOX, AuditShard, Earlier, Paths, Run
from keyfold.evaluation.white_box import CURVE_IMAGES, WhiteBox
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
    """What every shard of an audit shares. `attackers` are those to run, and `images` counts all shards."""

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
    images: int
    escalate: bool = False
    """Whether another shard or attacker has shown that the model masks its gradients."""


@dataclass(frozen=True)
class Shard:
    """Test images from the number `first` on, how often each is classified rightly, marks by threat, and proofs."""

    first: int
    split: Split
    right: Tensor
    earlier: dict[str, Earlier]
    proved: Tensor


class Outcome(BaseModel):
    """One attacker's own result under one threat, for each image."""

    fooled: list[float]
    """The share of fresh draws on which its example fools the model: 0 or 1 unless the model is randomised."""
    method: list[str | None]
    passes: list[int]
    suspect: list[bool]
    """Whether the white-box attacker's gradient may have misled it."""


class ExamplePicture(BaseModel):
    """A broken image: the original, the change stretched to full contrast, and the example, as PNG data URIs."""

    threat: str
    attacker: str
    image: int
    file: str | None = None
    label: int
    decision: int
    original: str
    change: str
    example: str


class ShardResult(BaseModel):
    """All that an audit keeps of a shard. `outcomes` is by threat, then by attacker."""

    first: int
    count: int
    outcomes: dict[str, dict[str, Outcome]] = {}
    withstood: dict[str, list[float]] = {}
    runs: list[Run] = []
    findings: dict[str, int] = {}
    """For each check that ran, how many images failed it."""
    escalation_breaks: dict[str, int] = {}
    pictures: list[ExamplePicture] = []


def audit_shard(config: AuditConfig, job: Shard, device: torch.device) -> Tensors:
    """Run the attackers under every threat on a shard."""
    first, split, findings = job.first, job.split, Counter[str]()
    _move_to_device(config, device)
    seed = derive_seed(config.seed, first, *(name for name in config.attackers[:1] if name != WHITE_BOX))
    result = ShardResult(first=first, count=len(split))
    with open_oracle(config.model, split.images, seed, traits=config.traits) as oracle:
        images, labels, right, proved = (part.to(oracle.device) for part in (*split, job.right, job.proved))
        for threat in config.threats:
            name, share = str(threat), len(split) / config.images
            shard = AuditShard(
                oracle, to_float(images), labels, right, threat, config.effort, derive_seed(seed, name), share
            )
            if WHITE_BOX in config.attackers:
                white_box = _run_white_box(config, shard, proved)
                result.withstood[name] = white_box.withstood(max(0, CURVE_IMAGES - first))
                if white_box.escalation_breaks is not None:
                    result.escalation_breaks[name] = white_box.escalation_breaks
            else:
                shard.proved = proved
                _run_black_box(config, shard, Earlier(*(one.to(oracle.device) for one in job.earlier[name].rows())))
            result.outcomes[name] = {attacker: _outcome(shard, attacker) for attacker in config.attackers}
            result.pictures += _pictures(shard, first, config.unpictured)
            result.runs += shard.runs
            findings.update(shard.findings)
    result.findings = dict(findings)
    return {"json": torch.frombuffer(bytearray(result.model_dump_json().encode()), dtype=torch.uint8)}


def _run_white_box(config: AuditConfig, shard: AuditShard, proved: Tensor) -> WhiteBox:
    """Run the suite and the user's attacks. This is the one place where the audit escalates."""
    white_box = WhiteBox(shard)
    # Proved images get one short attack, as a check of the proofs.
    shard.run_stage(WHITE_BOX, Stage(shard.suite.opening), proved, white_box.paths)
    shard.proved = proved
    white_box.run()
    if broken := _run_extra_attacks(config, shard, WHITE_BOX, white_box.paths):
        shard.findings["extra_attacks"] = broken
    if config.escalate or shard.findings.total():
        white_box.escalate()
    return white_box


def _run_black_box(config: AuditConfig, shard: AuditShard, earlier: Earlier) -> None:
    for attacker in config.attackers:
        if config.surrogates and attacker == "transfer":
            transfer(shard, config.surrogates)
        else:
            query(shard, attacker, earlier)
        _run_extra_attacks(config, shard, attacker, {"": shard.oracle})


def _run_extra_attacks(config: AuditConfig, shard: AuditShard, attacker: str, paths: Paths) -> int:
    broken = 0
    for owner, attack in config.extra_attacks:
        if owner == attacker and attack.supports(shard.threat):
            if not shard.still_robust(attacker).any():
                shard.record(attacker, Stage(attack), "", tried=0, broken=0, passes=0)
            broken += shard.run(attacker, (Stage(attack),), paths)
    return broken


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
    suspect = shard.suspects().tolist()
    return Outcome(fooled=fooled.tolist(), method=results.method, passes=results.passes.tolist(), suspect=suspect)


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
