"""`nhlora review`: a page of wrong labels or candidate classes."""

import argparse
from pathlib import Path
from typing import Any

from nhlora_hf.cli.evaluate import READING
from nhlora_hf.cli.output import say
from nhlora_hf.cli.predict import load_classifier
from nhlora_hf.errors import shortlist
from nhlora_hf.serving.runtimes import Route
from nhlora_hf.storage.delivery import require_writable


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
