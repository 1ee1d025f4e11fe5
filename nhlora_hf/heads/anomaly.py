"""What good images look like: one Gaussian over their patch tokens at each of two depths, fitted from sums.

    heat of a patch = its squared Mahalanobis distance, averaged over the depths, and half with its neighbours
    score of an image = log of the mean heat of its worst 1% of patches
    anomaly = the share of held-out good images that score lower

References:
    Defard et al., 2021. PaDiM, which has a Gaussian for each position in the image.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.backbones.base import Backbone
from nhlora_hf.copies import copy_groups
from nhlora_hf.heads.features import patch_grids

DEPTHS = 2
SHRINKAGE = 0.01  # of the mean variance
WORST = 0.012
FOLDS = 10
# Held-out scores are kept as a histogram. A typical good patch has a heat of 1, and so a score of 0.
BINS = 400
LOWEST, HIGHEST = -1.0, 5.0
BANDWIDTH = 0.4  # of the kernel that smooths it, in standard deviations of one image's score


def normal_patches(backbone: Backbone, states: Sequence[Tensor], height: int) -> Tensor:
    """[B, DEPTHS, rows, columns, d], from the deepest of the hidden states that the head reads."""
    return torch.stack(patch_grids(backbone, [states[0], states[min(1, len(states) - 1)]], height), dim=1)


def patch_moments(patches: Tensor) -> Tensor:
    """[DEPTHS, d + 1, d + 1]: the sum of zz' over all patches, where z is a token followed by a 1."""
    tokens = F.pad(patches.transpose(0, 1).flatten(1, 3), (0, 1), value=1)
    return tokens.mT @ tokens


@dataclass
class NormalStatistics:
    """Sums over the good images, on the CPU.

    Attributes:
        moments: From `patch_moments`.
        scores: [BINS]: a histogram of held-out images' scores.
    """

    moments: Tensor
    scores: Tensor

    @classmethod
    def empty(cls, width: int) -> Self:
        return cls(torch.zeros(DEPTHS, width + 1, width + 1, device="cpu"), torch.zeros(BINS, device="cpu"))

    def add(self, other: "NormalStatistics", times: int = 1) -> None:
        self.moments, self.scores = self.moments + times * other.moments, self.scores + times * other.scores

    def record_scores(self, scores: Tensor, weight: float = 1.0) -> None:
        bins = ((scores.cpu() - LOWEST) / (HIGHEST - LOWEST) * BINS).long().clamp(0, BINS - 1)
        self.scores = self.scores + weight * bins.bincount(minlength=BINS)

    def cross_validate(self, patches: Tensor, weight: float) -> None:
        """Score some images that `moments` hold, each without its fold. Copies share a fold."""
        groups = copy_groups(patches[:, 0, ::4, ::4].flatten(1), torch.zeros(len(patches), dtype=torch.long))
        model = PatchGaussians(patches.shape[-1])
        for start in range(min(FOLDS, len(groups))):
            held = patches[[index for group in groups[start::FOLDS] for index in group]]
            others = self.moments - patch_moments(held)
            if others[0, -1, -1] > 0.5:
                model.fit_gaussians(others)
                self.record_scores(image_scores(model.heat(held)), weight)


class PatchGaussians(nn.Module):
    """From patch tokens to heat maps, and from those to `anomaly`.

    Attributes:
        means: [DEPTHS, d].
        whitening: [DEPTHS, d, d], scaled so that a good patch has a mean heat of 1.
        shares: [BINS]: the histogram of held-out scores, which adds up to 1.
        bandwidth: []: of the kernel that smooths it.
    """

    means: Tensor
    whitening: Tensor
    shares: Tensor
    bandwidth: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        shapes = {"means": (DEPTHS, width), "whitening": (DEPTHS, width, width), "shares": (BINS,), "bandwidth": ()}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))

    def fit(self, statistics: NormalStatistics) -> None:
        self.fit_gaussians(statistics.moments)
        histogram, centres = statistics.scores.clamp_min(0), _centres(statistics.scores)
        shares = histogram / histogram.sum()
        deviation = (shares @ (centres - shares @ centres).square()).sqrt()
        bandwidth = (BANDWIDTH * deviation * histogram.sum() ** -0.2).clamp_min((HIGHEST - LOWEST) / BINS / 2)
        self.shares, self.bandwidth = shares.to(self.shares), bandwidth.to(self.bandwidth)

    def fit_gaussians(self, moments: Tensor) -> None:
        moments = moments.double() / moments[:, -1:, -1:]
        means = moments[:, -1, :-1]
        variances, directions = torch.linalg.eigh(moments[:, :-1, :-1] - means[:, :, None] * means[:, None])
        variances = variances.clamp_min(0)
        shrunk = variances + (SHRINKAGE * variances.mean(dim=1, keepdim=True)).clamp_min(1e-6)
        usual = (variances / shrunk).sum(dim=1, keepdim=True).clamp_min(1)
        whitening = directions / (shrunk * usual).sqrt()[:, None]
        self.means, self.whitening = means.float().to(self.means), whitening.float().to(self.whitening).contiguous()

    def heat(self, patches: Tensor) -> Tensor:
        """[B, rows, columns], from `normal_patches`."""
        with torch.autocast(patches.device.type, enabled=False):
            whitened = (patches.flatten(2, 3) - self.means.float()[:, None]) @ self.whitening.float()
            distances = whitened.square().sum(dim=3).mean(dim=1, keepdim=True).unflatten(2, patches.shape[2:4])
            return ((distances + F.avg_pool2d(distances, 3, 1, 1, count_include_pad=False)) / 2)[:, 0]

    def usual_worst_heat(self) -> float:
        """That of a typical good image's worst patches."""
        return float((self.shares.float() @ _centres(self.shares)).exp())

    def anomaly(self, heat: Tensor) -> Tensor:
        """[B], from 0 to 1. The kernel is Student's t, whose slow tail keeps even gross defects in order."""
        steps = (image_scores(heat)[:, None] - _centres(heat)) / self.bandwidth.float()
        return (0.5 + 0.5 * (steps / (2 + steps.square()).sqrt()) @ self.shares.float()).clamp(0, 1)


def image_scores(heat: Tensor) -> Tensor:
    """[B], from heat maps [B, rows, columns]."""
    patches = heat.flatten(1)
    return patches.topk(max(round(WORST * patches.shape[1]), 1), dim=1).values.mean(dim=1).clamp_min(1e-6).log()


def _centres(like: Tensor) -> Tensor:
    return LOWEST + (torch.arange(BINS, device=like.device) + 0.5) * (HIGHEST - LOWEST) / BINS
