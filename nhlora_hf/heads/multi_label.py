"""Several labels on an image: one ridge regression for each label, fitted from sums.

With x an image's features and y = 1 if it shows the label and 0 if not, over the n images annotated for that label:

    w = inverse(S + ridge I) (mean of x where y = 1 - mean of x where y = 0),  with S the covariance of x

An image that is not annotated for a label is in none of that label's sums. Platt scaling of leave-one-out scores makes
w'x a probability, and each label's threshold is the probability at which those scores have the best F1.
"""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.heads.base import Head, HeadSettings

POOLED = ("whole", "salient")  # the groups of pooled patches that it reads, each averaged over its depths
PATCH_GAIN = 0.5  # their total deviation, against the CLS token's
RIDGE = 1.0  # on the scatter matrix, in units of one image's total variance
LEAST_SHRINKAGE = 0.05  # of the mean variance, however many images there are
# Scores are kept as histograms, on a scale where the means of the absent and the present images are 0 and 1.
BINS = 60
LOWEST, HIGHEST = -1.0, 2.0


class MultiLabelHead(Head):
    """Logits whose sigmoids are each label's probability.

    Attributes:
        weight: [labels, D], on the features that `reduce` gives.
        bias: [labels].
        thresholds: [labels]: the probability from which a label applies.
    """

    bias: Tensor

    def __init__(self, settings: HeadSettings, rows: int) -> None:
        super().__init__(settings, rows)
        self.weight = torch.zeros(rows, settings.width * (1 + len(self._vectors())))
        self.register_buffer("bias", torch.zeros(rows))

    def _vectors(self) -> list[list[int]]:
        groups = self.settings.groups
        named = [[place for place, group in enumerate(groups) if group == name] for name in POOLED]
        return [places for places in (named if groups else [list(range(self.settings.pooled))]) if places]

    def reduce(self, features: Tensor) -> Tensor:
        """[B, D]. Each label may need a covariance of its own, so they are fewer than a single-label head reads."""
        vectors = features.float().unflatten(1, (-1, self.settings.width))
        means = [torch.stack([vectors[:, 1 + place] for place in places]).mean(dim=0) for places in self._vectors()]
        return torch.cat([vectors[:, 0], *means], dim=1)

    def forward(self, features: Tensor, attended: Tensor | None = None) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return F.linear(self.reduce(features), self.weight.float(), self.bias.float())

    def grow(self, class_means: Tensor) -> None:
        more = len(class_means)
        self.weight = F.pad(self.weight, (0, 0, 0, more))
        self.bias, self.thresholds = F.pad(self.bias, (0, more)), F.pad(self.thresholds, (0, more))

    def keep_rows(self, rows: Tensor) -> None:
        super().keep_rows(rows)
        self.bias = self.bias[rows]


@dataclass
class LabelStatistics:
    """Sums over images of z, which is their features followed by a 1. They are on the CPU.

    Labels that were annotated on the same images form a group, and share their second moments.

    Attributes:
        moments: [groups, D + 1, D + 1]: the sum of zz' over each group's annotated images.
        groups: [labels]: each label's group, counted from 1. It is 0 for a label without images.
        present: [labels, D + 1]: the sum of z over the images that show it.
        scores: [labels, 2, BINS]: histograms of held-out scores, of the images without it and with it.
    """

    moments: Tensor
    groups: Tensor
    present: Tensor
    scores: Tensor

    @classmethod
    def empty(cls, labels: int, features: int) -> Self:
        shapes = (0, features + 1, features + 1), (labels,), (labels, features + 1), (labels, 2, BINS)
        return cls(*(torch.zeros(shape, device="cpu") for shape in shapes))

    @property
    def counts(self) -> Tensor:
        """[labels, 2]: the images without each label, and with it."""
        annotated = F.pad(self.moments[:, -1, -1], (1, 0))[self.groups.long()]
        return torch.stack([annotated - self.present[:, -1], self.present[:, -1]], dim=1).round()

    def add(self, other: "LabelStatistics", rows: Tensor, times: int = 1) -> None:
        """Add sums, or take them out. `rows` gives each of their labels its place here, or -1 to pass it over."""
        rows, kept = rows.cpu()[rows.cpu() >= 0], rows.cpu() >= 0
        self.present = self.present.index_add(0, rows, other.present[kept], alpha=times)
        self.scores = self.scores.index_add(0, rows, other.scores[kept], alpha=times)
        theirs = torch.zeros_like(self.groups).index_copy(0, rows, other.groups[kept])
        pairs, groups = torch.stack([self.groups, theirs], dim=1).long().unique(dim=0, return_inverse=True)
        moments = self.moments.new_zeros(len(pairs), *self.moments.shape[1:])
        for total, (ours, added) in zip(moments, pairs.tolist(), strict=True):
            total += self.moments[ours - 1] if ours else 0
            total += times * other.moments[added - 1] if added else 0
        self.moments, self.groups = moments, groups + 1.0

    def record_scores(self, scores: Tensor, annotations: Tensor, weight: float = 1.0) -> None:
        """Add held-out `scores` [images, labels] to the histograms. `annotations` are 1, 0, or -1 for neither."""
        bins = ((scores - LOWEST) / (HIGHEST - LOWEST) * BINS).long().clamp(0, BINS - 1)
        images, labels = ((annotations >= 0) & scores.isfinite()).nonzero().unbind(dim=1)
        places = labels, annotations[images, labels].long(), bins[images, labels]
        self.scores = self.scores.index_put(places, torch.tensor(weight), accumulate=True)


class Regressions:
    """Every label's regression, scaled so that its two means score 0 and 1.

    Args:
        statistics: Of all images so far.
        width: The size of the CLS token, whose features come first.
        sample: [images, D]: features for which to work out `leverages`.
    """

    def __init__(self, statistics: LabelStatistics, width: int, sample: Tensor | None = None) -> None:
        labels, features = statistics.present[:, :-1].shape
        self.counts = counts = statistics.counts
        self.weight, self.bias = torch.zeros(labels, features), torch.zeros(labels)
        self.gaps = torch.zeros(labels)  # between the two means, in the regression's own estimate of y
        self.leverages = torch.zeros(0 if sample is None else len(sample), labels)
        is_fitted = (counts > 0).all(dim=1)
        for group in statistics.groups[is_fitted].unique().tolist():
            rows, moments = is_fitted & (statistics.groups == group), statistics.moments[int(group) - 1].double()
            total, images = moments[-1, :-1], moments[-1, -1]
            scatter = moments[:-1, :-1] - torch.outer(total, total) / images
            factor = torch.linalg.cholesky(scatter + _ridge(scatter.diagonal() / images, images, width).diag())
            present = statistics.present[rows, :-1].double()
            without, having = (total - present) / counts[rows, :1], present / counts[rows, 1:]
            solved = torch.cholesky_solve((having - without).T, factor).T
            lengths = (solved * (having - without)).sum(dim=1).clamp_min(1e-12)
            self.weight[rows] = (solved / lengths[:, None]).float()
            self.bias[rows] = (-(solved * without).sum(dim=1) / lengths).float()
            self.gaps[rows] = (lengths * counts[rows].prod(dim=1) / images).float()
            if sample is not None:
                whitened = torch.linalg.solve_triangular(factor, (sample.double() - total / images).T, upper=False)
                self.leverages[:, rows] = (whitened.square().sum(dim=0) + 1 / images).float()[:, None]

    def scores(self, features: Tensor) -> Tensor:
        """[images, labels]."""
        return F.linear(features, self.weight, self.bias)

    def left_out(self, sample: Tensor, annotations: Tensor) -> Tensor:
        """[images, labels]: each image's scores had it not been learnt, by the PRESS formula. NaN without a fit."""
        share = self.counts[:, 1] / self.counts.sum(dim=1)
        at_zero = share * (1 - self.gaps)  # the estimate of y where the score is 0
        estimates = at_zero + self.gaps * self.scores(sample)
        estimates = annotations - (annotations - estimates) / (1 - self.leverages).clamp_min(1e-6)
        return ((estimates - at_zero) / self.gaps).masked_fill(self.gaps == 0, torch.nan)


def _ridge(variances: Tensor, images: Tensor, width: int) -> Tensor:
    """[D]. A larger ridge on the patch features is the same as a smaller gain."""
    token, patches = variances[:width].sum().clamp_min(1e-9), variances[width:].sum().clamp_min(1e-9)
    ridge = torch.full_like(variances, 1.0)
    ridge[width:] = patches / token / PATCH_GAIN**2
    return ridge * token * (1 + PATCH_GAIN**2) * max(RIDGE, LEAST_SHRINKAGE * float(images) / len(variances))


def fit_labels(head: Head, statistics: LabelStatistics) -> None:
    """Set a `MultiLabelHead`'s tensors."""
    regressions = Regressions(statistics, head.settings.width)
    histograms = statistics.scores.clamp_min(0)
    centres = LOWEST + (torch.arange(BINS) + 0.5) * (HIGHEST - LOWEST) / BINS
    slopes, offsets = _platt(histograms, centres)
    is_fitted = regressions.gaps > 0
    odds = (regressions.counts + 0.5).log().diff(dim=1)[:, 0]  # for a label that every image has, or none
    head.weight = (regressions.weight * slopes[:, None]).to(head.weight)
    head.bias = torch.where(is_fitted, regressions.bias * slopes + offsets, odds).to(head.weight)

    # With calibrated scores, F1 is highest at a threshold of half that F1 (Lipton et al., 2014).
    probabilities, images = (slopes[:, None] * centres + offsets[:, None]).sigmoid(), histograms.sum(dim=1)
    hits, answers = ((own.flip(1).cumsum(dim=1)) for own in (images * probabilities, images))
    best = (2 * hits / (answers + hits[:, -1:]).clamp_min(1e-6)).amax(dim=1)
    head.thresholds = torch.where(is_fitted & (best > 0), best / 2, 0.5).to(head.weight)


def _platt(histograms: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Each label's slope and offset, by Newton's method. One made-up image at each mean keeps them finite."""
    weights = F.pad(histograms, (0, 2)).double()
    weights[:, 0, -2] = weights[:, 1, -1] = 1
    doubts = 1 / (weights.sum(dim=2, keepdim=True) + 2)  # Platt's smoothed targets
    hits, images = weights[:, 1] * (1 - doubts[:, 1]) + weights[:, 0] * doubts[:, 0], weights.sum(dim=1)
    inputs = F.pad(torch.cat([centres, torch.tensor([0.0, 1.0])])[:, None], (0, 1), value=1).double()
    fitted = inputs.new_zeros(len(weights), 2)
    for _ in range(30):
        probabilities = (fitted @ inputs.T).sigmoid()
        curvature = torch.einsum("lb,bi,bj->lij", images * probabilities * (1 - probabilities), inputs, inputs)
        fitted += torch.linalg.solve(curvature + 1e-6 * torch.eye(2), (hits - images * probabilities) @ inputs)
    slopes = fitted[:, 0].clamp_min(0.1)  # even a label that cannot be told keeps the order of its scores
    return slopes.float(), (fitted[:, 1] + (fitted[:, 0] - slopes) / 2).float()
