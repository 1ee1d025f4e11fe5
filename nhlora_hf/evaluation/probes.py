"""Probes on frozen features. They need labelled images of old tasks, so they judge features and are no classifiers."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.results import Matrix, figure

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
