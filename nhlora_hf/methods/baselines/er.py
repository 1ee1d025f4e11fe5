"""Experience replay (Chaudhry et al., 2019): each batch is joined by as many kept images. Not rehearsal-free."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.data.streams import Task
from nhlora_hf.fields import check_range
from nhlora_hf.methods.baselines.all_classes import AllClasses, AllClassesTask
from nhlora_hf.methods.baselines.lora import Lora
from nhlora_hf.methods.baselines.replay import MAX_BUFFER, Replay, capacity, check_capacity
from nhlora_hf.methods.interface import TaskSettings


class ER(AllClasses):
    @dataclass
    class Options(Lora.Options):
        buffer_size: int = 200
        images_per_class: int | None = None  # instead of buffer_size

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "buffer_size images_per_class", 1, MAX_BUFFER)

    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 2e-3}

    def keeps_images(self) -> int:
        return capacity(self)

    def begin_task(self, task: Task, settings: TaskSettings) -> AllClassesTask:
        check_capacity(self, task.classes)
        current = super().begin_task(task, settings)
        current.replayed = Replay(self, current, settings)
        return current

    def task_losses(self, current: Any, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        hidden, rows = self.read(current, batch)
        hidden, rows = current.replayed.joined(hidden, rows, current.replayed.draw(len(rows)))
        return {"classification": F.cross_entropy(self.task_logits(model(prefix=hidden)), rows)}

    def end_task(self, current: Any, entry: dict[str, Any]) -> None:
        current.replayed.keep_at_random(self.options.buffer_size, self.options.images_per_class)
        super().end_task(current, entry)
