"""Cross-validation folds of the current task's features, and temperature scaling on them."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.copies import copy_groups
from nhlora_hf.heads.statistics import ClassStatistics, Fold

SAMPLE_IMAGES = 2048
FOLDS = 4
SCORED_AT_ONCE = 128  # images; with thousands of classes, all at once would take gigabytes


@dataclass
class HeldOut:
    """A balanced sample of a task's images. It is dropped when the task ends."""

    features: Tensor  # [images, features]
    rows: Tensor  # [images]: the row of each image's class in the head
    # For each augmented view: its image's place here, and what it added by `ClassStatistics.add_variation`.
    variation: tuple[Tensor, Tensor] | None = None

    @cached_property
    def _groups(self) -> list[list[int]]:
        return copy_groups(self.features, self.rows)

    def folds(self, statistics: ClassStatistics) -> Iterator[Fold]:
        """`statistics` must hold the sample. Copies share a fold, and a class's only image is in none."""
        counts = statistics.counts[self.rows].tolist()
        groups = [group for group in self._groups if counts[group[0]] > len(group)]
        for start in range(min(FOLDS, len(groups))):
            held = [index for group in groups[start::FOLDS] for index in group]
            variation = None
            if self.variation:  # an image's own views would hide its distance from its class's mean
                places, differences = self.variation
                variation = differences[torch.isin(places, torch.tensor(held))]
            yield Fold(statistics, self.features[held], self.rows[held], variation)


@dataclass
class NewClasses:
    """What a task adds to the head. It is dropped when the task ends."""

    rows: Tensor  # [task classes]: their rows in the head
    statistics: ClassStatistics
    sample: HeldOut


def best_log_scale(*scored: tuple[Tensor, Tensor], lowest: float = 0.0) -> tuple[Tensor, Tensor]:
    """Temperature scaling, and each image's loss under it. Platt's smoothed targets keep the scale finite.

    Each part of `scored` has scores [images, classes] and the right rows. Joining them would double their memory.
    `lowest` is the least log scale that is tried.
    """
    first, images = scored[0][0], sum(len(rows) for _, rows in scored)
    if first.shape[1] < 2:
        return first.new_tensor(2.0), first.new_zeros(images)
    candidates = torch.linspace(lowest, 4.5, round((4.5 - lowest) / 0.05) + 1, device=first.device)
    doubt = 1 / (images + 2)
    parts = [part for pair in scored for part in zip(*(own.split(SCORED_AT_ONCE) for own in pair), strict=True)]

    def losses(index: int) -> Tensor:
        scale, found = candidates[index].exp(), first.new_empty(images)
        # In place, as small results between the large products would keep the heap from reusing their room.
        for own, (scores, rows) in zip(found.split([len(rows) for _, rows in parts]), parts, strict=True):
            own.copy_(F.cross_entropy(scores * scale, rows, label_smoothing=doubt, reduction="none"))
        return found

    # The loss is convex in the scale, so the best candidate is the first that its successor does not beat.
    best = bisect_left(range(len(candidates) - 1), True, key=lambda i: bool(losses(i + 1).sum() >= losses(i).sum()))
    return candidates[best], losses(best)
