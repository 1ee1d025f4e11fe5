"""Heads for methods other than NH-LoRA. Buffers under `memory` serve only further learning."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.plasticity.held_out import HeldOut
from nhlora_hf.plasticity.moments import Moments
from nhlora_hf.plasticity.prefix_gain import GAINS, chosen_gain, gain_losses
from nhlora_hf.plasticity.whitening import fit_whitened
from nhlora_hf.tuner.config import NHLoraConfig
from nhlora_hf.tuner.head import TRAINING_SCALE, CosineHead

DEFAULTS = NHLoraConfig()
STORED_MOMENTS = ("counts", "means", "scatter", "freedom")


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


@dataclass
class Evidence:
    """A task as training left it. It is dropped when the task ends."""

    rows: Tensor  # [task classes]: their rows in the head
    labels: Tensor  # [images], in the task's classes
    tokens: Tensor  # [images, d]; empty for a head that does not read them
    task_head: TaskHead | None


class Head(nn.Module):
    weight: Tensor
    reads_tokens = True

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(0, width))

    def add_classes(self, count: int) -> None:
        extend(self, "weight", count)

    def prepare(self, task_head: TaskHead, rows: Tensor, known: Tensor) -> None:
        """Before training. `known` marks the task's classes that an earlier task taught."""

    def learn(self, evidence: Evidence) -> None:
        raise NotImplementedError

    def forward(self, token: Tensor) -> Tensor:
        return _cosines(token, self.weight)


class LearntHead(Head):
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

    def learn(self, evidence: Evidence) -> None:
        assert evidence.task_head is not None
        for name, parameter in evidence.task_head.named_parameters():
            getattr(self, name)[evidence.rows] = parameter

    def forward(self, token: Tensor) -> Tensor:
        return super().forward(token) if self.cosine else F.linear(token, self.weight, self.bias)


class ClassMeans(Head):
    """The cosine to each class's mean of unnormalised tokens."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.memory = memory(counts=torch.zeros(0))

    def add_classes(self, count: int) -> None:
        super().add_classes(count)
        extend(self.memory, "counts", count)

    def learn(self, evidence: Evidence) -> None:
        rows, counts = evidence.rows[evidence.labels], self.memory.get_buffer("counts")
        counts += rows.bincount(minlength=len(counts))
        self.weight.index_add_(0, rows, (evidence.tokens - self.weight[rows]) / counts[rows, None])


class CalibratedHead(nn.Module):
    """NH-LoRA's head: the whitened cosine, on the normalised token and the frozen layout."""

    def __init__(self, width: int, config: NHLoraConfig) -> None:
        super().__init__()
        self.width, self.config, self.cosine = width, config, CosineHead(width, config)
        moments = Moments.empty(0, len(self.cosine.centre), torch.device("cpu"))
        stored = {name: getattr(moments, name) for name in STORED_MOMENTS}
        self.memory: Any = memory(**stored, gain_losses=torch.zeros(0, len(GAINS)))

    @property
    def moments(self) -> Moments:
        return Moments(*map(self.memory.get_buffer, STORED_MOMENTS), discounted=torch.zeros_like(self.cosine.centre))

    def add_classes(self, count: int) -> None:
        extend(self.cosine, "weight thresholds", count)
        extend(self.memory, "counts means gain_losses", count)

    def learn(self, moments: Moments, rows: Tensor, sample: HeldOut) -> None:
        self.moments.merge(moments, rows)
        self.memory.gain_losses += gain_losses(sample, self.moments, self.width, self.config)
        gain = chosen_gain(self.memory.gain_losses, self.config)
        fit_whitened(self.cosine, self.moments, self.width, self.config.shrinkage, gain)

    def forward(self, token: Tensor, layout: Tensor) -> Tensor:
        return self.cosine(torch.cat([F.normalize(token, dim=1), layout], dim=1))
