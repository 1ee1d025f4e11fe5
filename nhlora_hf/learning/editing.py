"""The head's rows: admitting, splitting, renaming, merging and retiring classes.

A merged class keeps a row of the head for each of its parts. One mean would lie near the larger part, or near neither.
"""

import copy
from collections import Counter
from functools import cache as once
from typing import Any

import torch
from torch import Tensor

from nhlora_hf.data.columns import class_name
from nhlora_hf.data.streams import Task
from nhlora_hf.defaults import MIN_GOOD_IMAGES
from nhlora_hf.distributed import on_main_process
from nhlora_hf.errors import require, require_known
from nhlora_hf.heads.anomaly import NormalStatistics
from nhlora_hf.heads.calibration import calibrate
from nhlora_hf.heads.held_out import NewClasses
from nhlora_hf.heads.multi_label import fit_labels
from nhlora_hf.heads.parts import MIN_IMAGES, find_parts
from nhlora_hf.heads.statistics import ClassStatistics
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.interface import log_entry
from nhlora_hf.learning.query_slots import fit_query_slots
from nhlora_hf.learning.sensing import encode_sample
from nhlora_hf.learning.state import LearningState, commit_state, read_state
from nhlora_hf.tuner.adapter import Adapter


def edit_classes(adapter: Adapter, rename: dict[str, str], merge: dict[str, str], retire: list[str]) -> None:
    """`merge` maps a class to the one that takes it in. All names but `rename`'s new ones are the present ones."""
    retire, config = [class_name(name) for name in retire], adapter.config
    gone = {*merge, *retire}
    require(rename or gone, "nothing to edit; give a class to rename, merge or retire")
    require_known([*rename, *gone, *merge.values()], config.classes, "class")
    for name in [*rename, *merge.values()]:
        require(name not in gone, f"class {name!r} is merged away or retired, so it cannot also stay")
    require(not set(merge) & set(retire), "a class cannot be both merged and retired")
    require(
        not (merge and config.multi_label),
        "labels cannot be merged, as the sums do not say which images have both; retire one, and relabel its images",
    )
    require(
        config.normal_class not in {*gone, *merge.values()},
        f"{config.normal_class!r} is the normal class, so it cannot be retired or merged; relabel images instead",
    )
    kept = [name for name in config.classes if name not in gone]
    names = [rename.get(name, name) for name in kept]
    require(kept, "at least one class must remain")
    require(
        all(names) and len(set(names)) == len(names), "a new name is empty or taken; to join two classes, merge them"
    )

    state, ids = read_state(adapter), dict(zip(config.classes, config.class_ids, strict=True))
    owners = {row: merge.get(name, name) for row, name in enumerate(config.row_names) if name not in retire}
    config.classes, config.class_ids = names, [ids[name] for name in kept]
    config.normal_class = config.normal_class and rename.get(config.normal_class, config.normal_class)
    keep_rows(adapter, state, {row: rename.get(name, name) for row, name in owners.items()})
    state.index.rename(rename | {name: rename.get(target, target) for name, target in merge.items()})
    if retire:
        refit_head(adapter, state)
    commit_change(adapter, state, "classes edited", {"edit": {"rename": rename, "merge": merge, "retire": retire}})


def refit_head(adapter: Adapter, state: LearningState) -> None:
    """Fit the head and its query slots to statistics that have changed without new images."""
    if state.labels:
        state.statistics.counts = state.labels.counts[:, 1].to(adapter.device)
        fit_labels(adapter.head, state.labels)
        return
    calibrate(adapter.head, state.statistics, state.confidence)
    fit_query_slots(adapter, state)
    fit_normal_class(adapter, state)


def fit_normal_class(adapter: Adapter, state: LearningState) -> None:
    if state.normal:
        name = adapter.config.normal_class
        images = sum(
            count
            for row, count in zip(adapter.config.row_names, state.statistics.counts.tolist(), strict=True)
            if row == name
        )
        require(
            images >= MIN_GOOD_IMAGES and (state.normal.scores > 0).any(),
            f"the normal class {name!r} needs at least {MIN_GOOD_IMAGES} different images, and would have {images:.0f}",
        )
        adapter.head.normal.fit(state.normal)


def commit_change(adapter: Adapter, state: LearningState, what: str, fields: dict[str, Any]) -> None:
    """End a change that learnt no image. It counts as a task, whose entry in the log has these `fields`."""
    adapter.advance()
    entry = log_entry(adapter.config.task_index, what) | {"slots": state.log[-1]["slots"]}
    state.log.append(entry | {"unlabeled": False, "replace": False, "held_back": None} | fields)
    commit_state(adapter, state)


def admit_classes(adapter: Adapter, state: LearningState, task: Task, cache: FeatureCache) -> Tensor:
    """Make room for a task's new classes, and empty those that it replaces. Returns the row of each of its labels."""
    known, taught, names = set(adapter.config.classes), set(task.classes), adapter.config.row_names
    if task.replace:  # a merged class is left with one row
        last = {name: row for row, name in enumerate(names)}
        keep_rows(adapter, state, {row: n for row, n in enumerate(names) if n not in taught or last[n] == row})
    adapter.add_classes([name for name in task.classes if name not in known])
    state.change_classes(lambda own: torch.cat([own, own.new_zeros(len(taught - known), *own.shape[1:])]))
    rows = assign_rows(adapter, cache)
    if task.replace:
        state.change_classes(lambda own: own.index_fill(0, rows, 0))
        if adapter.config.normal_class in taught:
            state.normal = NormalStatistics.empty(adapter.backbone.width)
        state.index.mark_gone(torch.isin(state.index.rows, rows.cpu().int()), len(state.log))
    return rows


def assign_rows(adapter: Adapter, cache: FeatureCache) -> Tensor:
    """The head's row for each of the cache's labels. A merged class's images are relabelled by their nearest part."""
    parts: dict[str, list[int]] = {name: [] for name in cache.classes}
    for row, name in enumerate(adapter.config.row_names):
        parts.get(name, []).append(row)
    places = torch.zeros_like(cache.labels)
    for label, rows in enumerate(parts.values()):
        if len(rows) > 1:
            own = (cache.labels == label).nonzero().flatten()
            places[own] = adapter.head.cosines(encode_sample(adapter, cache, own).features)[:, rows].argmax(dim=1).cpu()
    most = max(map(len, parts.values()))
    used, cache.labels = (cache.labels * most + places).unique(return_inverse=True)
    pairs = [(cache.classes[code // most], code % most) for code in used.tolist()]
    cache.classes = [name for name, _ in pairs]
    return torch.tensor([parts[name][place] for name, place in pairs], device=adapter.device)


def keep_rows(adapter: Adapter, state: LearningState, owners: dict[int, str]) -> None:
    """`owners` maps each row that stays to its class."""
    rows = torch.tensor(list(owners), dtype=torch.long, device=adapter.device)
    state.index.keep_rows(rows, len(state.statistics.counts), len(state.log))
    state.change_classes(lambda own: own[rows])
    adapter.head.keep_rows(rows)
    adapter.config.name_rows(list(owners.values()))
    adapter.sync()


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
