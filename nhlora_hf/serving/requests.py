"""A request's way to the model: its body is parsed, its image decoded, and its pixels join a batch."""

import asyncio
import json
import os
import re
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from starlette.datastructures import ImmutableMultiDict, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from nhlora_hf.handler import Model, Scored, TooLargeError, from_base64, image_size, parsed, request_parameters

UPLOAD_SECONDS = 30
MAX_FIELDS = 8
BASE64_START = re.compile(rb"data:|[A-Za-z0-9+/]{24}")  # no image file begins like this
MAX_JSON_VALUES = (
    1024  # a request has a handful beside `only`, and millions would hold up every other while they were parsed
)

SMALL_DECODERS = 4
LARGE_PIXELS = 13_000_000  # just above a phone's usual photo
MAX_SIDE = 65_535  # as in JPEG. A strip of one row or column needs several times the memory of a square
Result = TypeVar("Result")


async def read_request(
    request: Request, max_bytes: int, reserve: Callable[[int], None]
) -> tuple[bytes, dict[str, Any]]:
    """The body's parameters override the query's. Whatever is wrong is an `HTTPException` or a `ValueError`.

    `reserve` is called with the size of each part of the body as it arrives, and may refuse the request.
    """
    body = await _body(request, max_bytes, reserve)
    kind = request.headers.get("content-type", "").lower()
    parameters = _parameters(request.query_params)
    if kind.startswith("multipart/form-data"):
        image, fields = await _form(request, body)
        return image, parameters | fields
    if BASE64_START.match(body):
        return from_base64(body.decode("latin-1")), parameters
    if kind.startswith("application/json") or body[:64].lstrip().startswith(b"{"):
        if body.count(b",") + body.count(b"[") + body.count(b"{") > MAX_JSON_VALUES:
            raise ValueError("the JSON holds too many values; send one image in base64, as inputs")
        try:
            content = json.loads(body)
        except ValueError as error:
            raise ValueError("the body is not valid JSON") from error
        if not isinstance(content, dict):
            raise ValueError('send {"inputs": BASE64, "parameters": {...}}')
        return from_base64(content.get("inputs")), parameters | request_parameters(content)
    return body, parameters


def _parameters(fields: ImmutableMultiDict[str, Any]) -> dict[str, Any]:
    """Those of a query or a form, in which `only` is repeated for each class."""
    texts = {name: own for name, own in fields.items() if isinstance(own, str)}
    return parsed(texts | ({"only": fields.getlist("only")} if "only" in texts else {}))


async def _body(request: Request, max_bytes: int, reserve: Callable[[int], None]) -> bytes:
    too_long, body = f"the body is over the limit of {max_bytes:,} bytes", bytearray()
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise HTTPException(413, too_long)
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise HTTPException(413, too_long)
                reserve(len(chunk))
    except (TimeoutError, ClientDisconnect) as error:
        raise HTTPException(408, f"the body did not arrive within {UPLOAD_SECONDS} seconds") from error
    return bytes(body)


async def _form(request: Request, body: bytes) -> tuple[bytes, dict[str, Any]]:
    async def stream() -> AsyncGenerator[bytes, None]:
        yield body

    parser = MultiPartParser(request.headers, stream(), max_files=1, max_fields=MAX_FIELDS)
    parser.spool_max_size = len(body)  # no upload reaches the disk
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise ValueError(error.message) from error
    files = [await part.read() for part in form.values() if isinstance(part, UploadFile)]
    fields = _parameters(form)
    await form.close()
    if not files:
        raise ValueError("the form holds no file")
    return files[0], fields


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
