"""Runs jobs as Ray tasks."""

import io
import logging
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stderr
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

import ray
import torch
from ray.exceptions import RayError, RayTaskError

from keyfold import __version__
from keyfold.distributed.serialisation import CheckpointServer, pack, unpack
from keyfold.support.errors import KeyfoldError, SettingError, first_line
from keyfold.support.progress import note, show_progress

_RETRIES = 3  # How often a job is started again after its worker dies.
_WAITING_JOBS = 64  # Jobs submitted beyond one for each CPU. The rest are not pickled yet, which saves memory.
_CONNECT_SECONDS = 5  # How long the head node may take to accept a connection.


def _run(version: str, threads: int, device: str, common: bytes, job: bytes) -> tuple[bytes, str]:
    """On a worker: return one job's result or the user's error, and its notes."""
    notes = io.StringIO()
    try:
        if version != __version__:
            raise KeyfoldError(f"a worker has keyfold {__version__} and this machine {version}: install the same one")
        # Rounding depends on the number of threads, so use the driver's number to get the driver's results.
        torch.set_num_threads(threads)
        work, shared = unpack(common)
        with redirect_stderr(notes), show_progress():
            result = work(shared, unpack(job), torch.device(device))
        return pack((result, None)), notes.getvalue()
    except KeyfoldError as error:
        return pack((None, error)), notes.getvalue()


class Pool:
    """The workers of the cluster that this process is connected to."""

    def __init__(self, server: CheckpointServer, *, use_gpus: bool) -> None:
        self._server, self._use_gpus = server, use_gpus
        # Ray would otherwise start a new process for each job that takes a GPU.
        self._task = ray.remote(max_retries=_RETRIES, max_calls=0)(_run)

    def map(self, work: Callable[..., Any], shared: Any, jobs: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Yield each job's number and result as it arrives. Jobs still running when the caller stops are cancelled."""
        if not jobs:
            return
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        with_gpus = [node for node in nodes if self._use_gpus and node.get("GPU", 0) >= 1]
        threads = 1 if with_gpus else torch.get_num_threads()
        # A job that asked for more than the largest node has would never start.
        cpus = min(threads, max(node.get("CPU", 0) for node in with_gpus or nodes) or threads)
        name = getattr(work, "__name__", "job").strip("_")
        task = self._task.options(num_cpus=cpus, num_gpus=int(bool(with_gpus)), name=f"keyfold {name}")
        settings = (__version__, threads, "cuda:0" if with_gpus else "cpu", ray.put(pack((work, shared), self._server)))
        most = int(sum(node.get("CPU", 0) for node in nodes)) + _WAITING_JOBS
        waiting = enumerate(jobs)
        running: dict[Any, int] = {}
        try:
            while True:
                for number, job in islice(waiting, most - len(running)):
                    running[task.remote(*settings, pack(job, self._server))] = number
                if not running:
                    return
                (finished,), _ = ray.wait(list(running))
                yield running.pop(finished), _result_of(finished)
        finally:
            if ray.is_initialized():
                for unfinished in running:
                    ray.cancel(unfinished, force=True)


def _result_of(finished: Any) -> Any:
    try:
        content, notes = ray.get(finished)
    except RayError as error:
        cause = error.cause if isinstance(error, RayTaskError) else error
        if not isinstance(cause, RayError | ImportError):
            raise
        reason = first_line(cause)
        raise KeyfoldError(f"the cluster could not finish a job: {reason}") from None
    if notes.strip():
        note(notes.strip())
    result, user_error = unpack(content)
    if user_error:
        raise user_error
    return result


def _check_reachable(address: str) -> None:
    """Fail at once where Ray would try for minutes, or would start a cluster of its own."""
    try:
        place = urlsplit(f"//{address}")
        if not place.hostname or not place.port or place.path:
            raise ValueError(address)
        socket.create_connection((place.hostname, place.port), _CONNECT_SECONDS).close()
    except ValueError:
        raise SettingError(f"'{address}' is no Ray address: give the head node's HOST:PORT, or auto") from None
    except OSError as error:
        raise KeyfoldError(f"no Ray cluster answers at {address}: {error.strerror or error}") from None


@contextmanager
def connect(address: str, *, use_gpus: bool) -> Iterator[Pool]:
    """Join the running cluster at `address` for the block. A connection that the caller made is used, and left open."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            if address != "auto":
                _check_reachable(address)
            try:
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            except (OSError, RuntimeError, RayError) as error:
                reason = " ".join(str(error).split())
                raise KeyfoldError(f"cannot join the Ray cluster at {address}: {reason}") from None
            stack.callback(ray.shutdown)
        yield Pool(stack.enter_context(closing(CheckpointServer())), use_gpus=use_gpus)
