"""What the server and the studio share: a FastAPI application, and the socket that it listens on."""

import ipaddress
import socket
from typing import Any, cast

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from nhlora_hf import __version__
from nhlora_hf.errors import as_user_error, require

TOKEN_VARIABLE = "NHLORA_TOKEN"


def make_app(title: str) -> FastAPI:
    """Each refusal is `{"error": REASON}`. FastAPI's own documentation pages are off, as they load from other hosts."""
    silent = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
    app = FastAPI(
        telemetry=cast(Any, silent),
        title=title,
        version=__version__,
        docs_url=None,
        redoc_url=None,
    )
    app.add_exception_handler(HTTPException, refusal)
    return app


def refusal(request: Request, error: Any) -> Response:
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)


def listening(host: str, port: int, local_only: bool) -> socket.socket:
    """Bound before the model loads, so that a port in use is known at once."""
    require(0 <= port < 2**16, "port must be between 0 and 65535")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with as_user_error(
        f"cannot listen on {host}:{port}", OSError, UnicodeError, advice="choose another --host or --port"
    ):
        address = socket.getaddrinfo(host or None, port, family, socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0][4]
        require(
            not local_only or ipaddress.ip_address(address[0]).is_loopback,
            f"anyone who can reach {address[0]} could use this server; set {TOKEN_VARIABLE} to require a token, or "
            "pass --no_token if that is meant",
        )
        listener = socket.create_server(address, family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply's body would wait 40 ms
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def run(app: FastAPI, listener: socket.socket) -> None:
    """Until the process is interrupted."""
    uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none")).run([listener])
