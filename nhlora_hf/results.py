"""The keys of `results.json`, and its figures from an accuracy matrix. `evaluation.metrics` puts each in words."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

RESULTS_NAME = "results.json"
RESULTS_VERSION = 1
SECOND_HEAD = "calibrated_head"  # the scores of a method that ran with both heads
TASK_IL = "task_il"  # the key of scores for which the task was given
Matrix = Sequence[Sequence[float | None]]


def _mean(values: Sequence[float]) -> float:
    return fmean(values) if values else math.nan


def _pooled(row: list[float], sizes: Sequence[int]) -> float:
    tested = [(score, size) for score, size in zip(row, sizes, strict=False) if size]
    return fmean(*zip(*tested, strict=True)) if tested else math.nan


def _with_nan(accuracies: Matrix) -> list[list[float]]:
    return [[math.nan if score is None else score for score in row] for row in accuracies]


def pooled_accuracies(accuracies: Matrix, test_images: Sequence[int]) -> list[float]:
    """The accuracy on all test images so far, after each task; NaN where a cell is missing.

    Args:
        accuracies: Row t has the accuracy on tasks 1 to t, after task t.
        test_images: The size of each task's test set.
    """
    return [_pooled(row, test_images) for row in _with_nan(accuracies)]


def _forgetting(rows: list[list[float]], sizes: Sequence[int]) -> float:
    columns = [[row[task] for row in rows[task:]] for task in range(len(rows) - 1) if sizes[task]]
    return _mean([math.nan if any(map(math.isnan, column)) else max(column) - column[-1] for column in columns])


def _backward_transfer(rows: list[list[float]], sizes: Sequence[int]) -> float:
    return _mean([rows[-1][task] - rows[task][task] for task in range(len(rows) - 1) if sizes[task]])


# By their keys in `results.json`. Each gives NaN where it is undefined.
FORMULAS: dict[str, Callable[[list[list[float]], Sequence[int]], float]] = {
    "final_accuracy": lambda rows, sizes: _pooled(rows[-1], sizes),
    "average_incremental_accuracy": lambda rows, sizes: _mean([_pooled(row, sizes) for row in rows]),
    "forgetting": _forgetting,
    "backward_transfer": _backward_transfer,
    "last_task_accuracy": lambda rows, sizes: rows[-1][-1],
    "mean_task_accuracy": lambda rows, sizes: _pooled(rows[-1], [min(size, 1) for size in sizes]),
}


def figure(key: str, accuracies: Matrix, test_images: Sequence[int]) -> float | None:
    """One of `FORMULAS`; None if it needs a missing cell, or a second task."""
    value = FORMULAS[key](_with_nan(accuracies), test_images) if len(accuracies) else math.nan
    return None if math.isnan(value) else value


def summarise(accuracies: Matrix, test_images: Sequence[int]) -> dict[str, float | None]:
    """Every metric, by its key in `results.json`.

    Args:
        accuracies: Row t has the accuracy on tasks 1 to t, after task t.
        test_images: The size of each task's test set.
    """
    return {key: figure(key, accuracies, test_images) for key in FORMULAS}


def average_precision(truth: Any, scores: Any) -> float:
    """Of one label, from whether each image shows it and its score."""
    from sklearn.metrics import average_precision_score  # slow to import

    return float(average_precision_score(truth, scores))
