"""The audit's lower bound: the images on which no attack can succeed."""

import time
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from keyfold.bounds.prover import Proofs, Prover
from keyfold.core.oracle import Oracle, open_oracle
from keyfold.data import Split
from keyfold.evaluation.shards import AuditConfig
from keyfold.support.errors import KeyfoldError, Unprovable
from keyfold.support.images import to_float
from keyfold.support.progress import progress

_TRIAL_IMAGES = 8  # On so many, the trace is compared with the model, and a large network is tried.
_CROSS_CHECKED = 64  # One broken image in so many gets the costly bounds too, as a check of both sides.


class Certification:
    """Proves the `test` images of one model. If it cannot, `obstacle` says why."""

    def __init__(self, config: AuditConfig, test: Split) -> None:
        self._config, self._test = config, test
        self.obstacle: str | None = None
        self.proved: Tensor | None = None
        self.by_intervals = torch.zeros(len(test), dtype=torch.bool)
        """Marks the images that the cheapest bounds prove. They are known before any attack."""
        self.tried = 0
        """How many of the first images the time allowed."""
        with self._oracle() as oracle:
            try:
                self._prover = Prover(oracle, config.threats, to_float(test.images[:_TRIAL_IMAGES].to(oracle.device)))
            except Unprovable as error:
                self.obstacle = f"the model cannot be bounded: {error}"
                return
            self._device, self._batches = oracle.device, torch.arange(len(test)).split(self._prover.batch)
            with progress("Interval bounds", len(test)) as advance:
                for rows in self._batches:
                    self.by_intervals[rows] = self._prove(rows, torch.zeros_like(rows).bool(), branching=False).proved
                    advance(len(rows))

    def _oracle(self) -> AbstractContextManager[Oracle]:
        return open_oracle(self._config.model, self._test.images, tune=False, traits=self._config.traits)

    def _prove(self, rows: Tensor, worthwhile: Tensor, *, branching: bool) -> Proofs:
        images, labels, worthwhile = (part.to(self._device) for part in (*self._test[rows], worthwhile))
        found = self._prover.prove(to_float(images), labels, worthwhile, branching=branching)
        return Proofs(*(marks.cpu() for marks in found))

    def run(self, right: Tensor, broken: Tensor, deadline: float) -> None:
        """Prove the images that the model gets `right`, until the `deadline`. Of the `broken` ones, a few are tried.

        Branching costs the most, so it waits until every image has had the other bounds.
        """
        proved, close = self.by_intervals.clone(), torch.zeros_like(right)
        wanted = right & ~proved & (~broken | (broken.cumsum(0) % _CROSS_CHECKED == 1))
        with self._oracle():
            with progress("Proving", len(right)) as advance:
                for batch in self._batches:
                    if not self.tried or time.monotonic() < deadline:
                        if len(rows := batch[wanted[batch]]):
                            proved[rows], close[rows] = self._prove(rows, wanted[rows], branching=False)
                        self.tried += len(batch)
                        advance(len(batch))
            with progress("Branching", int(close.sum())) as advance:
                for row in close.nonzero():
                    if time.monotonic() < deadline:
                        proved[row] = self._prove(row, wanted[row], branching=True).proved
                        advance(1)
        self.proved = proved & right

    def check(self, broken: Tensor) -> None:
        """Stop the audit if an image is both proved and broken, since one of the two results is then wrong."""
        if self.proved is not None and (both := (self.proved & broken).nonzero()[:, 0].tolist()):
            raise KeyfoldError(
                f"test image {both[0]} is both proved and broken, so no figure can be trusted. Either the model "
                "computes something that its trace does not show, or this is a fault in keyfold"
            )
