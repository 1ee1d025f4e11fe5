"""Experience replay (Chaudhry et al., 2019): each batch is joined by as many kept images. Not rehearsal-free."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.methods.baselines.replay import Replaying


class ER(Replaying):
    def task_losses(self, current: Any, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        hidden, rows = self.read(current, batch)
        hidden, rows = current.replayed.joined(hidden, rows, current.replayed.draw(len(rows)))
        return {"classification": F.cross_entropy(self.task_logits(model(prefix=hidden)), rows)}

    def end_task(self, current: Any, entry: dict[str, Any]) -> None:
        current.replayed.keep_at_random(self.options.buffer_size, self.options.images_per_class)
        super().end_task(current, entry)
