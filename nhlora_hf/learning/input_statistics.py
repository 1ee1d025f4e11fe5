"""Where the pooled inputs of a block lie, for a task or for a slot, and the distance between two of them."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from nhlora_hf.distributed import sum_over_processes


@dataclass(frozen=True)
class InputStatistics:
    images: float
    classes: float
    mean: Tensor
    variance: Tensor
    class_variance: Tensor  # of the class means

    def merged(self, other: "InputStatistics") -> "InputStatistics":
        share = other.images / (self.images + other.images)
        apart = share * (1 - share) * (other.mean - self.mean).square()
        return InputStatistics(
            self.images + other.images,
            self.classes + other.classes,
            self.mean.lerp(other.mean, share),
            self.variance.lerp(other.variance, share) + apart,
            self.class_variance.lerp(other.class_variance, share) + apart,
        )

    def moved(self, before: "InputStatistics", after: "InputStatistics") -> Self:
        """Changed as a sample of it changed."""
        ratio = floored(after.variance) / floored(before.variance)
        mean = self.mean + after.mean - before.mean
        return replace(self, mean=mean, variance=self.variance * ratio, class_variance=self.class_variance * ratio)


def floored(variance: Tensor) -> Tensor:
    return variance + 1e-3 * variance.mean() + 1e-8


def input_distance(first: InputStatistics, second: InputStatistics) -> float:
    """Squared distance of the means in units of variance, less what few images and few classes explain."""
    both = first, second
    within = torch.stack([(s.variance - s.class_variance) * s.images for s in both]).sum(0)
    within = within.clamp_min(0) / max(sum(s.images - s.classes for s in both), 1)
    between = torch.stack([s.classes * (s.class_variance - within * (s.classes - 1) / s.images) for s in both]).sum(0)
    between = between.clamp_min(0) / max(sum(s.classes - 1 for s in both), 1)
    chance = within * sum(1 / s.images for s in both) + between * sum(1 / s.classes for s in both)
    unit = floored((first.variance + second.variance) / 2)
    return max(float((((first.mean - second.mean).square() - chance) / unit).mean()), 0.0)


class InputSums:
    """Accumulates [B, blocks, d] inputs into statistics for each block."""

    def __init__(self, classes: int, blocks: int, width: int, device: torch.device) -> None:
        self.counts = torch.zeros(classes, device=device)
        self.sums = torch.zeros(classes, blocks, width, device=device)
        self.squares = torch.zeros(blocks, width, device=device)

    def add(self, pooled: Tensor, labels: Tensor) -> None:
        self.counts += labels.bincount(minlength=len(self.counts))
        self.sums.index_add_(0, labels, pooled)
        self.squares += pooled.square().sum(0)

    def reduce(self) -> None:
        sum_over_processes(self.counts, self.sums, self.squares)

    def input_statistics(self) -> list[InputStatistics]:
        images, counts = float(self.counts.sum()), self.counts[:, None, None]
        mean = self.sums.sum(0) / images
        variance = (self.squares / images - mean.square()).clamp_min(0)
        class_variance = (counts * (self.sums / counts.clamp_min(1) - mean).square()).sum(0) / images
        classes = float((self.counts > 0).sum())
        return [InputStatistics(images, classes, *block) for block in zip(mean, variance, class_variance, strict=True)]


def input_statistics_of(pooled: Tensor, labels: Tensor) -> list[InputStatistics]:
    sums = InputSums(int(labels.max()) + 1, pooled.shape[1], pooled.shape[2], pooled.device)
    sums.add(pooled, labels)
    return sums.input_statistics()
