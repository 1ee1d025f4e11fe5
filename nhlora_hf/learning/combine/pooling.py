"""The combination's class statistics and query slots: those of the sides, less those of their ancestors.

If a source's slots were averaged with others, its class means move. That movement is learnt from points that are known
before and after. Images give such points. So do inherited classes: each side has followed their means through its own
training, and averaged weights put a mean near the average of those.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nhlora_hf.devices import off_mps, solve_positive_definite
from nhlora_hf.heads.base import HeadSettings
from nhlora_hf.heads.calibration import Confidence
from nhlora_hf.heads.statistics import ClassStatistics
from nhlora_hf.learning.combine.slots import CombinedBlock
from nhlora_hf.learning.combine.sources import Source

RIDGE = 0.5  # times the features' total variance
SHIFT = 10.0  # times the ridge: the kernel's constant, so that a shift which all points share costs next to nothing
MAX_CLASSES = 2048  # that serve as points
NEGLIGIBLE = 1e-4  # of a class's routing

WIDENING = 1.0  # as in heads/drift.py, and on top of what each side has added there
ROUNDING = 0.005  # the negative variance that is put down to rounding, as a share of the head's ridge


@dataclass
class Points:
    before: Tensor  # [points, features], under the source's weights
    changes: Tensor  # [points, adapted features]
    routing: list[Tensor]  # for each block, [points, the source's slots]


@dataclass
class Movement:
    means: Tensor  # [rows, features]
    doubt: Tensor  # [points, adapted features]: its Gram matrix is the mean outer product of a change
    exposure: Tensor  # [rows]: the share of each row's routing that goes to slots which changed
    blind: Tensor  # [rows]: those that moved, with no point to say where to


def is_moved(source: Source, blocks: list[CombinedBlock]) -> bool:
    return any(block.pulls[source].any() for block in blocks)


def follow(
    source: Source, sources: list[Source], blocks: list[CombinedBlock], images: Points | None, adapted: int
) -> Movement:
    """A kernel ridge regression of the change on the features. Points speak only for classes that route as they do."""
    statistics, routing = source.state.statistics, [block.routing for block in source.state.blocks]
    means = statistics.means.clone()
    if not is_moved(source, blocks):
        nothing = torch.zeros_like(statistics.counts)
        return Movement(means, means.new_zeros(0, adapted), nothing, nothing.bool())

    changed = [block.pulls[source].any(dim=1) for block in blocks]
    changed_blocks = sum(bool(slots.any()) for slots in changed)

    def reach(own: list[Tensor]) -> Tensor:
        """[points, changed slots of all blocks]."""
        return torch.cat([block[:, slots] for block, slots in zip(own, changed, strict=True)], 1) / changed_blocks**0.5

    pulls = torch.stack([own @ block.pulls[source] for own, block in zip(routing, blocks, strict=True)]).sum(dim=0)
    paired, changes = _inherited_changes(source, sources, pulls / changed_blocks, adapted)
    own_reach, used = reach(routing), paired[:MAX_CLASSES]
    before, targets, point_reach = means[used], changes[used], own_reach[used]
    if images:
        before, targets = torch.cat([before, images.before]), torch.cat([targets, images.changes])
        point_reach = torch.cat([point_reach, reach(images.routing)])

    gain, weights = source.gain, point_reach.square().sum(dim=1)
    ridge = RIDGE * float((source.variance + means.var(dim=0, correction=0)) @ gain.square()) + 1e-3
    centre = weights @ before / weights.sum().clamp_min(1e-12)
    points, overlap = (before - centre) * gain, own_reach @ point_reach.T
    gram = (points @ points.T + SHIFT * ridge) * (point_reach @ point_reach.T)
    gram.diagonal().add_(ridge)
    kernel = (((means - centre) * gain) @ points.T + SHIFT * ridge) * overlap
    moves = kernel @ solve_positive_definite(gram, targets)
    if not images:
        moves[paired] = changes[paired]
    means[:, :adapted] += moves
    exposure = own_reach.sum(dim=1) / changed_blocks**0.5
    doubt = targets * (weights / weights.sum().clamp_min(1)).sqrt()[:, None]
    return Movement(means, doubt, exposure, (exposure > 0.5) & (overlap.sum(dim=1) < 0.5))


def _inherited_changes(source: Source, sources: list[Source], pulls: Tensor, adapted: int) -> tuple[Tensor, Tensor]:
    """The rows that all who pull on them hold from the same images, and [rows, adapted]: where that takes them."""
    own = source.state.statistics.means[:, :adapted]
    changes, known = torch.zeros_like(own), pulls.sum(dim=1) > NEGLIGIBLE
    for other, pull in zip(sources, pulls.T, strict=True):
        places = {lesson: row for row, lesson in enumerate(other.lessons) if other is not source}
        rows = torch.tensor([places.get(lesson, -1) for lesson in source.lessons], device=own.device)
        changes += (pull * (rows >= 0))[:, None] * (other.state.statistics.means[rows, :adapted] - own)
        known &= (rows >= 0) | (pull <= NEGLIGIBLE)
    return known.nonzero().flatten(), changes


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
        quantiles, log_scale, expected, distances = (
            self.mean([getattr(each, name) for each in own], weights)
            for name in ("quantiles", "log_scale", "expected", "distances")
        )
        return Confidence(images.round(), quantiles, log_scale, expected, gain_losses, distances)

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


@dataclass
class CombinedQueries:
    queries: list[Tensor]
    statistics: list[ClassStatistics]
    places: list[list[int | None]]  # for each source, the number of each of its slots among these


def combine_queries(sources: list[Source], moved: list[Source], rows: int, most: int) -> CombinedQueries:
    """The slots that every source which should have them still has, up to `most`. Those of most images come first.

    Args:
        sources: Sides and ancestors.
        moved: Those whose features change, which makes the statistics of their slots stale.
        rows: Of the combination's head.
        most: `max_query_slots`.
    """
    holders: dict[tuple[float, ...], list[tuple[Source, int]]] = {}
    for source in sources:
        for number, query in enumerate(source.queries):
            holders.setdefault(tuple(query.tolist()), []).append((source, number))
    # If a side has dropped an inherited slot, the counts do not add up to one, and it goes.
    sound = [own for own in holders.values() if sum(source.count for source, _ in own) == 1]
    sound = [own for own in sound if not any(source in moved for source, _ in own)]
    pooled = [(own, _pooled(own, rows)) for own in sound]
    pooled = sorted(pooled, key=lambda pair: -float(pair[1].counts.sum()))[:most]
    numbers = {holder: place for place, (own, _) in enumerate(pooled) for holder in own}
    return CombinedQueries(
        [own[0][0].queries[own[0][1]] for own, _ in pooled],
        [statistics for _, statistics in pooled],
        [[numbers.get((source, number)) for number in range(len(source.queries))] for source in sources],
    )


def _pooled(holders: list[tuple[Source, int]], rows: int) -> ClassStatistics:
    """The sides' statistics less their ancestors'. Sides come first, so that no count falls below zero."""
    first = holders[0][0].state.queries[holders[0][1]]
    total = ClassStatistics.empty(rows, first.means.shape[1], first.means.device)
    for source, number in sorted(holders, key=lambda holder: -holder[0].count):
        own = source.state.queries[number]
        total.scatter += source.count * own.scatter
        total.freedom += source.count * own.freedom
        for row in ((source.rows >= 0) & (own.counts > 0)).nonzero():  # one by one, as two may have become one
            for _ in range(abs(source.count)):
                change = total.join if source.count > 0 else total.part_with
                change(source.rows[row], own.counts[row], own.means[row])
    return total
