"""Features in the space where every known class is a round cloud, and how an image scores once it is left out."""

import copy
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.heads.base import HeadSettings
from nhlora_hf.heads.covariance import Covariances
from nhlora_hf.heads.held_out import SCORED_AT_ONCE
from nhlora_hf.heads.statistics import ClassStatistics


@dataclass(frozen=True)
class Known:
    """What an adapter has kept of its classes, on the CPU."""

    names: list[str]  # the class of each row. A merged class has several
    statistics: ClassStatistics
    settings: HeadSettings
    patch_gain: float

    def whiten(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """These features and the class means, centred and whitened. It factorises the covariance, so call it seldom."""
        statistics = self.statistics
        covariance = Covariances(statistics, self.settings).under(self.patch_gain)
        taught = statistics.means[statistics.counts > 0]
        points = torch.cat([features, statistics.means]) - taught.mean(dim=0) * (len(taught) > 1)
        whitened = covariance.whiten(points * covariance.gain)
        return whitened[: len(features)], whitened[len(features) :]

    def without(self, classes: Collection[str]) -> Self:
        """As `replace` leaves it: these classes are empty, and stay in the scatter."""
        counts = self.statistics.counts * torch.tensor([name not in classes for name in self.names])
        return replace(self, statistics=replace(self.statistics, counts=counts))

    def emptied(self) -> Self:
        return replace(self, names=[], statistics=ClassStatistics.empty(0, self.settings.features, torch.device("cpu")))

    def placed(self, features: Tensor, labels: list[str]) -> tuple[Self, Tensor]:
        """With an empty row for each new class; and each image's row, which in a merged class is the nearest."""
        old, names = self.statistics, [*self.names, *sorted(set(labels) - set(self.names))]
        more, last = len(names) - len(self.names), {name: row for row, name in enumerate(names)}
        rows = torch.tensor([last[label] for label in labels])
        for name in {name for row, name in enumerate(names) if last[name] != row} & set(labels):
            parts = torch.tensor([row for row, owner in enumerate(names) if owner == name and old.counts[row] > 0])
            if len(parts):
                own, gain = rows == last[name], old.gain(self.settings.width)
                rows[own] = parts[torch.cdist(features[own] * gain, old.means[parts] * gain).argmin(dim=1)]
        grown = replace(old, counts=F.pad(old.counts, (0, more)), means=F.pad(old.means, (0, 0, 0, more)))
        return replace(self, names=names, statistics=grown), rows

    def with_images(self, features: Tensor, rows: Tensor) -> Self:
        """A copy that also holds these images."""
        joined = copy.deepcopy(self.statistics)
        joined.add(features, rows)
        return replace(self, statistics=joined)


def left_out_cosines(known: Known, features: Tensor, rows: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
    """[images, rows]: each image's whitened cosine to every class, as if that image had never been learnt.

    `held` marks those that `known` holds. Taking one out changes the covariance by rank one, so Sherman and
    Morrison's formula gives all of them from one factorisation. A class's only image is compared with itself, and an
    empty class gets -1. The whitened class means come second.
    """
    counts, freedom = known.statistics.counts, known.statistics.freedom.clamp_min(1)
    images, means = known.whiten(features)
    residuals, others = images - means[rows], (counts[rows] - 1).clamp_min(1)
    squares, share = residuals.square().sum(dim=1), held * counts[rows] / others / freedom
    stretch = share / (1 - share * squares).clamp_min(1e-3)  # without the image, u·v gains stretch (u·r)(v·r)

    own, along = means[rows] - residuals * (held / others)[:, None], (images * residuals).sum(dim=1)
    norms = images.square().sum(dim=1) + stretch * along.square()

    # As in the head: the mean of few images is long with noise, which must not shrink its cosines.
    noise = (squares * (1 + stretch * squares)).mean() / counts.clamp_min(1)
    whole = means.square().sum(dim=1)
    signal = ((whole - noise).clamp_min(0.05 * whole) @ counts / counts.sum()).clamp_min(1e-12)
    cosines = images.new_empty(len(rows), len(means))
    for part in torch.arange(len(rows)).split(SCORED_AT_ONCE):
        products, lengths, means_along = images[part] @ means.T, whole.repeat(len(part), 1), residuals[part] @ means.T
        place = torch.arange(len(part)), rows[part]
        products[place], lengths[place] = (images[part] * own[part]).sum(dim=1), own[part].square().sum(dim=1)
        means_along[place] = (own[part] * residuals[part]).sum(dim=1)
        products += (stretch * along)[part, None] * means_along
        lengths += stretch[part, None] * means_along.square()
        cosines[part] = products / (norms[part, None] * lengths * signal / (signal + noise)).sqrt().clamp_min(1e-12)
    return cosines.masked_fill_(counts == 0, -1.0), means
