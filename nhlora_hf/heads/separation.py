"""How well one vector of features separates the classes, and the weight that this earns each group of features.

Both are functions of the class statistics alone. So they need no image, and do not depend on the order of the tasks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from nhlora_hf.devices import off_mps
from nhlora_hf.heads.statistics import ClassStatistics

EXPONENT = 1.5  # a group's share of the variance grows as this power of its separation
LEAST_SEPARATION = 0.1  # as a share of the best group's, so that a group stays of use to later classes
FEW_IMAGES = 10  # with this many degrees of freedom, the exponent is halved
TOKEN = "token"  # the group of the CLS token


@dataclass(frozen=True)
class Discriminant:
    """LDA with shrinkage on a few hundred features. With P the precision and m a centred class mean:

    Attributes:
        centre: [d]: the mean of the class means.
        rows: [classes, d]: Pm.
        lengths: [classes]: m'Pm.
        noise: The expected squared whitened distance of a new image from its class's mean.
        separation: The squared whitened distance between the true means of two classes, over the root of `noise`. It is
            the mean over all pairs.
    """

    centre: Tensor
    rows: Tensor
    lengths: Tensor
    noise: float
    separation: float


def discriminant(statistics: ClassStatistics, shrinkage: float) -> Discriminant:
    """Fit LDA in closed form. Every class must have an image."""
    counts, freedom = statistics.counts, max(float(statistics.freedom), 1)
    centre = statistics.means.mean(dim=0)
    means = statistics.means - centre
    total = float(statistics.variance().sum())
    ridge = max(shrinkage * total, 1e-4 * float(means.square().sum(dim=1).mean()), 1e-12) / len(centre)
    shrunk = off_mps(statistics.covariance()).double()
    shrunk.diagonal().add_(ridge)
    precision = torch.cholesky_inverse(torch.linalg.cholesky(shrunk))
    rows = means @ precision.float().to(means.device)
    lengths = (rows * means).sum(dim=1).clamp_min(1e-12)
    # As in generalised cross-validation, new images lie further out than those that the covariance was fitted to.
    fitted = max(len(centre) - ridge * float(precision.trace()), 0.0)
    noise = min(fitted / max(1 - fitted / freedom, 1e-6), total / ridge)
    signal = float((lengths - noise / counts * (1 - 1 / len(counts))).mean())
    return Discriminant(centre, rows, lengths, noise, max(signal, 0.0) / max(noise, 1e-6) ** 0.5)


def separations(statistics: ClassStatistics, width: int, shrinkage: float, rows: Tensor) -> list[float]:
    """For each vector of `width` features, how well it alone separates the classes at `rows`."""
    starts = range(0, statistics.means.shape[1], width)
    return [discriminant(statistics.part(rows, slice(start, start + width)), shrinkage).separation for start in starts]


def group_gain(statistics: ClassStatistics, width: int, groups: Sequence[str], shrinkage: float) -> Tensor:
    """[features]: factors that give each vector a variance within classes according to its group's separation.

    Args:
        statistics: Of the CLS token, followed by the pooled vectors.
        width: The size of each vector.
        groups: The group of each pooled vector.
        shrinkage: The ridge, as a multiple of the mean variance.
    """
    groups = [TOKEN, *groups]
    rows = (statistics.counts > 0).nonzero().flatten()
    means, freedom = statistics.means[rows], float(statistics.freedom)
    # With few images there is little variance within classes to go by, so that between them stands in.
    variance = (freedom * statistics.variance() + means.var(dim=0, correction=0)) / (freedom + 1)
    spreads = (variance + 1e-6 * means.square().mean(dim=0)).view(-1, width).sum(dim=1).clamp_min(1e-12)

    weights = torch.ones_like(spreads)
    if len(rows) > 1 and freedom:
        found = list(zip(groups, separations(statistics, width, shrinkage, rows), strict=True))
        by_group = spreads.new_tensor([fmean(own for other, own in found if other == group) for group in groups])
        relative = (by_group / by_group.max().clamp_min(1e-12)).clamp_min(LEAST_SEPARATION)
        weights = relative ** (EXPONENT * freedom / (freedom + FEW_IMAGES))
    return (weights / weights.mean() * spreads[0] / spreads).sqrt().repeat_interleave(width)
