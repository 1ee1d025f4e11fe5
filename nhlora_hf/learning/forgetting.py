"""`forget`: taking out some images, or all that one version added, although later tasks have followed."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from nhlora_hf.data.examples import Examples
from nhlora_hf.errors import NHLoraError, require, shortlist
from nhlora_hf.heads.statistics import ClassStatistics
from nhlora_hf.learning.editing import commit_change, refit_head
from nhlora_hf.learning.index import image_keys
from nhlora_hf.learning.multi_label import mark_labels_removed, withdraw_labels
from nhlora_hf.learning.query_slots import keep_query_slots
from nhlora_hf.learning.removal import Reader, drop_empty_rows, mark_removed, training_images, training_since, withdraw
from nhlora_hf.learning.state import LearningState, read_state
from nhlora_hf.tuner.adapter import Adapter

logger = logging.getLogger(__name__)


@dataclass
class Version:
    """What forgetting needs of an earlier version of the adapter."""

    name: str
    state: LearningState
    queries: list[Tensor]  # of its query slots
    class_ids: list[int]

    def slot_statistics(self, query: Tensor) -> ClassStatistics | None:
        return next(
            (own for other, own in zip(self.queries, self.state.queries, strict=True) if other.equal(query)), None
        )


@dataclass
class Forgotten:
    """The outcome.

    Attributes:
        removed: How many images each class lost.
        positions: The positions in the log of the tasks that had learnt them.
        emptied: Those of them that have no image left.
        trained: The tasks whose weights cannot be taken back: they trained on the images, or changed their features.
    """

    removed: dict[str, int]
    positions: list[int]
    emptied: list[int]
    trained: list[int]


def forget_images(adapter: Adapter, examples: Examples, read: Reader) -> Forgotten:
    """Take out those of the images that were learnt, from whichever class holds them."""
    state = read_state(adapter)
    keys = image_keys(examples)
    entries = state.index.holding(keys)
    require(len(entries), f"the adapter holds none of these {len(examples)} images{_without_digests(state)}")
    absent = (state.index.find(keys) < 0).nonzero().flatten().tolist()
    if absent:
        names = shortlist([examples.name(index) for index in absent], 5)
        logger.warning(
            "the adapter does not hold %d of these images: %s%s", len(absent), names, _without_digests(state)
        )
    if state.labels:
        return _finish(adapter, state, entries, withdraw_labels(adapter, state, entries, examples, read), [])
    queries = _training_tasks(adapter, state, entries)
    return _finish(adapter, state, entries, withdraw(adapter, state, examples, read), queries)


def forget_version(
    adapter: Adapter, version: Version, parent: Version | None, examples: Examples | None, read: Reader
) -> Forgotten:
    """Take out the images that `version` added to its `parent`. `examples` are those images, if they are at hand."""
    state, entry, theirs = read_state(adapter), version.state.log[-1], version.state.index
    index, position = state.index, len(version.state.log) - 1
    if state.labels:
        return _forget_annotations(adapter, state, version, parent, examples, read)
    is_added = theirs.tasks == position
    moved = is_added & torch.isin(theirs.digests, theirs.digests[theirs.gone == position])
    added = theirs[is_added & ~moved]
    unindexed = entry["images"] and not (entry.get("indexed") or entry.get("unlabeled") or "combined" in entry)
    cause = "kept no digests of its images, so they cannot be taken out" if unindexed else "added no image to a class"
    require(len(added), f"{version.name} {cause}")
    entries = index.holding(added.digests)
    require(len(entries), f"the images that {version.name} added have been taken out already")
    if moved.any() and not entry.get("replace"):
        logger.warning("%s also relabelled %d images, which keep their new labels", version.name, int(moved.sum()))
    if entry.get("replace"):
        logger.warning("%s replaced classes, and what they had learnt before it does not come back", version.name)
    queries = _training_tasks(adapter, state, entries)

    if examples is not None:
        keys = image_keys(examples)
        missing = int((~torch.isin(index.digests[entries], keys)).sum())
        require(not missing, f"the data lacks {missing} of the images that {version.name} added; give all of them")
        own = examples.select(torch.isin(keys, added.digests).nonzero().flatten().tolist())
        return _finish(adapter, state, entries, withdraw(adapter, state, own, read), queries)

    task = next(place for place, own in enumerate(state.log) if own["fingerprint"] == entry["fingerprint"])
    entries = index.find(added.digests)
    obstacle = None
    if (entries < 0).any() or (index.tasks[entries] != task).any():
        obstacle = "some of its images have been corrected since"
    elif entry.get("removed") or entry.get("replace"):
        obstacle = "it also relabelled or replaced images"
    elif entry["head_only"] is None and parent and (added.rows < len(parent.state.statistics.counts)).any():
        obstacle = "it trained the adapters and added to known classes"
    elif _features_moved(state, task) and _keeps_images(state, entries):
        obstacle = "the adapters have trained since, and its classes have other images too"
    elif not index.views[entries].equal(added.views):
        obstacle = "a later round has taken all statistics afresh"
    if obstacle:
        raise NHLoraError(
            f"what {version.name} added cannot be told from the two versions alone, because {obstacle}. Give its "
            "images too, as in `nhlora forget A DATA --version V`"
        )

    pairs = torch.stack([added.rows, index.rows[entries]]).long().unique(dim=1).to(adapter.device)
    # Training has moved the old classes' scatter too, so the difference is not that of the images alone.
    has_own_scatter = parent is None or entry["head_only"] is not None
    before = parent.state.statistics if parent else None
    _subtract(state.statistics, version.state.statistics, before, pairs, has_own_scatter)
    if state.normal and version.state.normal:
        state.normal.add(version.state.normal, -1)
    if state.normal and parent and parent.state.normal:
        state.normal.add(parent.state.normal)
    kept = []
    for number, slot in enumerate(adapter.head.query_slots):
        holds_them, after = bool(index.in_slot(number)[entries].any()), version.slot_statistics(slot.query)
        before = parent.slot_statistics(slot.query) if parent else None
        # A slot that this version or a later one added cannot be told apart from the images, so it goes with them.
        if holds_them and after and before:
            _subtract(state.queries[number], after, before, pairs, with_scatter=True)
        if (after and before) or not holds_them:
            kept.append(number)
    keep_query_slots(adapter, state, kept)
    return _finish(adapter, state, entries, mark_removed(adapter, state, entries), queries)


def _forget_annotations(
    adapter: Adapter,
    state: LearningState,
    version: Version,
    parent: Version | None,
    examples: Examples | None,
    read: Reader,
) -> Forgotten:
    """`forget_version` for several labels. An image keeps what other versions said of its other labels."""
    index, theirs, position = state.index, version.state.index, len(version.state.log) - 1
    task = [entry["fingerprint"] for entry in state.log].index(version.state.log[-1]["fingerprint"])
    entries = (index.live & (index.tasks == task)).nonzero().flatten()
    require(len(entries), f"{version.name} added no annotation that the adapter still holds")
    if examples is not None:
        missing = len(index.digests[entries][~torch.isin(index.digests[entries], image_keys(examples))].unique())
        require(not missing, f"the data lacks {missing} of the images that {version.name} added; give all of them")
        return _finish(adapter, state, entries, withdraw_labels(adapter, state, entries, examples, read), [])
    require(
        len(entries) == (theirs.tasks == position).sum() and not (theirs.gone == position).any(),
        f"what {version.name} added cannot be told from the two versions alone, because labels were corrected in it or "
        "since. Give its images too, as in `nhlora forget A DATA --version V`",
    )
    places = {class_id: row for row, class_id in enumerate(adapter.config.class_ids)}
    for own, times in [(version, -1), (parent, 1)]:
        if own and own.state.labels and state.labels:
            state.labels.add(own.state.labels, torch.tensor([places.get(each, -1) for each in own.class_ids]), times)
    return _finish(adapter, state, entries, mark_labels_removed(adapter, state, entries), [])


def _without_digests(state: LearningState) -> str:
    """The end of a message, if some learnt images cannot be recognised."""
    count = 0 if state.labels else round(float(state.statistics.counts.sum())) - int(state.index.live.sum())
    return f". It has no digests of {count} of its images, which therefore cannot be found" if count else ""


def _features_moved(state: LearningState, task: int) -> bool:
    """Whether a later task than the one at this position of the log has trained the adapters."""
    return any(entry is not state.log[task] for entry in training_since(state.log, [task]))


def _keeps_images(state: LearningState, entries: Tensor) -> bool:
    """Whether a row that loses these entries of the index has other images."""
    rows, lost = state.index.rows[entries].long().unique(return_counts=True)
    return bool((state.statistics.counts.cpu()[rows] > lost + 0.5).any())


def _subtract(
    now: ClassStatistics, after: ClassStatistics, before: ClassStatistics | None, pairs: Tensor, with_scatter: bool
) -> None:
    """Take `after` less `before` out of `now`. `pairs` [2, rows] are the changed rows in `after`, and in `now`."""
    theirs, ours = pairs
    if before is not None:
        is_old = theirs < len(before.counts)
        now.join(ours[is_old], before.counts[theirs[is_old]], before.means[theirs[is_old]])
    now.part_with(ours, after.counts[theirs], after.means[theirs])
    if with_scatter:
        now.scatter -= after.scatter if before is None else after.scatter - before.scatter
        now.freedom -= after.freedom if before is None else after.freedom - before.freedom


def _training_tasks(adapter: Adapter, state: LearningState, entries: Tensor) -> list[tuple[Tensor, int]]:
    """Each query that was trained on some of these entries, with the number of its task."""
    found = []
    for number, slot in enumerate(adapter.head.query_slots):
        own = training_images(state, number)
        if torch.isin(own, entries).any():
            found.append((slot.query, state.log[int(state.index.tasks[own[0]])]["task"]))
    return found


def _finish(
    adapter: Adapter, state: LearningState, entries: Tensor, removed: dict[str, int], queries: list[tuple[Tensor, int]]
) -> Forgotten:
    require(state.statistics.counts.any(), "no image would be left; learn a new adapter instead")
    # An image may have been learnt before too, under another label.
    positions = state.index.tasks[torch.isin(state.index.digests, state.index.digests[entries])].unique().tolist()
    trained = {entry["task"] for entry in training_since(state.log, positions)}
    if adapter.head.trains_rows:  # such rows are not fitted from the statistics
        trained |= {state.log[position]["task"] for position in positions}
    trained |= {task for query, task in queries if any(query.equal(slot.query) for slot in adapter.head.query_slots)}
    changes = {"removed": removed} | drop_empty_rows(adapter, state)
    refit_head(adapter, state)
    commit_change(adapter, state, "images forgotten", changes)
    emptied = [position for position in positions if not (state.index.live & (state.index.tasks == position)).any()]
    return Forgotten(removed, positions, emptied, sorted(trained))
