"""One map over independent jobs."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

Shared = TypeVar("Shared")
Job = TypeVar("Job")
Result = TypeVar("Result")


def spread(
    work: Callable[[Shared, Job, torch.device], Result], shared: Shared, jobs: Sequence[Job], device: torch.device
) -> Iterator[tuple[int, Result]]:
    """Yield each job's number and `work(shared, job, device)`, in any order. A job carries its own seed."""
    for number, job in enumerate(jobs):
        yield number, work(shared, job, device)
