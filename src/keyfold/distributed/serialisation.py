"""What travels between the driver and its workers, and how a worker's checkpoints reach the driver's disk."""

import io
import secrets
import threading
from contextlib import suppress
from dataclasses import dataclass
from pickle import PicklingError
from typing import Any

import ray
import torch
from ray import cloudpickle
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from keyfold.distributed.relay import Relay
from keyfold.support.checkpoints import Checkpoints
from keyfold.support.errors import KeyfoldError, ModelError


@dataclass(frozen=True)
class _RemoteCheckpoints(Checkpoints):
    """The driver's checkpoints as a worker sees them. The worker learns no path and writes no file."""

    relay: Any = None
    token: str = ""

    @property
    def kept(self) -> bool:
        return True

    def fetch(self, name: str) -> bytes | None:
        return self._ask(name, None)

    def store(self, name: str, content: bytes) -> None:
        self._ask(name, content)

    def _ask(self, name: str, content: bytes | None) -> bytes | None:
        reply: bytes | Exception | None = ray.get(self.relay.ask.remote((self.token, name, content)))
        if isinstance(reply, Exception):
            raise reply
        return reply


class CheckpointServer:
    """Reads and writes checkpoints on the driver, on behalf of workers."""

    def __init__(self) -> None:
        self._shared: dict[str, Checkpoints] = {}
        self._relay: Any = None
        self._thread = threading.Thread(target=self._serve, name="keyfold checkpoints", daemon=True)

    def share(self, checkpoints: Checkpoints) -> tuple[Any, ...]:
        """Return how a worker builds its proxy for `checkpoints`, as `__reduce__` would."""
        if self._relay is None:
            # On the driver's node, the relay survives the loss of any other node.
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
            self._relay = ray.remote(Relay).options(num_cpus=0, scheduling_strategy=here).remote()
            self._thread.start()
        token = secrets.token_hex(16)
        self._shared[token] = checkpoints
        return _RemoteCheckpoints, (None, self._relay, token)

    def close(self) -> None:
        """Stop answering. No write is under way when this returns."""
        if self._relay is not None:
            ray.kill(self._relay)
            self._thread.join()

    def _serve(self) -> None:
        with suppress(RayError):  # `close` ends the relay.
            while True:
                ticket, request = ray.get(self._relay.next_request.remote())
                self._relay.answer.remote(ticket, self._handle(*request))

    def _handle(self, token: str, name: str, content: bytes | None) -> bytes | Exception | None:
        try:
            if content is None:
                return self._shared[token].fetch(name)
            self._shared[token].store(name, content)
        except Exception as error:  # It is raised in the job, as it would be without a cluster.
            return error
        return None


class _Packer(cloudpickle.Pickler):
    server: CheckpointServer | None = None

    def reducer_override(self, value: Any) -> Any:
        if self.server and type(value) is Checkpoints and value.folder:
            return self.server.share(value)
        # Pickle would name this machine's GPU, and would send the whole data set along with a slice of it.
        if type(value) is torch.Tensor and (not value.is_cpu or value.untyped_storage().nbytes() > value.nbytes):
            return value.detach().to("cpu", copy=True).__reduce_ex__(self.proto)
        return super().reducer_override(value)  # type: ignore[no-untyped-call]


def pack(value: Any, server: CheckpointServer | None = None) -> bytes:
    """Pickle `value` for another machine of the cluster. Checkpoints in it become proxies that call `server`."""
    content = io.BytesIO()
    packer: Any = _Packer(content)  # type: ignore[no-untyped-call]
    packer.server = server
    try:
        packer.dump(value)
    except (PicklingError, TypeError, RuntimeError) as error:
        raise ModelError(f"this work cannot be sent to a cluster ({error}): run it without one") from None
    return content.getvalue()


def unpack(content: bytes) -> Any:
    """Return what `pack` was given."""
    try:
        return cloudpickle.loads(content)
    except (ImportError, AttributeError) as error:
        raise KeyfoldError(f"a worker lacks code that its job needs ({error}): install it on every node") from None
