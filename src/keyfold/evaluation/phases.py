"""The audit of one model: each attacker in turn over the shards, for as long as the timetable allows."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from keyfold.core.oracle import EOT_SAMPLES, open_oracle
from keyfold.distributed import resumable_map
from keyfold.evaluation.certification import Certification
from keyfold.evaluation.corruptions import measure_unattacked
from keyfold.evaluation.efforts import CERTIFIED
from keyfold.evaluation.model_info import ModelInfo
from keyfold.evaluation.outcomes import Outcomes
from keyfold.evaluation.runner import WHITE_BOX
from keyfold.evaluation.shards import AuditConfig, Shard, ShardResult, audit_shard
from keyfold.evaluation.suites import MANY_BREAKS
from keyfold.evaluation.timetable import FEWEST_IMAGES, Price, Timetable
from keyfold.models.identity import digest_of
from keyfold.models.surrogates import SurrogatePlans, Surrogates, lack_of_accuracy
from keyfold.support.checkpoints import Checkpoints
from keyfold.support.files import PathLike
from keyfold.support.progress import note, notes_are_shown, progress

ORDER = (WHITE_BOX, "label_queries", "transfer", "score_queries")
"""`without_key` runs with `transfer`, since it starts from its examples."""

# A shard holds at most so many images and pixel values, on a CPU and on a GPU.
_LARGEST_SHARD, _SHARD_VALUES, _SMALLEST_SHARD = {"cpu": 500, "cuda": 5000}, {"cpu": 1 << 22, "cuda": 1 << 25}, 16
# What the white-box attacker spends on an image, in queries for each step of the effort's short attack.
_WHITE_BOX_QUERIES = {True: 6, False: 400}
_TRANSFER_QUERIES = 6  # Likewise for each surrogate and step of a transfer attack.


class ModelAudit:
    """Runs the `config`'s attackers on one model. `not_run` gains those that are dropped on the way."""

    def __init__(
        self,
        name: str,
        config: AuditConfig,
        info: ModelInfo,
        surrogates: Surrogates | SurrogatePlans,
        not_run: dict[str, str],
        checkpoints: PathLike | None,
        *,
        certify: bool,
    ) -> None:
        self.name, self.config, self.info, self.not_run = name, config, info, not_run
        self._surrogates, self._folder, self._test = surrogates, checkpoints, info.data.test
        with open_oracle(config.model, self._test.images, config.seed, gradients=False, traits=info.traits) as oracle:
            self.outcomes = Outcomes(config.threats, measure_unattacked(oracle, self._test), copyable=info.copyable)
            self._chunk = oracle.passes.chunk
        self.waiting = [attacker for attacker in ORDER if attacker in config.attackers]
        self.certification = Certification(config, self._test) if certify else None
        if self.certification and self.certification.obstacle:
            not_run[CERTIFIED] = self.certification.obstacle
            note(f"{name} gets no certified figure, as {not_run[CERTIFIED]}.")

    def run(self, timetable: Timetable) -> Iterator[str]:
        """Run the attackers, and yield the name of each that has finished."""
        if notes_are_shown():
            note(timetable.describe(self.name, {attacker: self._price(attacker) for attacker in self.waiting}))
        while self.waiting:
            attacker = self.waiting.pop(0)
            if reason := self._prepare(attacker, timetable):
                self.not_run[attacker] = reason
                continue
            following = sum(self._refusal(other, timetable) is None for other in self.waiting)
            self._run_attacker(attacker, timetable.deadline(attacker, following))
            if WHITE_BOX in self.outcomes.shards:
                self._escalate(self._overtaken(attacker), timetable.deadline(WHITE_BOX, 0))
            self._certify(timetable, following)
            yield attacker
        self._certify(timetable, 0)

    def _certify(self, timetable: Timetable, following: int) -> None:
        """Prove what the first attacker has left, and hold every attacker's results against the proofs."""
        if (proofs := self.certification) and not proofs.obstacle:
            if proofs.proved is None:
                proofs.run(
                    self.outcomes.unattacked.right > 0.5,
                    self.outcomes.broken(),
                    timetable.deadline(CERTIFIED, following),
                )
            proofs.check(self.outcomes.broken())

    def _refusal(self, attacker: str, timetable: Timetable) -> str | None:
        # A price can take seconds to find, so it is asked for only where it decides something.
        free = attacker in timetable.needed or timetable.seconds == math.inf
        return None if free else timetable.refusal(attacker, self._price(attacker))

    def _prepare(self, attacker: str, timetable: Timetable) -> str | None:
        """Train what `attacker` needs, or say why it is not to run."""
        if (reason := self._refusal(attacker, timetable)) or attacker != "transfer":
            return reason
        given = self._surrogates
        self.config = replace(
            self.config, surrogates=(made := given if isinstance(given, Surrogates) else given.train())
        )
        return lack_of_accuracy(self.config.model, made, self.info.data)

    def _price(self, attacker: str) -> Price:
        effort, outcomes = self.config.effort, self.outcomes
        query = outcomes.unattacked.query_seconds * len(self.config.threats) * float(outcomes.right.mean())
        if attacker == WHITE_BOX:
            samples = EOT_SAMPLES if self.info.traits.randomised else 1
            return Price(query * samples * effort.short * _WHITE_BOX_QUERIES[effort.shortcuts])
        asking = query * effort.queries * (outcomes.share_to_query() if effort.shortcuts else 1)
        if attacker != "transfer":
            return Price(asking)
        training = self._surrogates.seconds if isinstance(self._surrogates, SurrogatePlans) else 0
        return Price(query * len(self._surrogates) * effort.transfer * _TRANSFER_QUERIES, training)

    def _run_attacker(self, attacker: str, deadline: float) -> None:
        joined = attacker == "transfer" and "label_queries" in self.outcomes.shards
        config = replace(self.config, attackers=(attacker, "without_key") if joined else (attacker,))
        done = self._run_shards(config, self._shards(attacker), deadline)
        self.outcomes.shards |= dict.fromkeys(config.attackers, done)

    def _overtaken(self, attacker: str) -> set[tuple[str, int]]:
        """Count and return what `attacker` has broken and the white-box attacker, who knows more, has not."""
        found = set[tuple[str, int]]()
        for name, shards in self.outcomes.shards.items():
            if name != WHITE_BOX and shards is self.outcomes.shards[attacker]:
                found |= (wins := self.outcomes.overtaken(name))
                self.outcomes.wins["transfer_wins" if name == "transfer" else "queries_win"] += len(wins)
        return found

    def _escalate(self, suspected: set[tuple[str, int]], deadline: float) -> None:
        """Run the white-box attacker again, escalated, on the shards that need it and have not been.

        They are those with a `suspected` threat and image. Masking is a property of the model, so if escalating broke
        many images in one shard, they are all the others too. Those that the time cuts off lose their figure.
        """
        config, shards = replace(self.config, attackers=(WHITE_BOX,), escalate=True), self._shards(WHITE_BOX)
        done, again = self.outcomes.shards[WHITE_BOX], set[int]()
        while True:
            many = any(sum(one.escalation_breaks.values()) > max(1, MANY_BREAKS * one.count) for one in done)
            masked = {threat for one in done for threat, count in one.escalation_breaks.items() if count and many}
            numbers = [
                number
                for number, one in enumerate(done)
                if number not in again
                and (masked | {threat for threat, row in suspected if 0 <= row - one.first < one.count})
                - one.escalation_breaks.keys()
            ]
            if not numbers:
                return
            again.update(numbers)
            results = self._run_shards(config, [shards[number] for number in numbers], deadline)
            for number, result in zip(numbers, results, strict=False):
                done[number] = result
            if len(results) < len(numbers):
                del done[numbers[len(results)] :]

    def _shards(self, attacker: str) -> list[Shard]:
        kind = "cpu" if self.config.device.type == "cpu" else "cuda"
        # The other attackers take far longer, so their shards hold just enough to fill a pass.
        room = _SHARD_VALUES[kind] // self._test.images[0].numel()
        size = min(
            _LARGEST_SHARD[kind], max(_SMALLEST_SHARD, room if attacker == WHITE_BOX else min(room, self._chunk))
        )
        earlier = {} if attacker == WHITE_BOX else self.outcomes.earlier()
        rows = [slice(first, first + size) for first in range(0, len(self._test), size)]
        right = self.outcomes.unattacked.right
        proved = self.certification.by_intervals if self.certification else torch.zeros_like(right, dtype=torch.bool)
        return [
            Shard(
                some.start,
                self._test[some],
                right[some],
                {threat: marks[some] for threat, marks in earlier.items()},
                proved[some],
            )
            for some in rows
        ]

    def _run_shards(self, config: AuditConfig, shards: Sequence[Shard], deadline: float) -> list[ShardResult]:
        """Return the results of the first `shards`: all of them, or as many as end by the `deadline`."""
        jobs, finished, done = {f"shard {shard.first}": shard for shard in shards}, {}, list[ShardResult]()
        names, last = list(jobs), time.monotonic()
        results = resumable_map(audit_shard, config, jobs, self._checkpoints(config, shards), config.device)
        title = f"{self.name}: {config.attackers[0]}{', escalated' * config.escalate}"
        with progress(title, sum(len(shard.split) for shard in shards)) as advance, closing(results):
            for name, saved in results:
                finished[name] = ShardResult.model_validate_json(saved["json"].numpy().tobytes())
                advance(finished[name].count)
                while len(done) < len(names) and names[len(done)] in finished:
                    done.append(finished[names[len(done)]])
                taken, last = time.monotonic() - last, time.monotonic()
                if done and done[-1].first + done[-1].count >= FEWEST_IMAGES and last + taken > deadline:
                    break
        return done

    def _checkpoints(self, config: AuditConfig, shards: Sequence[Shard]) -> Checkpoints:
        """Return a place for this model, data and settings alone, or none if they cannot be told from others."""
        others = tuple(config.surrogates or ()) if "transfer" in config.attackers else ()
        known = self.info.identity and all(isinstance(other, nn.Module) for other in others)
        if self._folder is None or not known or config.extra_attacks:
            return Checkpoints()
        settings = (config.threats, config.attackers, config.effort, config.seed, config.device.type, config.escalate)
        earlier = (torch.stack(marks.rows()) for shard in shards for marks in shard.earlier.values())
        parts = (
            self.info.identity,
            self._test.fingerprint,
            settings,
            *others,
            *earlier,
            torch.cat([shard.proved for shard in shards]),
        )
        return Checkpoints(Path(self._folder) / digest_of(*parts))
