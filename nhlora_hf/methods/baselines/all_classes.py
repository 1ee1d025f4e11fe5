"""`AllClasses`: LoRA with a cosine head that trains over every class so far, for methods that revisit the old ones."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nhlora_hf.data.streams import Task
from nhlora_hf.data.training_items import hidden_states
from nhlora_hf.heads.token_heads import TaskHead, TokenHead, TrainedTask, extend, memory
from nhlora_hf.methods.base import Method
from nhlora_hf.methods.baselines.lora import Lora, lora_weights, reset_lora
from nhlora_hf.methods.interface import TaskSettings
from nhlora_hf.methods.method_task import MethodTask, admit_task, task_head, unfreeze


class AllRows(TokenHead):
    """The rows as the last task left them."""

    reads_tokens = False

    def learn(self, trained: TrainedTask) -> None:
        assert trained.task_head is not None
        self.weight.copy_(trained.task_head.weight)


@dataclass(kw_only=True)
class AllClassesTask(MethodTask):
    old_classes: int  # they hold the first rows
    old_weights: dict[str, Tensor]  # the adapters before the task
    replayed: Any = None  # a `Replay`, for methods that keep images


class AllClasses(Method):
    Options = Lora.Options
    training_defaults: ClassVar[dict[str, Any]] = Lora.training_defaults

    def build(self) -> None:
        reset_lora(self.backbone, self.layers, self.options.r)
        self.memory: Any = memory(rows=torch.zeros(0, self.width))  # they train whichever head predicts

    def make_head(self) -> TokenHead:
        return AllRows(self.width)

    def grow(self, rows: Tensor) -> None:
        extend(self.memory, "rows", len(self.classes) - len(self.memory.rows))

    def trainable(self) -> Iterable[nn.Parameter]:
        return lora_weights(self.backbone)

    def active_rank(self) -> int:
        return self.options.r * len(self.layers)

    def begin_task(self, task: Task, settings: TaskSettings) -> AllClassesTask:
        """A new class's row starts from its mean."""
        old_classes, admitted = len(self.classes), admit_task(self, task, settings)
        rows, new = self.memory.rows.clone(), ~admitted.known
        rows[admitted.rows[new]] = task_head(self, admitted).weight[new]
        admitted.objective = TaskHead(rows, None)
        unfreeze(admitted, list(self.trainable()))
        old_weights = {name: weight.detach().clone() for name, weight in self.named_parameters() if ".lora_" in name}
        return AllClassesTask(**vars(admitted), old_classes=old_classes, old_weights=old_weights)

    def read(self, current: AllClassesTask, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The frozen blocks' output, and the labels as rows of the head."""
        return hidden_states(self, batch), current.rows[batch["labels"].to(self.device)]

    @torch.no_grad()
    def old_logits(self, current: AllClassesTask, hidden: Tensor) -> Tensor:
        """[B, old classes], from the model as it stood before the task."""
        token = torch.func.functional_call(self, current.old_weights, (), {"prefix": hidden})
        return TaskHead(self.memory.rows[: current.old_classes], None)(token.float())

    def end_task(self, current: Any, entry: dict[str, Any]) -> None:
        self.memory.rows.copy_(current.objective.weight)
        super().end_task(current, entry)
