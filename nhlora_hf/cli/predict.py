"""`nhlora predict`: each line is written as soon as it is known. With a compiled model, it imports no torch."""

import argparse
import json
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from nhlora_hf.classifier.predicting import outcomes, parameters_for
from nhlora_hf.cli.main import quieten_libraries
from nhlora_hf.cli.output import percent, say, say_csv, say_json
from nhlora_hf.data.images import Source, decode_all, report_unreadable
from nhlora_hf.data.sources import list_images
from nhlora_hf.distributed import interleave, join_launched_processes, local_rank, rank, world_size
from nhlora_hf.errors import NHLoraError, require, shortlist
from nhlora_hf.handler import UNKNOWN_DEFECT
from nhlora_hf.serving.cache import CacheEntry, Stored
from nhlora_hf.serving.runtimes import Route, RoutedModel
from nhlora_hf.storage.download import for_every_host, locate_adapter
from nhlora_hf.text import expand_home

if TYPE_CHECKING:
    from nhlora_hf.classifier.classifier import Classifier

BAR_DELAY_SECONDS = 2
LOGGED_BAR_SECONDS = 30  # between two updates, where stderr is no terminal
logger = logging.getLogger(__name__)


def requested_route(options: argparse.Namespace) -> Route:
    return Route.requested(options.backend, options.precision)


def load_classifier(adapter: str, base_model: str | None, request: Route) -> "Classifier":
    """On the best device that the backend can use."""
    quieten_libraries()
    import torch

    from nhlora_hf.classifier.classifier import Classifier

    device = "cpu"
    if request.backend in ("auto", "torch") and torch.cuda.is_available():
        device = f"cuda:{local_rank() % torch.cuda.device_count()}"
    elif request.backend in ("auto", "torch") and torch.backends.mps.is_available():
        device = "mps"
    classifier = Classifier.load(adapter, base_model=base_model, backend=request.backend)
    return classifier.to(device, precision=request.precision)


def load_model(adapter: str, base_model: str | None, request: Route, images: float) -> RoutedModel:
    """What is to answer for this many images: from the cache if it is there, and else by way of torch."""
    if request.backend != "torch":
        located = locate_adapter(adapter)
        compiled = CacheEntry(Stored.read(located, base_model and expand_home(base_model)), request).read()
        if compiled and not (compiled.has_gpu and request.backend == "auto") and (model := compiled.model()):
            if located.stale:
                logger.warning("%s", located.stale)
            return model
    return load_classifier(adapter, base_model, request)._routed(images)


def predict(options: argparse.Namespace) -> None:
    require(not (options.json and options.csv), "choose one of --json and --csv")
    images, places = list_images(options.paths, options.image_column), shortlist(list(map(str, options.paths)))
    require(images, f"no images in {places}")
    join_launched_processes()
    request, adapter = requested_route(options), for_every_host(options.adapter)
    draw = _heat_maps(adapter, options) if options.heat_maps and rank() == 0 else None
    model = load_model(adapter, options.base_model, request, len(images))
    parameters = parameters_for(
        model, **{key: getattr(options, key) for key in ("top_k", "reject", "reject_rate", "only")}
    )
    own = outcomes(model, images[rank() :: world_size()])
    lines = (each if isinstance(each, NHLoraError) else parameters.answer(model, each) for each in own)
    scored = 0
    with _bar(len(images)) as bar:
        for index, line in enumerate(interleave(lines)):
            if isinstance(line, NHLoraError):
                # So that one attempt names all the files to repair.
                others = [] if options.skip_unreadable else filter(None, decode_all(images[index + 1 :]))
                if rank() == 0 or not options.skip_unreadable:
                    report_unreadable([str(line), *map(str, others)], options.skip_unreadable)
            else:
                if rank() == 0:
                    line |= {"heat_map": draw(index, *images[index])} if draw else {}
                    _show({"path": images.name(index)} | line, options, first=not scored)
                scored += 1
            bar.update()
    require(scored, f"nothing was scored, as no image in {places} is readable")
    if "auto" in request and rank() == 0:
        logger.warning("backend: %s", model.route)


def _heat_maps(adapter: str, options: argparse.Namespace) -> Callable[[int, str, Source], str]:
    """What saves an image's heat map, and gives its path. The number keeps images of one name apart."""
    from nhlora_hf.storage.delivery import require_writable

    require_writable(options.heat_maps)
    classifier = load_classifier(adapter, options.base_model, Route("torch", "float32"))
    options.heat_maps.mkdir(parents=True, exist_ok=True)

    def draw(index: int, name: str, source: Source) -> str:
        path = options.heat_maps / f"{index + 1:04d}-{Path(name).stem:.50}.jpg"
        classifier.heat_map(source).save(path, quality=90, comment=b"")
        return str(path)

    return draw


def _bar(total: int) -> tqdm:
    """On a terminal, the lines themselves show the progress, and would tear a bar."""
    pause = 0.2 if sys.stderr.isatty() else LOGGED_BAR_SECONDS
    hidden = rank() != 0 or sys.stdout.isatty()
    return tqdm(total=total, unit="image", disable=hidden, delay=max(BAR_DELAY_SECONDS, pause), mininterval=pause)


def _show(line: dict[str, Any], options: argparse.Namespace, first: bool) -> None:
    top = line.pop("top")
    shown = top if options.top_k > 1 else []
    if options.json:
        say_json(line | ({"top": shown} if shown else {}))
    elif options.csv:
        if "labels" in line:
            line["labels"] = json.dumps([entry["label"] for entry in line["labels"]], ensure_ascii=False)
        if first:
            say_csv([*line, *(f"{key}_{n}" for n in range(1, len(shown) + 1) for key in ("class", "probability"))])
        say_csv([*line.values(), *(cell for entry in shown for cell in entry.values())])
    else:
        say(f"{line['path']}: {_in_words(line, top)}")


def _in_words(line: dict[str, Any], top: list[dict[str, Any]]) -> str:
    answers = ", ".join(f"{entry['label']} ({percent(entry['score'])}%)" for entry in line.get("labels") or top)
    if "anomaly" in line:
        return f"{answers if line['label'] else UNKNOWN_DEFECT}; anomaly {line['anomaly']:.2f}"
    answers += "" if line["novelty"] is None else f"; novelty {line['novelty']:.2f}"
    return answers if line["label"] else f"none of these; nearest is {answers}"
