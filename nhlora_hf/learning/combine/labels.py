"""The combination of multi-label adapters. Their sums add up, as long as all of them have the same features."""

import torch

from nhlora_hf.errors import require
from nhlora_hf.heads.multi_label import LabelStatistics
from nhlora_hf.learning.combine.sources import Source


def combined_labels(sources: list[Source], rows: int) -> LabelStatistics:
    """The sides' sums less their ancestors'. `rows` is the number of labels in the combination."""
    own = [(source, source.state.labels) for source in sources if source.state.labels]
    total = LabelStatistics.empty(rows, own[0][1].present.shape[1] - 1)
    for source, statistics in own:
        total.add(statistics, source.rows, source.count)
    return total


def require_counted_once(sources: list[Source]) -> None:
    """Refuse adapters whose sum would hold an image twice for one label, or both with the label and without it."""
    cells, shown, counts = [], [], []
    for source in sources:
        index = source.state.index[source.state.index.live]
        rows = source.rows.cpu()[index.rows.long()]
        cells.append((index.digests ^ rows)[rows >= 0])
        shown.append(index.slots[rows >= 0].long())
        counts.append(torch.full_like(shown[-1], source.count))
    distinct, places = torch.cat(cells).unique(return_inverse=True)
    annotated, present = (
        torch.zeros_like(distinct).index_add(0, places, own)
        for own in (torch.cat(counts), torch.cat(counts) * torch.cat(shown))
    )
    wrong = int(((annotated > 1) | (present < 0) | (present > annotated)).sum())
    require(
        not wrong,
        f"more than one of these adapters has learnt, corrected or forgotten the same {wrong} annotations, which would "
        "be miscounted. Learn the data of one with the other instead, which counts each annotation once",
    )
