"""Twelve rounds of `learn` on CIFAR-100: three classes of 100 images, then one or two of 5 to 20 each time."""

import argparse
import contextlib
import json
import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import datasets

from nhlora_hf import Classifier
from nhlora_hf.cli.settings import ModelKeys, Settings
from nhlora_hf.data.columns import column_values
from nhlora_hf.data.sources import load_splits

LABEL = "fine_label"
TEST_IMAGES = 30


def first_of_each(dataset: datasets.Dataset, sizes: dict[str, int]) -> datasets.Dataset:
    labels = column_values(dataset, LABEL)[0]
    rows = {name: [row for row, label in enumerate(labels) if label == name] for name in sizes}
    return dataset.select([row for name, size in sizes.items() for row in rows[name][:size]])


def draw_rounds(classes: list[str], seed: int) -> list[dict[str, int]]:
    chance = random.Random(seed)
    names = iter(chance.sample(classes, len(classes)))
    first = {next(names): 100 for _ in range(3)}
    return [first, *({next(names): chance.randint(5, 20) for _ in range(chance.randint(1, 2))} for _ in range(11))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--split", default="test")
    parser.add_argument("--seed", type=int, default=0, help="draws the classes and their sizes")
    parser.add_argument("--config", nargs="*", default=[], help="YAML files with method_args")
    options, flags = parser.parse_known_args()
    splits = load_splits(options.dataset)
    rounds = draw_rounds(column_values(splits["train"], LABEL)[1], options.seed)
    settings = Settings.read(options.config, flags)
    settings.require_only(ModelKeys)
    keys = ModelKeys(**settings.given(ModelKeys))
    classifier = Classifier.create(keys.base_model, image_size=keys.image_size, config=keys.config())
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        for number, sizes in enumerate(rounds):
            classifier.learn(
                first_of_each(splits["train"], sizes),
                Path(scratch, str(number)),
                label_column=LABEL,
                precision="float32",
            )
    tested = first_of_each(splits[options.split], dict.fromkeys(classifier.classes, TEST_IMAGES))
    report = classifier.evaluate(tested, label_column=LABEL)
    large = [entry for name, entry in report["classes"].items() if name in rounds[0]]
    small = [entry for name, entry in report["classes"].items() if name not in rounds[0]]
    figures = {
        "classes": len(classifier.classes),
        "balanced_accuracy": report["balanced_accuracy"],
        "large_recall": fmean(entry["recall"] for entry in large),
        "large_precision": fmean(entry["precision"] or 0 for entry in large),
        "small_recall": fmean(entry["recall"] for entry in small),
    }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
