"""What a round refuses: unclear class names, a harmful replacement, and a repeat that is not the same round."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

from peft import PeftModel

from nhlora_hf.classifier.label_checks import (
    former_names,
    require_clear_names,
)
from nhlora_hf.classifier.round_check import FRACTION
from nhlora_hf.classifier.round_settings import hold_back_split
from nhlora_hf.data.bit_depth import stored_bit_depth
from nhlora_hf.data.streams import Task
from nhlora_hf.distributed import as_on_main_host
from nhlora_hf.errors import NHLoraError, require, shortlist
from nhlora_hf.learning.rehearsal import check_rehearsal
from nhlora_hf.learning.state import class_counts
from nhlora_hf.storage.folder import saved_processor
from nhlora_hf.trainer.arguments import ContinualArguments
from nhlora_hf.tuner.adapter import Adapter, Snapshot

logger = logging.getLogger(__name__)


def check_round(model: PeftModel, task: Task, seed: int, force: bool) -> None:
    """Refuse a round that is probably not what the user meant.

    Args:
        model: The adapter before the round.
        task: The round, with all its images.
        seed: The one that chooses the images to hold back.
        force: Refuse only what cannot be done.
    """
    adapter = Adapter(model)
    known = adapter.config.classes
    log = adapter.state.log if known else []
    if not (force or task.unlabeled):
        rehearsed = task.rehearse.classes if task.rehearse else []
        require_clear_names([*task.classes, *rehearsed], known, former_names(log, known))
    check_rehearsal(task, known)
    if not known and len(task.classes) == 1 and not (adapter.config.multi_label or adapter.config.normal_class):
        logger.warning(
            "the data has one class, %r, which will be the answer to every image until another is learnt. If you "
            "meant several, give each a folder or a label of its own",
            task.classes[0],
        )
    if task.replace:
        _check_replacement(class_counts(adapter), task, force)
    elif not (force or task.unlabeled) and (
        earlier := next((entry for entry in log if not entry.get("indexed") and _has_data(entry, task, seed)), None)
    ):
        raise NHLoraError(
            f"task {earlier['task']} already learnt these images, so they would count twice. To learn them again all "
            "the same, add --force"
        )


def _check_replacement(learnt: dict[str, int], task: Task, force: bool) -> None:
    new = Counter(task.train.labels)
    changes = {name: f"{name!r} from {learnt[name]} images to {new[name]}" for name in new if name in learnt}
    shrinking = [change for name, change in changes.items() if new[name] < learnt[name]]
    require(
        force or not shrinking,
        f"--replace would shrink {shortlist(shrinking)}, and what the other images taught would be lost. Give all the "
        "images of these classes, leave out --replace to add to them, or add --force",
    )
    if changes:
        logger.warning("these classes forget what they were taught, and go %s", shortlist(changes.values()))


def require_same_round(
    model: PeftModel, processor: Any, task: Task, finished: Snapshot, output_dir: Path, seed: int, bit_depth: int | None
) -> None:
    """Refuse a finished round that is not the one asked for.

    Args:
        model: The adapter before the round, or already after it.
        processor: Its preprocessing.
        task: The round, with all its images.
        finished: From `finished_round`.
        output_dir: The folder that holds it.
        seed: The one that chooses the images to hold back.
        bit_depth: The one that the user chose, if any.
    """
    adapter, theirs, saved = Adapter(model), finished.config, saved_processor(as_on_main_host(output_dir))
    ours, state = adapter.config, theirs.state_source.get()
    last = state.log[-1] if state and state.log else {}
    agreements = {
        "from other data": last and _has_data(last, task, seed),
        "without replace" if task.replace else "with replace": last.get("replace", task.replace) == task.replace,
        "of another kind": (ours.multi_label, ours.normal_class) == (theirs.multi_label, theirs.normal_class),
        "from another adapter": ours.fingerprint in (theirs.parent_fingerprint, theirs.fingerprint),
        "on another base model": ours.base_fingerprint == theirs.base_fingerprint,
        "with other options": ours.options() == theirs.options(),
        "with other preprocessing": processor.size == saved.size and bit_depth in (None, stored_bit_depth(saved)),
    }
    for difference, agrees in agreements.items():
        require(
            agrees,
            f"{output_dir} holds an adapter that was made {difference}, and an adapter is never overwritten; choose "
            "another output_dir",
        )
    logger.warning("%s already holds this round, so nothing is trained", output_dir)


def _has_data(entry: dict[str, Any], task: Task, seed: int) -> bool:
    """Whether a log entry is of these images."""
    if (entry["images"], sorted(entry["classes"])) != (len(task.train), sorted(task.classes)):
        return False
    parts = [task.train, task.train.in_row_order()]  # the second as a stream, or version 0.1.0, learns a data set
    if whole := (entry.get("held_back") or {}).get("round_fingerprint"):
        return any(part.fingerprint == whole for part in parts)
    if entry.get("held_back"):  # 0.1.0 logged only the images that it did not hold back
        seeds = {seed, ContinualArguments.seed}
        parts = [hold_back_split(part, FRACTION, own_seed, 0)[0] for part in parts for own_seed in seeds]
    return any(part.fingerprint == entry["data_fingerprint"] for part in parts)
