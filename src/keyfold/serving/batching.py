"""Runs the model off the event loop, on all the images that arrived while it was busy."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from keyfold.models.protocol import Prediction
from keyfold.serving.limits import Refusal
from keyfold.support.images import REJECTED, to_float
from keyfold.training import Classifier

# The most images, and pixel values, in one forward pass. They bound its memory.
_MOST_IMAGES = 128
_MOST_VALUES = 32 * 3 * 224 * 224

_log = logging.getLogger(__name__)


class _Waiting(NamedTuple):
    pixels: bytes
    answers: "asyncio.Future[list[Prediction]]"


class Batcher:
    """Answers requests in order of arrival. It never waits to fill a batch, so a lone request is not delayed.

    `on_pass` is told how many images each pass of the model took.
    """

    def __init__(self, model: Classifier, *, scores: bool, on_pass: Callable[[int], None]) -> None:
        self._model, self._scores, self._on_pass = model, scores, on_pass
        self._image_bytes = math.prod(model.shape)
        self._batch = max(1, min(_MOST_IMAGES, _MOST_VALUES // self._image_bytes))
        self._waiting: deque[_Waiting] = deque()
        self._thread = ThreadPoolExecutor(1, "keyfold model")
        self._worker: asyncio.Task[None] | None = None

    async def answer(self, pixels: bytes) -> list[Prediction]:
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
            await self._answer_batch(batch)

    async def _answer_batch(self, batch: list[_Waiting]) -> None:
        pixels = bytearray().join(waiting.pixels for waiting in batch)
        try:
            answers = await asyncio.get_running_loop().run_in_executor(self._thread, self._respond, pixels)
        except Exception:
            if len(batch) > 1:  # A user's own network or filter may fail on one image; the others are still answered.
                for waiting in batch:
                    await self._answer_batch([waiting])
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
    def _respond(self, pixels: bytearray) -> list[Prediction]:
        answers: list[Prediction] = []
        for images in torch.frombuffer(pixels, dtype=torch.uint8).view(-1, *self._model.shape).split(self._batch):
            labels, scores = self._model.respond(to_float(images))
            assert scores is not None
            shown = [{"scores": row} for row in scores.nan_to_num().tolist()] if self._scores else [{}] * len(images)
            answers += map(self._prediction, labels.tolist(), shown)
            self._on_pass(len(images))
        return answers

    def _prediction(self, label: int, shown: dict[str, list[float]]) -> Prediction:
        if label == REJECTED:
            return Prediction(label=None, index=None, rejected=True, **shown)
        return Prediction(label=self._model.classes[label], index=label, rejected=False, **shown)
