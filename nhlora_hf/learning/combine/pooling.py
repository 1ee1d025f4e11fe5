"""The combination's class statistics: those of the sides, less those of their ancestors."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from nhlora_hf.devices import off_mps
from nhlora_hf.heads.base import HeadSettings
from nhlora_hf.heads.calibration import Confidence
from nhlora_hf.heads.statistics import ClassStatistics
from nhlora_hf.learning.combine.movement import Movement
from nhlora_hf.learning.combine.sources import Source

WIDENING = 1.0  # as in heads/drift.py, and on top of what each side has added there
ROUNDING = 0.005  # the negative variance that is put down to rounding, as a share of the head's ridge


class Pool:
    """The rows of all sources, end to end. Copies of one row count together, so what nobody taught again cancels."""

    def __init__(self, sources: list[Source], rows: int) -> None:
        self.sources, self.size = sources, rows
        places = torch.cat([source.rows for source in sources])
        self.live = places >= 0
        self.places = places[self.live]
        numbers: dict[Hashable, int] = {}
        lessons = [numbers.setdefault(lesson, len(numbers)) for source in sources for lesson in source.lessons]
        self.lessons = places.new_tensor(lessons)[self.live]
        counts = self._joined([torch.full_like(s.state.statistics.counts, s.count) for s in sources])
        # The sides' copies of a row share its count. An ancestor's copy has it only if no side has one.
        self.side_copies = self._over_copies((counts > 0).float())
        speaks = ((counts > 0) | (self.side_copies == 0)).float()
        self.counts = self._over_copies(counts) * speaks / self._over_copies(speaks)
        self.images = self.counts * self._joined([source.state.statistics.counts for source in sources])

    def total(self, values: Sequence[Tensor], weights: Tensor) -> Tensor:
        """[rows, ...]: from a tensor of each source, the weighted sums of what goes to each row."""
        joined = self._joined(values)
        weighted = joined * weights.view(-1, *[1] * (joined.ndim - 1))
        return joined.new_zeros(self.size, *joined.shape[1:]).index_add_(0, self.places, weighted)

    def mean(self, values: Sequence[Tensor], weights: Tensor) -> Tensor:
        sums = weights.new_zeros(self.size).index_add_(0, self.places, weights)
        shares = torch.where(
            sums[self.places] > 1e-3, weights / sums[self.places], 0
        )  # the sides may have emptied a row
        return self.total(values, shares)

    def statistics(self, movements: list[Movement], settings: HeadSettings, drifted: bool) -> ClassStatistics:
        """`drifted`: whether any source's weights differ from another's."""
        own = [source.state.statistics for source in self.sources]
        moved = [movement.means for movement in movements]
        counts, means = self.total([each.counts for each in own], self.counts), self.mean(moved, self.images)
        scatter = means.new_zeros(means.shape[1], means.shape[1])
        for source in self.sources:
            scatter.add_(source.scatter(), alpha=source.count)
        freedom, discounted = (
            sum((source.count * getattr(source.state.statistics, name) for source in self.sources), torch.tensor(0.0))
            for name in ("freedom", "discounted")
        )
        is_taught = self._joined([each.counts for each in own]) > 0
        freedom += ((self.counts * is_taught).sum() - (counts > 0.5).sum()).round()
        copies = self._over_copies((self.counts != 0).float()).clamp_min(1)
        gaps = self._over_copies(self._joined(moved) * (self.counts != 0)[:, None]) / copies[:, None]
        gaps -= means[self.places]
        scatter.addmm_((gaps * self.images[:, None]).T, gaps)
        pooled = ClassStatistics(counts.round(), means, scatter, freedom, discounted.clamp_min(0))

        if drifted and any(not source.is_side for source in self.sources) and not _is_positive(pooled, settings):
            # Each side has reshaped what it inherited, so the ancestor's scatter is no longer there to be taken out.
            sides = [source for source in self.sources if source.is_side]
            scale = freedom / max(sum(float(side.state.statistics.freedom) for side in sides), 1)
            pooled.scatter, pooled.discounted = scatter.zero_(), torch.zeros_like(discounted)
            for side in sides:
                pooled.scatter += scale * side.scatter()
                pooled.discounted += scale * side.state.statistics.discounted

        # The regression errs most along the movement, so the head is to lean on the other directions.
        alone = self.images.clamp_min(0) * (self.side_copies == 1) / counts.sum()
        for number, movement in enumerate(movements):
            exposures = [other.exposure * (place == number) for place, other in enumerate(movements)]
            weight, adapted = WIDENING * float(freedom * (alone @ self._joined(exposures))), movement.doubt.shape[1]
            pooled.scatter[:adapted, :adapted].addmm_(movement.doubt.T, movement.doubt, alpha=weight)
        return pooled

    def confidence(self) -> Confidence:
        """Each side's held-out images were scored by its own head, as a task's are by the head of its time."""
        own = [source.state.confidence for source in self.sources]
        weights = self.counts.clamp_min(0) * self._joined([each.images for each in own])
        sums = (self.total([getattr(each, name) for each in own], self.counts) for name in ("images", "gain_losses"))
        images, gain_losses = (total.clamp_min(0) for total in sums)
        quantiles, log_scale, units, distances = (
            self.mean([getattr(each, name) for each in own], weights)
            for name in ("quantiles", "log_scale", "units", "distances")
        )
        return Confidence(images.round(), quantiles, log_scale, units, gain_losses, distances)

    def _joined(self, values: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(values))[self.live]

    def _over_copies(self, values: Tensor) -> Tensor:
        """For each row, the sum over all its copies."""
        sums = values.new_zeros(int(self.lessons.max()) + 1, *values.shape[1:])
        return sums.index_add_(0, self.lessons, values)[self.lessons]


def _is_positive(statistics: ClassStatistics, settings: HeadSettings) -> bool:
    gain = statistics.gain(settings.width)
    covariance = statistics.covariance().mul_(gain).mul_(gain[:, None])
    covariance.diagonal().add_(ROUNDING * settings.shrinkage * float(covariance.diagonal().mean()))
    return not torch.linalg.cholesky_ex(off_mps(covariance)).info
