"""The server's routes: Hugging Face's image-classification task, with a page, its description, health and metrics."""

import asyncio
import logging
import math
import secrets
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import TypeAdapter
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from nhlora_hf.errors import first_line
from nhlora_hf.handler import Parameters, TooLargeError
from nhlora_hf.serving.monitoring import Metrics
from nhlora_hf.serving.requests import Batcher, Decoders, read_request
from nhlora_hf.serving.versions import Versions
from nhlora_hf.serving.web import make_app, refusal

HELD_BODIES = 16  # all uploads together may take this many times the limit on one
CLIENT_LEFT = 499  # as nginx counts it
FILES = {
    "/": ("page.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
}
REFUSALS = {
    400: "No readable image, or a bad parameter",
    401: "The token is missing or wrong",
    408: "The body came too slowly",
    413: "Too many bytes or pixels",
    503: "The queue is full, or holds too many bytes",
}
POLICY = "default-src 'self'; img-src blob: data:; style-src 'unsafe-inline'; frame-ancestors 'none'"
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    pixels: int
    queue: int  # requests that are being read, are waiting or are being scored
    batch: int
    heic: bool = False


@dataclass
class Answer:
    label: str
    score: float
    applies: bool | None = None  # from a multi-label model
    anomaly: float | None = None  # from one with a normal class


@dataclass
class Refusal:
    error: str


def _request() -> dict[str, Any]:
    """For openapi.json. `read_request` reads the body itself, so that it can bound its memory."""
    parameters, file = TypeAdapter(Parameters).json_schema(), {"type": "string", "format": "binary"}
    forms = {
        "image/*": file,
        "application/json": {
            "properties": {"inputs": {"type": "string", "contentEncoding": "base64"}, "parameters": parameters}
        },
        "multipart/form-data": {"properties": {"file": file} | parameters["properties"]},
    }
    return {
        "parameters": [{"name": name, "in": "query", "schema": own} for name, own in parameters["properties"].items()],
        "requestBody": {"required": True, "content": {kind: {"schema": schema} for kind, schema in forms.items()}},
    }


class Service:
    def __init__(self, versions: Versions, limits: Limits, defaults: Parameters, token: str | None) -> None:
        self.versions, self.limits, self.defaults, self.token = versions, limits, defaults, token
        self.metrics = Metrics(versions)
        self._in_flight = 0
        self._held_bytes = 0
        self.metrics.in_flight.set_function(lambda: self._in_flight)
        self._batcher = Batcher(limits.batch, self.metrics.batches.observe)
        self._decoders = Decoders(limits.pixels, limits.heic)

    def app(self) -> FastAPI:
        app = make_app("nhlora serve")
        errors: dict[int | str, Any] = {
            status: {"description": text, "model": Refusal} for status, text in REFUSALS.items()
        }
        token = [Depends(HTTPBearer(auto_error=False))]  # for the description: `_authorise` checks it
        app.post("/", response_model=list[Answer], responses=errors, dependencies=token, openapi_extra=_request())(
            self.classify
        )
        app.get("/health")(self.health)
        app.get("/metrics", response_class=PlainTextResponse, dependencies=token)(self.show_metrics)
        for path in FILES:
            app.api_route(path, methods=["GET", "HEAD"], include_in_schema=False)(_file)
        return app

    async def classify(self, request: Request) -> Response:
        started = time.perf_counter()
        try:
            response = await self._admitted(request)
            if response.status_code != CLIENT_LEFT:
                self.metrics.latency.observe(time.perf_counter() - started)
        except HTTPException as error:
            response = refusal(request, error)
            _release_frames(error)
        except Exception as error:
            logger.warning("a request failed: %s", first_line(error))
            response = JSONResponse({"error": "the server failed; its log says why"}, 500)
        self.metrics.requests.labels(response.status_code).inc()
        return response

    async def _admitted(self, request: Request) -> Response:
        self._authorise(request)
        if self._in_flight >= self.limits.queue:
            raise HTTPException(503, f"the queue of {self.limits.queue} requests is full", {"Retry-After": "1"})
        held = 0

        def reserve(size: int) -> None:
            nonlocal held
            if self._held_bytes + size > HELD_BODIES * self.limits.body_bytes:
                raise HTTPException(503, "too many large uploads are waiting", {"Retry-After": "1"})
            held += size
            self._held_bytes += size

        self._in_flight += 1
        try:
            return await self._while_connected(request, reserve)
        except ValueError as error:
            raise HTTPException(413 if isinstance(error, TooLargeError) else 400, first_line(error)) from error
        finally:
            self._in_flight -= 1
            self._held_bytes -= held

    async def _while_connected(self, request: Request, reserve: Callable[[int], None]) -> Response:
        """The answer, unless the client leaves first. Whatever has not begun by then is dropped."""
        answer = asyncio.create_task(self._answer(*await read_request(request, self.limits.body_bytes, reserve)))
        disconnect = asyncio.ensure_future(request.receive())  # after the body, no other message can come
        disconnect.add_done_callback(lambda _: answer.cancel())
        try:
            await asyncio.wait([answer])
        finally:
            disconnect.cancel()
        return Response(status_code=CLIENT_LEFT) if answer.cancelled() else answer.result()

    async def _answer(self, image: bytes, given: dict[str, Any]) -> Response:
        parameters, version = self._parameters(given), self.versions.current
        model = version.model
        pixels = await self._decoders.pixels(model, image)
        scored = await self._batcher.score(model, pixels)
        reply = parameters.reply(model, scored)
        # At the server's own rate, whatever the request asked for: the share must mean the same from day to day.
        unlike = Parameters(reject=True, reject_rate=self.defaults.reject_rate).rejects(model, scored)
        self.metrics.count(model.classes[scored.logits.argmax()], unlike, scored.novelty)
        headers = {"X-Model-Version": version.name, "X-Unlike": str(unlike).lower()}
        figures = {"X-Novelty": scored.novelty, "X-Anomaly": scored.anomaly}
        return JSONResponse(
            reply, headers=headers | {name: f"{own:.6f}" for name, own in figures.items() if not math.isnan(own)}
        )

    def _parameters(self, given: dict[str, Any]) -> Parameters:
        rate = {"reject_rate": None} if given.get("reject") in (False,) else {}  # as the server's rate implies `reject`
        return Parameters.read(vars(self.defaults) | rate | given)

    async def health(self, request: Request) -> Response:
        version, problem = self.versions.current, self.versions.problem
        facts = {"version": version.name, "classes": len(version.model.classes), "reload_failed": problem is not None}
        if problem is None:
            return JSONResponse({"status": "ok", **facts, "problem": None})
        # The reason may name local paths or a private repository.
        local = request.client is not None and request.client.host in ("127.0.0.1", "::1")
        trusted = self._has_token(request) if self.token else local
        shown = problem if trusted else "the newest version could not be fetched or loaded; the log says why"
        return JSONResponse({"status": "stale", **facts, "problem": shown})

    async def show_metrics(self, request: Request) -> Response:
        self._authorise(request)
        return Response(self.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    def _has_token(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = secrets.compare_digest(given.encode("latin-1"), (self.token or "").encode())
        return matches and scheme.lower() == "bearer"

    def _authorise(self, request: Request) -> None:
        if self.token and not self._has_token(request):
            raise HTTPException(401, "send the header Authorization: Bearer TOKEN", {"WWW-Authenticate": "Bearer"})


async def _file(request: Request) -> Response:
    name, kind = FILES[request.scope["path"]]
    content = files("nhlora_hf.serving").joinpath(name).read_bytes()
    return Response(content, media_type=kind, headers={"Content-Security-Policy": POLICY})


def _release_frames(error: BaseException | None) -> None:
    """Their variables hold the upload, in a cycle with the error that would last until the next garbage collection."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
