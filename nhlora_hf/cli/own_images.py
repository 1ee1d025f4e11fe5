"""`nhlora learn`, `predict`, `evaluate`, `review`, `inspect`, `edit`, `export` and `push`."""

import argparse
import logging
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

from nhlora_hf.classifier.classifier import Classifier
from nhlora_hf.classifier.predicting import BATCH_SIZE, Prediction
from nhlora_hf.cli import verdicts
from nhlora_hf.cli.output import how_it_trained, percent, say, say_csv, say_json, show_classes, show_inspection
from nhlora_hf.cli.settings import ColumnKeys, DryRun, ModelKeys, Settings
from nhlora_hf.data.images import open_image, pixel_digests
from nhlora_hf.data.sources import list_images
from nhlora_hf.errors import require, shortlist
from nhlora_hf.storage import publish
from nhlora_hf.storage.delivery import require_writable
from nhlora_hf.trainer.arguments import ContinualArguments

FAILED_GATE = 3  # exit status
READING = ("split", "skip_unreadable", "image_column", "label_column")


@dataclass
class LearnKeys(DryRun):
    adapter: str | None = None
    replace: bool = False
    unlabeled: bool = False
    hold_back: bool = True
    drop_suspects: bool = False
    rehearse: str | None = None


def learn(options: argparse.Namespace) -> None:
    settings = Settings.read([], options.flags)
    settings.require_only(LearnKeys, ModelKeys, ColumnKeys, ContinualArguments)
    keys, model, training = LearnKeys(**settings.given(LearnKeys)), settings.given(ModelKeys), settings.training()
    require("output_dir" in training or keys.dry_run, "pass --output_dir, the folder for the new adapter")
    require(keys.adapter or not keys.unlabeled, "--unlabeled adapts the classes of an adapter; pass --adapter")
    if keys.adapter is None:
        fresh = ModelKeys(**model)
        classifier = Classifier.create(fresh.base_model, image_size=fresh.image_size, config=fresh.config())
    else:
        fixed = sorted(set(model) - {"base_model"})
        require(not fixed, f"an adapter keeps its own {shortlist(fixed)}; leave that out, or start without --adapter")
        classifier = Classifier.load(keys.adapter, base_model=model.get("base_model"))
    columns = settings.given(ColumnKeys)
    kind = {key: getattr(keys, key) for key in ("replace", "unlabeled", "hold_back", "drop_suspects", "rehearse")}
    if keys.dry_run:
        with tempfile.TemporaryDirectory() as stand_in:
            output_dir = training.pop("output_dir", stand_in)
            classifier.learn(options.data, output_dir, **kind, **columns, dry_run=True, **training)
        say("dry run: nothing was trained or written")
        return

    entry = classifier.learn(options.data, **kind, **columns, **training)
    if entry.get("held_back"):
        show_classes("On images held back from training, which were learnt afterwards", entry["held_back"])
    checked = (entry.get("held_back") or {}).get("classes", {})
    if unchecked := [name for name in entry["classes"] if name not in checked]:
        say(f"not checked, as no image was held back: {shortlist(unchecked)}")
    if keys.unlabeled:
        say("nothing could be checked without labels: use `evaluate --against` on a few labelled images")
    elif untested := len(set(classifier.classes) - set(entry["classes"])):
        gate = f"nhlora evaluate {training['output_dir']} CHECKS --against {keys.adapter}"
        why = "rehearsed images are no fair test" if keys.rehearse else "no image of them is kept"
        say(f"old classes were not tested ({untested}), as {why}. To test them: {gate}")
    if entry["head_only"]:
        say(f"only the head was fitted: {entry['head_only']}")
    else:
        say(how_it_trained(entry) if "effort" in entry else "the adapter was trained")
    if "base_model" in model and Path(model["base_model"]).expanduser().is_dir():
        say("adapter_config.json names the base model by its whole path, which `nhlora push` leaves out")
    say(f"saved {training['output_dir']}: {len(classifier.classes)} classes, {entry['new_classes']} of them new")


def _load(adapter: str, base_model: str | None) -> Classifier:
    device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    return Classifier.load(adapter, base_model=base_model).to(device)


def predict(options: argparse.Namespace) -> None:
    require(not (options.json and options.csv), "choose one of --json and --csv")
    images, places = list_images(options.paths, options.image_column), shortlist(list(map(str, options.paths)))
    require(images, f"no images in {places}")
    classifier = _load(options.adapter, options.base_model)
    readable = pixel_digests(lambda i: open_image(images[i][1], images[i][0]), len(images), options.skip_unreadable)
    require(readable, f"nothing was scored, as no image in {places} is readable")
    images = [images[i] for i in readable]
    for start in range(0, len(images), BATCH_SIZE):
        names, sources = zip(*images[start : start + BATCH_SIZE], strict=True)
        predictions = classifier.predict(
            sources, top_k=options.top_k, reject=options.reject, reject_rate=options.reject_rate
        )
        if options.csv and not start:
            ranks = range(1, len(predictions[0].top) + 1) if options.top_k > 1 else ()
            say_csv(
                ["path", "label", "score", "novelty", *(f"{k}_{n}" for n in ranks for k in ("class", "probability"))]
            )
        for file, prediction in zip(names, predictions, strict=True):
            _show_prediction(file, prediction, options)


def _show_prediction(file: str, prediction: Prediction, options: argparse.Namespace) -> None:
    line = {"path": file, "label": prediction.label, "score": prediction.score, "novelty": prediction.novelty}
    top = prediction.top if options.top_k > 1 else []
    if options.json:
        say_json(line | ({"top": [{"label": label, "score": score} for label, score in top]} if top else {}))
    elif options.csv:
        say_csv([*line.values(), *(cell for pair in top for cell in pair)])
    else:
        answers = ", ".join(f"{label} ({percent(score)}%)" for label, score in prediction.top)
        answers += "" if prediction.novelty is None else f"; novelty {prediction.novelty:.2f}"
        say(f"{file}: {answers}" if prediction.label else f"{file}: none of these; nearest is {answers}")


def evaluate(options: argparse.Namespace) -> int:
    require(0 <= options.tolerance <= 1, "tolerance is a fraction between 0 and 1: 0.05 allows a drop of 5 points")
    classifier = _load(options.adapter, options.base_model)
    given = {key: getattr(options, key) for key in (*READING, "min_recall", "reject", "reject_rate")}
    old = options.against and _load(options.against, options.base_model)
    report = classifier.evaluate(options.data, against=old, **given)
    failed = [entry["class"] for entry in report.get("worse", []) if entry["drop"] > options.tolerance + 1e-9]
    if options.json:
        say_json(report)
    else:
        if report["split"]:
            say(f"split: {report['split']}")
        verdicts.show_errors(report["errors"])
        if len(classifier.classes) > 1:
            show_classes("By class", report)
        else:
            say(f"no accuracy: an adapter of one class gives that answer to all {report['images']} images")
        if report["unknown_classes"]:
            say(f"not scored, as the adapter does not know them: {shortlist(report['unknown_classes'])}")
        if "rejection" in report:
            verdicts.show_rejection(report["rejection"])
        if options.against:
            verdicts.show_comparison(report, failed, options.tolerance)
        if options.min_recall is not None:
            verdicts.show_low_recall(report, options.min_recall)
    return FAILED_GATE if failed or report.get("below_min_recall") else 0


def review(options: argparse.Namespace) -> None:
    require_writable(options.output_dir)
    given = {key: getattr(options, key) for key in (*READING, "unlabeled", "max_images")}
    found = _load(options.adapter, options.base_model).review(options.data, options.output_dir, **given)
    verdicts.show_review(found, options.output_dir)


def inspect(options: argparse.Namespace) -> None:
    found = Classifier.load(options.adapter, base_model=options.base_model).inspect()
    (say_json if options.json else show_inspection)(found)


def edit(options: argparse.Namespace) -> None:
    require_writable(Path(options.output_dir))
    for pairs in (options.rename, options.merge):
        require(len(dict(pairs)) == len(pairs), "a class is renamed or merged twice; keep one of the two")
    classifier = Classifier.load(options.adapter, base_model=options.base_model)
    classifier.edit(rename=dict(options.rename), merge=dict(options.merge), retire=options.retire)
    classifier.save(options.output_dir)
    say(f"saved {options.output_dir}: {len(classifier.classes)} classes")


def export(options: argparse.Namespace) -> None:
    require_writable(Path(options.output_dir))
    classifier = Classifier.load(options.adapter, base_model=options.base_model)
    # The exporter's remarks are about torch's own code, and about operators that we do not use.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        classifier.export(options.output_dir, reject_rate=options.reject_rate)
    say(f"exported {len(classifier.classes)} classes to {options.output_dir}")


def push(options: argparse.Namespace) -> None:
    tags = publish.push(options.source, options.repo, private=not options.public, license=options.license)
    say(f"published {', '.join(tags)} to {options.repo}" if tags else f"{options.repo} already has every task")
