"""What old classes of CIFAR-100 lose to a large round without labels, and to a merge with an unlike class."""

import argparse
import contextlib
import json
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import datasets
from PIL import ImageFilter

from nhlora_hf import Classifier
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.sources import load_splits

CLASSES = 20


def first(examples: Examples, counts: Mapping[str, int | None], degraded: bool = False) -> datasets.Dataset:
    chosen = Examples.joined([examples.of_classes([name], count) for name, count in counts.items()])
    images = [chosen.image(index) for index in range(len(chosen))]
    if degraded:
        images = [image.convert("L").filter(ImageFilter.GaussianBlur(1)) for image in images]
    return datasets.Dataset.from_dict({"image": images, "label": chosen.labels})


def unlabeled(train: Examples, test: Examples, size: int, scratch: Path) -> dict[str, Any]:
    """Ten labelled images a class, then a hundred a class, greyed and blurred. Accuracy before and after."""
    names, classifier = train.classes[:CLASSES], Classifier.create(image_size=size)
    tests = {"old": first(test, dict.fromkeys(names)), "new": first(test, dict.fromkeys(names), degraded=True)}
    classifier.learn(first(train, dict.fromkeys(names, 10)), scratch / "labelled", precision="float32")
    before = {domain: classifier.evaluate(images)["accuracy"] for domain, images in tests.items()}
    images = first(train, dict.fromkeys(names, 100), degraded=True).select_columns("image")
    classifier.learn(images, scratch / "unlabeled", unlabeled=True, precision="float32")
    return {domain: [before[domain], classifier.evaluate(images)["accuracy"]] for domain, images in tests.items()}


def merged(train: Examples, test: Examples, size: int, scratch: Path) -> dict[str, Any]:
    """Among 20 classes, five of 10 images are each merged into one of 100. Recall before and after."""
    names, classifier = train.classes[:CLASSES], Classifier.create(image_size=size)
    merge = dict(zip(names[:5], names[-5:], strict=True))
    counts = dict.fromkeys(names, 10) | dict.fromkeys(merge.values(), 100)
    classifier.learn(first(train, counts), scratch / "apart", precision="float32")

    def recall(name: str, answer: str) -> float:
        predictions = classifier.predict(first(test, {name: None})["image"])
        return sum(prediction.label == answer for prediction in predictions) / len(predictions)

    before = {name: recall(name, name) for pair in merge.items() for name in pair}
    classifier.edit(merge=merge)
    return {name: [share, recall(name, merge.get(name, name))] for name, share in before.items()}


def main() -> None:
    measures = {measure.__name__: measure for measure in (unlabeled, merged)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="uoft-cs/cifar100")
    parser.add_argument("--split", default="test")
    parser.add_argument("--image_size", type=int, default=84)
    parser.add_argument("--measure", nargs="+", choices=measures, default=list(measures))
    options = parser.parse_args()
    splits = load_splits(options.dataset)
    train, test = (Examples.of(splits[name], label_column="fine_label") for name in ("train", options.split))
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        figures = {name: measures[name](train, test, options.image_size, Path(scratch)) for name in options.measure}
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
