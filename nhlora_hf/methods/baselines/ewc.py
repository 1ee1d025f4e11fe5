"""Elastic weight consolidation (Kirkpatrick et al., 2017): a LoRA weight is held by its Fisher information."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from nhlora_hf.data.feature_cache import FeatureCache
from nhlora_hf.distributed import sum_over_processes
from nhlora_hf.fields import check_range
from nhlora_hf.heads.token_heads import memory
from nhlora_hf.methods.base import Inputs
from nhlora_hf.methods.baselines.lora import Lora


class EWC(Lora):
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
