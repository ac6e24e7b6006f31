"""Decode many files in worker processes.

Threads are slower, since Pillow holds the GIL for most of a small image's time. The standard library's process pools
either fork, which is unsafe once torch has threads, or need a `__main__` guard in the caller's script. loky does not.
"""

import multiprocessing
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import suppress
from itertools import islice

import loky

from keyfold.data.source import Encoded
from keyfold.data.storage import CHUNK_BYTES
from keyfold.imaging.pixels import Item, Results, read_many, start_worker
from keyfold.imaging.target import Target
from keyfold.support.errors import DataError

MIN_PARALLEL = 64  # Fewer files than this are decoded in the calling process.
MAX_WORKERS = 16
_MAX_JOB_FILES = 512  # The most files that a worker is sent at once.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PYTHONSAFEPATH": "1"}  # The second keeps ./random.py from being imported.


def _jobs(items: Iterator[Item], most: int) -> Iterator[list[Item]]:
    job, size = [], 0
    for item in items:
        job.append(item)
        size += len(item)
        if len(job) == most or size > CHUNK_BYTES:
            yield job
            job, size = [], 0
    if job:
        yield job


def _in_workers(jobs: Iterator[list[Item]], target: Target | None, workers: int) -> Iterator[Results]:
    """Yield each job's results in order. Unlike `pool.map`, this holds only a few jobs in memory at a time."""
    pool = loky.ProcessPoolExecutor(workers, initializer=start_worker, initargs=(os.getpid(),), env=_ENVIRONMENT)
    pending: deque[Future[Results]] = deque()
    with pool:
        for job in jobs:
            pending.append(pool.submit(read_many, job, target))
            if len(pending) == 2 * workers - 1:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def read_all(files: Encoded, target: Target | None) -> Iterator[Results]:
    """Yield what `read_many` gives for `files`, in order, a few at a time."""
    cores, done = min(loky.cpu_count(), MAX_WORKERS), 0
    image_bytes = target.channels * target.height * target.width if target else 1
    most = max(1, min(_MAX_JOB_FILES, CHUNK_BYTES // image_bytes, files.count // (4 * cores)))
    # A daemon process, such as a DataLoader's worker, may not start processes.
    if files.count < MIN_PARALLEL or multiprocessing.current_process().daemon:
        yield from (read_many(job, target) for job in _jobs(files.items(), most))
        return
    # A crash fails every pending job. Going on with one file at a time finds the file that causes it.
    for workers, job_files in ((cores, most), (1, 1)):
        with suppress(BrokenExecutor):
            for results in _in_workers(_jobs(islice(files.items(), done, None), job_files), target, workers):
                done += len(results)
                yield results
            return
    raise DataError(f"the image decoder stopped on {files.name(done)}")
