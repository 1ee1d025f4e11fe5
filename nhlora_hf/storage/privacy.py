"""The check before a public push: no class, and no change to a class between two versions, may rest on a few images.

Each row of the head is a linear function of its class's mean feature. So the row of a tiny class, or the difference
between two versions of a row, gives away the features of the images behind it, even without the continual state.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nhlora_hf.errors import as_user_error, require, shortlist
from nhlora_hf.tuner.config import NHLoraConfig
from nhlora_hf.tuner.state import read_log

MIN_IMAGES = 5
COUNTS_NAME = "image_counts.json"
COUNTS_KEY = "moments.counts"
LABEL_KEYS = ("labels.moments", "labels.groups")
INDEX_KEYS = ("index.labels", "index.tasks", "index.gone", "index.digests", "index.slots")
WAY_OUT = "Learn more images first, push to a private repository, or publish it anyway with `nhlora push --force`"


class ClassCounts(TypedDict):
    rows: list[int]  # the images behind each row of the head; a merged class has several rows
    origins: list[str]  # a hash for each task that taught it, by which it is recognised after a rename or a merge


class ImageCounts(TypedDict):
    """What a later push must know of a published version. It holds no name and no feature, so it can be public."""

    tasks: dict[str, int]  # the number of images of each task, by the adapter's fingerprint after it
    classes: list[ClassCounts]  # in the order of the adapter's classes
    # The fingerprints of earlier versions from which corrections have left a class only a few images apart.
    near: NotRequired[list[str]]


def image_counts(config: NHLoraConfig) -> ImageCounts | None:
    """Those of a loaded adapter; None if it has no continual state."""
    state = config.state_source.get()
    if state is None or not state.log:
        return None
    return _counts(config, state.tensors, state.log)


def read_image_counts(config: NHLoraConfig, state: Path) -> ImageCounts:
    """As `image_counts`, reading only the little that it needs from the state's file."""
    log = read_log(state)
    with (
        as_user_error(f"{state} is damaged", SafetensorError, ValueError, OverflowError),
        safe_open(state, "pt") as file,
    ):
        keys = [
            COUNTS_KEY,
            *(LABEL_KEYS if config.multi_label else ()),
            *(INDEX_KEYS if any("removed" in entry for entry in log) else ()),
        ]
        return _counts(config, {key: file.get_tensor(key) for key in keys}, log)


def require_no_small_mean(config: NHLoraConfig, state: Path) -> None:
    """Refuse a continual state in which a query slot has stored the mean of a few of a class's images."""
    with as_user_error(f"{state} is damaged", SafetensorError, ValueError), safe_open(state, "pt") as file:
        slots = [file.get_tensor(f"query.{slot}.counts").tolist() for slot in range(config.query_slots)]
    few = {
        name: round(count)
        for own in slots
        for name, count in zip(config.row_names, own, strict=True)
        if 0 < count < MIN_IMAGES
    }
    require_enough_images(few, "the continual state would reveal the features of single images")


def require_no_small_class(classes: list[str], counts: ImageCounts) -> None:
    """Refuse a version that has a row of the head with too few images behind it."""
    smallest = {name: min(own["rows"]) for name, own in zip(classes, counts["classes"], strict=True)}
    require_enough_images(smallest, "a public push would reveal the features of single images")


def require_enough_images(images: dict[str, int], problem: str) -> None:
    """Refuse any class that has some images, but too few.

    Args:
        images: The number of images of each class.
        problem: The start of the message.
    """
    few = [f"{name!r} ({count})" for name, count in images.items() if 0 < count < MIN_IMAGES]
    require(not few, f"{problem}: under {MIN_IMAGES} images in {shortlist(few, 5)}. {WAY_OUT}")


def require_no_small_change(classes: list[str], counts: ImageCounts, other: ImageCounts | None, label: str) -> None:
    """Refuse a version that differs from an earlier or a later one by too few images.

    Args:
        classes: The classes of the version that is to be pushed.
        counts: Its counts.
        other: Those of the other version; None if they are not known.
        label: What to call the other version.
    """
    problem = f"comparing this version with {label} would reveal the features of single images"
    require(other, f"{label} has no image counts, so it is not known whether {problem}. {WAY_OUT}")
    assert other is not None
    changes = {
        name: min(changed)
        for name, own, theirs in zip(classes, counts["classes"], _matching_rows(counts, other), strict=True)
        if (changed := [change for change in _changes(own["rows"], theirs) if change])
    }
    require_enough_images(changes, f"{problem}, as they differ")
    own, theirs = (list(each["tasks"])[-1] for each in (counts, other))
    is_near = theirs in counts.get("near", []) or own in other.get("near", [])
    require(not is_near, f"{problem}, as corrections leave a class under {MIN_IMAGES} images apart. {WAY_OUT}")
    # A task without labels changes no count, but it does store the mean of its images.
    tasks = counts["tasks"] | other["tasks"]
    images = sum(tasks[task] for task in counts["tasks"].keys() ^ other["tasks"].keys())
    require(not 0 < images < MIN_IMAGES, f"{problem}, as they differ by {images} in all. {WAY_OUT}")


def _matching_rows(counts: ImageCounts, other: ImageCounts) -> Iterator[list[int]]:
    """For each class, the rows of `other` that share an origin with it."""
    index = {origin: position for position, own in enumerate(other["classes"]) for origin in own["origins"]}
    for own in counts["classes"]:
        positions = sorted({index[origin] for origin in own["origins"] if origin in index})
        yield [count for position in positions for count in other["classes"][position]["rows"]]


def _changes(rows: list[int], others: list[int]) -> list[int]:
    """Rows with equal counts are taken as unchanged. The rest are paired in order if they can be, and else summed."""
    ours = list((Counter(rows) - Counter(others)).elements())
    theirs = list((Counter(others) - Counter(rows)).elements())
    if len(ours) == len(theirs):
        return [abs(one - two) for one, two in zip(ours, theirs, strict=True)]
    return [abs(sum(ours) - sum(theirs))]


def _counts(config: NHLoraConfig, tensors: Mapping[str, Tensor], log: list[dict[str, Any]]) -> ImageCounts:
    rows: dict[str, list[int]] = {name: [] for name in config.classes}
    for name, count in zip(config.row_names, tensors[COUNTS_KEY].tolist(), strict=True):
        rows[name].append(round(count))
    if config.multi_label:  # a label's weights also rest on the mean of the images without it
        moments, groups = (tensors[key] for key in LABEL_KEYS)
        for own, annotated in zip(rows.values(), moments[groups.long() - 1, -1].tolist(), strict=True):
            own.append(round(annotated) - own[0])
    origins = _origins(log)
    counts = ImageCounts(
        tasks={entry["fingerprint"]: entry["images"] + _only_removed(entry) for entry in log},
        classes=[{"rows": own, "origins": origins.get(name, [])} for name, own in rows.items()],
    )
    if any("removed" in entry for entry in log):
        counts["near"] = _near_versions(log, *(tensors[key] for key in INDEX_KEYS))
    return counts


def _only_removed(entry: dict[str, Any]) -> int:
    """How many images a `forget` took out. Those that a round relabels are among its own."""
    return 0 if entry["images"] else sum(entry.get("removed", {}).values())


def _near_versions(
    log: list[dict[str, Any]], labels: Tensor, added: Tensor, gone: Tensor, digests: Tensor, slots: Tensor
) -> list[str]:
    """Counts cannot show these, as the images that a class has lost may balance those that it has gained."""
    # A query slot's means hold only the images from some task on, so they can differ by fewer than the class does.
    in_slots = [(slots >> slot) & 1 > 0 for slot in range(int(slots.max()).bit_length())]
    starts = {0, *(int(added[own].min()) for own in in_slots if own.any())}
    # A class that is gone has no row to compare.
    corrected = torch.isin(labels, labels[gone >= 0]) & torch.isin(labels, labels[gone < 0])
    labels, added, gone = labels[corrected], added[corrected].long(), gone[corrected].long()
    pairs = digests[corrected] ^ labels.long()
    near = []
    for entry, had in zip(log[:-1], _ancestors(log), strict=False):
        was_held = had[added] & ~had[gone]
        lost, gained = was_held & (gone >= 0), ~was_held & (gone < 0)
        differing = (lost & ~torch.isin(pairs, pairs[gained])) | (gained & ~torch.isin(pairs, pairs[lost]))
        changes = (labels[differing & (added >= start)].unique(return_counts=True)[1] for start in starts)
        if any((counts < MIN_IMAGES).any() for counts in changes):
            near.append(entry["fingerprint"])
    return near


def _ancestors(log: list[dict[str, Any]]) -> Tensor:
    """[entries, entries + 1]: whether each version holds each task. The last column is for -1, and false."""
    positions = {entry["fingerprint"]: position for position, entry in enumerate(log)}
    had = torch.eye(len(log), len(log) + 1, dtype=torch.bool)
    for position, entry in enumerate(log):
        for parent in entry.get("parents", [log[position - 1]["fingerprint"]] if position else []):
            had[position] |= had[positions[parent]]
    return had


def _origins(log: list[dict[str, Any]]) -> dict[str, list[str]]:
    """The hash includes the data's fingerprint, which is not public, so a former name cannot be guessed from it."""
    origins: dict[str, list[str]] = {}
    for entry in log:
        for name in entry["classes"]:
            lesson = json.dumps([entry["fingerprint"], entry["data_fingerprint"], name])
            origins.setdefault(name, []).append(hashlib.sha256(lesson.encode()).hexdigest()[:12])
        if edit := entry.get("edit"):
            for name, target in edit["merge"].items():
                origins.setdefault(target, []).extend(origins.pop(name, []))
            for name in edit["retire"]:
                origins.pop(name, None)
            origins |= {new: origins.pop(old, []) for old, new in edit["rename"].items()}
    return origins
