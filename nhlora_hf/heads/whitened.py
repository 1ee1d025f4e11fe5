"""The default head: the cosine between features and class means, both centred and whitened; and the paper's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.devices import off_mps
from nhlora_hf.heads.base import Head, HeadSettings
from nhlora_hf.heads.distance import RelativeDistance
from nhlora_hf.heads.statistics import ClassStatistics

NORM_RANK = 128


class WhitenedHead(Head):
    """The whitening is folded into `weight`, all but the image's own norm, for which `basis` gives an estimate."""

    norm_rank = NORM_RANK
    centre: Tensor
    gain: Tensor
    basis: Tensor

    def __init__(self, settings: HeadSettings, rows: int) -> None:
        super().__init__(settings, rows)
        features = settings.features
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("gain", torch.ones(features))
        self.register_buffer("basis", torch.zeros(min(self.norm_rank, features), features))
        self.distance = RelativeDistance(rows, features) if settings.distances and not self.trains_rows else None

    def standardise(self, features: Tensor) -> Tensor:
        return (features - self.centre) * self.gain

    def whiten(self, standardised: Tensor) -> Tensor:
        """A low-rank stand-in for the whitening. Only its norm is used, which cannot change a label."""
        basis = self.basis.float()
        return standardised - (standardised @ basis.T) @ basis

    def cosines(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            standardised = self.standardise(features.float())
            norm = self.whiten(standardised).norm(dim=1, keepdim=True).clamp_min(1e-6)
            return standardised @ self.weight.float().T / norm

    def familiarity(self, features: Tensor) -> Tensor | None:
        if self.distance is None:
            return None
        with torch.autocast(features.device.type, enabled=False):
            standardised = self.standardise(features.float())
            return self.distance(standardised, self.whiten(standardised), self.weight)

    def grow(self, class_means: Tensor) -> None:
        if self.distance is not None:
            self.distance.keep_rows(torch.arange(len(self.weight), device=self.weight.device), len(class_means))
        super().grow(class_means)

    def keep_rows(self, rows: Tensor) -> None:
        if self.distance is not None:
            self.distance.keep_rows(rows)
        super().keep_rows(rows)

    def imprint(self, class_means: Tensor) -> Tensor:
        return self.whiten(F.normalize(self.whiten(self.standardise(class_means)), dim=1))

    def fit(self, statistics: ClassStatistics, patch_gain: float, floor: float = 0.0) -> Tensor:
        counts = statistics.counts
        self.gain, covariance, ridge = scaled_covariance(statistics, self.settings, patch_gain, floor)
        self.centre = statistics.means.mean(dim=0) * (len(counts) > 1)
        features, total = len(covariance), float(covariance.trace())
        self.basis, rest = _leading_directions(covariance, len(self.basis), ridge)
        covariance.diagonal().add_(ridge)
        cholesky = torch.linalg.cholesky(off_mps(covariance))
        precision = torch.cholesky_inverse(cholesky).to(covariance.device)

        means = self.standardise(statistics.means)
        rows = means @ precision
        lengths = (rows * means).sum(dim=1).clamp_min(1e-12)
        # An unseen image lies further from its class mean than those that the covariance was fitted on.
        fitted = max(features - ridge * float(precision.trace()), 0.0)
        noise = min(fitted / max(1 - fitted / max(float(statistics.freedom), 1), 1e-6), max(total, 0) / ridge)
        # The mean of few images is long with noise, which would shrink its cosines and let large classes swamp it.
        signals = (lengths - noise / counts).clamp_min(0.05 * lengths)
        signal = (signals * counts).sum() / counts.sum()
        norms = (lengths * signal / (signal + noise / counts)).sqrt()
        self.weight = rows * rest**0.5 / norms[:, None]
        if self.distance is not None:
            self.distance.fit(means, cholesky, norms, rest)
        return (signals * signal).sqrt() / (norms * (signal + noise).sqrt())


class LearntHead(WhitenedHead):
    """The paper's (section 5.7): the rows that each task trained. Its stored whitening is the identity."""

    reads_patches, trains_rows, norm_rank = False, True, 0

    def fit(self, statistics: ClassStatistics, patch_gain: float, floor: float = 0.0) -> Tensor:
        return torch.ones_like(statistics.counts)


def scaled_covariance(
    statistics: ClassStatistics, settings: HeadSettings, patch_gain: float, floor: float
) -> tuple[Tensor, Tensor, float]:
    """Each feature's gain, the covariance under it, and the ridge, which assumes a total variance of `floor` or more.

    `patch_gain` leaves the ridge as it is, so it amounts to a ridge of their own for the pooled patches.
    """
    gain, covariance = statistics.gain(settings.width), statistics.covariance()
    total = max(float(statistics.variance() @ gain.square()), floor)
    ridge = max(settings.shrinkage * total, 1e-6) / len(gain)  # with nothing to whiten, it leaves the plain cosine
    gain[settings.width :] *= patch_gain
    return gain, covariance.mul_(gain).mul_(gain[:, None]), ridge


def _leading_directions(covariance: Tensor, rank: int, ridge: float) -> tuple[Tensor, float]:
    """The basis for `whiten`, and the variance that it assumes in all other directions."""
    device, covariance = covariance.device, off_mps(covariance)
    space = torch.randn(len(covariance), rank, generator=torch.Generator().manual_seed(0)).to(covariance)
    for _ in range(3):
        space = torch.linalg.qr(covariance @ space + ridge * space).Q
    variances, directions = torch.linalg.eigh(space.T @ covariance @ space)
    rest = max(float(covariance.trace() - variances.sum()), 0.0) / max(len(covariance) - rank, 1) + ridge
    kept = (rest / (variances.clamp_min(0) + ridge)).sqrt().clamp_max(1)
    return ((space @ directions) * (1 - kept).sqrt()).T.contiguous().to(device), rest
