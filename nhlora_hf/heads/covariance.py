"""Linear algebra for LDA: products with the shrunk precision P = inverse(S + ridge I), without forming it.

S is the pooled within-class covariance of D features. `Dense` takes the Cholesky factor of the D x D matrix, which for
thousands of features dominates a small task. With N images, S has a rank below N, so `LowRank` gets the same answers
from an N x N matrix by the Woodbury identity. `Downdated` uses that identity to remove a cross-validation fold.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from nhlora_hf.devices import off_mps
from nhlora_hf.heads.base import HeadSettings
from nhlora_hf.heads.separation import group_gain
from nhlora_hf.heads.statistics import ClassStatistics, Fold

BLOCK = 256
MIN_FEATURES = 1024  # below this, the dense factorisation is fast enough
MAX_RANK = 0.45  # as a share of the features; beyond it, the whole matrix is cheaper
PIVOTS = 96
ROUNDING = 3e-6  # the share of the variance that a low-rank root may miss; float32 sums are no more exact


class Covariance(ABC):
    """The covariance S of the scaled features. Its methods map points [N, D] to [N, D], on the statistics' device.

    Attributes:
        gain: [D]: the factor by which each feature is scaled.
        ridge: What shrinkage adds to the diagonal.
        total: The trace of S, without the ridge.
    """

    def __init__(self, gain: Tensor, ridge: float, total: float) -> None:
        self.gain, self.ridge, self.total = gain, ridge, total

    @abstractmethod
    def times(self, points: Tensor) -> Tensor:
        """The product with the covariance alone, without the ridge."""

    @abstractmethod
    def solve(self, points: Tensor) -> Tensor:
        """The product with the precision P."""

    @cached_property
    @abstractmethod
    def fitted_dimensions(self) -> float:
        """The effective degrees of freedom: the trace of the covariance times the precision."""


class Factorised(Covariance):
    """A covariance with a square root of its precision."""

    @abstractmethod
    def whiten(self, points: Tensor) -> Tensor:
        """Whitened points: the dot product of whitened x and y is x'Py."""


class Dense(Factorised):
    """Holds S [D, D], and solves with the Cholesky factor of S + ridge I."""

    def __init__(self, matrix: Tensor, gain: Tensor, ridge: float) -> None:
        super().__init__(gain, ridge, float(matrix.trace()))
        self.matrix = off_mps(matrix)

    @cached_property
    def factor(self) -> Tensor:
        return _cholesky(self.matrix, self.ridge)

    def times(self, points: Tensor) -> Tensor:
        return (points.to(self.matrix) @ self.matrix).to(points)

    def whiten(self, points: Tensor) -> Tensor:
        return solve_triangular(self.factor, points.to(self.matrix).T, upper=False).T.to(points)

    def solve(self, points: Tensor) -> Tensor:
        return solve_triangular(self.factor.T, self.whiten(points).to(self.matrix).T, upper=True).T.to(points)

    @cached_property
    def fitted_dimensions(self) -> float:
        return len(self.matrix) - self.ridge * _inverse_trace(self.factor)


class LowRank(Factorised):
    """S is `root.T @ root` for a `root` [rank, D], so only a rank x rank matrix is factorised."""

    def __init__(self, root: Tensor, gain: Tensor, ridge: float) -> None:
        super().__init__(gain, ridge, float(root.square().sum()))
        self.root, self.factor = root, _cholesky(root @ root.T, ridge)

    def times(self, points: Tensor) -> Tensor:
        return points @ self.root.T @ self.root

    def whiten(self, points: Tensor) -> Tensor:
        # Andrews' square root of Woodbury's identity, as in square-root Kalman filters.
        shifted = self.factor + self.ridge**0.5 * torch.eye(len(self.factor))
        inner = solve_triangular(shifted.T, self._along_root(points), upper=True)
        return (points - inner.T @ self.root) / self.ridge**0.5

    def solve(self, points: Tensor) -> Tensor:
        inner = solve_triangular(self.factor.T, self._along_root(points), upper=True)
        return (points - inner.T @ self.root) / self.ridge

    @cached_property
    def fitted_dimensions(self) -> float:
        return len(self.root) - self.ridge * _inverse_trace(self.factor)

    def _along_root(self, points: Tensor) -> Tensor:
        return solve_triangular(self.factor, self.root @ points.T, upper=False)


class Downdated(Covariance):
    """The covariance `whole` without a fold's images, as a low-rank correction to its precision.

    The ridge on the scatter matrix is kept, so the shrinkage is slightly stronger with fewer images.
    """

    def __init__(self, whole: Factorised, fold: Fold) -> None:
        freedom = max(float(fold.whole.freedom), 1)
        self.whole, self.stretch = whole, freedom / max(float(fold.freedom), 1)
        self.removed = fold.removed * whole.gain / freedom**0.5
        lost = float(self.removed.square().sum())
        super().__init__(whole.gain, whole.ridge * self.stretch, max(whole.total - lost, 0.0) * self.stretch)
        whitened = off_mps(whole.whiten(self.removed)).double()
        shares, directions = torch.linalg.eigh(whitened @ whitened.T)
        left = (1 - shares).clamp_min(whole.ridge / (whole.ridge + lost))  # only rounding can take it lower
        self.added = (directions / left.sqrt()).T.float().to(self.removed) @ whole.solve(self.removed)

    def times(self, points: Tensor) -> Tensor:
        removed = self.removed.to(points)
        return (self.whole.times(points) - points @ removed.T @ removed) * self.stretch

    def solve(self, points: Tensor) -> Tensor:
        return (self.whole.solve(points) + points @ self.added.T @ self.added) / self.stretch

    @cached_property
    def fitted_dimensions(self) -> float:
        return self.whole.fitted_dimensions - self.whole.ridge * float(self.added.square().sum())


def feature_gain(statistics: ClassStatistics, settings: HeadSettings) -> Tensor:
    """[features]: the factors by which the head scales the features, before any `patch_gain`."""
    if settings.groups and statistics.counts.any():
        return group_gain(statistics, settings.width, settings.groups, settings.shrinkage)
    return statistics.gain(settings.width)


class Covariances:
    """Makes the `Covariance` of one set of statistics for any weight of the patch features, sharing the work."""

    def __init__(self, statistics: ClassStatistics, settings: HeadSettings, floor: float = 0.0) -> None:
        """The ridge is `shrinkage` times the mean variance, taking the total variance to be at least `floor`."""
        self.statistics, self.width, self.gain = statistics, settings.width, feature_gain(statistics, settings)
        total = max(float(statistics.variance() @ self.gain.square()), floor)
        # With nothing to whiten, the ridge leaves the plain cosine.
        self.ridge = max(settings.shrinkage * total, 1e-6) / len(self.gain)
        features, freedom = len(self.gain), max(float(statistics.freedom), 1)
        few = self.gain.device.type == "cpu" and features >= MIN_FEATURES and freedom < MAX_RANK * features
        self.scale, self.root = freedom**-0.5, _low_rank_root(statistics.scatter, self.gain) if few else None

    def under(self, patch_gain: float) -> Factorised:
        """Scale the patch features by `patch_gain`. The ridge stays, so a higher gain means less shrinkage for them."""
        gain = self.gain.clone()
        gain[self.width :] *= patch_gain
        factors = gain * self.scale
        if self.root is not None:
            return LowRank(self.root * factors, gain, self.ridge)
        return Dense((self.statistics.scatter * factors).mul_(factors[:, None]), gain, self.ridge)


def _low_rank_root(scatter: Tensor, gain: Tensor) -> Tensor | None:
    """R [rank, D] with R'R = `scatter`, by blocked pivoted Cholesky. None if the rank is too high to pay."""
    left = scatter.diagonal() * gain.square()
    root, rank, rounding = scatter.new_empty(int(MAX_RANK * len(gain)), len(gain)), 0, ROUNDING * left.sum()
    while left.clamp_min(0).sum() > rounding:
        pivots = left.topk(PIVOTS).indices
        rows = (scatter[pivots] * gain * gain[pivots, None]).addmm_(root[:rank, pivots].T, root[:rank], alpha=-1)
        variances, directions = torch.linalg.eigh(rows[:, pivots].double())
        strong = variances > 0.01 * variances[-1].abs()  # weak directions would magnify rounding, so they wait
        found = (directions[:, strong] / variances[strong].sqrt()).T.to(rows) @ rows
        if not 0 < len(found) <= len(root) - rank:
            return None
        root[rank : rank + len(found)] = found
        left, rank = left - found.square().sum(dim=0), rank + len(found)
    return root[:rank] / gain if left.abs().sum() <= 3 * rounding else None


def _cholesky(matrix: Tensor, ridge: float) -> Tensor:
    """The lower Cholesky factor of `matrix` + ridge I. This blocked form is twice as fast as torch's on a CPU."""
    factor = torch.zeros_like(matrix)
    for start in range(0, len(matrix), BLOCK):
        own = slice(start, start + BLOCK)
        columns = matrix[start:, own].addmm(factor[start:, :start], factor[own, :start].T, alpha=-1)
        columns.diagonal().add_(ridge)
        factor[own, own] = corner = torch.linalg.cholesky(columns[:BLOCK])
        factor[own.stop :, own] = solve_triangular(corner.T, columns[BLOCK:], upper=True, left=False)
    return factor


def _inverse_trace(factor: Tensor) -> float:
    """The trace of the inverse of `factor @ factor.T`, from one block of the factor's inverse after another."""
    starts = range(0, len(factor), BLOCK)
    corners = [factor[start : start + BLOCK, start : start + BLOCK] for start in starts]
    inverses = [solve_triangular(corner, torch.eye(len(corner)).to(corner), upper=False) for corner in corners]
    trace = 0.0
    for number, first in enumerate(starts):
        column = factor.new_empty(len(factor) - first, len(inverses[number]))
        column[:BLOCK] = inverses[number]
        for start, inverse in zip(starts[number + 1 :], inverses[number + 1 :], strict=True):
            done = start - first
            column[done : done + BLOCK] = -inverse @ (factor[start : start + BLOCK, first:start] @ column[:done])
        trace += float(column.square().sum())
    return trace
