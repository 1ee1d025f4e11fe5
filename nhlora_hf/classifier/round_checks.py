"""What a round refuses or warns of: unclear names, wrong labels, harm to old classes, and an unlike repeat."""

import dataclasses
import logging
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor

from nhlora_hf.classifier.label_checks import (
    former_names,
    require_clear_names,
)
from nhlora_hf.classifier.round_settings import hold_back_split
from nhlora_hf.data.decoding import stored_bit_depth
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.preprocessing import jpeg_side
from nhlora_hf.data.streams import Task
from nhlora_hf.distributed import as_on_main_host, on_main_process
from nhlora_hf.errors import NHLoraError, require, shortlist
from nhlora_hf.evaluation.class_report import class_report
from nhlora_hf.heads.held_out import SAMPLE_IMAGES
from nhlora_hf.learning.feature_cache import FeatureCache, balanced_sample
from nhlora_hf.learning.objective import NHLoraTask
from nhlora_hf.learning.rehearsal import check_rehearsal
from nhlora_hf.learning.sensing import encode_sample
from nhlora_hf.learning.state import class_counts
from nhlora_hf.learning.steps import absorb
from nhlora_hf.review.suspects import CrossValidated, Suspect, at_risk, cross_validate, suspects
from nhlora_hf.review.whitening import read_features, read_known
from nhlora_hf.storage.folder import saved_processor
from nhlora_hf.trainer.arguments import ContinualArguments
from nhlora_hf.trainer.callback import ContinualCallback, NHLoraCallback
from nhlora_hf.tuner.adapter import Adapter, Snapshot

logger = logging.getLogger(__name__)

MAX_NAMED = 20
FRACTION = 0.2  # of a round's images, which are held back


class RoundCheck(NHLoraCallback):
    """Gathers a round's features as the adapter gave them before it, since training bends them to wrong labels."""

    def __init__(self, adapter: Adapter, processor: Any, task: Task, relabelled: set[bytes]) -> None:
        """The images whose digests are `relabelled` are corrections, and are not doubted."""
        super().__init__()
        self.adapter, self.processor, self.task = adapter, processor, task
        self.has_classes = not (task.unlabeled or task.train.annotations)  # whether each image has one label to check
        self.known = read_known(adapter).without(task.classes if task.replace else [])
        self.relabelled = relabelled
        self.features: dict[int, Tensor] = {}  # by the image's index
        self.dropped: list[dict[str, Any]] | None = None
        self.trains = False

    def drop_suspects(self) -> Task:
        """The round without its probably wrong labels. It takes a pass over all the images."""
        examples = self.task.train
        require(not self.task.unlabeled, "drop_suspects needs labels; leave out one of it and unlabeled")
        features = on_main_process(lambda: self._read(list(range(len(examples)))))
        found = on_main_process(lambda: self._suspects(examples, cross_validate(self.known, features, examples.labels)))
        self.dropped = [{"path": examples.name(each.index), **each.record()} for each in found]
        _name(self.dropped, "left out %d of %d images, whose labels are probably wrong:", len(examples))
        kept = sorted(set(range(len(examples))) - {each.index for each in found})
        self.task = dataclasses.replace(self.task, train=examples.select(kept))
        self.features = dict(enumerate(features[kept]))
        return self.task

    def on_task_begin(self, *args: Any, **kwargs: Any) -> None:
        super().on_task_begin(*args, **kwargs)
        self.trains = self.lesson.trains
        if not self.has_classes:
            return
        assert isinstance(self.lesson, NHLoraTask)
        cache, sensed = self.lesson.cache, self.lesson.summary.classes.sample.features
        self.keep_features(cache.examples, cache.balanced_sample(len(sensed)), sensed)
        if self.trains:
            numbers = {name: number for number, name in enumerate(self.task.classes)}
            labels = torch.tensor([numbers[name] for name in self.task.train.labels])
            unread = [index for index in balanced_sample(labels, SAMPLE_IMAGES).tolist() if index not in self.features]
            if unread and len(self.features) < SAMPLE_IMAGES:  # those held back, as sensing has read the others
                self.features |= zip(unread, on_main_process(lambda: self._read(unread)), strict=True)

    def keep_features(self, examples: Examples, indices: Tensor, features: Tensor) -> None:
        """Take the features of these of the round's images, which the adapter gave before any training."""
        position = {row: index for index, row in enumerate(self.task.train.rows)}
        found = zip(examples.select(indices.tolist()).rows, features.cpu(), strict=True)
        self.features = {position[row]: each for row, each in found} | self.features

    def findings(self) -> dict[str, Any]:
        """`suspects` and `at_risk`, which are also logged. Files are named here, and never in the adapter."""
        if not (self.has_classes and self.features):
            return {"suspects": self.dropped or [], "at_risk": []}
        examples = self.task.train.select(indices := sorted(self.features))
        scored = cross_validate(self.known, torch.stack([self.features[i] for i in indices]), examples.labels)
        doubted = self.dropped
        if doubted is None:
            doubted = [
                {"path": examples.name(each.index), **each.record()} for each in self._suspects(examples, scored)
            ]
            advice = "Correct them with `nhlora review`, and learn its sheet:"
            _name(doubted, f"%d of %d labels are probably wrong, and were learnt. {advice}", len(examples))
            if len(examples) < len(self.task.train):
                logger.warning("only %d of the labels were checked; `nhlora review` checks all", len(examples))
        threatened = at_risk(self.known, scored)
        for entry in threatened[:MAX_NAMED]:
            logger.warning("the old class %r will probably lose images to %r", entry["class"], entry["to"])
        if len(threatened) > MAX_NAMED:
            logger.warning("and so will %d more old classes", len(threatened) - MAX_NAMED)
        return {"suspects": doubted, "at_risk": threatened}

    def _suspects(self, examples: Examples, scored: CrossValidated) -> list[Suspect]:
        digests = examples.digests()
        return [each for each in suspects(scored) if digests[each.index] not in self.relabelled]

    def _read(self, indices: list[int]) -> Tensor:
        side = jpeg_side(self.processor)
        return read_features(self.adapter, self.processor, (self.task.train.image(index, side) for index in indices))


def _name(found: list[dict[str, Any]], heading: str, checked: int) -> None:
    if found:
        logger.warning(heading, len(found), checked)
    for entry in found[:MAX_NAMED]:
        logger.warning("  %s is labelled %r, and looks like %r", entry["path"], entry["label"], entry["suggestion"])
    if len(found) > MAX_NAMED:
        logger.warning("  and %d more, which `nhlora review` lists", len(found) - MAX_NAMED)


class HeldBackCheck(ContinualCallback):
    """The check that ends `learn`: a few images stay out of training, are scored, and then join the head."""

    def __init__(self, held: Examples, check: RoundCheck) -> None:
        self.held = held
        self.check = check

    def on_task_end(self, args: Any, state: Any, control: Any, *, model: Any, task: Any, **kwargs: Any) -> None:
        adapter, batch_size = Adapter(model), args.per_device_eval_batch_size
        with adapter.eval_no_grad():
            cache = FeatureCache(adapter, self.held, kwargs["processing_class"], batch_size, args.prefix_cache_gb)
            indices = cache.balanced_sample(len(cache))
            sample = encode_sample(adapter, cache, indices)
            if not self.check.trains:
                self.check.keep_features(self.held, indices[:SAMPLE_IMAGES], sample.features[:SAMPLE_IMAGES])
            labels = [cache.classes[label] for label in sample.labels.tolist()]
            predicted = [adapter.config.classes[row] for row in sample.logits(adapter).argmax(dim=1).tolist()]
            # The log's own fingerprint leaves these images out, so that of the whole round is recorded too.
            report = class_report(labels, predicted) | {"round_fingerprint": self.check.task.train.fingerprint}
            absorb(adapter, cache, {"held_back": report})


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
