"""`nhlora serve`. For an exported folder or a compiled model it imports no torch."""

import argparse
import logging
import math
import os
import threading
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from nhlora_hf.errors import NHLoraError, as_user_error, require, require_extra
from nhlora_hf.handler import INSTALL_HEIC, MAX_PIXELS, MODEL_NAME, EndpointHandler, Model, Parameters
from nhlora_hf.serving.versions import Versions
from nhlora_hf.serving.web import TOKEN_VARIABLE, address_of, listening, run
from nhlora_hf.storage.download import locate_adapter
from nhlora_hf.text import expand_home

HUB_POLL_SECONDS = 60
logger = logging.getLogger(__name__)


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
