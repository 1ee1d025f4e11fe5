"""Representation methods that keep no image."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from nhlora_hf.bench.baselines.frozen import Bottleneck
from nhlora_hf.bench.method import Inputs
from nhlora_hf.bench.representation import losses
from nhlora_hf.bench.representation.base import ViewMethod, ViewTask
from nhlora_hf.bench.representation.losses import per_view, perceptron, projection_width
from nhlora_hf.data.streams import Task
from nhlora_hf.errors import check_range
from nhlora_hf.learning.open_task import TaskSettings

DISTILLATIONS: dict[str, Any] = {
    "simclr": losses.contrastive_distillation,
    "barlow": losses.barlow_distillation,
    "byol": losses.cosine_distance,
    "vicreg": losses.vicreg_distillation,
    "moco": losses.contrastive_distillation,
    "swav": losses.swav_distillation,
}


class SSLFinetune(ViewMethod):
    """Self-supervised learning, task after task, with nothing against forgetting."""

    @dataclass
    class Options(ViewMethod.Options):
        base_loss: Literal["simsiam", "barlow", "simclr", "byol", "vicreg", "moco", "swav"] = "simsiam"


class SI(ViewMethod):
    """Synaptic Intelligence (Zenke et al., 2017) over SimSiam: a weight is held by how much it lowered the loss."""

    @dataclass
    class Options(ViewMethod.Options):
        strength: float = 100.0
        damping: float = 1e-3

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "strength", 0)
            check_range(self, "damping", 1e-12)

    def build(self) -> None:
        super().build()
        self.memory.register_buffer("importance", torch.zeros(sum(weight.numel() for weight in self.trainable())))

    def begin_task(self, task: Task, settings: TaskSettings) -> ViewTask:
        current = super().begin_task(task, settings)
        current.scratch["start"] = parameters_to_vector(self.trainable())
        current.step_state["path"] = torch.zeros_like(current.scratch["start"])

        @torch.no_grad()
        def note_gradient(*_: Any) -> None:
            """Of the task's loss alone, so without the penalty's."""
            gradients: list[Any] = [weight.grad for weight in self.trainable()]
            current.scratch["before"] = before = self._moved(current)
            current.scratch["gradient"] = parameters_to_vector(gradients) - 2 * self._stiffness() * before

        current.optimizer_hooks.append(lambda optimizer: optimizer.register_step_pre_hook(note_gradient))
        return current

    def _moved(self, current: ViewTask) -> Tensor:
        return parameters_to_vector(self.trainable()) - current.scratch["start"]

    def _stiffness(self) -> Tensor:
        return self.options.strength * self.memory.importance

    def view_losses(self, current: ViewTask, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        terms = super().view_losses(current, model, batch)
        return terms | {"synaptic": self._stiffness() @ self._moved(current).square()}

    def after_step(self, current: ViewTask) -> None:
        super().after_step(current)
        current.step_state["path"] -= current.scratch["gradient"] * (self._moved(current) - current.scratch["before"])

    def end_task(self, current: ViewTask, entry: dict[str, Any]) -> None:
        path = current.step_state["path"].clamp_min(0)
        self.memory.importance += path / (self._moved(current).square() + self.options.damping)
        super().end_task(current, entry)


class PNN(ViewMethod):
    """Progressive networks (Rusu et al., 2016) over SimSiam: each task adds a column that reads the frozen ones."""

    def build_adapters(self) -> None:
        self.columns: Any = nn.ModuleList()

    def grow(self, rows: Tensor) -> None:
        """In each block, a lateral branch from every earlier column, and last the column's own."""

        def branches() -> nn.ModuleList:
            return nn.ModuleList(Bottleneck(self.width, self.options.r, 1.0) for _ in range(len(self.columns) + 1))

        self.columns.append(nn.ModuleDict({str(index): branches() for index in self.layers}))

    def trainable(self) -> Iterable[nn.Parameter]:
        return self.columns[-1].parameters()

    def _class_tokens(self, inputs: Inputs) -> list[Tensor]:
        streams = [inputs.tokens] * len(self.columns)
        for index in range(self.first_block, self.depth):
            entering, first = streams, self.backbone.pooled_tokens if index == self.depth - 1 else None
            streams = []
            for column, tokens in zip(self.columns, entering, strict=True):
                branches: Any = column[str(index)] if index in self.layers else [None]
                *lateral, own = branches
                tokens = self.backbone.altered_block(index, tokens, beside_mlp=own, first=first)
                streams.append(tokens + sum(branch(entering[at][:, :first]) for at, branch in enumerate(lateral)))
        return [self.backbone.pool(tokens) for tokens in streams]

    def token(self, inputs: Inputs) -> Tensor:
        return self._class_tokens(inputs)[-1]

    def features(self, inputs: Inputs) -> Tensor:
        return torch.cat(self._class_tokens(inputs), dim=1)

    def active_rank(self) -> int:
        return self.options.r * sum(len(branches) for column in self.columns for branches in column.values())


class CaSSLe(ViewMethod):
    """CaSSLe (Fini et al., 2022): a predictor must recover the last task's projections from today's."""

    @dataclass
    class Options(ViewMethod.Options):
        adapters: Literal["lora", "nhlora"] = "lora"
        base_loss: Literal["simclr", "barlow", "byol", "vicreg", "moco", "swav"] = "simclr"
        distillation_weight: float = 1.0

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "distillation_weight", 0)

    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 2e-3}

    def make_heads(self) -> dict[str, nn.Module]:
        output = projection_width(self.base_loss, wide := self.options.projector_width)
        heads = super().make_heads() | {"distiller": perceptron(output, wide, output)}
        return heads | ({"distiller_prototypes": losses.Prototypes(output)} if self.base_loss == "swav" else {})

    def distils(self) -> bool:
        return bool(self.log)

    def heads_to_train(self) -> list[nn.Module]:
        return [head for name, head in self.memory.items() if not name.startswith("distiller") or self.distils()]

    def has_new_head(self) -> bool:
        return len(self.log) < 2

    def projection_losses(self, current: ViewTask, hidden: Tensor, projected: Tensor) -> dict[str, Tensor]:
        terms = super().projection_losses(current, hidden, projected)
        if self.distils():
            frozen, distance = self.taught(current, hidden), DISTILLATIONS[self.base_loss]
            with self.exact():
                predicted = per_view(self.memory.distiller, projected)
                if self.base_loss == "swav":
                    predicted, frozen = (
                        self.memory.distiller_prototypes(predicted),
                        current.teacher.memory.prototypes(frozen),
                    )
                terms["distillation"] = self.options.distillation_weight * distance(predicted, frozen)
        return terms
