"""An adapter's features and stored classes, in the space where every known class is a round cloud."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from nhlora_hf.data.preprocessing import preprocess
from nhlora_hf.heads.base import HeadSettings
from nhlora_hf.heads.calibration import chosen_gain
from nhlora_hf.heads.covariance import Covariances
from nhlora_hf.heads.statistics import ClassStatistics
from nhlora_hf.learning.state import read_state
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.forward import NHLoraOutput

CHUNK = 2048  # images that are worked on at once, so that memory holds one copy of all features
SAMPLE = 4096  # images from which an average over all is estimated

BATCH_SIZE = 32


def chunks(count: int) -> tuple[Tensor, ...]:
    """The indices below `count`, in parts of `CHUNK`."""
    return torch.arange(count).split(CHUNK)


def evenly_spaced(count: int, most: int = SAMPLE) -> Tensor:
    """All indices below `count`, or `most` of them from the first to the last."""
    return torch.arange(count) if count <= most else torch.arange(most) * count // most


@dataclass(frozen=True)
class StoredClasses:
    """What an adapter has kept of its classes, on the CPU."""

    names: list[str]  # the class of each row. A merged class has several
    statistics: ClassStatistics
    settings: HeadSettings
    patch_gain: float

    def whitener(self) -> Callable[[Tensor], Tensor]:
        """A function that centres and whitens features. Making it factorises the covariance, so keep it."""
        statistics = self.statistics
        covariance = Covariances(statistics, self.settings).under(self.patch_gain)
        taught = statistics.means[statistics.counts > 0]
        centre = taught.mean(dim=0) if len(taught) > 1 else 0
        return lambda features: covariance.whiten((features - centre) * covariance.gain)

    def whiten(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """These features and the class means, centred and whitened."""
        whitened = self.whitener()(torch.cat([features, self.statistics.means]))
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
                gain = old.gain(self.settings.width)
                for own in (rows == last[name]).nonzero().flatten().split(CHUNK):
                    rows[own] = parts[torch.cdist(features[own] * gain, old.means[parts] * gain).argmin(dim=1)]
        grown = replace(old, counts=F.pad(old.counts, (0, more)), means=F.pad(old.means, (0, 0, 0, more)))
        return replace(self, names=names, statistics=grown), rows

    def with_images(self, features: Tensor, rows: Tensor, held: Tensor | None = None) -> Self:
        """A copy that also holds these images, or only those that the mask `held` marks."""
        joined = copy.deepcopy(self.statistics)
        for part in chunks(len(rows)) if held is None else held.nonzero().flatten().split(CHUNK):
            joined.add(features[part], rows[part])
        return replace(self, statistics=joined)


class LeftOut:
    """Each image's whitened cosine to every class, as if neither it nor a copy of it had been learnt.

    `known` holds at most one image of each set of copies. Taking that one out changes the covariance by rank one, so
    the Sherman-Morrison formula gives every image's cosines from one factorisation.

    Args:
        known: The classes, with the images that `held` marks.
        features: [images, features].
        rows: [images]: the row of each image's label.
        held: [images]: whether `known` holds it.
        firsts: [images]: the image that stands for each one's set of copies. No other of the set is held.
    """

    def __init__(self, known: StoredClasses, features: Tensor, rows: Tensor, held: Tensor, firsts: Tensor) -> None:
        self.features, self.rows, self.held, self.firsts = features, rows, held, firsts
        self.counts, self.freedom = known.statistics.counts, known.statistics.freedom.clamp_min(1)
        self.whiten = known.whitener()
        self.means = self.whiten(known.statistics.means)
        self.lengths = self.means.square().sum(dim=1)
        distinct = firsts.unique()
        self.sample = distinct[evenly_spaced(len(distinct))]
        self._whitened_sample = self.whiten(features[self.sample])

        # As in the head: sampling noise inflates the norm of a small class's mean, which must not shrink its cosines.
        residuals, stretch = self._removal(self.sample, self._whitened_sample)
        squares = residuals.square().sum(dim=1)
        noise = (squares * (1 + stretch * squares)).mean() / self.counts.clamp_min(1)
        signal = (self.lengths - noise).clamp_min(0.05 * self.lengths) @ self.counts / self.counts.sum()
        self.signal_share = signal.clamp_min(1e-12) / (signal.clamp_min(1e-12) + noise)

    def cosines(self, part: Tensor) -> Tensor:
        """[part, rows]. A class's only image is compared with itself, and an empty class gets -1."""
        firsts = self.firsts[part]
        images, rows, place = self._whitened(part), self.rows[firsts], torch.arange(len(part))
        residuals, stretch = self._removal(firsts, images if torch.equal(firsts, part) else self._whitened(firsts))
        own = self.means[rows] - residuals * (self.held[firsts] / (self.counts[rows] - 1).clamp_min(1))[:, None]
        products, means_along = images @ self.means.T, residuals @ self.means.T
        lengths = self.lengths.repeat(len(part), 1)
        products[place, rows] = (images * own).sum(dim=1)
        means_along[place, rows] = (own * residuals).sum(dim=1)
        lengths[place, rows] = own.square().sum(dim=1)

        along = (images * residuals).sum(dim=1)
        norms = images.square().sum(dim=1) + stretch * along.square()
        products += (stretch * along)[:, None] * means_along
        lengths += stretch[:, None] * means_along.square()
        cosines = products / (norms[:, None] * lengths * self.signal_share).sqrt().clamp_min(1e-12)
        # Another class whose only image is a copy of this one says nothing about it.
        emptied = self.held[firsts] & (self.counts[rows] == 1) & (rows != self.rows[part])
        cosines[place[emptied], rows[emptied]] = -1.0
        return cosines.masked_fill_(self.counts == 0, -1.0)

    def _whitened(self, part: Tensor) -> Tensor:
        places = torch.searchsorted(self.sample, part).clamp_max(len(self.sample) - 1)
        is_ready = torch.equal(self.sample[places], part)
        return self._whitened_sample[places] if is_ready else self.whiten(self.features[part])

    def _removal(self, part: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's residual r and a factor s: without that image, a product u·v gains s (u·r)(v·r)."""
        rows = self.rows[part]
        residuals, counts = images - self.means[rows], self.counts[rows]
        share = torch.where(self.held[part], counts / (counts - 1).clamp_min(1) / self.freedom, 0)
        return residuals, share / (1 - share * residuals.square().sum(dim=1)).clamp_min(1e-3)


def scored_batches(adapter: Adapter, processor: Any, images: Iterable[Image.Image]) -> Iterator[NHLoraOutput]:
    """The model's output for each batch, on the adapter's device. Iterate under `eval_no_grad`."""
    pixels = (preprocess(processor, image) for image in images)
    while batch := list(islice(pixels, BATCH_SIZE)):
        yield adapter.model(pixel_values=torch.stack(batch).to(adapter.device), output_features=True)


def read_features(adapter: Adapter, processor: Any, images: Iterable[Image.Image]) -> Tensor:
    """[images, features], on the CPU."""
    with adapter.eval_no_grad():
        return torch.cat([output.features.cpu() for output in scored_batches(adapter, processor, images)])


def read_known(adapter: Adapter) -> StoredClasses:
    """A copy of the stored statistics."""
    state, settings = read_state(adapter), adapter.head.settings
    statistics = ClassStatistics(**{name: tensor.cpu() for name, tensor in vars(state.statistics).items()})
    return StoredClasses(
        adapter.config.row_names, statistics, settings, chosen_gain(state.confidence.gain_losses, settings)
    )
