"""Requests that arrive while the model is busy share its next batch. A lone one never waits for company."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from nhlora_hf.handler import Model, Scored


@dataclass
class _Waiting:
    model: Model
    pixels: np.ndarray
    answer: asyncio.Future[Scored]


class Batcher:
    def __init__(self, max_batch: int, on_batch: Callable[[int], None]) -> None:
        self._max_batch, self._on_batch = max_batch, on_batch
        self._queue: deque[_Waiting] = deque()
        self._thread = ThreadPoolExecutor(1)
        self._worker: asyncio.Task[None] | None = None

    async def score(self, model: Model, pixels: np.ndarray) -> Scored:
        waiting = _Waiting(model, pixels, asyncio.get_running_loop().create_future())
        self._queue.append(waiting)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._drain())
        return await waiting.answer

    async def _drain(self) -> None:
        while self._queue:
            self._queue = deque(waiting for waiting in self._queue if not waiting.answer.cancelled())
            if not self._queue:
                return
            batch = [self._queue.popleft()]
            model = batch[0].model  # around a reload, two versions have requests waiting
            while self._queue and len(batch) < self._max_batch and self._queue[0].model is model:
                batch.append(self._queue.popleft())
            self._on_batch(len(batch))
            try:
                pixels = np.stack([waiting.pixels for waiting in batch])
                results = await asyncio.wrap_future(self._thread.submit(model.score, pixels))
                for waiting, scored in zip(batch, results, strict=True):
                    if not waiting.answer.done():
                        waiting.answer.set_result(scored)
            except Exception as error:
                for waiting in batch:
                    if not waiting.answer.done():
                        waiting.answer.set_exception(error)
