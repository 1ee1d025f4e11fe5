"""Rejection and calibration of an adapter that knows the first classes of `cifar50`, shown all 50."""

import argparse
import json
from statistics import fmean

from nhlora_hf import Classifier, class_incremental
from nhlora_hf.data.sources import load_splits

BINS = 15


def calibration_error(scores: list[float], right: list[bool]) -> float:
    """The expected calibration error, over bins of equal width."""
    gaps = [0.0] * BINS
    for score, correct in zip(scores, right, strict=True):
        gaps[min(int(score * BINS), BINS - 1)] += score - correct
    return sum(map(abs, gaps)) / len(scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter", help="task-004 of a cifar50 run")
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--split", default="test")
    options = parser.parse_args()
    classifier = Classifier.load(options.adapter)
    (task,) = class_incremental(
        load_splits(options.dataset),
        1,
        label_column="fine_label",
        eval_split=options.split,
        num_classes=50,
        max_eval_per_class=30,
    )
    assert task.test is not None
    predictions = classifier.predict(map(task.test.image, range(len(task.test))), reject=True)
    pairs, classes = list(zip(task.test.labels, predictions, strict=True)), classifier.classes
    known = [(label, prediction) for label, prediction in pairs if label in classes]
    unknown = [prediction for label, prediction in pairs if label not in classes]
    right = [prediction.top[0][0] == label for label, prediction in known]
    figures = {
        "known_images": len(known),
        "unknown_images": len(unknown),
        "known_rejected": fmean(prediction.label is None for _, prediction in known),
        "unknown_rejected": fmean(prediction.label is None for prediction in unknown),
        "calibration_error": calibration_error([prediction.score for _, prediction in known], right),
    }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
