"""Adding, fitting and dropping an adapter's query slots. `heads/queries.py` says what one computes."""

import torch
from torch import Tensor

from nhlora_hf.distributed import on_main_process
from nhlora_hf.heads.queries import MIN_IMAGES, QuerySlot, attend, fit_slots, scored_rows, train_query
from nhlora_hf.heads.statistics import ClassStatistics
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.sensing import TaskSummary
from nhlora_hf.learning.state import LearningState
from nhlora_hf.tuner.adapter import Adapter

MAX_EXPOSURE = 0.25  # of any of a slot's classes to a task's training, past which its statistics are out of date
BATCH_SIZE = 64


def open_query_slot(adapter: Adapter, state: LearningState, cache: FeatureCache, summary: TaskSummary) -> None:
    """Train a query on the task's images, and add its slot. Its statistics of them join the `summary`."""
    assert summary.patches is not None
    indices, inputs = summary.patches
    labels = cache.labels.to(adapter.device)
    width, rows = adapter.backbone.width, len(adapter.head.weight)
    slot = QuerySlot(width, rows).to(adapter.device)
    slot.query = on_main_process(lambda: train_query(inputs, labels[indices]).cpu()).to(adapter.device)

    seen = ClassStatistics.empty(len(summary.classes.rows), width, adapter.device)
    for batch in cache.batches(torch.arange(len(cache))[~torch.isin(torch.arange(len(cache)), indices)]):
        seen.add(attend(adapter.query_inputs(adapter.encode(batch.hidden), batch.height), slot.query), batch.labels)
    seen.reduce()
    for part, own in zip(inputs.split(BATCH_SIZE), indices.split(BATCH_SIZE), strict=True):
        seen.add(attend(part.to(adapter.device), slot.query), labels[own])

    if len(state.queries) >= adapter.config.max_query_slots:
        weights = fit_query_slots(adapter, state)
        weakest = min(range(len(weights)), key=lambda n: weights[n] * float(adapter.head.query_slots[n].scored.sum()))
        keep_query_slots(adapter, state, [number for number in range(len(weights)) if number != weakest])
        del summary.query_statistics[weakest]
    adapter.head.queries.append(slot)
    state.queries.append(ClassStatistics.empty(rows, width, adapter.device))
    summary.query_statistics.append(seen)


def slot_labels(state: LearningState, cache: FeatureCache, rows: Tensor) -> Tensor:
    """[query slots, task classes]: whether each slot is to take the task's images of each class.

    Of an older class, a slot does not take so few that their mean would be little more than one image's features.
    """
    images = cache.labels.bincount(minlength=len(rows)).to(rows.device)
    held = torch.stack([own.counts[rows] for own in (state.statistics, *state.queries)])
    return (held[1:] + images >= MIN_IMAGES) | (held[1:] == held[0])


def fit_query_slots(adapter: Adapter, state: LearningState) -> list[float]:
    """Call it whenever the head has been fitted. Returns each slot's weight."""
    head = adapter.head
    return fit_slots(head.query_slots, state.queries, state.statistics, head, state.confidence.expected)


def keep_query_slots(adapter: Adapter, state: LearningState, kept: list[int]) -> None:
    """Drop all other slots. No feature and no other slot depends on one, so nothing of it remains."""
    slots = adapter.head.query_slots
    state.index.move_slots([kept.index(number) if number in kept else None for number in range(len(slots))])
    state.queries = [state.queries[number] for number in kept]
    adapter.head.queries = torch.nn.ModuleList(slots[number] for number in kept)


def drop_stale_query_slots(adapter: Adapter, state: LearningState, summary: TaskSummary, exposure: Tensor) -> None:
    """Drop the slots whose classes' patches have changed in training.

    Args:
        adapter: After training.
        state: Before the task's classes are added.
        summary: The task's, which loses its statistics for those slots too.
        exposure: [rows]: the share of the change that reaches each class.
    """
    scored = [scored_rows(own, state.statistics.counts) for own in state.queries]
    kept = [number for number, rows in enumerate(scored) if len(rows) and exposure[rows].max() <= MAX_EXPOSURE]
    keep_query_slots(adapter, state, kept)
    summary.query_statistics = [summary.query_statistics[number] for number in kept]
