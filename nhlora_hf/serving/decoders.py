"""Uploads become pixel values on a few threads. Large images take turns, which bounds the server's memory."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from nhlora_hf.handler import Model, TooLargeError, image_size

SMALL_DECODERS = 4
LARGE_PIXELS = 13_000_000  # just above a phone's usual photo
MAX_SIDE = 65_535  # as in JPEG. A strip of one row or column needs several times the memory of a square
Result = TypeVar("Result")


class Decoders:
    def __init__(self, max_pixels: int, heic: bool) -> None:
        self._max_pixels = max_pixels
        self._heic = heic
        self._small = _Lane(min(SMALL_DECODERS, os.cpu_count() or 1))
        self._large = _Lane(1)

    async def pixels(self, model: Model, image: bytes) -> np.ndarray:
        """[3, height, width]. If the caller is cancelled while the image waits, it is never decoded."""
        width, height = await self._small.run(lambda: image_size(image, self._max_pixels, self._heic))
        if max(width, height) > MAX_SIDE:
            raise TooLargeError(f"a side of the image is over the limit of {MAX_SIDE:,} pixels")
        lane = self._large if width * height > LARGE_PIXELS else self._small
        return await lane.run(lambda: model.pixels(image, self._max_pixels, self._heic))


class _Lane:
    """Work waits in the event loop, where cancelling it frees its upload, and not in the threads' queue."""

    def __init__(self, threads: int) -> None:
        self._free = asyncio.Semaphore(threads)
        self._threads = ThreadPoolExecutor(threads)

    async def run(self, work: Callable[[], Result]) -> Result:
        async with self._free:
            running = asyncio.wrap_future(self._threads.submit(_without_traceback, work))
            try:
                outcome = await asyncio.shield(running)
            finally:
                await asyncio.wait([running])  # a thread cannot be stopped, so it keeps its place until it ends
        if isinstance(outcome, ValueError):
            raise outcome
        return outcome


def _without_traceback(work: Callable[[], Result]) -> Result | ValueError:
    """A traceback would keep a half-decoded image in memory until the next garbage collection."""
    try:
        return work()
    except ValueError as error:
        return (TooLargeError if isinstance(error, TooLargeError) else ValueError)(str(error))
