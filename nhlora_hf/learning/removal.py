"""Taking learnt images out of the statistics again. They are sums, so that is exact while the features are the same."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from nhlora_hf.data.examples import Examples
from nhlora_hf.devices import off_mps
from nhlora_hf.heads.anomaly import normal_patches, patch_moments
from nhlora_hf.heads.statistics import ClassStatistics
from nhlora_hf.learning.combine.lineage import Lineage
from nhlora_hf.learning.editing import keep_rows
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.index import image_keys, images_with_keys, label_keys
from nhlora_hf.learning.query_slots import keep_query_slots
from nhlora_hf.learning.sensing import Sample, encode_sample, sum_on_cpu
from nhlora_hf.learning.state import LearningState
from nhlora_hf.learning.views import view_differences
from nhlora_hf.tuner.adapter import Adapter

CHUNK = 2048  # images whose features are held at once
ROUNDING = 0.01  # the negative variance that is put down to rounding, as a share of the mean variance
Reader = Callable[[Examples], FeatureCache]


def withdraw_relabelled(adapter: Adapter, state: LearningState, examples: Examples, read: Reader) -> dict[str, Any]:
    """Take a task's images out of any other class that has learnt them. Returns fields for the log."""
    index = state.index
    entries = index.find(image_keys(examples)) if len(index) else torch.zeros(0, dtype=torch.long)
    if not (entries >= 0).any():
        return {}
    digests, labels = index.digests[entries], label_keys(examples.labels)
    confirmed = digests[(entries >= 0) & (index.labels[entries] == labels)]
    moved = (entries >= 0) & ~torch.isin(digests, confirmed)
    if not moved.any():
        return {}
    removed = withdraw(adapter, state, examples.select(moved.nonzero().flatten().tolist()), read)
    return {"removed": removed} | drop_empty_rows(adapter, state, kept=examples.classes)


def withdraw(adapter: Adapter, state: LearningState, examples: Examples, read: Reader) -> dict[str, int]:
    """Take images out of every class that holds them, whatever their labels. Returns how many each class lost."""
    index = state.index
    entries = index.holding(image_keys(examples))
    cache = read(images_with_keys(examples, index.digests[entries]))
    for part in torch.arange(len(entries)).split(CHUNK):
        subtract(state, entries[part], encode_learnt(adapter, cache, part, index.views[entries[part]]))
    subtract_patches(adapter, state, entries, cache)
    return mark_removed(adapter, state, entries)


def encode_learnt(adapter: Adapter, cache: FeatureCache, indices: Tensor, views: Tensor) -> Sample:
    """All that these images have added to the statistics. `views` are their bits in the index."""
    sample = encode_sample(adapter, cache, indices)
    _, sample.variation = view_differences(cache, indices, views, sample.features, adapter.features)
    return sample


def subtract(state: LearningState, entries: Tensor, sample: Sample) -> None:
    """Take entries of the index, whose images are those of `sample`, out of the head's and the slots' statistics."""
    rows = state.index.rows[entries].long().to(sample.features.device)
    state.statistics.remove(sample.features, rows)
    if sample.variation is not None:
        state.statistics.add_variation(sample.variation, times=-1)
    for slot, statistics in enumerate(state.queries):
        held = state.index[entries].in_slot(slot).to(rows.device)
        statistics.remove(sample.attended[held, slot], rows[held])


def subtract_patches(adapter: Adapter, state: LearningState, entries: Tensor, cache: FeatureCache) -> None:
    """Take those of the entries that are of the normal class out of its moments. `cache` has an image for each."""
    if state.normal:
        is_good = torch.tensor([name == adapter.config.normal_class for name in adapter.config.row_names])
        moments = torch.zeros_like(state.normal.moments)
        for batch in cache.batches(is_good[state.index.rows[entries].long()].nonzero().flatten()):
            moments += patch_moments(
                normal_patches(adapter.backbone, adapter.encode(batch.hidden).states, batch.height)
            ).cpu()
        sum_on_cpu(adapter.device, moments)
        state.normal.moments = state.normal.moments - moments


def mark_removed(adapter: Adapter, state: LearningState, entries: Tensor) -> dict[str, int]:
    """Finish the removal of these entries of the index from the statistics. Returns how many each class lost."""
    index, names = state.index, adapter.config.row_names
    removed = Counter(names[row] for row in index.rows[entries].tolist())
    is_removed = torch.zeros(len(index), dtype=torch.bool).index_fill(0, entries, True)
    # A query that was trained mostly on these images goes with them.
    trained_on = [training_images(state, slot) for slot in range(len(state.queries))]
    kept = [slot for slot, own in enumerate(trained_on) if not is_removed[own].float().mean() >= 0.5]
    keep_query_slots(adapter, state, kept)
    index.mark_gone(entries, len(state.log))
    for statistics in [state.statistics, *state.queries]:
        make_positive(statistics, adapter.backbone.width)
    return dict(removed)


def training_images(state: LearningState, slot: int) -> Tensor:
    """The live entries of the index on which a query slot was trained: those of the first task that it holds."""
    entries = state.index.in_slot(slot).nonzero().flatten()
    tasks = state.index.tasks[entries]
    return entries[tasks == tasks.min()] if len(entries) else entries


def drop_empty_rows(adapter: Adapter, state: LearningState, kept: Collection[str] = ()) -> dict[str, Any]:
    """Drop the rows and classes that have no image, but leave each of `kept` a row. Returns fields for the log."""
    config, names = adapter.config, adapter.config.row_names
    owners = {row: names[row] for row in (state.statistics.counts > 0).nonzero().flatten().tolist()}
    awaited = set(kept) - set(owners.values())
    owners |= {row: name for name, row in {name: row for row, name in enumerate(names) if name in awaited}.items()}
    dropped = [row for row in range(len(names)) if row not in owners]
    if not dropped:
        return {}
    remaining = set(owners.values())
    config.class_ids = [own for name, own in zip(config.classes, config.class_ids, strict=True) if name in remaining]
    config.classes = [name for name in config.classes if name in remaining]
    keep_rows(adapter, state, dict(sorted(owners.items())))
    return {"dropped_rows": dropped}


def make_positive(statistics: ClassStatistics, width: int) -> None:
    """Clip negative variances. Removal leaves some if the features have changed since the images were added."""
    if statistics.freedom <= 0 or not statistics.counts.any():
        statistics.scatter.zero_()
        statistics.freedom.zero_()
        return
    gain = statistics.gain(width)
    scaled = off_mps(statistics.scatter * gain * gain[:, None])
    scaled.diagonal().add_(slack := ROUNDING * float(scaled.diagonal().abs().mean()))
    if torch.linalg.cholesky_ex(scaled).info:
        variances, directions = torch.linalg.eigh(scaled)
        root = (directions * (variances - slack).clamp_min(0).sqrt()).to(gain.device) / gain[:, None]
        statistics.scatter = root @ root.T


def training_since(log: list[dict[str, Any]], positions: Collection[int]) -> list[dict[str, Any]]:
    """The tasks that trained on the images of the tasks at `positions` in the log, or changed their features."""
    trained = [entry for entry in log if entry["head_only"] is None]
    if not trained:
        return []
    lineage, own = Lineage([log]), [log[position]["fingerprint"] for position in positions]
    return [
        entry
        for entry in trained
        if any(task == entry["fingerprint"] or not lineage.descends(task, entry["fingerprint"]) for task in own)
    ]
