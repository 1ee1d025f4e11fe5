"""The images that a run's probes read, and their features as each task leaves them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nhlora_hf.data.examples import Examples
from nhlora_hf.data.streams import Task
from nhlora_hf.distributed import rank, sum_over_processes, world_size
from nhlora_hf.evaluation.evaluator import Evaluator
from nhlora_hf.evaluation.probes import PROBES, Probe, knn
from nhlora_hf.methods.interface import PROBE
from nhlora_hf.results import TASK_IL
from nhlora_hf.tuner.adapter import measuring

Scores = list[float | None]
logger = logging.getLogger(__name__)


@dataclass
class Points:
    features: Tensor
    labels: Tensor


# A task's training images if they have labels, and its test images.
Encoded = tuple[Points | None, Points | None]


@dataclass
class ProbeEvaluator(Evaluator):
    names: list[str]  # of the probes
    task_il: bool

    def __post_init__(self) -> None:
        self.wanted = bool(self.names) or PROBE in self.method.scorers()
        self.release()

    def release(self) -> None:
        self._tasks: dict[int, Task] = {}
        self._caches.clear()
        self._bare: dict[tuple[int, bool], Points] = {}
        self._labels: dict[str, int] = {}

    def put(self, position: int, task: Task) -> None:
        if not self.wanted or self._tasks.get(position) is task:
            return
        if not self._tasks:
            logger.warning("the probes keep every task's labelled images for evaluation; no training reads them")
        self._tasks[position] = task
        for key in [(position, False), (position, True)]:
            self._caches.pop(key, None)
            self._bare.pop(key, None)

    def measure(self, seen: int) -> dict[str, Any]:
        """After `seen` tasks: what a task's record holds. Empty if the images of a task are gone."""
        tasks = self._tasks.values()
        whole = sorted(self._tasks) == list(range(max(len(tasks), seen)))
        if not self.wanted or not whole or not all(task.train.exist() for task in tasks):
            return {}
        with measuring(self.model):
            ours = self._encoded(self._adapted, len(tasks) if self.names else seen)
            bare = self._encoded(self._untouched, len(tasks)) if self.names else []
        record: dict[str, Any] = {"probes": {}} if self.names else {}
        for name in self.names:
            for key, bank in [(name, pooled_bank), (f"{name}_{TASK_IL}", own_bank)][: 1 + self.task_il]:
                record["probes"][key] = {"accuracies": bank(PROBES[name], ours), "backbone": bank(PROBES[name], bare)}
        if PROBE in self.method.scorers():
            record["accuracies"] = pooled_bank(knn, ours[:seen])
            if self.task_il:
                record[TASK_IL] = own_bank(knn, ours[:seen])
        return record

    def _encoded(self, encode: Callable[[tuple[int, bool], Examples], Points], count: int) -> list[Encoded]:
        return [
            (
                None if task.unlabeled else encode((at, False), task.train),
                encode((at, True), task.test) if task.test and task.test.exist() else None,
            )
            for at, task in sorted(self._tasks.items())[:count]
        ]

    def _adapted(self, key: tuple[int, bool], examples: Examples) -> Points:
        cache = self._cache(key, examples)
        return self._points(examples, lambda indices: self.method.probe_features(cache.hidden(indices)))

    def _untouched(self, key: tuple[int, bool], examples: Examples) -> Points:
        if key not in self._bare:
            cache, backbone, device = self._cache(key, examples), self.method.backbone, self.method.device
            forward = backbone.stock_forward
            with self.method.switched_off():
                self._bare[key] = self._points(
                    examples, lambda indices: backbone.stock_token(forward(cache.pixels(indices.tolist()).to(device)))
                )
        return self._bare[key]

    def _points(self, examples: Examples, features_of: Callable[[Tensor], Tensor]) -> Points:
        first = features_of(torch.tensor([0]))
        features = first.new_zeros(len(examples), first.shape[1], dtype=torch.float32)
        for indices in torch.arange(len(examples)).split(self.batch_size)[rank() :: world_size()]:
            features[indices] = features_of(indices).float()
        sum_over_processes(features)
        labels = [self._labels.setdefault(name, len(self._labels)) for name in examples.labels]
        return Points(features.cpu(), torch.tensor(labels))


def pooled_bank(probe: Probe, tasks: Sequence[Encoded]) -> Scores:
    """One probe on the training images of all `tasks`: no task id."""
    taught, tests = [train for train, _ in tasks if train], [test for _, test in tasks if test]
    if not taught or not tests:
        return [None] * len(tasks)
    bank, labels = torch.cat([train.features for train in taught]), torch.cat([train.labels for train in taught])
    answers = probe(bank, labels, torch.cat([test.features for test in tests])).argmax(dim=1)
    parts = iter(answers.split([len(test.labels) for test in tests]))
    return [None if test is None else int((next(parts) == test.labels).sum()) / len(test.labels) for _, test in tasks]


def own_bank(probe: Probe, tasks: Sequence[Encoded]) -> Scores:
    """Task-IL: a probe for each task, on its own training images."""
    return [pooled_bank(probe, [task])[0] for task in tasks]
