"""How much the head leans on the pooled patches: as much as held-out images of all tasks so far reward."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.heads.base import HeadSettings
from nhlora_hf.heads.covariance import Covariances
from nhlora_hf.heads.held_out import SAMPLE_IMAGES, HeldOut, best_log_scale
from nhlora_hf.heads.statistics import ClassStatistics

# None is lower: the adapters trained on the held-out images too, which flatters the final token.
GAINS = (0.5, 1.0, 2.0, 4.0)
LEAST_SAY = 0.05  # a smaller share of all images could hardly move the gain, and each gain costs a factorisation


def gain_losses(sample: HeldOut, statistics: ClassStatistics, settings: HeadSettings) -> Tensor:
    """[classes, GAINS]: the log loss of one fold's images under each gain, summed within their classes."""
    losses = statistics.means.new_zeros(len(statistics.counts), len(GAINS))
    has_say = len(sample.rows) >= min(LEAST_SAY * float(statistics.counts.sum()), SAMPLE_IMAGES)
    searched = settings.pooled and settings.patch_gain is None and has_say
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
    return float(((-losses.sum(dim=0)).softmax(dim=0) @ losses.new_tensor(GAINS).log()).exp())
