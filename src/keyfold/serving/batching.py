"""Runs the model off the event loop, on all the images that arrived while it was busy."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from keyfold.nets import Shape
from keyfold.serving.limits import Refusal
from keyfold.support.images import to_float
from keyfold.training import Classifier

_MOST_IMAGES = 128
_MOST_VALUES = 32 * 3 * 224 * 224

_log = logging.getLogger(__name__)


class ModelAnswer(NamedTuple):
    """One image's label (`REJECTED` if the model declines), and its K logits if they were asked for."""

    label: int
    scores: list[float] | None


class _Waiting(NamedTuple):
    pixels: bytes
    answers: "asyncio.Future[list[ModelAnswer]]"


def batch_size(shape: Shape) -> int:
    """Return the most images of C×H×W in one pass, which bounds its memory."""
    return max(1, min(_MOST_IMAGES, _MOST_VALUES // math.prod(shape)))


class Batcher:
    """Answers requests in order of arrival. None waits for others to come, so a lone request is not delayed.

    `on_pass` is told how many images each pass of the model took.
    """

    def __init__(self, model: Classifier, *, scores: bool, on_pass: Callable[[int], None]) -> None:
        self._model, self._scores, self._on_pass = model, scores, on_pass
        self._image_bytes, self._batch = math.prod(model.shape), batch_size(model.shape)
        self._waiting: deque[_Waiting] = deque()
        self._thread = ThreadPoolExecutor(1, "keyfold model")
        self._worker: asyncio.Task[None] | None = None

    async def answer(self, pixels: bytes) -> list[ModelAnswer]:
        """Return the answers for N×C×H×W bytes."""
        waiting = _Waiting(pixels, asyncio.get_running_loop().create_future())
        self._waiting.append(waiting)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await waiting.answers

    async def _work(self) -> None:
        while self._waiting:
            batch = [self._waiting.popleft()]
            room = self._batch * self._image_bytes - len(batch[0].pixels)
            while self._waiting and (room := room - len(self._waiting[0].pixels)) >= 0:
                batch.append(self._waiting.popleft())
            await self._settle(batch)

    async def _settle(self, batch: list[_Waiting]) -> None:
        pixels = bytearray().join(waiting.pixels for waiting in batch)
        try:
            answers = await asyncio.get_running_loop().run_in_executor(self._thread, self._respond, pixels)
        except Exception:
            if len(batch) > 1:  # A user's own network or filter may fail on one image; the others are still answered.
                for waiting in batch:
                    await self._settle([waiting])
                return
            _log.exception("the model failed on a request")
            if not batch[0].answers.cancelled():
                batch[0].answers.set_exception(Refusal(500, "the model failed on this request"))
            return
        for waiting in batch:
            count = len(waiting.pixels) // self._image_bytes
            own, answers = answers[:count], answers[count:]
            if not waiting.answers.cancelled():
                waiting.answers.set_result(own)

    @torch.inference_mode()
    def _respond(self, pixels: bytearray) -> list[ModelAnswer]:
        answers: list[ModelAnswer] = []
        for images in torch.frombuffer(pixels, dtype=torch.uint8).view(-1, *self._model.shape).split(self._batch):
            labels, scores = self._model.respond(to_float(images))
            assert scores is not None
            shown = scores.nan_to_num().tolist() if self._scores else [None] * len(images)
            answers += map(ModelAnswer, labels.tolist(), shown)
            self._on_pass(len(images))
        return answers
