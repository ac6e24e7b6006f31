"""Run `pixels.read_many` over many files, in one light process a core.

Threads would not do: for small images Pillow spends most of its time in Python, holding the interpreter's lock.
"""

import marshal
import os
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, cast

from keyfold.data import pixels
from keyfold.data.pixels import Results
from keyfold.data.source import Encoded
from keyfold.data.storage import CHUNK_BYTES
from keyfold.imaging.target import Target
from keyfold.support.errors import DataError

MIN_PARALLEL = 64
"""Fewer files than this are decoded in the calling process."""
MAX_WORKERS = 16


class _Worker:
    def __init__(self) -> None:
        path = [*filter(None, sys.path), str(Path(__file__).parents[2])]  # keyfold may be in the working directory
        # -P keeps this folder's modules from shadowing the standard library's.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-W", "ignore", pixels.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(path), "OMP_NUM_THREADS": "1"},
        )
        self.requests = cast(IO[bytes], self.process.stdin)
        self.answers = cast(IO[bytes], self.process.stdout)

    def send(self, items: list[pixels.Item], fields: dict[str, Any] | None) -> None:
        request = marshal.dumps((items, fields))
        with suppress(BrokenPipeError):  # `receive` reports it.
            self.requests.write(len(request).to_bytes(8) + request)
            self.requests.flush()

    def receive(self) -> Results | None:
        size = int.from_bytes(self.answers.read(8))
        answer = self.answers.read(size)
        return marshal.loads(answer) if size and len(answer) == size else None

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.answers.close()
        with suppress(BrokenPipeError):
            self.requests.close()


def _jobs(items: Iterator[pixels.Item], most: int) -> Iterator[list[pixels.Item]]:
    job, size = [], 0
    for item in items:
        job.append(item)
        size += len(item)
        if len(job) == most or size > CHUNK_BYTES:
            yield job
            job, size = [], 0
    if job:
        yield job


def read_all(files: Encoded, target: Target | None) -> Iterator[Results]:
    """Yield what `pixels.read_many` gives for `files`, in order, a few at a time."""
    fields = target._asdict() if target else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, MAX_WORKERS)
    image_bytes = target.channels * target.height * target.width if target else 1
    jobs = _jobs(files.items(), max(1, min(512, CHUNK_BYTES // image_bytes, files.count // (4 * cores))))
    if files.count < MIN_PARALLEL:
        yield from (pixels.read_many(job, fields) for job in jobs)
        return
    workers: deque[_Worker] = deque()
    try:
        for first in islice(jobs, cores):
            workers.append(_Worker())
            workers[-1].send(first, fields)
        done = 0
        # Each worker holds one job at a time, so neither side can block on a full pipe for good.
        for job in chain(jobs, [None] * len(workers)):
            results = workers[0].receive()
            if results is None:
                raise DataError(f"the image decoder stopped on {files.name(done)} or a file soon after it")
            if job:
                workers[0].send(job, fields)
            workers.rotate(-1)
            done += len(results)
            yield results
    finally:
        for worker in workers:
            worker.stop()
