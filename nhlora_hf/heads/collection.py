"""The last pass over a task's images, after which only statistics of them remain."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from nhlora_hf.data.feature_cache import Batch, FeatureCache
from nhlora_hf.heads.held_out import HeldOut
from nhlora_hf.heads.statistics import ClassStatistics


@dataclass
class NewClasses:
    """What a task adds to the head. It is dropped when the task ends."""

    rows: Tensor  # [task classes]: their rows in the head
    statistics: ClassStatistics
    sample: HeldOut


def collect_classes(cache: FeatureCache, rows: Tensor, size: int, features_of: Callable[[Batch], Tensor]) -> NewClasses:
    """`features_of` gives `size` features for each image of a batch, and sees each batch once."""
    found = NewClasses(rows, ClassStatistics.empty(len(rows), size, rows.device), HeldOut(cache, rows, size))
    for batch in cache.batches():
        features = features_of(batch)
        found.statistics.add(features, batch.labels)
        found.sample.add(batch.positions, features)
    found.statistics.reduce()
    found.sample.reduce()
    return found
