"""Learning without Forgetting (Li and Hoiem, 2016): on the new images, the old classes' logits must stay put."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.fields import check_range
from nhlora_hf.methods.baselines.all_classes import AllClasses
from nhlora_hf.methods.baselines.lora import Lora
from nhlora_hf.methods.losses import distillation


class LwF(AllClasses):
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
