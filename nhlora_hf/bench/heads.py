"""The heads of a `Method`: its own, on one token, and NH-LoRA's. Buffers under `memory` serve only further learning."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.heads.base import TRAINING_SCALE, HeadSettings
from nhlora_hf.heads.calibration import GAINS, Confidence, update_head
from nhlora_hf.heads.held_out import NewClasses
from nhlora_hf.heads.lda import WhitenedHead
from nhlora_hf.heads.statistics import ClassStatistics

STORED_STATISTICS = ("counts", "means", "scatter", "freedom")


def extend(owner: nn.Module, names: str, count: int) -> None:
    """Add rows of zeros to these buffers."""
    for name in names.split():
        tensor = getattr(owner, name)
        setattr(owner, name, torch.cat([tensor, tensor.new_zeros(count, *tensor.shape[1:])]))


def memory(**buffers: Tensor) -> nn.Module:
    module = nn.Module()
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    return module


def _cosines(token: Tensor, rows: Tensor) -> Tensor:
    return TRAINING_SCALE * F.normalize(token, dim=1) @ F.normalize(rows, dim=1).T


class TaskHead(nn.Module):
    """Trains on one task's classes alone. A cosine head if it has no bias."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight), None if bias is None else nn.Parameter(bias)

    def forward(self, token: Tensor) -> Tensor:
        return _cosines(token, self.weight) if self.bias is None else F.linear(token, self.weight, self.bias)


class RandomCosineHead(TaskHead):
    """What CL-LoRA's and RanPAC's authors train: random rows, and a scale that is learnt from 1."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__(torch.empty(classes, width).uniform_(-(width**-0.5), width**-0.5), None)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, token: Tensor) -> Tensor:
        return self.scale * super().forward(token) / TRAINING_SCALE


@dataclass
class TrainedTask:
    """A task as training left it. It is dropped when the task ends."""

    rows: Tensor  # [task classes]: their rows in the head
    labels: Tensor  # [images], in the task's classes
    tokens: Tensor  # [images, d]; empty for a head that does not read them
    task_head: TaskHead | None


class TokenHead(nn.Module, ABC):
    weight: Tensor
    reads_tokens = True

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(0, width))

    def add_classes(self, count: int) -> None:
        extend(self, "weight", count)

    def prepare(self, task_head: TaskHead, rows: Tensor, known: Tensor) -> None:
        """Before training. `known` marks the task's classes that an earlier task taught."""

    @abstractmethod
    def learn(self, trained: TrainedTask) -> None: ...

    def forward(self, token: Tensor) -> Tensor:
        return _cosines(token, self.weight)


class TrainedRows(TokenHead):
    """The rows that each task trained, side by side."""

    bias: Tensor
    reads_tokens = False

    def __init__(self, width: int, cosine: bool) -> None:
        super().__init__(width)
        self.cosine = cosine
        self.register_buffer("bias", torch.zeros(0))

    def add_classes(self, count: int) -> None:
        extend(self, "weight" if self.cosine else "weight bias", count)

    def prepare(self, task_head: TaskHead, rows: Tensor, known: Tensor) -> None:
        for name, parameter in task_head.named_parameters():
            parameter[known] = getattr(self, name)[rows[known]]

    def learn(self, trained: TrainedTask) -> None:
        assert trained.task_head is not None
        for name, parameter in trained.task_head.named_parameters():
            getattr(self, name)[trained.rows] = parameter

    def forward(self, token: Tensor) -> Tensor:
        return super().forward(token) if self.cosine else F.linear(token, self.weight, self.bias)


class ClassMeans(TokenHead):
    """The cosine to each class's mean of unnormalised tokens."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.memory = memory(counts=torch.zeros(0))

    def add_classes(self, count: int) -> None:
        super().add_classes(count)
        extend(self.memory, "counts", count)

    def learn(self, trained: TrainedTask) -> None:
        rows, counts = trained.rows[trained.labels], self.memory.get_buffer("counts")
        counts += rows.bincount(minlength=len(counts))
        self.weight.index_add_(0, rows, (trained.tokens - self.weight[rows]) / counts[rows, None])


class CalibratedHead(nn.Module):
    """NH-LoRA's head, with the statistics that it is fitted from. It keeps a fixed scale, and rejects nothing."""

    def __init__(self, settings: HeadSettings) -> None:
        super().__init__()
        self.cosine, empty = WhitenedHead(settings, 0), ClassStatistics.empty(0, settings.features, torch.device("cpu"))
        stored = {name: getattr(empty, name) for name in STORED_STATISTICS}
        self.memory: Any = memory(**stored, gain_losses=torch.zeros(0, len(GAINS)))

    @property
    def statistics(self) -> ClassStatistics:
        stored = {name: self.memory.get_buffer(name) for name in STORED_STATISTICS}
        return ClassStatistics(**stored, discounted=torch.zeros_like(self.cosine.centre))

    def add_classes(self, count: int) -> None:
        extend(self.cosine, "weight thresholds", count)
        extend(self.memory, "counts means gain_losses", count)

    def learn(self, new: NewClasses) -> None:
        confidence = Confidence.empty(len(self.memory.counts), new.rows.device)
        confidence.gain_losses = self.memory.gain_losses
        update_head(self.cosine, self.statistics, confidence, new, scored=False)

    def forward(self, token: Tensor, patches: Tensor) -> Tensor:
        return self.cosine(torch.cat([F.normalize(token, dim=1), patches], dim=1))
