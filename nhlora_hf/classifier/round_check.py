"""What `learn` can tell of a round from its features: labels that look wrong, and old classes that will suffer."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nhlora_hf.data.examples import Examples
from nhlora_hf.data.preprocessing import jpeg_side
from nhlora_hf.data.streams import Task
from nhlora_hf.distributed import on_main_process
from nhlora_hf.errors import require
from nhlora_hf.evaluation.class_report import class_report
from nhlora_hf.heads.held_out import SAMPLE_IMAGES
from nhlora_hf.learning.collection import capture_features
from nhlora_hf.learning.feature_cache import FeatureCache, balanced_sample
from nhlora_hf.learning.sensing import encode_sample
from nhlora_hf.learning.steps import absorb
from nhlora_hf.review.at_risk import at_risk
from nhlora_hf.review.reading import read_features, read_known
from nhlora_hf.review.suspects import CrossValidated, Suspect, cross_validate, suspects
from nhlora_hf.trainer.callback import ContinualCallback, NHLoraCallback
from nhlora_hf.tuner.adapter import Adapter

MAX_NAMED = 20
logger = logging.getLogger(__name__)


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
        self._trains = False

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
        self._trains = self.lesson.trains
        if self._trains and self.has_classes:
            numbers = {name: number for number, name in enumerate(self.task.classes)}
            labels = torch.tensor([numbers[name] for name in self.task.train.labels])
            unread = [index for index in balanced_sample(labels, SAMPLE_IMAGES).tolist() if index not in self.features]
            if unread and len(self.features) < SAMPLE_IMAGES:  # those held back, as sensing has read the others
                self.features |= zip(unread, on_main_process(lambda: self._read(unread)), strict=True)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """A round computes the same features before it trains, so it needs no pass of ours."""
        own = self.task.train
        indices = {row: index for index, row in enumerate(own.rows)}

        def keep(examples: Examples, features: Tensor) -> None:
            if examples.sources is own.sources and not self._trains:
                heard = zip(examples.rows, features.cpu(), strict=True)
                self.features = {indices[row]: each for row, each in heard if row in indices} | self.features

        with capture_features(keep):
            yield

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


# The check that ends `learn`: a few images stay out of training, are scored, and then join the head.


FRACTION = 0.2
MAX_PER_CLASS = 10


class HeldBackCheck(ContinualCallback):
    def __init__(self, held: Examples, round_fingerprint: str) -> None:
        """The log's own fingerprint leaves `held` out, so that of the whole round is recorded with the scores."""
        self.held, self.round_fingerprint = held, round_fingerprint

    def on_task_end(self, args: Any, state: Any, control: Any, *, model: Any, task: Any, **kwargs: Any) -> None:
        adapter, batch_size = Adapter(model), args.per_device_eval_batch_size
        with adapter.eval_no_grad():
            cache = FeatureCache(adapter, self.held, kwargs["processing_class"], batch_size, args.prefix_cache_gb)
            sample = encode_sample(adapter, cache, cache.balanced_sample(len(cache)))
            labels = [cache.classes[label] for label in sample.labels.tolist()]
            predicted = [adapter.config.classes[row] for row in sample.logits(adapter).argmax(dim=1).tolist()]
            report = class_report(labels, predicted) | {"round_fingerprint": self.round_fingerprint}
            absorb(adapter, cache, {"held_back": report})
