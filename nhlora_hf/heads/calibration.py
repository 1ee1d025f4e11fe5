"""Fit a head and calibrate it: temperature scaling, rejection thresholds and the weight of the patch features.

All three come from cross-validation on a task's images, while those are available. The head is fitted without a fold
and scores it, and `Confidence` keeps a summary for each class. Later tasks change the size of all cosines, so a score
is stored relative to the cosine that the head expects for an image of its class:

    scale = exp(weighted mean of the classes' log scales) / mean expected cosine
    a class's threshold = the `reject_rate` quantile of all relative scores * its expected cosine
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.heads.base import TRAINING_SCALE, Head, HeadSettings
from nhlora_hf.heads.covariance import Covariances
from nhlora_hf.heads.held_out import SAMPLE_IMAGES, HeldOut, NewClasses, best_log_scale
from nhlora_hf.heads.novelty import novelty_scores, threshold_at
from nhlora_hf.heads.statistics import ClassStatistics, Fold

QUANTILES = 20
LOWEST_LOG_SCALE = -7.0  # low enough to give equal scores to classes that cannot be told apart
# Where the patch features form one group, its weight (gain) is chosen by the held-out log loss of all tasks so far.
# We try no weight below 0.5. The adapters have seen the held-out images, so validation overrates the CLS token.
GAINS = (0.5, 1.0, 2.0, 4.0)
# A task with a smaller share of all images could hardly change the choice, and each gain costs a factorisation.
MIN_TASK_FRACTION = 0.05


@dataclass
class Confidence:
    """A summary of each class's cross-validation scores, which stays valid as the head changes."""

    images: Tensor  # [classes]: how many were scored
    quantiles: Tensor  # [classes, QUANTILES] of the top cosine over its class's expected cosine
    log_scale: Tensor  # [classes]: the best softmax scale, times the mean expected cosine
    expected: Tensor  # [classes]: the cosine that the current head expects for an image of the class
    gain_losses: Tensor  # [classes, GAINS]: the summed log loss under each weight of the patch features
    distances: Tensor | None = None  # [classes, QUANTILES] of the head's `familiarity`; zeros if it has none

    @classmethod
    def empty(cls, classes: int, device: torch.device) -> Self:
        shapes = [(), (QUANTILES,), (), (), (len(GAINS),), (QUANTILES,)]
        return cls(*(torch.zeros(classes, *shape, device=device) for shape in shapes))


def update_head(
    head: Head,
    statistics: ClassStatistics,
    confidence: Confidence,
    new: NewClasses,
    scored: bool = True,
    update_patch_gain: bool = True,
    untrained: tuple[ClassStatistics, HeldOut] | None = None,
) -> None:
    """Add a task's classes to `statistics` and `confidence`, then refit and calibrate `head`, all in place.

    Args:
        head: The head to fit.
        statistics: Of the classes before the task.
        confidence: Their calibration summary.
        new: The task's statistics, and a sample of its features.
        scored: If false, the sample is not cross-validated, so it affects neither the scale nor the thresholds.
        update_patch_gain: If false, the task is not used to choose the weight of the patch features. That choice is
            all that makes an untrained head depend on the order of the tasks.
        untrained: The statistics and the sample from before training. Features that were trained on the sample
            overestimate the scale and these underestimate it, so the geometric mean is used.
    """
    statistics.merge(new.statistics, new.rows)
    if update_patch_gain:
        confidence.gain_losses += gain_losses(new.sample, statistics, head.settings)
    lower = _untrained_log_scale(head, confidence, *untrained) if scored and untrained else None
    calibrate(head, statistics, confidence, new.sample.folds(statistics) if scored else (), lower)


def _untrained_log_scale(
    head: Head, confidence: Confidence, statistics: ClassStatistics, sample: HeldOut
) -> Tensor | None:
    fit = head.fitter(statistics, chosen_gain(confidence.gain_losses, head.settings))
    scored = []
    for fold in sample.folds(statistics):
        mean_expected = fit(fold).mean()
        scored.append(_by_class(head, head.cosines(fold.features).div_(mean_expected), fold.rows))
    return best_log_scale(*scored, lowest=LOWEST_LOG_SCALE)[0] if scored else None


def calibrate(
    head: Head,
    statistics: ClassStatistics,
    confidence: Confidence,
    folds: Iterable[Fold] = (),
    untrained: Tensor | None = None,
) -> None:
    """Cross-validate on `folds`, then fit the head to all statistics and set its `scale` and `thresholds`.

    `untrained` is the best log scale of the same images before the adapter trained on them, if it did.
    """
    fit = head.fitter(statistics, chosen_gain(confidence.gain_losses, head.settings))
    _score_held_out(head, fit, folds, confidence, untrained)
    confidence.expected = fit(None)
    weights = confidence.images.clamp_max(QUANTILES)  # so that large classes do not dominate
    if not weights.any():
        head.scale.fill_(TRAINING_SCALE)
        head.thresholds = torch.full_like(weights, -1.0)
        return
    # Ignore scales that were fitted to indistinguishable classes, if there are any others.
    telling = weights * (confidence.log_scale >= 0)
    weights = telling if telling.any() else weights
    head.scale = ((confidence.log_scale * weights).sum() / weights.sum()).exp() / confidence.expected.mean()
    scores = novelty_scores(confidence.quantiles, confidence.images, float(confidence.expected.mean()))
    head.thresholds = threshold_at(scores, head.settings.reject_rate) * confidence.expected / confidence.expected.mean()


def _score_held_out(
    head: Head, fit: Callable[[Fold], Tensor], folds: Iterable[Fold], confidence: Confidence, untrained: Tensor | None
) -> None:
    """Score each fold with the head fitted without it, and merge the results into `confidence`."""
    scored, top_scores, familiarities = [], [], []
    for fold in folds:
        expected = fit(fold)
        cosines = head.cosines(fold.features)
        top, best = cosines.max(dim=1)
        scored.append((cosines.div_(expected.mean()), fold.rows))
        top_scores.append(top / expected[best])
        if (familiarity := head.familiarity(fold.features)) is not None:
            familiarities.append(familiarity)
    if not scored:
        return
    tops, rows = torch.cat(top_scores), torch.cat([own for _, own in scored])
    log_scale, _ = best_log_scale(*(_by_class(head, *own) for own in scored), lowest=LOWEST_LOG_SCALE)
    if untrained is not None:
        log_scale = torch.minimum(log_scale, (log_scale + untrained) / 2)
    levels = (torch.arange(QUANTILES, device=tops.device) + 0.5) / QUANTILES
    recorded = [(confidence.quantiles, tops)]
    if familiarities and confidence.distances is not None:
        recorded.append((confidence.distances, torch.cat(familiarities)))
    for row in rows.unique().tolist():
        count, held = int((rows == row).sum()), float(confidence.images[row])
        weights = tops.new_tensor([held / QUANTILES] * QUANTILES + [1.0] * count)
        for quantiles, scores in recorded:
            values = torch.cat([quantiles[row], scores[rows == row]])
            quantiles[row] = _weighted_quantiles(values[:, None], weights, levels)
        confidence.log_scale[row] = confidence.log_scale[row].lerp(log_scale, count / (held + count))
        confidence.images[row] += count


def _by_class(head: Head, scores: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each class's best score, and each image's class. Another row of its own class is no wrong answer."""
    if head.members is None:
        return scores, rows
    members = head.members.to(scores.device)
    classes = torch.zeros(scores.shape[1] + 1, dtype=torch.long, device=scores.device)  # the last is for the padding
    classes[members] = torch.arange(len(members), device=scores.device)[:, None]
    return F.pad(scores, (0, 1), value=-torch.inf)[:, members].amax(dim=2), classes[rows]


def _weighted_quantiles(values: Tensor, row_weights: Tensor, levels: Tensor) -> Tensor:
    used = row_weights > 0
    ordered, order = values[used].flatten().sort(stable=True)
    mass = row_weights[used].repeat_interleave(values.shape[1])[order].cumsum(0)
    return ordered[torch.searchsorted(mass, levels * mass[-1]).clamp_max(len(ordered) - 1)]


def gain_losses(sample: HeldOut, statistics: ClassStatistics, settings: HeadSettings) -> Tensor:
    """[classes, GAINS]: the log loss of one fold's images under each gain, summed within their classes."""
    losses = statistics.means.new_zeros(len(statistics.counts), len(GAINS))
    is_large_enough = len(sample.rows) >= min(MIN_TASK_FRACTION * float(statistics.counts.sum()), SAMPLE_IMAGES)
    searched = settings.pooled and settings.patch_gain is None and not settings.groups and is_large_enough
    fold = next(sample.folds(statistics), None) if searched else None
    if fold is None:
        return losses
    means = fold.means
    points = torch.cat([fold.features, means]) - means.mean(dim=0)
    # Taking images out may leave only rounding errors, which must not set the ridge.
    floor = float(statistics.variance() @ statistics.gain(settings.width).square()) / 2
    covariances = Covariances(fold.others(), settings, floor)
    for column, candidate in zip(losses.T, GAINS, strict=True):
        covariance = covariances.under(candidate)
        whitened = covariance.whiten(points * covariance.gain)
        images, classes = F.normalize(whitened, dim=1).split([len(fold.rows), len(means)])
        cosines = images @ classes.T
        # Whitening shrinks all cosines, the more so at a high gain.
        relative = cosines / cosines.amax(dim=1).mean().clamp_min(1e-6)
        column.index_add_(0, fold.rows, best_log_scale((relative, fold.rows))[1])
    return losses


def chosen_gain(losses: Tensor, settings: HeadSettings) -> float:
    """The geometric mean of the gains, weighted by their likelihoods."""
    if settings.patch_gain is not None:
        return settings.patch_gain
    if settings.groups:
        return 1.0
    return float(((-losses.sum(dim=0)).softmax(dim=0) @ losses.new_tensor(GAINS).log()).exp())
