"""Each class's count and mean, and one pooled within-class scatter, all accumulated without keeping a sample."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from nhlora_hf.distributed import sum_over_processes, world_size


@dataclass
class ClassStatistics:
    """All that is kept of the images: what a head is fitted from.

    Args:
        counts: [classes]: the images of each.
        means: [classes, features].
        scatter: [features, features]: the summed outer products of each image's distance from its class's mean.
        freedom: The scatter's degrees of freedom. Retired classes stay in both.
        discounted: [features]: the part of the scatter's diagonal that learning without labels added.
    """

    counts: Tensor
    means: Tensor
    scatter: Tensor
    freedom: Tensor
    discounted: Tensor

    @classmethod
    def empty(cls, classes: int, features: int, device: torch.device) -> Self:
        shapes = (classes,), (classes, features), (features, features), (), (features,)
        return cls(*(torch.zeros(shape, device=device) for shape in shapes))

    def add(self, features: Tensor, rows: Tensor) -> None:
        """Take in samples, each of the class at its row."""
        present, local, counts, means = _by_class(features, rows)
        residuals = features - means[local]
        self.scatter.addmm_(residuals.T, residuals)
        self.freedom += len(rows) - len(present)
        self.join(present, counts, means)

    def join(self, rows: Tensor, counts: Tensor, means: Tensor) -> None:
        """Chan's update: groups with these counts and means become part of the classes at `rows`."""
        held = self.counts[rows]
        share = counts / (held + counts).clamp_min(1)
        gaps = means - self.means[rows]
        self.scatter.addmm_((gaps * (held * share)[:, None]).T, gaps)
        self.freedom += ((counts > 0) & (held > 0)).sum()
        self.means[rows] += gaps * share[:, None]
        self.counts[rows] += counts

    def merge(self, other: "ClassStatistics", rows: Tensor) -> None:
        self.scatter += other.scatter
        self.freedom += other.freedom
        self.join(rows, other.counts, other.means)

    def discount(self, shift: Tensor, images: float, width: int) -> None:
        """Widen the covariance along a `shift` that `images` images showed, so that the head leans on it less.

        It grows to the shift's own square at most, however many the images and however often they come.
        """
        gain = self.gain(width)
        length = (shift * gain).norm().clamp_min(1e-12)
        reader = shift * gain.square() / length
        weight = (self.freedom.clamp_max(images) - reader @ self.scatter @ reader / length.square()).clamp_min(0)
        self.scatter.addr_(weight * shift, shift)
        self.discounted += weight * shift.square()

    def reduce(self) -> None:
        """Become the statistics of all processes' samples."""
        if world_size() == 1:
            return
        counts, sums = self.counts.clone(), self.means * self.counts[:, None]
        sum_over_processes(counts, sums)
        means = sums / counts.clamp_min(1)[:, None]
        gaps = self.means - means
        self.scatter.addmm_((gaps * self.counts[:, None]).T, gaps)
        sum_over_processes(self.scatter)
        self.counts, self.means, self.freedom = counts, means, (counts - 1).clamp_min(0).sum()

    def covariance(self) -> Tensor:
        """[features, features]: within classes, pooled over them."""
        return self.scatter / self.freedom.clamp_min(1)

    def variance(self) -> Tensor:
        """Within classes, as measured. Gains and ridges follow it, so discounting must not raise it."""
        return (self.scatter.diagonal() - self.discounted).clamp_min(0) / self.freedom.clamp_min(1)

    def gain(self, width: int) -> Tensor:
        """[features]: factors that scale the pooled patches to the total variance of the final token.

        Args:
            width: Of the final token, whose features come first.
        """
        gain = torch.ones_like(self.means[0])
        if len(gain) > width:
            variance = self.variance() + self.means[self.counts > 0].var(dim=0, correction=0)
            # With no variance to go by, the floors give both parts about unit length.
            floor = 1e-6
            gain[width:] = ((variance[:width].sum() + floor) / (variance[width:].sum() + floor * len(gain))).sqrt()
        return gain


class Fold:
    """Some of the samples that `whole` holds, and its `counts`, `means` and `freedom` without them.

    Each class must keep a sample. The scatter loses the Gram matrix of `removed`.
    """

    def __init__(self, whole: ClassStatistics, features: Tensor, rows: Tensor) -> None:
        self.whole, self.features, self.rows = whole, features, rows
        present, local, counts, means = _by_class(features, rows)
        gaps, left = means - whole.means[present], whole.counts[present] - counts
        self.counts, self.freedom = whole.counts.index_copy(0, present, left), whole.freedom - len(rows)
        self.means = whole.means.index_add(0, present, -gaps * (counts / left)[:, None])
        self.removed = features - (means - gaps * (whole.counts[present] / left).sqrt()[:, None])[local]

    def others(self) -> ClassStatistics:
        scatter = self.whole.scatter.addmm(self.removed.T, self.removed, alpha=-1)
        return ClassStatistics(self.counts, self.means, scatter, self.freedom, self.whole.discounted)


def _by_class(features: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The rows that occur, each sample's place among them, and their counts and means."""
    present, local, counts = rows.unique(return_inverse=True, return_counts=True)
    means = features.new_zeros(len(present), features.shape[1]).index_add(0, local, features) / counts[:, None]
    return present, local, counts, means
