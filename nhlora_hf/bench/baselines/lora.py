"""Plain LoRA trained task after task, and two ways to regularise it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from nhlora_hf.backbones.base import Backbone
from nhlora_hf.bench.heads import TaskHead, TokenHead, TrainedTask, extend, memory
from nhlora_hf.bench.method import Inputs, Method
from nhlora_hf.bench.method_task import MethodTask, admit_task, task_head, unfreeze
from nhlora_hf.data.streams import Task
from nhlora_hf.distributed import sum_over_processes
from nhlora_hf.errors import check_range
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.losses import distillation
from nhlora_hf.learning.open_task import TaskSettings
from nhlora_hf.learning.training_items import hidden_states
from nhlora_hf.tuner.config import ROLES


def reset_lora(backbone: Backbone, blocks: list[int], r: int) -> None:
    """Give the layers that NH-LoRA adapts a fresh LoRA."""
    if not _lora_layers(backbone):
        paths = [(index, path) for index in blocks for path in backbone.projections(index, list(ROLES))]
        targets = [f"{backbone.blocks_name}.{index}.{path}" for index, path in paths]
        inject_adapter_in_model(LoraConfig(r=r, lora_alpha=r, target_modules=targets), backbone.encoder)
    for layer in _lora_layers(backbone):
        for factors in (layer.lora_A, layer.lora_B):
            factors.float()  # PEFT gives them the backbone's type
        layer.reset_lora_parameters("default", True)


def lora_weights(backbone: Backbone) -> list[nn.Parameter]:
    return [weight for name, weight in backbone.encoder.named_parameters() if ".lora_" in name]


def _lora_layers(backbone: Backbone) -> list[Any]:
    return [module for module in backbone.encoder.modules() if isinstance(module, LoraLayer)]


class Lora(Method):
    """Stock PEFT LoRA, trained task after task with nothing against forgetting: the floor."""

    @dataclass
    class Options(Method.Options):
        r: int = 12

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "r", 1, 256)

    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 7e-4}

    def build(self) -> None:
        reset_lora(self.backbone, self.layers, self.options.r)

    def trainable(self) -> Iterable[nn.Parameter]:
        return lora_weights(self.backbone)

    def active_rank(self) -> int:
        return self.options.r * len(self.layers)


class EWC(Lora):
    """Elastic weight consolidation (Kirkpatrick et al., 2017): a LoRA weight is held by its Fisher information."""

    @dataclass
    class Options(Lora.Options):
        strength: float = 1000.0
        fisher_images: int = 256

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "strength", 0)
            check_range(self, "fisher_images", 1)

    def build(self) -> None:
        super().build()
        size = sum(weight.numel() for weight in self.trainable())
        self.memory: Any = memory(fisher=torch.zeros(size), anchor=torch.zeros(size))

    def losses(self, inputs: Inputs, labels: Tensor) -> dict[str, Tensor]:
        moved = parameters_to_vector(self.trainable()) - self.memory.anchor
        penalty = self.options.strength / 2 * (self.memory.fisher * moved.square()).sum()
        return super().losses(inputs, labels) | {"elastic": penalty}

    def fisher(self, cache: FeatureCache) -> Tensor:
        """The mean over images of each one's squared gradient, at its own label."""
        indices, weights = cache.balanced_sample(self.options.fisher_images), list(self.trainable())
        total = torch.zeros_like(self.memory.fisher)
        for batch in cache.batches(indices):
            for hidden, label in zip(batch.hidden.split(1), batch.labels.split(1), strict=True):
                with torch.enable_grad():
                    loss = F.cross_entropy(self.task_logits(self.token(self.unpack(hidden))), label)
                    total += parameters_to_vector(torch.autograd.grad(loss, weights)).square()
        sum_over_processes(total)
        return total / len(indices)

    def end_task(self, current: Any, entry: dict[str, Any]) -> None:
        """The tasks' informations add up, and all pull towards the latest weights."""
        self.memory.fisher += self.fisher(current.cache)
        self.memory.anchor.copy_(parameters_to_vector(self.trainable()))
        super().end_task(current, entry)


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
    """LoRA with a cosine head that trains over every class so far, for methods that revisit the old ones."""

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


class LwF(AllClasses):
    """Learning without Forgetting (Li and Hoiem, 2016): on the new images, the old classes' logits must stay put."""

    @dataclass
    class Options(Lora.Options):
        kd_weight: float = 1.0
        kd_temperature: float = 2.0

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "kd_weight", 0)
            check_range(self, "kd_temperature", 1e-6)

    def task_losses(self, current: Any, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        (hidden, _), options = self.read(current, batch), self.options
        logits = self.task_logits(model(prefix=hidden))
        terms = {"classification": F.cross_entropy(logits[:, current.rows], batch["labels"].to(self.device))}
        if current.old_classes:
            old = logits[:, : current.old_classes], self.old_logits(current, hidden)
            terms["distillation"] = options.kd_weight * distillation(*old, options.kd_temperature)
        return terms
