"""A sample of the open task's features, and the statistics as they would be without a part of it."""

import copy
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.data.examples import Examples
from nhlora_hf.data.feature_cache import FeatureCache
from nhlora_hf.distributed import sum_over_processes
from nhlora_hf.heads.statistics import ClassStatistics

SAMPLE_IMAGES = 2048
FOLDS = 4
SCORED_AT_ONCE = 128  # images; with thousands of classes, all at once would take gigabytes
Listener = Callable[[Examples, Tensor], None]
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def overhearing(listener: Listener) -> Iterator[None]:
    """Show `listener` the images and the features of each sample that this thread collects meanwhile."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@dataclass
class Fold:
    features: Tensor
    rows: Tensor
    others: ClassStatistics  # of all images but these
    floor: float  # taking images out may leave only rounding errors, so the ridge assumes this total variance


class HeldOut:
    """It is dropped when the task ends."""

    def __init__(self, cache: FeatureCache, rows: Tensor, features: int) -> None:
        """`rows` are those of the cache's classes in the head."""
        sample = cache.balanced_sample(SAMPLE_IMAGES)
        self._examples = cache.examples.select(sample.tolist()) if _listener.get() else None
        self._places = torch.full((len(cache),), -1).index_copy(0, sample, torch.arange(len(sample))).to(rows.device)
        self.rows = rows[cache.labels[sample].to(rows.device)]
        self.features = torch.zeros(len(sample), features, device=rows.device)

    def add(self, positions: Tensor, features: Tensor) -> None:
        places = self._places[positions]
        self.features[places[places >= 0]] = features[places >= 0]

    def reduce(self) -> None:
        sum_over_processes(self.features)
        if (listener := _listener.get()) and self._examples is not None:
            listener(self._examples, self.features)

    def folds(self, statistics: ClassStatistics, width: int) -> Iterator[Fold]:
        """`statistics` must hold the sample. A class's only image is in no fold."""
        order = self.rows.argsort(stable=True)
        order = order[statistics.counts[self.rows[order]] > 1]
        floor = float(statistics.variance() @ statistics.gain(width).square()) / 2
        for start in range(min(FOLDS, len(order))):
            held = order[start::FOLDS]
            fold = Fold(self.features[held], self.rows[held], copy.deepcopy(statistics), floor)
            fold.others.add(fold.features, fold.rows, sign=-1)
            yield fold


def best_log_scale(scores: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Temperature scaling, and each image's loss under it. Platt's smoothed targets keep the scale finite."""
    if scores.shape[1] < 2:
        return scores.new_tensor(2.0), scores.new_zeros(len(rows))
    candidates, doubt = torch.linspace(0, 4.5, 91, device=scores.device), 1 / (len(rows) + 2)
    parts = list(zip(scores.split(SCORED_AT_ONCE), rows.split(SCORED_AT_ONCE), strict=True))

    def losses(index: int) -> Tensor:
        scale = candidates[index].exp()
        return torch.cat([F.cross_entropy(s * scale, r, label_smoothing=doubt, reduction="none") for s, r in parts])

    # The loss is convex in the scale, so the best candidate is the first that its successor does not beat.
    best = bisect_left(range(len(candidates) - 1), True, key=lambda i: bool(losses(i + 1).sum() >= losses(i).sum()))
    return candidates[best], losses(best)
