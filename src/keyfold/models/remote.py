"""A running `keyfold serve`, as a victim that an outsider can query."""

import math
import time
import weakref
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from keyfold.core.victim import QueryOnly, Response
from keyfold.models import protocol
from keyfold.models.protocol import METADATA, PREDICT, TOKEN_VARIABLE, Metadata, Prediction, Predictions, Problem
from keyfold.support.errors import DataError, ModelError, SettingError, needs_extra
from keyfold.support.images import REJECTED, shape_text, to_uint8
from keyfold.support.progress import note

if TYPE_CHECKING:
    import httpx

Reply = TypeVar("Reply", bound=BaseModel)

_TIMEOUT_SECONDS = 120
_MAX_WAITING_SECONDS = 3600  # How long one query may be held back by a rate limit.
_PAUSES_AFTER_FAILURES = (0.1, 0.5, 2.0, 8.0)  # Seconds before each retry.
_GATEWAY_FAILURES = (502, 504)


class _TooLarge(ModelError):
    """The server, or a proxy in front of it, takes no request of this size."""


class RemoteModel(QueryOnly):
    """Sends N×C×H×W images in [0, 1], rounded to 8 bits, to the server at `url`, and waits when it is told to.

    `identity` changes whenever the server's model may have. The token is read from `$KEYFOLD_TOKEN` in each process
    that sends queries, and is never part of the object.
    """

    eight_bit = True

    def __init__(self, url: str) -> None:
        super().__init__()
        self.url = _base_of(url)
        self._warned = False
        self.metadata = self._ask(METADATA, Metadata)
        fitting = self.metadata.max_bytes // math.prod(self.metadata.preprocessing.shape)
        self._batch_size = max(1, min(self.metadata.max_images, fitting))
        self.identity, self.randomised = self.metadata.model, self.metadata.randomised

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_client"}

    @cached_property
    def _client(self) -> "httpx.Client":
        with needs_extra("serve"):
            import httpx

        token = protocol.checked_token()
        client = httpx.Client(
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=_TIMEOUT_SECONDS,
            # A proxy named in the environment would see the token, and cannot reach this machine's own addresses.
            trust_env=self.url.startswith("https:"),
        )
        weakref.finalize(self, client.close)
        return client

    def respond(self, images: Tensor) -> Response:
        """Return the server's labels for N×C×H×W images, and its scores if it shows them."""
        shape = self.metadata.preprocessing.shape
        if images.shape[1:] != shape:
            raise DataError(f"{self.url} takes images of N×{shape_text(shape)}, not {shape_text(images.shape)}")
        answers = self._predict_in_batches(to_uint8(images.detach()).cpu())
        labels = torch.tensor([REJECTED if one.index is None else one.index for one in answers], dtype=torch.long)
        if not self.metadata.scores:
            return Response(labels.to(images.device), None)
        scores = torch.tensor([one.scores for one in answers]).view(len(images), len(self.metadata.classes))
        return Response(labels.to(images.device), scores.to(images.device))

    def _predict_in_batches(self, pixels: Tensor) -> list[Prediction]:
        """A proxy may take less than the server says, so the batch size is halved until a request gets through."""
        answers: list[Prediction] = []
        while len(batch := pixels[len(answers) :][: self._batch_size]):
            try:
                answers += self._predict(batch)
            except _TooLarge:
                if len(batch) == 1:
                    raise
                self._batch_size = len(batch) // 2
        return answers

    def _predict(self, pixels: Tensor) -> list[Prediction]:
        reply, count = self._ask(PREDICT, Predictions, pixels.numpy().tobytes()), len(self.metadata.classes)
        if reply.model != self.identity:
            raise ModelError(f"the model behind {self.url} has changed since the first query: start again")
        if len(reply.predictions) != len(pixels) or any(
            (one.index or 0) >= count or (self.metadata.scores and len(one.scores or ()) != count)
            for one in reply.predictions
        ):
            raise ModelError(f"the predictions from {self.url} do not match the images or the classes")
        return reply.predictions

    def _ask(self, endpoint: str, kind: type[Reply], pixels: bytes | None = None) -> Reply:
        waited = 0.0
        while (reply := self._send(endpoint, pixels)).status_code in (429, 503):
            delay = reply.headers.get("Retry-After", "")
            pause = max(1.0, float(delay)) if delay.isdecimal() else 1.0
            waited += pause
            if waited > _MAX_WAITING_SECONDS:
                raise ModelError(f"{self.url} would keep a query waiting for more than an hour: try again later")
            if not self._warned:
                self._warned = True
                note(f"{self.url} asks us to wait ({_reason(reply)}), so this goes at the pace that it allows.")
            time.sleep(pause)
        if reply.status_code == 401:
            raise ModelError(f"{self.url} needs the right token: put it in ${TOKEN_VARIABLE}")
        if reply.status_code == 413:
            raise _TooLarge(f"{self.url} finds even one image too large: {_reason(reply)}")
        if reply.status_code in _GATEWAY_FAILURES:
            raise ModelError(f"the proxy at {self.url} gets no answer from the server: {_reason(reply)}")
        if reply.status_code not in (200, 404):
            raise ModelError(f"{self.url} refuses the query: {_reason(reply)}")
        try:
            return kind.model_validate_json(reply.content)
        except ValidationError:
            raise ModelError(f"{self.url} is not a keyfold server: {endpoint} does not answer as one") from None

    def _send(
        self, endpoint: str, pixels: bytes | None, pauses: tuple[float, ...] = _PAUSES_AFTER_FAILURES
    ) -> "httpx.Response":
        client = self._client
        import httpx

        try:
            if pixels is None:
                reply = client.get(self.url + endpoint)
            else:
                reply = client.post(self.url + endpoint, content=pixels, headers={"Content-Type": protocol.PIXELS})
            if reply.status_code not in _GATEWAY_FAILURES or not pauses:
                return reply
        except (httpx.RequestError, httpx.InvalidURL) as error:
            # If the first request finds no server, the address is probably wrong, and waiting would not help.
            if not pauses or endpoint == METADATA:
                raise ModelError(f"cannot reach {self.url}: {str(error) or type(error).__name__}") from None
        time.sleep(pauses[0])
        return self._send(endpoint, pixels, pauses[1:])


def _base_of(url: str) -> str:
    try:
        parts = urlsplit(url)
        if not parts.hostname or parts.port == 0 or "@" in parts.netloc or parts.query:
            raise ValueError
    except ValueError:
        # The address is not repeated, since it may hold a password.
        raise SettingError(
            f"write a server's address as http://HOST:PORT, and its token in ${TOKEN_VARIABLE}"
        ) from None
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix(PREDICT)}"


def _reason(reply: "httpx.Response") -> str:
    try:
        detail = Problem.model_validate_json(reply.content).detail
    except ValidationError:
        return f"status {reply.status_code}"
    return "".join(filter(str.isprintable, detail[:300]))
