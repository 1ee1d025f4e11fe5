"""The combination's query slots. Each stands by itself, so those of all sides are kept, as far as they still fit."""

from dataclasses import dataclass

from torch import Tensor

from nhlora_hf.heads.statistics import ClassStatistics
from nhlora_hf.learning.combine.sources import Source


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
