"""The calibrated head: the cosine between feature and class mean, both centred and whitened."""

import torch
from torch import Tensor

from nhlora_hf.plasticity.moments import Moments
from nhlora_hf.tuner.head import CosineHead


def fit_whitened(head: CosineHead, moments: Moments, width: int, shrinkage: float, floor: float = 0.0) -> Tensor:
    """Write the head's tensors. Returns each class's unit: how high its own images are expected to score.

    The ridge assumes a total variance of at least `floor`.
    """
    head.gain = moments.gain(width)
    head.centre = moments.means.mean(dim=0) * (len(moments.means) > 1)
    covariance = moments.covariance() * head.gain * head.gain[:, None]
    features, total = len(covariance), float(covariance.trace())
    ridge = max(shrinkage * max(total, floor), 1e-6) / features  # with nothing to whiten, it leaves the plain cosine
    head.basis, rest = _leading_directions(covariance, len(head.basis), ridge)
    covariance.diagonal().add_(ridge)
    precision = torch.cholesky_inverse(torch.linalg.cholesky(covariance))

    means = head.standardise(moments.means)
    rows = means @ precision
    lengths = (rows * means).sum(dim=1).clamp_min(1e-12)
    # An unseen image lies further from its class mean than those that the covariance was fitted on.
    fitted = max(features - ridge * float(precision.trace()), 0.0)
    noise = min(fitted / max(1 - fitted / max(float(moments.freedom), 1), 1e-6), max(total, 0) / ridge)
    # The mean of few images is long with noise, which would shrink its cosines and let large classes swamp it.
    signals = (lengths - noise / moments.counts).clamp_min(0.05 * lengths)
    signal = (signals * moments.counts).sum() / moments.counts.sum()
    norms = (lengths * signal / (signal + noise / moments.counts)).sqrt()
    head.weight = rows * rest**0.5 / norms[:, None]
    return (signals * signal).sqrt() / (norms * (signal + noise).sqrt())


def _leading_directions(covariance: Tensor, rank: int, ridge: float) -> tuple[Tensor, float]:
    """The basis for `CosineHead.whiten`, and the variance that it assumes in all other directions."""
    space = torch.randn(len(covariance), rank, generator=torch.Generator().manual_seed(0)).to(covariance)
    for _ in range(3):
        space = torch.linalg.qr(covariance @ space + ridge * space).Q
    variances, directions = torch.linalg.eigh(space.T @ covariance @ space)
    rest = max(float(covariance.trace() - variances.sum()), 0.0) / max(len(covariance) - rank, 1) + ridge
    kept = (rest / (variances.clamp_min(0) + ridge)).sqrt().clamp_max(1)
    return ((space @ directions) * (1 - kept).sqrt()).T.contiguous(), rest
