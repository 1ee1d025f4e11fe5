"""`NHLora`: an adapted model as a `ContinualMethod`."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nhlora_hf.data.streams import Task
from nhlora_hf.errors import require
from nhlora_hf.heads.features import Batch
from nhlora_hf.learning import multi_label, objective, steps
from nhlora_hf.learning.interface import base_settings
from nhlora_hf.learning.open_task import OpenTask, TaskSettings
from nhlora_hf.storage.folder import read_snapshot, write_adapter
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.config import NHLoraConfig


class NHLora(Adapter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.replay: dict[str, Tensor] = {}

    @property
    def classes(self) -> list[str]:
        return self.config.classes

    @property
    def log(self) -> list[dict[str, Any]]:
        return self.state.log

    def begin_task(self, task: Task, settings: TaskSettings) -> OpenTask:
        self.model.forward.verify(self.name)
        require(self.classes or not task.unlabeled, "teach the adapter some classes, with labels, first")
        return (multi_label if self.config.multi_label else steps).begin_task(self, task, settings)

    def task_losses(self, current: Any, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return (multi_label if self.config.multi_label else objective).task_losses(self, current, model, batch)

    def end_task(self, current: Any, entry: dict[str, Any]) -> None:
        (multi_label if self.config.multi_label else steps).end_task(self, current, entry)

    def arrange(self, stream: Iterable[Task]) -> Iterable[Task]:
        return stream

    def scorers(self) -> list[str]:
        return [self.config.head]

    def head_logits(self, batch: Batch) -> Tensor:
        return self.logits(batch)[None]

    def probe_features(self, hidden: Tensor) -> Tensor:
        return self.encode(hidden).token

    def keeps_images(self) -> int:
        return 0

    def stored_sizes(self) -> list[dict[str, int]]:
        stored, head = (sum(map(torch.numel, own.values())) for own in (self.tensors(), self.head.state_dict()))
        return [{"parameters_stored": stored, "head_parameters": head, "active_rank": self.active_rank}]

    def run_settings(self) -> dict[str, Any]:
        base = base_settings(self.config.base_model_name_or_path, self.backbone, self.config.base_fingerprint)
        return base | {"method_args": self.config.options()}

    def default_to(self, options: dict[str, Any]) -> None:
        config = self.config
        blocks = config.default_blocks(len(self.backbone.blocks))
        defaults = NHLoraConfig(layers_to_transform=blocks).options()
        changes = {key: value for key, value in options.items() if getattr(config, key) == defaults[key]}
        if not set(changes.get("layers_to_transform", ())) <= set(blocks):
            del changes["layers_to_transform"]  # the user chose those, and the run will say that they differ
        if changes:
            self.rebuild(dataclasses.replace(config, **changes))

    def write_files(self, folder: Path, results: dict[str, Any] | None) -> None:
        write_adapter(self, folder, results)

    def read_files(self, folder: Path) -> None:
        self.load(read_snapshot(folder))
