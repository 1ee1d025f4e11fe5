"""From a request's body, in any of its forms, to an image file's bytes and the parameters."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, Callable
from typing import Any

from starlette.datastructures import ImmutableMultiDict, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from nhlora_hf.handler import from_base64, parsed, request_parameters

UPLOAD_SECONDS = 30
MAX_FIELDS = 8
BASE64_START = re.compile(rb"data:|[A-Za-z0-9+/]{24}")  # no image file begins like this
MAX_JSON_VALUES = (
    1024  # a request has a handful beside `only`, and millions would hold up every other while they were parsed
)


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
