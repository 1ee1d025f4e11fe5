"""The commands that read or change versions without training, from `inspect` to `combine`."""

import argparse
from pathlib import Path
from typing import Any

from nhlora_hf.classifier.classifier import Classifier
from nhlora_hf.cli.evaluate import READING
from nhlora_hf.cli.output import percent, say, say_json, show_inspection, table, what_changed
from nhlora_hf.cli.parser import pairs
from nhlora_hf.data.sources import list_images
from nhlora_hf.errors import require, shortlist
from nhlora_hf.storage.delivery import require_writable
from nhlora_hf.tuner.adapter import Adapter

MAX_ANSWERS = 50


def inspect(options: argparse.Namespace) -> None:
    found = Classifier.load(options.adapter, base_model=options.base_model).inspect()
    (say_json if options.json else show_inspection)(found)


def edit(options: argparse.Namespace) -> None:
    require_writable(Path(options.output_dir))
    rename, merge = pairs(options.rename, "--rename"), pairs(options.merge, "--merge")
    classifier = Classifier.load(options.adapter, base_model=options.base_model)
    classifier.edit(rename=rename, merge=merge, retire=options.retire)
    classifier.save(options.output_dir)
    say(f"saved {options.output_dir}: {len(classifier.classes)} classes")


def forget(options: argparse.Namespace) -> None:
    require(options.data or options.version, "give the images to forget, or --version with the version that added them")
    require_writable(Path(options.output_dir))
    classifier = Classifier.load(options.adapter, base_model=options.base_model)
    known = classifier.classes
    given = {key: getattr(options, key) for key in ("version", "parent", "format", "image_column", "skip_unreadable")}
    report = classifier.forget(options.data, options.output_dir, **given)
    removed = report["removed"]
    say(f"took out {sum(removed.values())} images: {shortlist([f'{name} ({n})' for name, n in removed.items()])}")
    if gone := [name for name in known if name not in classifier.classes]:
        say(f"these classes have no image left, and are gone: {shortlist(gone)}")
    if report["exact"]:
        say("nothing trained on these images or after them, so the statistics are as if they were never learnt")
    say("the softmax scale and the rejection thresholds were fitted with them; `nhlora calibrate` fits those anew")
    say(f"saved {options.output_dir}: {len(classifier.classes)} classes")


def calibrate(options: argparse.Namespace) -> None:
    require_writable(Path(options.output_dir))
    classifier = Classifier.load(options.adapter, base_model=options.base_model)
    given = {key: getattr(options, key) for key in READING}
    report = classifier.calibrate(options.data, options.output_dir, rename=pairs(options.rename, "--rename"), **given)
    say(f"fitted the scores and the rejection thresholds to {report['images']} images")
    for kind, why in [("learnt", "that the adapter has learnt"), ("unknown", "of classes that it does not know")]:
        if count := report["left_out"][kind]:
            say(f"left out {count} images {why}")
    errors = percent(report["error_before"]), percent(report["error_after"])
    say(f"expected calibration error on these images: {errors[0]}% before, {errors[1]}% now")
    say(f"saved {options.output_dir}")


def diff(options: argparse.Namespace) -> None:
    images = options.data and list_images([options.data], options.image_column)
    require(images or not options.data, f"no images in {options.data}")
    first, second = (Classifier.load(own, base_model=options.base_model) for own in (options.adapter, options.other))
    report = first.diff(second, images or None)
    if options.json:
        say_json(report)
    else:
        show_diff(report, options.adapter, options.other)


def show_diff(report: dict[str, Any], first: str, second: str) -> None:
    renamed = [f"{old} to {new}" for old, new in report["renamed_classes"].items()]
    for title, names in [
        ("added", report["added_classes"]),
        ("removed", report["removed_classes"]),
        ("renamed", renamed),
    ]:
        say(f"classes {title}: {shortlist(names) or 'none'}")
    if report["counts"] is None:
        say("counts and tasks are left out, because an adapter came without its continual state")
    else:
        say("images: " + ", ".join(f"{count} {kind}" for kind, count in report["images"].items()))
        if report["counts"]:
            table(
                "Images by class",
                ["class", "first", "second"],
                [[name, *own] for name, own in report["counts"].items()],
            )
    for name, tasks in [(first, report["tasks_only_in_first"]), (second, report["tasks_only_in_second"])]:
        for task in tasks:
            say(f"only in {name}: task {task['task']} {what_changed(task)}")
    if "changed_answers" in report:
        changed = report["changed_answers"]
        say(f"{len(changed)} of {report['compared']} images get another answer")
        for entry in changed[:MAX_ANSWERS]:
            before, after = (f"{entry[side]} ({percent(entry[f'{side}_score'])}%)" for side in ("first", "second"))
            say(f"  {entry['path']}: {before}, now {after}")
        if len(changed) > MAX_ANSWERS:
            say(f"  and {len(changed) - MAX_ANSWERS} more, which --json lists")


def combine(options: argparse.Namespace) -> None:
    keys = ("parent", "images", "format", "image_column", "skip_unreadable", "base_model", "force")
    given = {key: getattr(options, key) for key in keys}
    classifier = Classifier.combine(options.adapters, options.output_dir, **given)
    entry = Adapter(classifier.model).state.log[-1]
    if entry["images"]:
        say(f"followed the features' change on {entry['images']} images, and stored none")
    elif options.images:
        say("the images were not needed, as no slot was averaged")
    gate = f"nhlora evaluate {options.output_dir} CHECKS --against {options.adapters[0]}"
    say(f"no class was tested, as no image is kept. To test them: {gate}")
    say(f"saved {options.output_dir}: {len(classifier.classes)} classes from {len(entry['combined'])} adapters")
