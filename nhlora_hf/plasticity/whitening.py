"""The calibrated head: the cosine between feature and class mean, both centred and whitened."""

import torch
from torch import Tensor

from nhlora_hf.devices import off_mps
from nhlora_hf.plasticity.moments import Moments
from nhlora_hf.tuner.head import CosineHead


def scaled_covariance(
    moments: Moments, width: int, shrinkage: float, prefix_gain: float, floor: float
) -> tuple[Tensor, Tensor, float]:
    """Each feature's gain, the covariance under it, and the ridge, which assumes a total variance of `floor` or more.

    `prefix_gain` leaves the ridge as it is, so it amounts to a ridge of their own for the prefix features.
    """
    gain, covariance = moments.gain(width), moments.covariance()
    total = max(float(moments.variance() @ gain.square()), floor)
    ridge = max(shrinkage * total, 1e-6) / len(gain)  # with nothing to whiten, it leaves the plain cosine
    gain[width:] *= prefix_gain
    return gain, covariance.mul_(gain).mul_(gain[:, None]), ridge


def fit_whitened(
    head: CosineHead, moments: Moments, width: int, shrinkage: float, prefix_gain: float = 1.0, floor: float = 0.0
) -> Tensor:
    """Write the head's tensors. Returns each class's unit: how high its own images are expected to score."""
    head.gain, covariance, ridge = scaled_covariance(moments, width, shrinkage, prefix_gain, floor)
    head.centre = moments.means.mean(dim=0) * (len(moments.means) > 1)
    features, total = len(covariance), float(covariance.trace())
    head.basis, rest = _leading_directions(covariance, len(head.basis), ridge)
    covariance.diagonal().add_(ridge)
    precision = torch.cholesky_inverse(torch.linalg.cholesky(off_mps(covariance))).to(covariance.device)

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
    device, covariance = covariance.device, off_mps(covariance)
    space = torch.randn(len(covariance), rank, generator=torch.Generator().manual_seed(0)).to(covariance)
    for _ in range(3):
        space = torch.linalg.qr(covariance @ space + ridge * space).Q
    variances, directions = torch.linalg.eigh(space.T @ covariance @ space)
    rest = max(float(covariance.trace() - variances.sum()), 0.0) / max(len(covariance) - rank, 1) + ridge
    kept = (rest / (variances.clamp_min(0) + ridge)).sqrt().clamp_max(1)
    return ((space @ directions) * (1 - kept).sqrt()).T.contiguous().to(device), rest
