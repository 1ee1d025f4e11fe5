"""`nhlora serve`. For an exported folder or a compiled model it imports no torch."""

import argparse
import ipaddress
import logging
import math
import os
import socket
import threading
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from nhlora_hf.errors import NHLoraError, as_user_error, require, require_extra
from nhlora_hf.handler import INSTALL_HEIC, MAX_PIXELS, MODEL_NAME, EndpointHandler, Model, Parameters
from nhlora_hf.serving.versions import Versions
from nhlora_hf.storage.download import locate_adapter
from nhlora_hf.text import expand_home

TOKEN_VARIABLE = "NHLORA_TOKEN"
HUB_POLL_SECONDS = 60
logger = logging.getLogger(__name__)


def serve(options: argparse.Namespace) -> None:
    require_extra("serve", "nhlora serve", "prometheus_client")
    import uvicorn

    from nhlora_hf.serving.app import Limits, Service

    for name in ("max_body_mb", "max_megapixels", "max_queue", "max_batch"):
        require(0 < getattr(options, name) < 1e6, f"{name} must be above 0, and below a million")
    require(options.max_megapixels * 1e6 <= MAX_PIXELS, f"max_megapixels is at most {MAX_PIXELS // 10**6}")
    require(0 <= options.reload_seconds < 1e6, "reload_seconds must be 0 or more, and below a million")
    require(0 <= options.port < 2**16, "port must be between 0 and 65535")
    token = os.environ.get(TOKEN_VARIABLE) if options.token is None else options.token
    require(token != "", f"the token is empty; give one, or leave out --token and {TOKEN_VARIABLE}")
    require(not (token and options.no_token), f"--no_token contradicts --token or {TOKEN_VARIABLE}; leave out one")
    require(not options.heic or find_spec("pillow_heif"), f"--heic needs a decoder; {INSTALL_HEIC}")
    body_bytes, pixels = int(options.max_body_mb * 1e6), int(options.max_megapixels * 1e6)
    limits = Limits(body_bytes, pixels, options.max_queue, options.max_batch, options.heic)
    with as_user_error("cannot serve", ValueError):
        defaults = Parameters.read({key: getattr(options, key) for key in ("top_k", "reject", "reject_rate")})

    with _listening(options.host, options.port, local_only=not (token or options.no_token)) as listener:
        with as_user_error(f"cannot serve {options.adapter}", ValueError):
            versions = Versions(partial(_locate, options.adapter), partial(_load, options), defaults)
        host, port = listener.getsockname()[:2]
        stop, seconds = threading.Event(), options.reload_seconds
        if seconds:
            seconds = seconds if Path(expand_home(options.adapter)).exists() else max(seconds, HUB_POLL_SECONDS)
            threading.Thread(target=versions.watch, args=(seconds, stop), daemon=True).start()
        app = Service(versions, limits, defaults, token).app()
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        print(f"serving {len(versions.current.model.classes)} classes at {address}", flush=True)
        try:
            uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none")).run([listener])
        finally:
            stop.set()


def _listening(host: str, port: int, local_only: bool) -> socket.socket:
    """Bound before the model loads, so that a port in use is known at once."""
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


def _locate(location: str) -> tuple[Path, str | None]:
    folder = Path(expand_home(location))
    if (folder / MODEL_NAME).exists():
        return folder.resolve(), None
    located = locate_adapter(location, exports=True)
    return located.folder.resolve(), located.stale


def _load(options: argparse.Namespace, folder: Path) -> Model:
    """An export runs on the package's handler, and never on the file of that name in its folder."""
    if (folder / MODEL_NAME).exists():
        require(options.precision in (None, "auto"), "an export keeps its precision; leave out --precision")
        require(options.backend in ("auto", "onnxruntime"), "an export runs on onnxruntime; leave out --backend")
        require(options.base_model is None, "an export holds its own backbone; leave out --base_model")
        require_extra("export", "serving an export", "onnxruntime")
        try:
            return EndpointHandler(folder)
        except Exception as error:  # ONNX Runtime's have no common base
            raise NHLoraError(f"the export is damaged: {error}") from error
    from nhlora_hf.cli.predict import load_model, requested_route

    is_local = Path(expand_home(options.adapter)).exists()  # the Hub's id also leads to what the snapshot lacks
    adapter = str(folder) if is_local else f"{options.adapter.partition('@')[0]}@{folder.name}"
    model = load_model(adapter, options.base_model, requested_route(options), images=math.inf)
    logger.warning("backend: %s", model.route)
    return model
