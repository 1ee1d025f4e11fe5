"""iCaRL (Rebuffi et al., 2017): exemplars by herding, distillation, and the nearest mean of exemplars.

It is not rehearsal-free.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.data.streams import Task
from nhlora_hf.errors import require
from nhlora_hf.fields import check_range
from nhlora_hf.heads.token_heads import TokenHead, TrainedTask
from nhlora_hf.methods.baselines.all_classes import AllClasses, AllClassesTask
from nhlora_hf.methods.baselines.lora import Lora
from nhlora_hf.methods.baselines.replay import MAX_BUFFER, Replay, capacity, check_capacity
from nhlora_hf.methods.interface import TaskSettings
from nhlora_hf.methods.losses import distillation


def herd(features: Tensor, count: int) -> Tensor:
    """Up to `count` rows of `features`. Each is the one that brings the mean of those chosen nearest to that of all."""
    mean, total = features.mean(dim=0), torch.zeros_like(features[0])
    chosen: list[int] = []
    for size in range(1, min(count, len(features)) + 1):
        distances = ((total + features) / size - mean).norm(dim=1)
        distances[chosen] = torch.inf
        chosen.append(int(distances.argmin()))
        total = total + features[chosen[-1]]
    return torch.tensor(chosen)


class ExemplarMeans(TokenHead):
    """Between unit vectors, the nearest has the largest cosine."""

    reads_tokens = False

    def learn(self, trained: TrainedTask) -> None:
        """The method has set the means, from its exemplars."""


class ICaRL(AllClasses):
    @dataclass
    class Options(Lora.Options):
        buffer_size: int = 200
        images_per_class: int | None = None  # instead of buffer_size
        kd_weight: float = 1.0
        kd_temperature: float = 2.0

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "buffer_size images_per_class", 1, MAX_BUFFER)
            check_range(self, "kd_weight", 0)
            check_range(self, "kd_temperature", 1e-6)

    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 2e-3}

    def make_head(self) -> TokenHead:
        return ExemplarMeans(self.width)

    def keeps_images(self) -> int:
        return capacity(self)

    def begin_task(self, task: Task, settings: TaskSettings) -> AllClassesTask:
        check_capacity(self, task.classes)
        classes = len({*self.classes, *task.classes})
        require(
            self.options.images_per_class or classes <= self.options.buffer_size,
            f"icarl needs an exemplar of each of {classes} classes; raise buffer_size, or set images_per_class",
        )
        current = super().begin_task(task, settings)
        current.replayed = Replay(self, current, settings)
        return current

    def task_losses(self, current: Any, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """An epoch sees each exemplar about once, as if it were one of the task's images."""
        (hidden, rows), replayed, options = self.read(current, batch), current.replayed, self.options
        places = replayed.draw(math.ceil(len(rows) * len(replayed) / len(current.cache)))
        hidden, rows = replayed.joined(hidden, rows, places)
        logits = self.task_logits(model(prefix=hidden))
        terms = {"classification": F.cross_entropy(logits, rows)}
        if current.old_classes:
            old = logits[:, : current.old_classes], self.old_logits(current, hidden)
            terms["distillation"] = options.kd_weight * distillation(*old, options.kd_temperature)
        return terms

    def end_task(self, current: Any, entry: dict[str, Any]) -> None:
        """The task's classes are herded. The others keep their first exemplars, which herding put in order."""
        replayed, each = current.replayed, capacity(self) // len(self.classes)
        rows, taught, kept = replayed.candidate_rows(), set(current.rows.tolist()), []
        features = F.normalize(replayed.tokens(torch.arange(len(rows))), dim=1)
        for row in rows.unique().tolist():
            members = (rows == row).nonzero()[:, 0]
            kept.append(members[herd(features[members], each)] if row in taught else members[:each])
            if self.head is not None:
                self.head.weight[row] = features[kept[-1]].mean(dim=0).to(self.device)
        replayed.keep(torch.cat(kept))
        super().end_task(current, entry)
