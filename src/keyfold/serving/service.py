"""Handles a prediction request. Each limit is checked before the work that it guards."""

import asyncio
import math
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from fastapi import Request
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from python_multipart.multipart import parse_options_header
from starlette.requests import ClientDisconnect

from keyfold.defence import Custom
from keyfold.models.identity import digest_of
from keyfold.models.protocol import PIXELS, Metadata, Predictions
from keyfold.serving.access import client_of
from keyfold.serving.batching import Batcher
from keyfold.serving.limits import Allowances, Capacity, Limits, Refusal
from keyfold.serving.uploads import TooManyPixels, check_count, decode, silence_parsers, split_form
from keyfold.support.errors import require
from keyfold.support.images import shape_text
from keyfold.training import Classifier

_BODIES_IN_MEMORY = 16  # All uploads together may take this many times `max_bytes`.
_DECODERS = 2  # Threads that parse forms and decode images.
# Bodies and images up to these sizes are handled on the event loop, which is faster than handing them to a thread.
_SMALL_BODY = 16 << 10
_SMALL_PIXELS = 128 * 128
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)  # The buckets of the histogram of batch sizes.


def _identity(model: Classifier, scores: bool) -> str:
    """Return a name that changes whenever the answers might."""
    if not model.architecture.built_in or isinstance(model.layout.filter, Custom):
        return secrets.token_hex(16)  # The user's code may have changed since the last start.
    return digest_of("served", model, model.recipe.model_dump_json(), model.classes, model.preprocessing, scores)


class Metrics:
    """The metrics of one server, in a `registry` of their own. `queued` tells how many images are waiting.

    They count work, and reveal nothing about classes, scores or clients.
    """

    def __init__(self, queued: Callable[[], float]) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("keyfold_requests", "Prediction requests, by status.", ["status"], registry=registry)
        self.images = Counter("keyfold_images", "Images answered, rejections included.", registry=registry)
        self.rejections = Counter("keyfold_rejections", "Images that the model declined.", registry=registry)
        self.seconds = Histogram("keyfold_request_seconds", "Time taken by answered requests.", registry=registry)
        self.batches = Histogram("keyfold_batch_images", "Images in a forward pass.", buckets=_SIZES, registry=registry)
        Gauge("keyfold_queue_images", "Images that wait for an answer.", registry=registry).set_function(queued)
        ProcessCollector(registry=registry)


class Service:
    """One model, with the state that its requests share."""

    def __init__(self, model: Classifier, limits: Limits, *, scores: bool) -> None:
        self._limits, self._image_bytes = limits, math.prod(model.shape)
        require(
            self._image_bytes <= limits.max_bytes,
            f"one image of {shape_text(model.shape)} is more than the limit of {limits.max_bytes:,} bytes a request",
        )
        self.metadata = Metadata(
            model=_identity(model, scores),
            classes=model.classes,
            preprocessing=model.preprocessing,
            scores=scores,
            randomised=model.randomised,
            max_images=limits.images_a_request,
            max_bytes=limits.max_bytes,
            max_pixels=limits.max_pixels,
            rate_limit=limits.rate_limit,
        )
        self._allowances = Allowances(limits)
        self._memory = Capacity(_BODIES_IN_MEMORY * limits.max_bytes, "the memory for uploads")
        self._queue = Capacity(limits.max_queue, "the queue")
        self.metrics = Metrics(lambda: self._queue.used)
        self._batcher = Batcher(model.eval(), scores=scores, on_pass=self.metrics.batches.observe)
        self._decoders = ThreadPoolExecutor(_DECODERS, "keyfold decoder")
        silence_parsers()

    async def predict(self, request: Request) -> Predictions:
        """Answer a request, or raise `Refusal`."""
        client = client_of(request.client.host if request.client else "")
        self._allowances.check(client)
        with self._memory.share() as take_memory, self._queue.share() as take_places:
            try:
                count, upload = await self._receive(request, take_memory)
            except Refusal as refusal:
                if refusal.status_code != 503:  # Reading a bad request is work too.
                    self._allowances.spend(client, 1)
                raise
            take_places(count)
            self._allowances.spend(client, count)
            answers = await self._batcher.answer(upload if isinstance(upload, bytes) else await self._decode(upload))
        self.metrics.images.inc(count)
        self.metrics.rejections.inc(sum(answer.rejected for answer in answers))
        return Predictions(model=self.metadata.model, predictions=answers)

    async def _receive(self, request: Request, take_memory: Callable[[int], None]) -> tuple[int, bytes | list[bytes]]:
        """Return how many images a request holds, and their pixels or their files."""
        body, most = await self._body(request, take_memory), self.metadata.max_images
        kind, options = parse_options_header(request.headers.get("content-type", "")[:1024])
        if kind.lower() == PIXELS.encode():
            count, rest = divmod(len(body), self._image_bytes)
            if rest:
                raise Refusal(400, f"pixels must be N×{shape_text(self.metadata.preprocessing.shape)} bytes")
            check_count(count, most)
            return count, body
        form = (body, options.get(b"boundary", b""), most)
        if kind.lower() != b"multipart/form-data":
            files = [body] if body else []
        elif len(body) <= _SMALL_BODY:
            files = split_form(*form)
        else:
            files = await asyncio.get_running_loop().run_in_executor(self._decoders, split_form, *form)
        check_count(len(files), most)
        return len(files), files

    async def _body(self, request: Request, take_memory: Callable[[int], None]) -> bytes:
        most, seconds, body = self._limits.max_bytes, self._limits.upload_seconds, bytearray()

        def check_size(size: float) -> None:
            if size > most:
                raise Refusal(413, f"a request may hold at most {most:,} bytes")

        check_size(float(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(seconds):
                async for chunk in request.stream():
                    check_size(len(body) + len(chunk))
                    take_memory(len(chunk))
                    body += chunk
        except TimeoutError:
            raise Refusal(408, f"the body did not arrive in {seconds:g} seconds", {"Connection": "close"}) from None
        except ClientDisconnect:
            raise Refusal(400, "the body was cut short") from None
        return bytes(body)

    async def _decode(self, files: list[bytes]) -> bytes:
        preprocessing, most = self.metadata.preprocessing, self._limits.max_pixels
        small_output = preprocessing.height * preprocessing.width <= _SMALL_PIXELS
        if small_output and len(files) == 1 and len(files[0]) <= _SMALL_BODY:
            with suppress(TooManyPixels):
                return decode(files, preprocessing, min(most, _SMALL_PIXELS))
        return await asyncio.get_running_loop().run_in_executor(self._decoders, decode, files, preprocessing, most)
