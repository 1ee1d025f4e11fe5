"""Probes on frozen features. They need labelled images of old tasks, so they judge features and are no classifiers."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.data.examples import Examples
from nhlora_hf.data.streams import Task
from nhlora_hf.distributed import rank, sum_over_processes, world_size
from nhlora_hf.evaluation.evaluator import Evaluator
from nhlora_hf.learning.interface import PROBE
from nhlora_hf.results import TASK_IL, Matrix, figure
from nhlora_hf.tuner.adapter import eval_no_grad

NEIGHBOURS, TEMPERATURE = 200, 0.1
QUERIES_AT_ONCE = 512
# From a bank [N, d] with labels [N], and queries [M, d], to scores [M, largest label + 1].
Probe = Callable[[Tensor, Tensor, Tensor], Tensor]


def knn(bank: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """Each of the nearest by cosine votes with exp(cosine / temperature). Only the bank's size caps their number."""
    bank, votes = F.normalize(bank, dim=1), []
    for part in F.normalize(queries, dim=1).split(QUERIES_AT_ONCE):
        cosines, nearest = (part @ bank.T).topk(min(NEIGHBOURS, len(bank)), dim=1)
        empty = cosines.new_zeros(len(part), int(labels.max()) + 1)
        votes.append(empty.scatter_add(1, labels[nearest], (cosines / TEMPERATURE).exp()))
    return torch.cat(votes)


def linear(bank: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """Logistic regression on standardised features."""
    # Slow to import, and only this needs them.
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    scores, present = queries.new_zeros(len(queries), int(labels.max()) + 1), labels.unique()
    if len(present) == 1:
        return scores.index_fill(1, present, 1.0)
    fitted = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(bank.numpy(), labels.numpy())
    return scores.index_copy(1, present, torch.from_numpy(fitted.predict_proba(queries.numpy())).float())


PROBES: dict[str, Probe] = {"knn": knn, "linear": linear}


def probe_results(tasks: list[dict[str, Any]]) -> dict[str, Any]:
    """From a run's records, for each probe that the last task was measured with."""
    results, unmeasured = {}, {"accuracies": [None] * len(tasks)}
    for name, last in (tasks[-1].get("probes", {}) if tasks else {}).items():
        matrix = [task.get("probes", {}).get(name, unmeasured)["accuracies"] for task in tasks]
        results[name] = summarise_probe(matrix, last["backbone"], [task["test_images"] for task in tasks])
    return results


def summarise_probe(matrix: Matrix, backbone: list[float | None], test_images: list[int]) -> dict[str, Any]:
    """Row t of `matrix` has the accuracy on every task after task t, later tasks included."""
    seen = [row[: task + 1] for task, row in enumerate(matrix)]
    ahead: list[Any] = [
        (row[task], backbone[task]) if task < min(len(row), len(backbone)) else (None, None)
        for task, row in enumerate(matrix[:-1], 1)
        if test_images[task]
    ]
    measured = ahead and all(None not in pair for pair in ahead)
    return {
        **{key: figure(key, seen, test_images) for key in ("final_accuracy", "forgetting")},
        "forward_transfer": fmean(ours - bare for ours, bare in ahead) if measured else None,
        "backbone_accuracy": figure("final_accuracy", [backbone], test_images),
        "accuracy_matrix": matrix,
        "backbone_accuracies": backbone,
    }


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
    """The images that a run's probes read, and their features as each task leaves them."""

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
        with eval_no_grad(self.model):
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
