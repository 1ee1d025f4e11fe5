"""How much the head leans on the pooled patches: as much as held-out images of all tasks so far reward."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.heads.base import HeadSettings
from nhlora_hf.heads.covariance import Covariances
from nhlora_hf.heads.held_out import HeldOut, best_log_scale
from nhlora_hf.heads.statistics import ClassStatistics

# None is lower: the adapters trained on the held-out images too, which flatters the final token.
GAINS = (0.5, 1.0, 2.0, 4.0)


def gain_losses(sample: HeldOut, statistics: ClassStatistics, settings: HeadSettings) -> Tensor:
    """[classes, GAINS]: the log loss of one fold's images under each gain, summed within their classes."""
    losses = statistics.means.new_zeros(len(statistics.counts), len(GAINS))
    searched = settings.pooled and settings.patch_gain is None
    fold = next(sample.folds(statistics, settings.width), None) if searched else None
    if fold is None:
        return losses
    means = fold.others.means
    points = torch.cat([fold.features, means]) - means.mean(dim=0)
    covariances = Covariances(fold.others, settings, fold.floor)
    for column, candidate in zip(losses.T, GAINS, strict=True):
        covariance = covariances.under(candidate)
        whitened = covariance.whiten(points * covariance.gain)
        images, classes = F.normalize(whitened, dim=1).split([len(fold.rows), len(means)])
        cosines = images @ classes.T
        # Whitening shrinks all cosines, the more so at a high gain.
        relative = cosines / cosines.amax(dim=1).mean().clamp_min(1e-6)
        column.index_add_(0, fold.rows, best_log_scale(relative, fold.rows)[1])
    return losses


def chosen_gain(losses: Tensor, settings: HeadSettings) -> float:
    """The geometric mean of the gains, weighted by their likelihoods."""
    if settings.patch_gain is not None:
        return settings.patch_gain
    return float(((-losses.sum(dim=0)).softmax(dim=0) @ losses.new_tensor(GAINS).log()).exp())
