"""Maps a function over independent jobs, in this process or on a Ray cluster."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

from keyfold.support.errors import needs_extra
from keyfold.support.progress import note

if TYPE_CHECKING:
    import torch

    from keyfold.distributed.pool import Pool
    from keyfold.support.checkpoints import Checkpoints, Tensors

Shared = TypeVar("Shared")
Job = TypeVar("Job")
Result = TypeVar("Result")

_pool: ContextVar[Pool | None] = ContextVar("pool", default=None)


def parallel_map(
    work: Callable[[Shared, Job, torch.device], Result], shared: Shared, jobs: Sequence[Job], device: torch.device
) -> Iterator[tuple[int, Result]]:
    """Yield each job's number and `work(shared, job, device)`, in any order. A job carries its own seed.

    Inside `cluster`, a job gets copies of `shared` and of itself, with their tensors on the CPU, and is run again if
    its worker dies. Any `Checkpoints` among them still read and write the caller's disk. A job that calls this
    runs the inner jobs itself, so it never waits for a processor that it holds.
    """
    if pool := _pool.get():
        yield from pool.map(work, shared, jobs)
    else:
        for number, job in enumerate(jobs):
            yield number, work(shared, job, device)


def resumable_map(
    work: Callable[[Shared, Job, torch.device], Tensors],
    shared: Shared,
    jobs: Mapping[str, Job],
    checkpoints: Checkpoints,
    device: torch.device,
) -> Generator[tuple[str, Tensors]]:
    """Yield each job's name and result, as `parallel_map` does. A result that `checkpoints` hold is not made again."""
    missing = []
    for name in jobs:
        if (saved := checkpoints.read(name)) is None:
            missing.append(name)
        else:
            yield name, saved
    if 0 < len(missing) < len(jobs):
        note(f"Going on with earlier work: {len(jobs) - len(missing)} of {len(jobs)} shards are done already.")
    for number, result in parallel_map(work, shared, [jobs[name] for name in missing], device):
        checkpoints.write(missing[number], result)
        yield missing[number], result


@contextmanager
def cluster(address: str | None, device: str | torch.device | None = None) -> Iterator[None]:
    """Spread the training and audits inside the block over the running Ray cluster at `address`.

    `address` is `HOST:PORT`, or `"auto"` for the cluster that this machine belongs to. With `None`, all work stays in
    this process. Each job takes one GPU if the cluster has any, unless `device` is `"cpu"`.
    """
    with ExitStack() as stack:
        pool = None
        if address is not None:
            with needs_extra("ray"):
                from keyfold.distributed.pool import connect
            pool = stack.enter_context(connect(address, use_gpus=str(device) != "cpu"))
        stack.callback(_pool.reset, _pool.set(pool))
        yield
