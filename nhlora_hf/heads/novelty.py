"""Out-of-distribution detection.

An image gets a score that is high for known classes: `RelativeDistance` or, with few classes, its top cosine. Then

    novelty = 1 - F(score)

where F is the distribution function of held-out known images' scores, stored as the quantiles at `SHARES`. The novelty
of known images is therefore uniform between 0 and 1, and rejecting above 1 - P rejects a share P of them.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.devices import off_mps
from nhlora_hf.heads.base import Head
from nhlora_hf.heads.covariance import Covariance

# The shares of known images that score below each of an adapter's `novelty_scores`.
SHARES = (0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
TAIL = 4  # how many points set the slope for extrapolating past a curve's ends
FINE_LEVELS = 200
LEAST_GAP = 1e-4


def novelty_scores(quantiles: Tensor, images: Tensor, unit: float = 1.0) -> list[float]:
    """Pool the classes' quantiles into the quantiles of all known images, at `SHARES`. Empty if none was held out.

    Args:
        quantiles: [rows, levels], of held-out images' scores, at evenly spaced levels.
        images: [rows]: how many images each row stands for.
        unit: A factor for the result.
    """
    levels = quantiles.shape[1]
    weights = images.clamp_max(levels).cpu().numpy()  # so that large classes do not dominate
    if not weights.any():
        return []
    # Steps of 5% are too coarse for a reject rate of 2%, so interpolate each class's quantiles first.
    coarse, fine = ((np.arange(count) + 0.5) / count for count in (levels, FINE_LEVELS))
    spreading = np.stack([_along(_logit(fine), _logit(coarse), column) for column in np.eye(levels)])
    values = (quantiles.cpu().double().numpy()[weights > 0] @ spreading).ravel()
    scores = np.quantile(values, SHARES, weights=weights[weights > 0].repeat(FINE_LEVELS), method="inverted_cdf")
    steps = LEAST_GAP * np.arange(len(SHARES))
    return (np.maximum.accumulate(scores * unit - steps) + steps).round(6).tolist()


def threshold_at(scores: Sequence[float], reject_rate: float) -> float:
    """The score below which a share `reject_rate` of known images falls."""
    return float(_along(_logit([np.clip(reject_rate, 1e-12, 1 - 1e-12)]), _logit(SHARES), np.array(scores))[0])


def by_distance(head: Head, features: Tensor) -> Tensor | None:
    """[B]: the head's `familiarity`, or None if it has none or too few classes for it."""
    return head.familiarity(features) if len(head.weight) >= MIN_ROWS else None


def by_cosine(head: Head, logits: Tensor) -> Tensor:
    """[B]: the top cosine, corrected for how high its class is expected to score against the average class."""
    best, classes = logits.float().max(dim=1)
    # The thresholds are in proportion to the expected cosines, which only the continual state holds.
    expected = (head.class_thresholds() / head.thresholds.mean()).float().nan_to_num(1.0)
    return best / (head.scale * expected[classes])


def novelty(scores: Sequence[float], score: Tensor) -> Tensor:
    """[B]: 1 - F(`score`), with F interpolated in log odds between the quantiles `scores`. It exports to ONNX."""
    knots, odds = np.array(scores), _logit(SHARES)
    starts, widths, rises = (score.new_tensor(own.tolist()) for own in (knots[:-1], *np.diff([knots, odds])))
    inside = ((score[:, None] - starts) / widths).clamp(0, 1) @ rises
    low, high = _end_slopes(knots, odds)
    outside = low * (score - scores[0]).clamp_max(0) + high * (score - scores[-1]).clamp_min(0)
    return torch.sigmoid(-(float(odds[0]) + inside + outside))


def _along(points: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Interpolate linearly, and extrapolate past both ends."""
    low, high = _end_slopes(x, y)
    return np.interp(points, x, y) + low * np.minimum(points - x[0], 0) + high * np.maximum(points - x[-1], 0)


def _end_slopes(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    return float((y[TAIL] - y[0]) / (x[TAIL] - x[0])), float((y[-1] - y[-1 - TAIL]) / (x[-1] - x[-1 - TAIL]))


def _logit(shares: Sequence[float] | np.ndarray) -> np.ndarray:
    return np.log(shares) - np.log1p(np.negative(shares))


MIN_ROWS = 8  # with fewer classes, the top cosine detects unknown images as well or better
# An image of another domain may differ only outside the span of the class means, so this share of z'Pz counts too.
LENGTH_SHARE = 0.02


class RelativeDistance(nn.Module):
    """The relative Mahalanobis distance: to the nearest class, minus that to one Gaussian fitted to all classes.

    With z, m and P as in `WhitenedHead`, and Q the precision of all classes together:

        distance = min over classes of (z - m)'P(z - m) - z'Qz + LENGTH_SHARE * z'Pz

    P - Q lies in the span of the class means, so no D x D matrix is stored. The result is divided by the mean of m'Pm.

    Attributes:
        factors: [rows]: they turn the products with the head's `weight` into 2 z'Pm.
        offsets: [rows]: m'Pm.
        background: [min(rows, D), D]: a matrix B with B'B = P - Q.
        length_weight: []: the factor of the head's approximation to z'Pz.

    References:
        Ren et al., 2021. A Simple Fix to Mahalanobis Distance for Improving Near-OOD Detection.
    """

    factors: Tensor
    offsets: Tensor
    background: Tensor
    length_weight: Tensor

    def __init__(self, rows: int, features: int) -> None:
        super().__init__()
        self.register_buffer("factors", torch.zeros(rows))
        self.register_buffer("offsets", torch.zeros(rows))
        self.register_buffer("background", torch.zeros(min(rows, features), features))
        self.register_buffer("length_weight", torch.zeros(()))

    def fit(
        self, means: Tensor, solved: Tensor, covariance: Covariance, norms: Tensor, residual_variance: float
    ) -> None:
        """`means` are standardised, and `solved` is their product with the precision.

        The head divides its rows by `norms`, and scales them and its whitened features by sqrt(`residual_variance`).
        Both are undone here.
        """
        rows, lengths = len(means), (solved * means).sum(dim=1)
        if rows > means.shape[1]:  # only their outer products matter, and fewer rows have the same
            means = torch.linalg.qr(off_mps(means), mode="r").R.to(means)
            solved = covariance.solve(means)
        # All classes as one have the covariance C + M'M / rows, whose inverse differs from C's by `background` squared.
        spreads, directions = torch.linalg.eigh(off_mps(solved).double() @ off_mps(means).double().T)
        background = (directions / (spreads.clamp_min(0) + rows).sqrt()).T.float().to(solved) @ solved
        unit = lengths.mean().clamp_min(1e-12)  # keeps scores comparable from one task to the next
        self.factors, self.offsets = 2 * norms / residual_variance**0.5 / unit, lengths / unit
        self.length_weight = LENGTH_SHARE / residual_variance / unit
        self.background = (background / unit.sqrt()).contiguous()

    def forward(self, standardised: Tensor, whitened: Tensor, weight: Tensor) -> Tensor:
        """[B]: the distance, negated, so that a known image scores high."""
        nearest = (standardised @ weight.float().T * self.factors - self.offsets).amax(dim=1)
        background = (standardised @ self.background.float().T).square().sum(dim=1)
        return nearest - background - self.length_weight * whitened.square().sum(dim=1)

    def keep_rows(self, rows: Tensor, more: int = 0) -> None:
        """Match the head's rows until the next `fit`. The `more` new rows are far from every image."""
        self.factors, self.offsets = (
            F.pad(self.factors[rows], (0, more)),
            F.pad(self.offsets[rows], (0, more), value=1e4),
        )
        size = min(len(self.factors), self.background.shape[1])
        self.background = F.pad(self.background[:size], (0, 0, 0, max(size - len(self.background), 0)))
