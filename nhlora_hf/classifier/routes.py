"""Choosing the runtime and the precision in which a classifier predicts.

A route qualifies if its scores on some synthetic images stay within `TOLERANCE` of torch's in float32. `auto` takes
the fastest that does. Compiling takes ten seconds or more, so a small job answers with torch, and leaves it to a
process in the background: this module, run as a program.
"""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from nhlora_hf.backbones.precision import Precision, chosen_precision, is_wide
from nhlora_hf.classifier.loading import Scorer, load_model
from nhlora_hf.defaults import BACKENDS, PRECISIONS
from nhlora_hf.errors import NHLoraError, first_line, require, require_extra, require_known
from nhlora_hf.handler import Parameters
from nhlora_hf.learning.interface import is_nhlora
from nhlora_hf.serving.cache import CacheEntry, Compiled, Stored
from nhlora_hf.serving.export import model_config, onnx_program
from nhlora_hf.serving.runtimes import Route, RoutedModel, compile_graph
from nhlora_hf.storage.download import locate_adapter
from nhlora_hf.tuner.adapter import Adapter

TOLERANCE = {"float32": 0.001, "bfloat16": 0.05}  # of any score, which runs from 0 to 1
PROBE_SIDES = (2, 4, 8, 16)  # each probe is a seeded grid of random colours, enlarged
WAIT_FROM = 100  # images. A job of this many waits for the compiler
TORCH_HANDICAP = 1.25  # torch must be this much faster to be chosen, as it takes seconds longer to start
RUNTIMES = {"openvino": ("bfloat16", "float32"), "onnxruntime": ("float32",)}
logger = logging.getLogger(__name__)


def check_request(request: Route) -> None:
    """Refuse a backend or a precision that cannot be had."""
    require_known([request.backend], BACKENDS, "backend")
    require_known([request.precision], PRECISIONS, "precision")
    if request.backend in RUNTIMES:
        require_extra("fast", f"the backend {request.backend}", request.backend, "onnxscript")
        require(
            request.precision in ("auto", *RUNTIMES[request.backend]),
            f"{request.backend} does not run in {request.precision}; choose openvino or torch",
        )


def choose_model(live: Scorer, request: Route, stored: Stored | None, images: float) -> RoutedModel:
    """The model that is to answer.

    Args:
        live: The classifier's own model, in float32 unless the user has lowered it.
        request: What the user asked for.
        stored: Where the classifier is stored as it is now, if it is.
        images: How many there are to score.
    """
    is_named = request.backend in RUNTIMES
    if not is_nhlora(live.model) or not live.classes:
        require(not is_named, f"{request.backend} needs an NH-LoRA adapter that has learnt a class; choose torch")
        return live
    adapter = Adapter(live.model)
    require(not is_named or adapter.device.type == "cpu", f"{request.backend} runs on the CPU; choose torch")
    is_worthwhile = stored and adapter.device.type == "cpu" and is_wide(adapter.backbone.width)
    if not is_named and not (is_worthwhile and any(_candidates(adapter, request))):
        return _in_torch(live, request)
    compiled: Compiled | None
    if stored is None:
        compiled = _compile(live, request)
    else:
        compiled = CacheEntry(stored, request).read()
        if compiled is None and (is_named or images >= WAIT_FROM):
            logger.warning("compiling the model for this machine, once")
            compiled = _compile_and_keep(live, request, stored, wait=True)
        elif compiled is None:
            _compile_in_background(adapter, request, stored)
    return (compiled and compiled.model()) or _in_torch(live, request)


def _candidates(adapter: Adapter, request: Route) -> Iterator[list[Route]]:
    """The installed runtimes that could serve a request, by precision, the faster precision first."""
    is_open = request.precision == "auto"
    lowest = chosen_precision("auto", adapter.device, adapter.backbone.width) if is_open else request.precision
    backends = [name for name in RUNTIMES if request.backend in ("auto", name) and find_spec(name)]
    for precision in dict.fromkeys([lowest, "float32"] if is_open else [lowest]):
        routes = [Route(name, precision) for name in backends if precision in RUNTIMES[name]]
        if routes and find_spec("onnxscript"):
            yield routes


def _in_torch(live: Scorer, request: Route) -> Scorer:
    """The live model, or a copy in bfloat16 if that was asked for, or is faster and qualifies."""
    adapter = Adapter(live.model)
    if live.route.precision != "float32" or adapter.model.dtype != torch.float32:  # the user has lowered it
        return live
    if chosen_precision(request.precision, adapter.device, adapter.backbone.width) == "float32":
        return live
    copy = adapter.working_copy()
    Precision(copy.backbone).set("bfloat16")
    lowered, probes = Scorer(copy.model, live.processor, "bfloat16"), _probes(live)
    if request.precision == "bfloat16" or _qualifies(lowered, _try(lowered, probes)[0], _try(live, probes)[0]):
        return lowered
    return live


def _compile(live: Scorer, request: Route) -> Compiled:
    """Try each candidate, and keep the fastest that qualifies. A precision that the user named needs no check."""
    adapter, probes = Adapter(live.model), _probes(live)
    config = model_config(adapter, live.processor)
    has_gpu = torch.cuda.is_available() or torch.backends.mps.is_available()
    facts: dict[str, Any] = {"classes": live.classes, "config": config, "has_rates": live.has_rates, "has_gpu": has_gpu}
    exact, _ = _try(live, probes)
    timed: list[tuple[float, Compiled]] = []
    problem = f"cannot do what {type(live.processor).__name__} does" if config.get("needs_processor") else None
    for routes in () if problem else _candidates(adapter, request):
        try:
            program = onnx_program(adapter, torch.from_numpy(probes[:1]), routes[0].precision)
            onnx = program.model_proto.SerializeToString()
            for route in routes:
                compiled = Compiled(route, graph=compile_graph(route.backend, onnx), **facts)
                model = compiled.model()
                assert model is not None
                found, seconds = _try(model, probes)
                if request.precision == "bfloat16" or _qualifies(model, found, exact):
                    timed.append((seconds, compiled))
        except Exception as error:  # the exporter's and the runtimes' have no common base
            problem = f"cannot run this model ({first_line(error)})"
        if timed:
            break
    if request.backend == "auto":
        rival = _in_torch(live, request)
        timed.append((TORCH_HANDICAP * _try(rival, probes)[1], Compiled(rival.route, **facts)))
    if not timed:
        raise NHLoraError(f"{request.backend} {problem or 'gives other scores than torch'}; choose the backend torch")
    return min(timed, key=lambda each: each[0])[1]


def _compile_and_keep(live: Scorer, request: Route, stored: Stored, wait: bool) -> Compiled | None:
    """Without `wait`, it does nothing if the result could not be stored, or another process is at work on it."""
    entry = CacheEntry(stored, request)
    with entry.claimed(wait) as is_claimed:
        if not (is_claimed or wait):
            return None
        compiled = entry.read()
        if compiled is None:
            compiled, base = _compile(live, request), Path(Adapter(live.model).model.name_or_path)
            # Without its scores, the adapter may be one of format 1 whose state the Hub did not deliver this time.
            if is_claimed and (live.has_rates or Adapter(live.model).config.format_version > 1):
                with suppress(OSError):
                    entry.write(compiled, base.resolve() if base.is_dir() else None)
    return compiled


def _compile_in_background(adapter: Adapter, request: Route, stored: Stored) -> None:
    if not all(type(part).__module__.startswith("nhlora_hf.") for part in (adapter.head, adapter.backbone)):
        return  # a new process would not know the user's own head or backbone
    with CacheEntry(stored, request).claimed(wait=False) as is_free:
        if not is_free:
            return
    words = [sys.executable, "-P", "-m", __name__, stored.located.location, stored.base_model or "", request.precision]
    silent: dict[str, Any] = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    with suppress(OSError):
        subprocess.Popen(words, start_new_session=True, **silent)


def _probes(model: RoutedModel) -> np.ndarray:
    chance = np.random.default_rng(0)
    grids = [Image.fromarray(chance.integers(256, size=(side, side, 3), dtype=np.uint8)) for side in PROBE_SIDES]
    return np.stack([model.prepare(grid.resize((256, 256), Image.Resampling.BICUBIC)) for grid in grids])


def _try(model: RoutedModel, probes: np.ndarray) -> tuple[np.ndarray, float]:
    """Every score of every probe, and the least CPU time that one took, which other programs hardly change."""
    found, times = [], []
    for pixels in probes:
        start = time.process_time()
        (scored,) = model.score(pixels[None])
        times.append(time.process_time() - start)
        line = Parameters(top_k=len(model.classes)).answer(model, scored)
        by_label = {entry["label"]: entry["score"] for entry in line["top"]}
        found.append([*map(by_label.get, model.classes), line["novelty"] or 0, line.get("anomaly", 0)])
    return np.array(found), min(times)


def _qualifies(model: RoutedModel, found: np.ndarray, exact: np.ndarray) -> bool:
    return bool(np.abs(found - exact).max() <= TOLERANCE[model.route.precision])


def load_stored(location: str | Path, base_model: str | None) -> tuple[Any, Any, Stored | None]:
    """As `load_model`, and its place in the cache. It has none if its files changed while they were read."""
    located = locate_adapter(location)
    before = Stored.read(located, base_model)
    model, processor = load_model(located, base_model)
    return model, processor, before if Stored.read(located, base_model) == before else None


def main(location: str, base_model: str, precision: str) -> None:
    if hasattr(os, "nice"):
        os.nice(10)
    model, processor, stored = load_stored(location, base_model or None)
    request = Route("auto", precision)
    if stored:
        _compile_and_keep(Scorer(model.eval(), processor), request, stored, wait=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
