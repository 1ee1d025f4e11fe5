"""Giving a task's classes further rows of the head, where `heads/parts.py` finds that they have several looks."""

import copy
from collections import Counter
from functools import cache as once

import torch
from torch import Tensor

from nhlora_hf.distributed import on_main_process
from nhlora_hf.heads.held_out import NewClasses
from nhlora_hf.heads.parts import MIN_IMAGES, find_parts
from nhlora_hf.heads.statistics import ClassStatistics
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.sensing import encode_sample
from nhlora_hf.learning.state import LearningState
from nhlora_hf.tuner.adapter import Adapter


def split_classes(
    adapter: Adapter, state: LearningState, cache: FeatureCache, new: NewClasses
) -> tuple[Tensor, list[str]]:
    """Add rows for new parts, and relabel the cache. Returns its labels' rows, and the class of each new row."""
    config, names, stored = adapter.config, adapter.config.row_names, state.statistics
    if adapter.head.trains_rows or config.max_parts == 1:
        return new.rows, []

    @once
    def whole() -> ClassStatistics:
        statistics = copy.deepcopy(stored)
        statistics.merge(new.statistics, new.rows)
        return statistics

    is_new = stored.counts == 0
    sizes = Counter(names)
    room = torch.tensor([config.max_parts - sizes[name] for name in names]) + is_new.cpu()
    means = stored.means.masked_fill(is_new[:, None], torch.nan)
    gain = new.statistics.gain(adapter.backbone.width)
    found = on_main_process(lambda: find_parts(new.sample, whole, means, gain, adapter.head.settings, room))

    rows, added = new.rows.tolist(), list[str]()
    for row, centres in found.items():
        label = rows.index(row)
        members = (cache.labels == label).nonzero().flatten()
        centres = centres.to(adapter.device)
        centres = centres if is_new[row] else torch.cat([means[row, None], centres])
        features = encode_sample(adapter, cache, members).features
        nearest = _nearest(features * gain, centres * gain, keeps_first=not is_new[row]).cpu()
        # The first part that has images keeps the row, unless the row's stored mean has lost them all.
        for place, part in enumerate(nearest.unique().tolist()):
            if (place > 0 or (part > 0 and not is_new[row])) and sizes[names[row]] < config.max_parts:
                cache.labels[members[nearest == part]] = len(rows)
                rows.append(len(names) + len(added))
                added.append(names[row])
                sizes[names[row]] += 1

    config.name_rows([*names, *added])
    state.change_classes(lambda own: torch.cat([own, own.new_zeros(len(added), *own.shape[1:])]))
    adapter.sync()
    used, cache.labels = cache.labels.unique(return_inverse=True)
    cache.classes = [config.row_names[rows[label]] for label in used.tolist()]
    return new.rows.new_tensor(rows)[used.to(new.rows.device)], added


def _nearest(features: Tensor, centres: Tensor, keeps_first: bool) -> Tensor:
    """[images]: each one's nearest centre, among those that get `MIN_IMAGES`. A stored first one needs none."""
    distances = torch.cdist(features, centres)
    while True:
        nearest = distances.argmin(dim=1)
        counts = nearest.bincount(minlength=len(centres))
        counts[0] += MIN_IMAGES if keeps_first else 0
        small = ((counts > 0) & (counts < MIN_IMAGES)).nonzero().flatten()
        if not len(small):
            return nearest
        distances[:, small[counts[small].argmin()]] = torch.inf
