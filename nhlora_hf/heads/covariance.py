"""The within-class covariance plus its ridge, and the solves that a head needs of it.

With thousands of features, a factorisation takes most of a small round. But the scatter of a few hundred images has a
rank of a few hundred, and Woodbury's identity then gives the same answers from a matrix of that size. The same
identity takes held-out images out of a covariance that is already factorised.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from nhlora_hf.devices import off_mps
from nhlora_hf.heads.base import HeadSettings
from nhlora_hf.heads.statistics import ClassStatistics, Fold

BLOCK = 256
MIN_FEATURES = 1024  # a smaller matrix is factorised in no time
MAX_RANK = 0.45  # as a share of the features; beyond it, the whole matrix is cheaper
PIVOTS = 96
ROUNDING = 3e-6  # the share of the variance that a root may miss. float32 sums are no better


class Covariance(ABC):
    """Of the features times `gain`. Its methods take and give points as rows, on the statistics' device."""

    def __init__(self, gain: Tensor, ridge: float, total: float) -> None:
        self.gain, self.ridge, self.total = gain, ridge, total  # `total` is the trace, without the ridge

    @abstractmethod
    def times(self, points: Tensor) -> Tensor:
        """The product with the covariance alone, without the ridge."""

    @abstractmethod
    def solve(self, points: Tensor) -> Tensor:
        """The product with the precision."""

    @cached_property
    @abstractmethod
    def fitted_dimensions(self) -> float:
        """The effective degrees of freedom: the trace of the covariance times the precision."""


class Factorised(Covariance):
    @abstractmethod
    def whiten(self, points: Tensor) -> Tensor:
        """Points whose dot products are those under the precision."""


class Dense(Factorised):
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
    """The covariance is `root.T @ root`, for a root of few rows."""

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
    """`whole` without a fold's images. The ridge on the scatter stays, so it counts for more beside fewer images."""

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


class Covariances:
    """Those of one set of statistics, under any gain of the pooled patches."""

    def __init__(self, statistics: ClassStatistics, settings: HeadSettings, floor: float = 0.0) -> None:
        """The ridge assumes a total variance of `floor` or more."""
        self.statistics, self.width, self.gain = statistics, settings.width, statistics.gain(settings.width)
        total = max(float(statistics.variance() @ self.gain.square()), floor)
        # With nothing to whiten, the ridge leaves the plain cosine.
        self.ridge = max(settings.shrinkage * total, 1e-6) / len(self.gain)
        features, freedom = len(self.gain), max(float(statistics.freedom), 1)
        few = self.gain.device.type == "cpu" and features >= MIN_FEATURES and freedom < MAX_RANK * features
        self.scale, self.root = freedom**-0.5, _low_rank_root(statistics.scatter, self.gain) if few else None

    def under(self, patch_gain: float) -> Factorised:
        """`patch_gain` leaves the ridge as it is, so it amounts to a ridge of their own for the pooled patches."""
        gain = self.gain.clone()
        gain[self.width :] *= patch_gain
        factors = gain * self.scale
        if self.root is not None:
            return LowRank(self.root * factors, gain, self.ridge)
        return Dense((self.statistics.scatter * factors).mul_(factors[:, None]), gain, self.ridge)


def _low_rank_root(scatter: Tensor, gain: Tensor) -> Tensor | None:
    """Few rows whose Gram matrix is `scatter` to rounding, by Cholesky's method with blocks of pivots; or None."""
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
    """The lower factor of `matrix` plus the ridge. Block by block it is mostly products, and twice as fast on a CPU."""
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
