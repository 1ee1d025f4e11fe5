"""The default head, streaming LDA scored by a cosine; the paper's learnt cosine head; and heads by name."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.devices import off_mps
from nhlora_hf.heads.base import Head, HeadSettings
from nhlora_hf.heads.covariance import Covariance, Covariances, Downdated
from nhlora_hf.heads.novelty import RelativeDistance
from nhlora_hf.heads.queries import LEAST_SIGNAL
from nhlora_hf.heads.statistics import ClassStatistics, Fold
from nhlora_hf.registry import Registry

NORM_RANK = 128  # of the approximation that gives an image's whitened norm
NEGLIGIBLE = 1e-4  # as a share of the variance


class WhitenedHead(Head):
    """Streaming linear discriminant analysis (LDA) with shrinkage, scored by a cosine.

    It is fitted from `ClassStatistics` alone. Let z be an image's standardised features, m a class's standardised
    mean, and S the pooled within-class covariance of the D features. Then

        P = inverse(S + ridge I),  with ridge = shrinkage * trace(S) / D
        cosine = z'Pm / (sqrt(z'Pz) sqrt(m'Pm))

    and the logit is `scale` times that. Plain LDA would score z'Pm - m'Pm / 2. Two changes are made to the formula:

    - Sampling noise inflates m'Pm for a class of few images, so `_fit` corrects it.
    - sqrt(z'Pz) is the same for all classes and cannot change a label, so it is approximated from the leading
      eigenvectors of S. Prediction then needs no D x D matrix.

    Attributes:
        centre: [D]: the mean of the class means.
        gain: [D]: the weight of each feature, from `separation.group_gain`. z = (features - centre) * gain.
        weight: [rows, D]: Pm over the corrected norm of m, for each class.
        basis: [norm_rank, D]: the leading eigenvectors of S, scaled for `whiten`.
        scale: []: the softmax scale, which `calibration.calibrate` sets.
        thresholds: [rows]: the cosine below which an image is rejected, set likewise.
        distance: The out-of-distribution score, if the settings ask for it.

    References:
        Hayes and Kanan, 2020. Lifelong Machine Learning with Deep Streaming Linear Discriminant Analysis.
        Goswami et al., 2023. FeCAM, which also shrinks its covariances, but keeps one for each class.
    """

    norm_rank = NORM_RANK
    takes_queries = True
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
        """[B, D]: z in the formula."""
        return (features - self.centre) * self.gain

    def whiten(self, standardised: Tensor) -> Tensor:
        """[B, D]: a vector whose norm approximates sqrt(z'Pz), times a constant that `weight` also carries."""
        basis = self.basis.float()
        return standardised - (standardised @ basis.T) @ basis

    def cosines(self, features: Tensor) -> Tensor:
        """[B, D] -> [B, rows]: the cosine to each class mean, after whitening."""
        with torch.autocast(features.device.type, enabled=False):
            standardised = self.standardise(features.float())
            norm = self.whiten(standardised).norm(dim=1, keepdim=True).clamp_min(1e-6)
            return standardised @ self.weight.float().T / norm

    def familiarity(self, features: Tensor) -> Tensor | None:
        """[B]: the negated relative Mahalanobis distance, which is high for images of known classes."""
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
        """Provisional rows for new classes, under the approximate whitening. The next fit replaces them."""
        return self.whiten(F.normalize(self.whiten(self.standardise(class_means)), dim=1))

    def fit(self, statistics: ClassStatistics, patch_gain: float) -> Tensor:
        """`patch_gain` weights the pooled patches against the CLS token. Returns each class's expected cosine."""
        return self.fitter(statistics, patch_gain)(None)

    def fitter(self, statistics: ClassStatistics, patch_gain: float) -> Callable[[Fold | None], Tensor]:
        """Factorises the covariance once, and downdates it for each cross-validation fold."""
        whole = Covariances(statistics, self.settings).under(patch_gain)
        return lambda fold: self._fit(fold, Downdated(whole, fold)) if fold else self._fit(statistics, whole)

    def _fit(self, statistics: ClassStatistics | Fold, covariance: Covariance) -> Tensor:
        """Set the fitted tensors. Returns [rows]: the cosine expected between a new image and its own class's row.

        The estimated mean of n images has the squared whitened norm `signal + noise / n`, where `signal` belongs to
        the true mean and `noise` is the expected squared whitened distance of one new image from it.
        """
        counts = statistics.counts
        self.gain = covariance.gain
        self.centre = statistics.means.mean(dim=0)
        if len(counts) == 1:  # a lone class is not centred, or nothing would be left of its mean
            self.centre = torch.zeros_like(self.centre)
        self.basis, residual_variance, variances = _leading_directions(covariance, len(self.basis))

        means = self.standardise(statistics.means)
        solved = covariance.solve(means).contiguous()  # Pm
        squared_norms = (solved * means).sum(dim=1).clamp_min(1e-12)  # m'Pm
        # `fitted` is that squared distance for the training images. It is larger for new ones, as in generalised
        # cross-validation, but at most what the ridge alone would give.
        fitted = _fitted_dimensions(covariance, variances, int(statistics.freedom))
        most = max(covariance.total, 0) / covariance.ridge
        noise = min(fitted / max(1 - fitted / max(float(statistics.freedom), 1), 1e-6), most)
        # Sampling noise inflates the norm of a small class's mean, which would lower its cosines against those of
        # large classes. `class_signals` are the squared norms without the noise.
        class_signals = (squared_norms - noise / counts).clamp_min(LEAST_SIGNAL * squared_norms)
        mean_signal = (class_signals * counts).sum() / counts.sum()
        # One class's estimate is too noisy to divide by, so each norm shrinks by the share expected for its count.
        norms = (squared_norms * mean_signal / (mean_signal + noise / counts)).sqrt()
        self.weight = solved * residual_variance**0.5 / norms[:, None]  # the root undoes the scale of `whiten`
        if self.distance is not None:
            self.distance.fit(means, solved, covariance, norms, residual_variance)
        # A new image has the product `class_signals` with its own mean, and a squared norm of signal plus noise.
        return (class_signals * mean_signal).sqrt() / (norms * (mean_signal + noise).sqrt())


class LearntHead(WhitenedHead):
    """The paper's cosine head (section 5.7), whose rows are learnt by gradient descent. It does not whiten."""

    reads_patches = False
    trains_rows = True
    takes_queries = False
    norm_rank = 0

    def fitter(self, statistics: ClassStatistics, patch_gain: float) -> Callable[[Fold | None], Tensor]:
        return lambda fold: torch.ones_like(statistics.counts)


def _leading_directions(covariance: Covariance, rank: int) -> tuple[Tensor, float, Tensor]:
    """The leading eigenvectors of the covariance, by randomised subspace iteration.

    Returns:
        The basis [rank, D] for `whiten`, which shrinks the variance along each eigenvector to the residual one; that
        residual variance, the mean of all other directions plus the ridge; and the eigenvalues [rank], rising.
    """
    gain, ridge = covariance.gain, covariance.ridge
    space = torch.randn(len(gain), rank, generator=torch.Generator().manual_seed(0)).to(off_mps(gain))
    for _ in range(3):
        space = torch.linalg.qr(covariance.times(space.T).T + ridge * space).Q
    variances, directions = torch.linalg.eigh(covariance.times(space.T) @ space)
    residual_variance = max(covariance.total - float(variances.sum()), 0.0) / max(len(gain) - rank, 1) + ridge
    kept = (residual_variance / (variances.clamp_min(0) + ridge)).sqrt().clamp_max(1)
    return ((space @ directions) * (1 - kept).sqrt()).T.contiguous().to(gain.device), residual_variance, variances


def _fitted_dimensions(covariance: Covariance, variances: Tensor, freedom: int) -> float:
    """The effective degrees of freedom, trace(SP).

    With few images it is very close to `freedom`, and `_fit` divides by the difference. So if the leading `variances`
    cover all that the images span, it is computed from them, which avoids the rounding errors of the null space.
    """
    spanned = variances.flip(0)[:freedom].clamp_min(0).double()
    if spanned.sum() < (1 - NEGLIGIBLE) * covariance.total:
        return max(covariance.fitted_dimensions, 0.0)
    return float((spanned / (spanned + covariance.ridge)).sum())


HEADS: Registry[Head] = Registry("head", Head, calibrated=WhitenedHead, learnt=LearntHead)


def register_head(name: str, head: type[Head]) -> None:
    """Make a head available as `NHLoraConfig(head=name)`. Register it before loading an adapter that uses it, too.

    Args:
        name: Letters, digits, `_` and `-`.
        head: A subclass of `Head`.
    """
    HEADS.add(name, head)
