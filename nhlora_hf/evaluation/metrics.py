"""The paper's five accuracy metrics, as `evaluate` modules that work offline.

Each takes `accuracies`, the rows of the accuracy matrix (row t has the accuracy on tasks 1 to t after task t), and
`test_images`, the size of each task's test set. A metric that needs a missing cell, or a second task, is None.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, ClassVar

import datasets
import evaluate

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


class _MatrixMetric(evaluate.Metric):
    key: ClassVar[str]

    def _info(self) -> evaluate.MetricInfo:
        features = {"accuracies": datasets.List(datasets.Value("float64")), "test_images": datasets.Value("int64")}
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=datasets.Features(features))

    def _compute(self, accuracies: Matrix, test_images: Sequence[int]) -> dict[str, float | None]:
        return self.of(accuracies, test_images)

    @classmethod
    def of(cls, accuracies: Matrix, test_images: Sequence[int]) -> dict[str, float | None]:
        """What `compute` returns, without `evaluate`'s cache files.

        Args:
            accuracies: Row t has the accuracy on tasks 1 to t, after task t.
            test_images: The size of each task's test set.
        """
        rows = _with_nan(accuracies)
        value = cls.value(rows, test_images) if rows else math.nan
        return {cls.key: None if math.isnan(value) else value}

    @staticmethod
    def value(rows: list[list[float]], sizes: Sequence[int]) -> Any:
        """NaN where undefined."""


class FinalAccuracy(_MatrixMetric):
    """All test images pooled, after the last task."""

    key = "final_accuracy"

    @staticmethod
    def value(rows: list[list[float]], sizes: Sequence[int]) -> float:
        return _pooled(rows[-1], sizes)


class AverageIncrementalAccuracy(_MatrixMetric):
    """The mean of the pooled accuracies after each task, the first included."""

    key = "average_incremental_accuracy"

    @staticmethod
    def value(rows: list[list[float]], sizes: Sequence[int]) -> float:
        return _mean([_pooled(row, sizes) for row in rows])


class Forgetting(_MatrixMetric):
    """A task's best accuracy ever minus its final one, averaged over all tasks but the last."""

    key = "forgetting"

    @staticmethod
    def value(rows: list[list[float]], sizes: Sequence[int]) -> float:
        columns = [[row[task] for row in rows[task:]] for task in range(len(rows) - 1) if sizes[task]]
        return _mean([math.nan if any(map(math.isnan, column)) else max(column) - column[-1] for column in columns])


class BackwardTransfer(_MatrixMetric):
    """A task's final accuracy minus the one just after learning it, averaged over all tasks but the last."""

    key = "backward_transfer"

    @staticmethod
    def value(rows: list[list[float]], sizes: Sequence[int]) -> float:
        return _mean([rows[-1][task] - rows[task][task] for task in range(len(rows) - 1) if sizes[task]])


class LastTaskAccuracy(_MatrixMetric):
    """The accuracy on the last task, just after learning it."""

    key = "last_task_accuracy"

    @staticmethod
    def value(rows: list[list[float]], sizes: Sequence[int]) -> float:
        return rows[-1][-1]


class MeanTaskAccuracy(_MatrixMetric):
    """The final accuracy with every task counting alike, whatever its size."""

    key = "mean_task_accuracy"

    @staticmethod
    def value(rows: list[list[float]], sizes: Sequence[int]) -> float:
        return _pooled(rows[-1], [min(size, 1) for size in sizes])


METRICS = FinalAccuracy, AverageIncrementalAccuracy, Forgetting, BackwardTransfer, LastTaskAccuracy, MeanTaskAccuracy


def summarise(accuracies: Matrix, test_images: Sequence[int]) -> dict[str, float | None]:
    """Every metric, by its key in `results.json`.

    Args:
        accuracies: Row t has the accuracy on tasks 1 to t, after task t.
        test_images: The size of each task's test set.
    """
    return {key: value for metric in METRICS for key, value in metric.of(accuracies, test_images).items()}
