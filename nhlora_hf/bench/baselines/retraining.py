"""The upper bounds, which train on the images of all tasks at once."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

from nhlora_hf.bench.baselines.lora import Lora, lora_weights, reset_lora
from nhlora_hf.bench.heads import TrainedTask
from nhlora_hf.bench.method import DEFAULTS, Inputs, Method
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.streams import Task
from nhlora_hf.errors import check_range, require
from nhlora_hf.heads.base import TRAINING_SCALE, HeadSettings
from nhlora_hf.heads.features import Batch, Pooling, join_features
from nhlora_hf.learning.losses import classification
from nhlora_hf.learning.open_task import OpenTask, TaskSettings
from nhlora_hf.learning.planners.default import RENEWAL_VIEWS
from nhlora_hf.learning.sensing import collect_classes
from nhlora_hf.learning.training_items import FULL_EPOCHS, choose_augmentation, hard_schedule
from nhlora_hf.learning.views import add_views


def as_one_task(stream: Iterable[Task]) -> Task:
    tasks = list(stream)
    tests = [task.test for task in tasks if task.test]
    return Task(Examples.joined([task.train for task in tasks]), Examples.joined(tests) if tests else None)


class Joint(Lora):
    """`lora` trained on all tasks at once. It is not continual, and not rehearsal-free."""

    @dataclass
    class Options(Lora.Options):
        margin: float = DEFAULTS.margin

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "margin", 0, 1)

    def losses(self, inputs: Inputs, labels: Tensor) -> dict[str, Tensor]:
        logits = self.task_logits(self.token(inputs))
        return {"classification": classification(logits, labels, TRAINING_SCALE * self.options.margin)}

    def arrange(self, stream: Iterable[Task]) -> Iterable[Task]:
        return [as_one_task(stream)]

    def grow(self, rows: Tensor) -> None:
        require(not self.log, "joint learns everything at once: give all tasks to one train_stream of a new model")


logger = logging.getLogger(__name__)


class Retrain(Method):
    """What an engineer with every image would do: train on all at once. It is not continual, and not rehearsal-free.

    It has LoRA on every linear layer but the last keys, and from NH-LoRA the hardest schedule, the augmentation, the
    margin, and the head with its pooling and views. For NH-LoRA's patch losses, query slot and parts as well, run
    NH-LoRA itself on one task under `effort: full`.
    """

    @dataclass
    class Options(Method.Options):
        head: Literal["own", "calibrated", "both"] = "calibrated"
        r: int = 12
        margin: float = DEFAULTS.margin
        pooling: Literal["salient", "centre"] = DEFAULTS.pooling
        covariance_views: int = RENEWAL_VIEWS * DEFAULTS.covariance_views

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "r", 1, 256)
            check_range(self, "margin", 0, 1)
            check_range(self, "covariance_views", 0)
            require(self.prefix_grid is None, "retrain has no frozen blocks to pool; leave out prefix_grid")

    def build(self) -> None:
        self.first_block, self.layers = 0, self.checked_blocks(self.options.layers_to_transform or range(self.depth))
        if not lora_weights(self.backbone):
            targets = [
                f"{self.backbone.blocks_name}.{index}.{path}"
                for index in self.layers
                for path, layer in self.backbone.blocks[index].named_modules()
                # The last block's keys are read by their frozen weight alone, where only the class token attends.
                if isinstance(layer, nn.Linear) and not (index == self.depth - 1 and path.endswith("k_proj"))
            ]
            inject_adapter_in_model(
                LoraConfig(r=self.options.r, lora_alpha=self.options.r, target_modules=targets), self.base
            )
        reset_lora(self.backbone, self.layers, self.options.r)

    def trainable(self) -> Iterable[nn.Parameter]:
        return lora_weights(self.backbone)

    def active_rank(self) -> int:
        return self.options.r * len(self.layers)

    def arrange(self, stream: Iterable[Task]) -> Iterable[Task]:
        return [as_one_task(stream)]

    def grow(self, rows: Tensor) -> None:
        require(not self.log, "retrain learns everything at once: give all tasks to one train_stream of a new model")

    def begin_task(self, task: Task, settings: TaskSettings) -> OpenTask:
        logger.warning("retrain is not rehearsal-free: it trains on the images of all tasks at once")
        current = super().begin_task(task, settings)
        current.training_defaults = hard_schedule(FULL_EPOCHS, learning_rate=7e-4)
        if settings.transform is None:
            current.dataset.augment(current.cache, choose_augmentation(self, current.cache))
        return current

    def losses(self, inputs: Inputs, labels: Tensor) -> dict[str, Tensor]:
        logits = self.task_logits(self.token(inputs))
        return {"classification": classification(logits, labels, TRAINING_SCALE * self.options.margin)}

    # Other methods' heads read the patches of frozen blocks. This one has none, and reads those that it has trained.

    def _pooling(self) -> Pooling:
        return Pooling.of_frozen_blocks(0, 0)

    def _head_settings(self) -> HeadSettings:
        return replace(self.options.head_config(), pooling=self.options.pooling).head_settings(self.width)

    def _token_and_patches(self, prefix: Tensor, height: int) -> tuple[Tensor, Tensor]:
        inputs = self.unpack(prefix)
        pooling = Pooling.of_adapter(self.options.pooling, self.depth, frozen_blocks=-1)
        states, start = {0: inputs.tokens}, 0
        for depth in sorted(pooling.adapted):
            states[depth], start = self.backbone.through(states[start], start, depth), depth
        read = [states[depth] for depth in pooling.adapted]
        patches = pooling.pool_adapted(self.backbone, read, height)
        return self.backbone.class_token(states[start], start).float(), torch.cat(patches, dim=1).flatten(1)

    def logits(self, prefix: Tensor, height: int, heads: int) -> Tensor:
        token, patches = self._token_and_patches(prefix, height)
        logits = [] if self.head is None else [self.head(token)]
        logits += [] if self.calibrated is None else [self.calibrated(token, patches)]
        return torch.stack(logits[:heads])

    def _update_heads(self, current: Any) -> None:
        def features_of(batch: Batch) -> Tensor:
            token, patches = self._token_and_patches(batch.hidden, batch.height)
            return join_features(F.normalize(token, dim=1), [patches])

        if self.calibrated is not None:
            size = self.calibrated.cosine.settings.features
            new = collect_classes(current.cache, current.rows, size, features_of)
            if augmentation := current.dataset.augmentation:
                add_views(new, current.cache, features_of, augmentation.turns, self.options.covariance_views)
            self.calibrated.learn(new)
        if self.head is not None:
            self.head.learn(TrainedTask(current.rows, current.cache.labels, torch.zeros(0), current.objective))
