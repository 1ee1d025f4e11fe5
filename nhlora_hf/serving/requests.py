"""From a request's body, in any of its three forms, to an image file's bytes and the parameters."""

import asyncio
import json
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from nhlora_hf.handler import from_base64

UPLOAD_SECONDS = 30
MAX_FIELDS = 8
MAX_JSON_VALUES = 64  # a request has a handful, and millions would hold up every other while they were parsed


async def read_request(request: Request, max_bytes: int) -> tuple[bytes, dict[str, Any]]:
    """The body's parameters override the query's. Whatever is wrong is an `HTTPException` or a `ValueError`."""
    body, kind = await _body(request, max_bytes), request.headers.get("content-type", "").lower()
    parameters = _typed(request.query_params)
    if kind.startswith("multipart/form-data"):
        image, fields = await _form(request, body)
        return image, parameters | _typed(fields)
    if kind.startswith("application/json") or body.startswith(b"{"):
        if body.count(b",") + body.count(b"[") + body.count(b"{") > MAX_JSON_VALUES:
            raise ValueError("the JSON holds too many values; send one image in base64, as inputs")
        try:
            content = json.loads(body)
        except ValueError as error:
            raise ValueError("the body is not valid JSON") from error
        if not isinstance(content, dict) or not isinstance(given := content.get("parameters") or {}, dict):
            raise ValueError('send {"inputs": BASE64, "parameters": {...}}')
        return from_base64(content.get("inputs")), parameters | {k: v for k, v in given.items() if v is not None}
    return body, parameters


async def _body(request: Request, max_bytes: int) -> bytes:
    too_long, body = HTTPException(413, f"the body is over the limit of {max_bytes:,} bytes"), bytearray()
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_long
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise too_long
    except (TimeoutError, ClientDisconnect) as error:
        raise HTTPException(408, f"the body did not arrive within {UPLOAD_SECONDS} seconds") from error
    return bytes(body)


async def _form(request: Request, body: bytes) -> tuple[bytes, dict[str, str]]:
    async def stream() -> AsyncGenerator[bytes, None]:
        yield body

    parser = MultiPartParser(request.headers, stream(), max_files=1, max_fields=MAX_FIELDS)
    parser.spool_max_size = len(body)  # no upload reaches the disk
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise ValueError(error.message) from error
    files = [await part.read() for part in form.values() if isinstance(part, UploadFile)]
    fields = {name: part for name, part in form.items() if isinstance(part, str)}
    await form.close()
    if not files:
        raise ValueError("the form holds no file")
    return files[0], fields


def _typed(fields: Mapping[str, str]) -> dict[str, Any]:
    """Numbers and truth values, from a query or a form. `Parameters` refuses what is left as text."""

    def value(text: str) -> Any:
        for kind in (int, float):
            try:
                return kind(text)
            except ValueError:
                continue
        return {"true": True, "false": False, "": True}.get(text.lower(), text)

    return {name: value(text) for name, text in fields.items()}
