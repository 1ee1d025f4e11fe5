"""Measure calibration, forgetting, catch-all classes and the batch check, from finished runs of the field protocols."""

import argparse
import json
import random
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

import datasets
import torch

from nhlora_hf import Classifier, NHLoraError
from nhlora_hf.classifier.calibrating import calibration_error
from nhlora_hf.data.examples import Examples

TRAIN_IMAGES = 20  # of each class, as in the grocery protocol
DELIVERY = 12
DELIVERIES = 40
QUIET: dict[str, Any] = {"disable_tqdm": True}


class Field:
    """A run, and its data set's splits."""

    def __init__(self, run: Path, data: Path, folders: Iterator[Path]) -> None:
        self.run, self.folders = run, folders
        self.splits = {name: Examples.of(split) for name, split in datasets.load_dataset(str(data)).items()}
        self.tasks = [task["classes"] for task in json.loads((run / "results.json").read_bytes())["tasks"]]

    def images(self, split: str, name: str, limit: int | None = None) -> list[Any]:
        examples = self.splits[split]
        return [examples.source(index) for index in examples.by_class[name][:limit]]

    def learn(self, classifier: Classifier, classes: list[str], **options: Any) -> dict[str, Any]:
        data = {name: self.images("train", name, TRAIN_IMAGES) for name in classes}
        return classifier.learn(data, next(self.folders), **QUIET, **options)


def calibration(field: Field) -> dict[str, Any]:
    """On `test`, before and after `calibrate` on `validation`, asking to reject 5%."""
    classifier, test = Classifier.load(field.run), field.splits["test"]
    labels = torch.tensor([classifier.classes.index(name) for name in test.labels])

    def measured() -> dict[str, float]:
        answers = classifier.predict(
            map(test.source, range(len(test))), top_k=len(classifier.classes), reject_rate=0.05
        )
        scores = torch.tensor([[dict(answer.top)[name] for name in classifier.classes] for answer in answers])
        return {
            "rejected": fmean(answer.label is None for answer in answers),
            "error": calibration_error(scores, labels),
        }

    before = measured()
    classifier.calibrate(field.splits["validation"])
    return {"before": before, "after": measured()}


def forgetting(field: Field) -> dict[str, float]:
    """Twelve images of one class are learnt as another, and two more rounds follow."""
    right, wrong = field.tasks[0][:2]
    batch, accuracies = field.images("validation", right, DELIVERY), {}
    for name in ("never learnt", "learnt"):
        classifier = Classifier.load(field.run / f"task-{len(field.tasks) - 2:03d}")
        if name == "learnt":
            classifier.learn({wrong: batch}, next(field.folders), trust_labels=True, **QUIET)
        for classes in field.tasks[-2:]:
            field.learn(classifier, classes)
        accuracies[name] = classifier.evaluate(field.splits["test"])["accuracy"]
    classifier.forget(batch)
    return accuracies | {"forgotten": classifier.evaluate(field.splits["test"])["accuracy"]}


def catch_all(field: Field) -> dict[str, list[float]]:
    """The recall of six random later classes, learnt in a last round as one class, or apart and then merged."""
    later, recalls = [name for classes in field.tasks[1:] for name in classes], dict[str, list[float]]()
    for seed in range(3):
        six, start = random.Random(seed).sample(later, 6), Classifier.load(field.run / "task-001")
        field.learn(start, [name for name in later if name not in six], effort="head", hold_back=False)
        start.save(folder := next(field.folders))
        test = {"other": [image for name in six for image in field.images("test", name)]}
        for way in ("as one class", "as one class, with one mean", "apart, and merged"):
            classifier = Classifier.load(folder)
            if way == "apart, and merged":
                field.learn(classifier, six)
                classifier.edit(merge=dict.fromkeys(six[1:], six[0]), rename={six[0]: "other"})
            else:
                if "one mean" in way:
                    classifier.model.active_peft_config.max_parts = 1
                field.learn(classifier, six, rename=dict.fromkeys(six, "other"))
            recalls.setdefault(way, []).append(classifier.evaluate(test)["accuracy"])
    return recalls


def batch_check(field: Field) -> dict[str, int]:
    """How many deliveries of twelve `test` images are stopped, under their own label and under a random other one."""
    classifier, chance = Classifier.load(field.run), random.Random(0)
    large = [name for name in classifier.classes if len(field.images("test", name)) >= DELIVERY]
    stopped = {"deliveries": DELIVERIES, "good": 0, "mislabelled": 0}
    for _ in range(DELIVERIES):
        name = chance.choice(large)
        images = chance.sample(field.images("test", name), DELIVERY)
        other = chance.choice([own for own in classifier.classes if own != name])
        for kind, label in [("good", name), ("mislabelled", other)]:
            try:
                classifier.learn({label: images}, next(field.folders), dry_run=True)
            except NHLoraError as error:
                if "--trust_labels" not in str(error):
                    raise
                stopped[kind] += 1
    return stopped


def main() -> None:
    measures = {measure.__name__: measure for measure in (calibration, forgetting, catch_all, batch_check)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("measures", nargs="+", choices=measures)
    parser.add_argument("--output", type=Path, required=True, help="a JSON file, which is updated")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        field = Field(options.run, options.data, (Path(work, str(number)) for number in count()))
        for name in options.measures:
            found = measures[name](field)
            stored = json.loads(options.output.read_bytes()) if options.output.exists() else {}
            stored.setdefault(name, {})[options.data.name] = found
            options.output.write_text(json.dumps(stored, indent=1) + "\n")


if __name__ == "__main__":
    main()
