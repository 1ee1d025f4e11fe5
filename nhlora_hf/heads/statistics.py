"""The sufficient statistics of LDA, accumulated online and without keeping a sample."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from nhlora_hf.distributed import sum_over_processes, world_size


@dataclass
class ClassStatistics:
    """Each class's count and mean, and one within-class scatter matrix. A head is fitted from these alone.

    The pooled covariance is `scatter / freedom`.

    Args:
        counts: [classes]: the number of images.
        means: [classes, features]: the mean features.
        scatter: [features, features]: the sum over images of (x - mean)(x - mean)', each with its class's mean.
        freedom: Degrees of freedom: images minus classes, plus views. Retired classes stay in this and in `scatter`.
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
        """Add samples [N, features]. `rows` [N] gives the class of each."""
        present, local, counts, means = _by_class(features, rows)
        residuals = features - means[local]
        self.scatter.addmm_(residuals.T, residuals)
        self.freedom += len(rows) - len(present)
        self.join(present, counts, means)

    def remove(self, features: Tensor, rows: Tensor) -> None:
        """Take out samples [N, features] that `add` has put in. A class may lose all of its samples."""
        present, local, counts, means = _by_class(features, rows)
        residuals = features - means[local]
        self.scatter.addmm_(residuals.T, residuals, alpha=-1)
        self.freedom -= len(rows) - len(present)
        self.part_with(present, counts, means)

    def add_variation(self, differences: Tensor, times: int = 1) -> None:
        """Add samples [N, features] of the variation within any class, which move no mean. -1 `times` removes them."""
        self.scatter.addmm_(differences.T, differences, alpha=times)
        self.freedom += times * len(differences)

    def part_with(self, rows: Tensor, counts: Tensor, means: Tensor) -> None:
        """Undo `join`."""
        held = self.counts[rows]
        left = (held - counts).clamp_min(0)
        ratio = torch.where(left > 0, counts / left.clamp_min(1), 0)
        gaps = means - self.means[rows]
        self.scatter.addmm_((gaps * (held * ratio)[:, None]).T, gaps, alpha=-1)
        self.freedom -= ((counts > 0) & (left > 0)).sum()
        self.means[rows] = torch.where(left[:, None] > 0, self.means[rows] - gaps * ratio[:, None], 0)
        self.counts[rows] = left

    def part(self, rows: Tensor, features: slice) -> "ClassStatistics":
        """The statistics of some classes in some features. The scatter stays that of all classes."""
        scatter, discounted = self.scatter[features, features], self.discounted[features]
        return ClassStatistics(self.counts[rows], self.means[rows, features], scatter, self.freedom, discounted)

    def join(self, rows: Tensor, counts: Tensor, means: Tensor) -> None:
        """Add groups with these counts and means to the classes at `rows`, by Chan's parallel variance update."""
        held = self.counts[rows]
        share = counts / (held + counts).clamp_min(1)
        gaps = means - self.means[rows]
        self.scatter.addmm_((gaps * (held * share)[:, None]).T, gaps)
        self.freedom += ((counts > 0) & (held > 0)).sum()
        self.means[rows] += gaps * share[:, None]
        self.counts[rows] += counts

    def merge(self, other: "ClassStatistics", rows: Tensor) -> None:
        """Add the images of `other`, whose classes are those at `rows`."""
        self.scatter += other.scatter
        self.freedom += other.freedom
        self.join(rows, other.counts, other.means)

    def discount(self, shift: Tensor, images: float, width: int) -> None:
        """Widen the covariance along a domain `shift` [features], so that the head gives that direction less weight.

        `images` is how many showed the shift. The variance along it grows to at most the shift's squared length.
        """
        gain = self.gain(width)
        length = (shift * gain).norm().clamp_min(1e-12)
        reader = shift * gain.square() / length
        weight = (self.freedom.clamp_max(images) - reader @ self.scatter @ reader / length.square()).clamp_min(0)
        self.scatter.addr_(weight * shift, shift)
        self.discounted += weight * shift.square()

    def reduce(self) -> None:
        """Combine the statistics of all processes, in place."""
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
        """[features, features]: the pooled within-class covariance."""
        return self.scatter / self.freedom.clamp_min(1)

    def variance(self) -> Tensor:
        """[features]: the within-class variance, without what `discount` added. It sets the gains and the ridge."""
        return (self.scatter.diagonal() - self.discounted).clamp_min(0) / self.freedom.clamp_min(1)

    def gain(self, width: int) -> Tensor:
        """[features]: factors that scale the pooled patches to the total variance of the CLS token.

        Args:
            width: The size of the CLS token, whose features come first.
        """
        gain = torch.ones_like(self.means[0])
        if len(gain) > width:
            variance = self.variance() + self.means[self.counts > 0].var(dim=0, correction=0)
            # With no variance to go by, the floors give both parts about unit length.
            floor = 1e-6
            gain[width:] = ((variance[:width].sum() + floor) / (variance[width:].sum() + floor * len(gain))).sqrt()
        return gain


class Fold:
    """A cross-validation fold: some samples of `whole`, and the statistics without them. Each class must keep a sample.

    Attributes:
        features: [N, features]: the held-out samples.
        rows: [N]: their classes.
        counts: As in `ClassStatistics`, without the samples. So are `means` and `freedom`.
        removed: Without the samples and their `variation`, the scatter is smaller by `removed.T @ removed`.
    """

    def __init__(self, whole: ClassStatistics, features: Tensor, rows: Tensor, variation: Tensor | None = None) -> None:
        self.whole, self.features, self.rows = whole, features, rows
        present, local, counts, means = _by_class(features, rows)
        gaps, left = means - whole.means[present], whole.counts[present] - counts
        self.counts = whole.counts.index_copy(0, present, left)
        self.means = whole.means.index_add(0, present, -gaps * (counts / left)[:, None])
        self.removed = features - (means - gaps * (whole.counts[present] / left).sqrt()[:, None])[local]
        if variation is not None:
            self.removed = torch.cat([self.removed, variation])
        self.freedom = whole.freedom - len(self.removed)

    def others(self) -> ClassStatistics:
        """The full statistics of the remaining samples."""
        scatter = self.whole.scatter.addmm(self.removed.T, self.removed, alpha=-1)
        return ClassStatistics(self.counts, self.means, scatter, self.freedom, self.whole.discounted)


def _by_class(features: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The rows that occur, each sample's place among them, and their counts and means."""
    present, local, counts = rows.unique(return_inverse=True, return_counts=True)
    means = features.new_zeros(len(present), features.shape[1]).index_add(0, local, features) / counts[:, None]
    return present, local, counts, means
