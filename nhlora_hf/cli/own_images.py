"""`nhlora learn`, `evaluate`, `review`, `inspect`, `edit`, `export` and `push`."""

import argparse
import logging
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

from nhlora_hf.classifier.classifier import Classifier
from nhlora_hf.cli import verdicts
from nhlora_hf.cli.output import how_it_trained, percent, say, say_json, show_classes, show_inspection
from nhlora_hf.cli.predict import load_classifier
from nhlora_hf.cli.settings import ColumnKeys, DryRun, ModelKeys, Settings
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
    precision: str | None = None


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
    kind = {key: value for key, value in vars(keys).items() if key not in ("adapter", "dry_run")}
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


def evaluate(options: argparse.Namespace) -> int:
    require(0 <= options.tolerance <= 1, "tolerance is a fraction between 0 and 1: 0.05 allows a drop of 5 points")
    classifier = load_classifier(options.adapter, options.base_model, options.precision)
    given = {key: getattr(options, key) for key in (*READING, "min_recall", "reject", "reject_rate")}
    old = options.against and load_classifier(options.against, options.base_model, options.precision)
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
    found = load_classifier(options.adapter, options.base_model).review(options.data, options.output_dir, **given)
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
    images = options.check_on and [source for _, source in list_images(options.check_on)]
    require(images != [], "no images in --check_on")
    classifier = Classifier.load(options.adapter, base_model=options.base_model)
    # The exporter's remarks are about torch's own code, and about operators that we do not use.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        report = classifier.export(
            options.output_dir, reject_rate=options.reject_rate, precision=options.precision, check_on=images
        )
    if images:
        same = f"{round(report['agreement'] * report['images'])} of {report['images']} labels as in float32"
        change = f"no probability moved by more than {percent(report['largest_change'])} points"
        say(f"agreement: {percent(report['agreement'])}% ({same}); {change}")
    say(f"exported {len(classifier.classes)} classes to {options.output_dir} ({report['bytes'] / 1e6:.1f} MB)")


def push(options: argparse.Namespace) -> None:
    tags = publish.push(options.source, options.repo, private=not options.public, license=options.license)
    say(f"published {', '.join(tags)} to {options.repo}" if tags else f"{options.repo} already has every task")
