"""`nhlora learn`, `predict`, `evaluate`, `inspect`, `edit`, `export` and `push`."""

import argparse
import logging
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nhlora_hf.classifier.classifier import BATCH_SIZE, Classifier
from nhlora_hf.cli.output import percent, say, say_json, show_classes, show_inspection, table, what_was_done
from nhlora_hf.cli.settings import ColumnKeys, DryRun, ModelKeys, Settings
from nhlora_hf.data.images import open_image, pixel_digests
from nhlora_hf.data.sources import list_images
from nhlora_hf.errors import require, shortlist
from nhlora_hf.storage import publish
from nhlora_hf.storage.delivery import require_writable
from nhlora_hf.trainer.arguments import ContinualArguments

GOT_WORSE = 3  # exit status


@dataclass
class LearnKeys(DryRun):
    adapter: str | None = None
    replace: bool = False
    unlabeled: bool = False
    hold_back: bool = True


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
    kind: dict[str, Any] = {"replace": keys.replace, "unlabeled": keys.unlabeled, "hold_back": keys.hold_back}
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
    say(f"planner: {what_was_done(entry)}")
    if "base_model" in model and Path(model["base_model"]).expanduser().is_dir():
        say("adapter_config.json names the base model by its whole path, which `nhlora push` leaves out")
    say(f"saved {training['output_dir']}: {len(classifier.classes)} classes, {entry['new_classes']} of them new")


def _load(adapter: str, base_model: str | None) -> Classifier:
    device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    return Classifier.load(adapter, base_model=base_model).to(device)


def predict(options: argparse.Namespace) -> None:
    images, places = list_images(options.paths, options.image_column), shortlist(list(map(str, options.paths)))
    require(images, f"no images in {places}")
    classifier = _load(options.adapter, options.base_model)
    readable = pixel_digests(lambda i: open_image(images[i][1], images[i][0]), len(images), options.skip_unreadable)
    require(readable, f"nothing was scored, as no image in {places} is readable")
    images = [images[i] for i in readable]
    for start in range(0, len(images), BATCH_SIZE):
        names, sources = zip(*images[start : start + BATCH_SIZE], strict=True)
        predictions = classifier.predict(sources, top_k=options.top_k, reject=options.reject)
        for file, prediction in zip(names, predictions, strict=True):
            if options.json:
                top = [{"label": label, "score": score} for label, score in prediction.top]
                line = {"path": file, "label": prediction.label, "score": prediction.score}
                say_json(line | ({"top": top} if options.top_k > 1 else {}))
            else:
                answers = ", ".join(f"{label} ({percent(score)}%)" for label, score in prediction.top)
                say(f"{file}: {answers}" if prediction.label else f"{file}: none of these; nearest is {answers}")


def evaluate(options: argparse.Namespace) -> int:
    require(0 <= options.tolerance <= 1, "tolerance is a fraction between 0 and 1: 0.05 allows a drop of 5 points")
    classifier = _load(options.adapter, options.base_model)
    reading = {key: getattr(options, key) for key in ("split", "skip_unreadable", "image_column", "label_column")}
    old = options.against and _load(options.against, options.base_model)
    report = classifier.evaluate(options.data, against=old, **reading)
    failed = [entry["class"] for entry in report.get("worse", []) if entry["drop"] > options.tolerance + 1e-9]
    if options.json:
        say_json(report)
    else:
        if report["split"]:
            say(f"split: {report['split']}")
        if len(classifier.classes) > 1:
            show_classes("By class", report)
        else:
            say(f"no accuracy: an adapter of one class gives that answer to all {report['images']} images")
        if report["unknown_classes"]:
            say(f"not scored, as the adapter does not know them: {shortlist(report['unknown_classes'])}")
        if options.against:
            rows = [[entry["class"], percent(entry["old"]), percent(entry["new"])] for entry in report["worse"]]
            table("Classes that got worse", ["class", "old recall %", "new recall %"], rows)
            say(f"past the tolerance of {percent(options.tolerance)} points: {shortlist(failed) or 'none'}")
    return GOT_WORSE if failed else 0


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
        classifier.export(options.output_dir)
    say(f"exported {len(classifier.classes)} classes to {options.output_dir}")


def push(options: argparse.Namespace) -> None:
    tags = publish.push(options.source, options.repo, private=not options.public, license=options.license)
    say(f"published {', '.join(tags)} to {options.repo}" if tags else f"{options.repo} already has every task")
