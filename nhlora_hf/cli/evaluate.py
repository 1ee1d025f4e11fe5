"""The commands that judge an adapter on images: `evaluate` with its release gate, and `review`."""

import argparse
from pathlib import Path
from typing import Any

from nhlora_hf.cli.output import percent, say, say_json, show_classes, table
from nhlora_hf.cli.parser import pairs
from nhlora_hf.cli.predict import load_classifier, requested_route
from nhlora_hf.errors import shortlist
from nhlora_hf.serving.runtimes import Route
from nhlora_hf.storage.delivery import require_writable

FAILED_GATE = 3  # exit status
READING = ("split", "format", "skip_unreadable", "image_column", "label_column")


def evaluate(options: argparse.Namespace) -> int:
    rename = pairs(options.rename, "--rename")
    request = requested_route(options)
    classifier = load_classifier(options.adapter, options.base_model, request)
    given = {
        key: getattr(options, key) for key in (*READING, "tolerance", "min_recall", "reject", "reject_rate", "force")
    }
    old = options.against and load_classifier(options.against, options.base_model, request)
    report = classifier.evaluate(options.data, against=old, rename=rename, **given)
    if options.json:
        say_json(report)
    else:
        say(f"backend: {report['backend']} in {report['precision']}")
        if report["split"]:
            say(f"split: {report['split']}")
        show_errors(report["errors"])
        if classifier.multi_label:
            show_labels(report)
        elif classifier.normal_class:
            show_classes("By class", report)
            show_anomaly(report["anomaly"])
        elif len(classifier.classes) > 1:
            show_classes("By class", report)
        else:
            say(f"no accuracy: an adapter of one class gives that answer to all {report['images']} images")
        if report["unknown_classes"] and not classifier.normal_class:
            say(f"not scored, as the adapter does not know them: {shortlist(report['unknown_classes'])}")
        if "rejection" in report:
            show_rejection(report["rejection"])
        if options.against:
            show_comparison(report, options.tolerance)
        if options.min_recall is not None:
            show_low_recall(report, options.min_recall)
        if report["learnt"] and "passed" in report:
            say(f"{len(report['learnt'])} of the images were learnt, which fails the gate; take them out of the checks")
        if "passed" in report:
            say(f"release gate: {'passed' if report['passed'] else 'FAILED'}")
    return 0 if report.get("passed", True) else FAILED_GATE


MAX_ERRORS = 50


def show_errors(errors: list[dict[str, Any]]) -> None:
    """A line for each, so that no table folds a path."""
    if errors:
        say("misclassified, surest first:")
    for entry in errors[:MAX_ERRORS]:
        say(f"  {entry['path']}: {entry['label']}, taken for {entry['predicted']} ({percent(entry['score'])}%)")
    if len(errors) > MAX_ERRORS:
        say(f"  and {len(errors) - MAX_ERRORS} more, which --json lists and `nhlora review` shows")


def show_labels(report: dict[str, Any]) -> None:
    keys = ("average_precision", "precision", "recall", "f1")
    rows = [[name, own["images"], *(percent(own[key]) for key in keys)] for name, own in report["classes"].items()]
    table("By label", ["label", "images", "average precision %", "precision %", "recall %", "F1 %"], rows)
    say(f"mAP: {percent(report['mean_average_precision'])}% on {report['images']} images")


def show_anomaly(found: dict[str, Any]) -> None:
    if found["good_images"]:
        alarms = f"{percent(found['false_alarms'])}% of {found['good_images']} good images"
        say(f"false alarms: {alarms}, where {percent(found['reject_rate'])}% were asked for")
    if found["defect_images"]:
        say(f"defects caught: {percent(found['defects_caught'])}% of {found['defect_images']} images")
    if found["auroc"] is None:
        say(f"no AUROC: that needs images of {found['normal_class']} and of defects")
    else:
        say(f"AUROC of anomaly: {percent(found['auroc'])}%")


def show_rejection(found: dict[str, Any]) -> None:
    known = f"{percent(found['known_rejected'])}% of {found['known_images']} known images"
    say(f"rejected: {known}, where {percent(found['reject_rate'])}% were asked for")
    if found["matching_rate"] is not None:
        share = percent(found["reject_rate"])
        say(f"to reject {share}% of known images like these, pass --reject_rate {found['matching_rate']:.2g}")
    if found["accepted_accuracy"] is not None:
        say(f"accuracy on the known images that were not rejected: {percent(found['accepted_accuracy'])}%")
    if found["unknown_images"]:
        unknown = f"{percent(found['unknown_rejected'])}% of {found['unknown_images']} images of unknown classes"
        say(f"rejected: {unknown}; AUROC of novelty: {percent(found['auroc'])}%")
    else:
        say("the data has no class that the adapter does not know, so what rejection catches was not measured")


def show_comparison(report: dict[str, Any], tolerance: float | None) -> None:
    was, now = report["old_accuracy"], report["accuracy_on_old_classes"]
    change = f"{percent(was)}% before, {percent(now)}% now"
    if now < was:
        change += f" (the drop is {'not ' if report['within_chance'] else ''}statistically significant)"
    say(f"accuracy on the {report['old_images']} images of old classes: {change}")
    rows = [
        [e["class"], e["images"], percent(e["old"]), percent(e["new"]), "no" if e["within_chance"] else "yes"]
        for e in report["worse"]
    ]
    if rows:
        table("Classes that got worse", ["class", "images", "old recall %", "new recall %", "significant"], rows)
    rule = "significantly, or by half" if tolerance is None else f"by more than {percent(tolerance)} points"
    say(f"classes whose recall fell {rule}: {shortlist(report['failed']) or 'none'}")
    if report["untested"]:
        say(
            f"old classes without an image to test: {shortlist(report['untested'])}. Add images of them. If you "
            "renamed, merged or retired them, make the same `nhlora edit` of the old version and compare with that"
        )


def show_low_recall(report: dict[str, Any], min_recall: float) -> None:
    tested = report["classes"]
    low = [
        f"{name} ({percent(tested[name]['recall'])}%)" if name in tested else f"{name} (no image to test)"
        for name in report["below_min_recall"]
    ]
    kind = "new classes" if "new_classes" in report else "classes"
    say(f"{kind} with a recall below {percent(min_recall)}%: {shortlist(low) or 'none'}")


def review(options: argparse.Namespace) -> None:
    require_writable(options.output_dir)
    given = {key: getattr(options, key) for key in (*READING, "unlabeled", "max_images")}
    classifier = load_classifier(options.adapter, options.base_model, Route("torch", "float32"))
    found = classifier.review(options.data, options.output_dir, **given)
    show_review(found, options.output_dir)


def show_review(found: dict[str, Any], folder: Path) -> None:
    if found["labelled"]:
        counts = {"probably wrong labels": "suspects", "errors": "errors", "sets of near-duplicates": "duplicates"}
    else:
        counts = {"candidate classes": "groups", "other unlike images": "unlike", "worth labelling": "uncertain"}
    say("; ".join(f"{title}: {len(found[key])}" for title, key in counts.items()))
    if found["unknown_classes"]:
        say(f"the adapter does not know {shortlist(found['unknown_classes'])}; for no labels, pass --unlabeled")
    if found["advice"]:
        say(found["advice"])
    if found["not_shown"]:
        say(f"the page leaves out {found['not_shown']} less important images; --max_images shows more")
    say(f"open {folder / 'review.html'}; labels.csv and review.json are beside it")
