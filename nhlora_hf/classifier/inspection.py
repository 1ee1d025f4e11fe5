"""What `inspect` tells of one version, and `diff` of two."""

import logging
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from nhlora_hf.classifier.predicting import Prediction, named, predictions
from nhlora_hf.data.images import Source
from nhlora_hf.defaults import STATE_NAME
from nhlora_hf.handler import UNKNOWN_DEFECT
from nhlora_hf.learning.index import ImageIndex
from nhlora_hf.learning.state import class_counts, read_index
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.state import StateUnreachableError

logger = logging.getLogger(__name__)


def inspection(adapter: Adapter) -> dict[str, Any]:
    config = adapter.config
    tasks: list[dict[str, Any]] = []
    try:
        if config.state_source.get() is None:
            logger.warning("the tasks are left out, because the adapter has no %s", STATE_NAME)
        else:
            tasks = list(adapter.state.log)
    except StateUnreachableError as error:
        logger.warning("the tasks are left out: %s", error)
    return {
        "base_model": config.base_model_name_or_path,
        "fingerprint": config.fingerprint,
        "multi_label": config.multi_label,
        "normal_class": config.normal_class,
        "classes": dict(zip(config.classes, config.class_ids, strict=True)),
        "images": class_counts(adapter) if tasks else {},
        "shared_rank": config.shared_rank,
        "slot_ranks": config.slot_ranks,
        "tasks": tasks,
    }


def differences(old: Any, new: Any, images: Any, image_column: str | None) -> dict[str, Any]:
    """What `Classifier.diff` returns. `old` and `new` are classifiers of NH-LoRA adapters."""
    first, second = Adapter(old.model), Adapter(new.model)
    has_states = all(own.config.state_source.get() is not None for own in (first, second))
    logs = [own.state.log if has_states else [] for own in (first, second)]
    shared = {entry["fingerprint"] for entry in logs[0]} & {entry["fingerprint"] for entry in logs[1]}
    only = [[entry for entry in log if entry["fingerprint"] not in shared] for log in logs]
    renamed = _renamed(old.classes, new.classes, *only) if shared else {}
    became = {name: renamed.get(name, name) for name in old.classes}
    report: dict[str, Any] = {
        "added_classes": [name for name in new.classes if name not in set(became.values())],
        "removed_classes": [name for name, now in became.items() if now not in set(new.classes)],
        "renamed_classes": renamed,
        "tasks_only_in_first": only[0],
        "tasks_only_in_second": only[1],
        "counts": None,
        "images": None,
    }
    if has_states:
        before, after = dict.fromkeys(became.values(), 0), class_counts(second)
        for name, count in class_counts(first).items():
            before[became[name]] += count
        pairs = {name: [before.get(name, 0), after.get(name, 0)] for name in before | after}
        report["counts"] = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
        report["images"] = _changed_images(read_index(first), read_index(second), renamed, new.multi_label)
    if images is not None:
        report |= _changed_answers(old, new, images, image_column, became)
    return report


def _renamed(old: list[str], new: list[str], undone: list[Any], done: list[Any]) -> dict[str, str]:
    """The classes of `old` that have another name in `new`, after undoing some tasks and doing others."""
    names = {name: name for name in old}
    for entry in reversed(undone):
        back = {after: before for before, after in (entry.get("edit") or {}).get("rename", {}).items()}
        names = {name: back.get(now, now) for name, now in names.items()}
    for entry in done:
        if edit := entry.get("edit"):
            merged = {name: edit["merge"].get(now, now) for name, now in names.items()}
            names = {name: edit["rename"].get(now, now) for name, now in merged.items()}
    return {name: now for name, now in names.items() if now != name and now in set(new)}


def _changed_images(old: ImageIndex, new: ImageIndex, renamed: dict[str, str], multi_label: bool) -> dict[str, int]:
    old.rename(renamed)
    old, new = old[old.live], new[new.live]
    before, after = (own.pairs() ^ (own.slots.long() << 32) * multi_label for own in (old, new))
    is_kept = torch.isin(new.digests, old.digests)
    return {
        "added": len(new.digests[~is_kept].unique()),
        "removed": len(old.digests[~torch.isin(old.digests, new.digests)].unique()),
        "relabelled": len(new.digests[is_kept & ~torch.isin(after, before)].unique()),
    }


def _changed_answers(old: Any, new: Any, images: Any, column: str | None, became: dict[str, str]) -> dict[str, Any]:
    changed, count = [], 0
    for batch in _batched(named(images, column)):
        answers = (predictions(own._scorer(), batch) for own in (old, new))
        for (name, _), before, after in zip(batch, *answers, strict=True):
            if {became.get(name, name) for name in answer_of(before)} != set(answer_of(after)):
                scores = {"first_score": before.score, "second_score": after.score}
                changed.append({"path": str(name), "first": _text(before), "second": _text(after)} | scores)
        count += len(batch)
    return {"compared": count, "changed_answers": changed}


def answer_of(prediction: Prediction) -> list[str]:
    if prediction.labels is not None:
        return [label for label, _ in prediction.labels]
    return [prediction.label or UNKNOWN_DEFECT]


def _text(prediction: Prediction) -> str:
    return ", ".join(answer_of(prediction)) or "no label"


def _batched(images: Iterator[tuple[str, Source]]) -> Iterator[list[tuple[str, Source]]]:
    """So that the data is read once, and never held whole."""
    while batch := list(islice(images, 256)):
        yield batch
