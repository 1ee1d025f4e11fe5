"""`nhlora serve` and `nhlora studio`. For an exported folder or a compiled model, `serve` imports no torch."""

import argparse
import logging
import math
import os
import secrets
import sys
import threading
import webbrowser
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock, Timeout

from nhlora_hf.errors import NHLoraError, as_user_error, require, require_extra
from nhlora_hf.handler import INSTALL_HEIC, MAX_PIXELS, MODEL_NAME, EndpointHandler, Model, Parameters
from nhlora_hf.serving.versions import Versions
from nhlora_hf.serving.web import TOKEN_VARIABLE, address_of, listening, run
from nhlora_hf.storage.download import locate_adapter
from nhlora_hf.studio.app import studio_app
from nhlora_hf.studio.project import Project
from nhlora_hf.studio.session import Studio
from nhlora_hf.text import expand_home

logger = logging.getLogger(__name__)

HUB_POLL_SECONDS = 60


def serve(options: argparse.Namespace) -> None:
    require_extra("serve", "nhlora serve", "prometheus_client")
    from nhlora_hf.serving.app import Limits, Service

    for name in ("max_body_mb", "max_megapixels", "max_queue", "max_batch"):
        require(0 < getattr(options, name) < 1e6, f"{name} must be above 0, and below a million")
    require(options.max_megapixels * 1e6 <= MAX_PIXELS, f"max_megapixels is at most {MAX_PIXELS // 10**6}")
    require(0 <= options.reload_seconds < 1e6, "reload_seconds must be 0 or more, and below a million")
    token = os.environ.get(TOKEN_VARIABLE) if options.token is None else options.token
    require(token != "", f"the token is empty; give one, or leave out --token and {TOKEN_VARIABLE}")
    require(not (token and options.no_token), f"--no_token contradicts --token or {TOKEN_VARIABLE}; leave out one")
    require(not options.heic or find_spec("pillow_heif"), f"--heic needs a decoder; {INSTALL_HEIC}")
    body_bytes, pixels = int(options.max_body_mb * 1e6), int(options.max_megapixels * 1e6)
    limits = Limits(body_bytes, pixels, options.max_queue, options.max_batch, options.heic)
    with as_user_error("cannot serve", ValueError):
        defaults = Parameters.read({key: getattr(options, key) for key in ("top_k", "reject", "reject_rate")})

    with listening(options.host, options.port, local_only=not (token or options.no_token)) as listener:
        with as_user_error(f"cannot serve {options.adapter}", ValueError):
            versions = Versions(partial(_locate, options.adapter), partial(_load, options), defaults)
        stop, seconds = threading.Event(), options.reload_seconds
        if seconds:
            seconds = seconds if Path(expand_home(options.adapter)).exists() else max(seconds, HUB_POLL_SECONDS)
            threading.Thread(target=versions.watch, args=(seconds, stop), daemon=True).start()
        app = Service(versions, limits, defaults, token).app()
        print(f"serving {len(versions.current.model.classes)} classes at {address_of(listener)}", flush=True)
        try:
            run(app, listener)
        finally:
            stop.set()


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


def studio(options: argparse.Namespace) -> None:
    token = secrets.token_urlsafe(24)
    with listening("127.0.0.1", options.port, local_only=True) as listener:
        project = Project(options.folder)
        lock = FileLock(project.root / ".studio/lock", blocking=False)
        with as_user_error(f"another studio has {options.folder} open", Timeout, advice="use that one, or stop it"):
            lock.acquire()
        own = Studio(project, {"base_model": options.base_model, "image_size": options.image_size})
        threading.Thread(target=own.work_in_background, daemon=True).start()
        threading.Thread(target=own.warm_up, daemon=True).start()
        address = f"{address_of(listener)}/?token={token}"
        print(f"The studio is at {address}\nPress Ctrl+C to stop it.", flush=True)
        if sys.stdout.isatty() and not options.no_browser:
            _open_browser(own.work / "open.html", address)
        try:
            run(studio_app(own, token), listener)
        finally:
            own.close()


def _open_browser(page: Path, address: str) -> None:
    """By way of a private file, as other users could read the token among a process's arguments."""
    page.touch(0o600)
    page.write_text(f'<meta http-equiv="refresh" content="0;url={address}">')
    webbrowser.open(page.as_uri())
