"""Several means for a class that has several looks, such as a catch-all class or a product in new packaging.

A class's new images are clustered by Ward's method. The clusters become parts of the class, each with its own row of
the head, if that brings held-out images clearly nearer to a mean. Distances are whitened by the covariance of all other
images, because a variation that every class has, such as size or background, is no reason to split one.
"""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.copies import copy_groups
from nhlora_hf.devices import off_mps
from nhlora_hf.heads.base import HeadSettings
from nhlora_hf.heads.covariance import Covariances, Downdated, Factorised
from nhlora_hf.heads.held_out import HeldOut
from nhlora_hf.heads.statistics import ClassStatistics, Fold

MIN_IMAGES = 5  # in a part, with copies counted once
MAX_IMAGES = 256  # of a class, that are clustered
GAIN = 0.8  # parts must cut the mean squared leave-one-out distance to this share of what it was
COST_OF_A_PART = 1.02
OUTLIERS = 3  # clusters beside the parts, for stray images


def find_parts(
    sample: HeldOut,
    statistics: Callable[[], ClassStatistics],
    stored: Tensor,
    gain: Tensor,
    settings: HeadSettings,
    room: Tensor,
) -> dict[int, Tensor]:
    """The rows whose new images have several looks, each with the means [parts, features] of its new parts.

    Args:
        sample: Of the task's images.
        statistics: Gives those of all images, the task's included. Most tasks do without.
        stored: [rows, features]: each row's mean before the task, or NaN for a new row.
        gain: [features]: factors that give the features one scale.
        settings: The head's.
        room: [rows]: how many parts each row may get at most.
    """
    covariance: Callable[[], Factorised] = cache(lambda: Covariances(statistics(), settings).under(1.0))
    found = {}
    for row in sample.rows.unique().tolist():
        features = sample.features[sample.rows == row][:MAX_IMAGES]
        rows = sample.rows.new_full((len(features),), row)
        is_new = bool(stored[row].isnan().any())
        if len(features) < MIN_IMAGES * (1 + is_new) or room[row] < 1 + is_new:
            continue
        distinct = features[[group[0] for group in copy_groups(features, rows)]]
        points = torch.cat([distinct, distinct.mean(dim=0, keepdim=True) if is_new else stored[row, None]])
        points = points - points[-1]
        if _clusters(off_mps(points * gain), is_new, int(room[row])) is None:  # this is far cheaper than whitening
            continue
        others = Downdated(covariance(), Fold(statistics(), features[1:], rows[1:]))
        points = points * others.gain
        variances, directions = torch.linalg.eigh(off_mps(others.solve(points) @ points.T).double())
        clusters = _clusters((directions * variances.clamp_min(0).sqrt()).float(), is_new, int(room[row]))
        if clusters is not None:
            found[row] = torch.stack([distinct[members].mean(dim=0) for members in clusters]).cpu()
    return found


def _clusters(points: Tensor, is_new: bool, most: int) -> list[Tensor] | None:
    """The images of each new part, or None if one mean does as well. The last of `points` is that mean."""
    from scipy.cluster.hierarchy import fcluster, linkage  # slow to import, and prediction does without

    images, mean = points[:-1].cpu(), points[-1].cpu()
    if len(images) < MIN_IMAGES * (1 + is_new):
        return None
    before = (images - mean).square().sum(dim=1) * (_held_out(len(images)) if is_new else 1)
    least, best, lowest = 1 + is_new, None, float("inf")
    tree = linkage(images.numpy(), "ward")
    for count in range(least, min(most + OUTLIERS, len(images)) + 1):
        parts, after = [], before.clone()
        for own in F.one_hot(torch.from_numpy(fcluster(tree, count, "maxclust")).long() - 1).bool().T:
            if own.sum() < MIN_IMAGES:
                continue
            distances = (images[own] - images[own].mean(dim=0)).square().sum(dim=1) * _held_out(int(own.sum()))
            if is_new or distances.sum() < GAIN * before[own].sum():  # or else these images join the stored mean
                parts.append(own.nonzero().flatten())
                after[own] = distances
        cost = float(after.sum()) * COST_OF_A_PART ** len(parts)
        if least <= len(parts) <= most and after.sum() < GAIN * before.sum() and cost < lowest:
            best, lowest = parts, cost
    return best


def _held_out(count: int) -> float:
    """The factor by which a squared distance to a mean of `count` images grows when the image is left out of it."""
    return (count / (count - 1)) ** 2
