"""DER++ (Buzzega et al., 2020): kept images must keep their labels, and the logits that they were stored with.

It is not rehearsal-free.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.data.streams import Task
from nhlora_hf.fields import check_range
from nhlora_hf.methods.baselines.all_classes import AllClasses, AllClassesTask
from nhlora_hf.methods.baselines.lora import Lora
from nhlora_hf.methods.baselines.replay import MAX_BUFFER, Replay, capacity, check_capacity
from nhlora_hf.methods.interface import TaskSettings


def logit_error(logits: Tensor, stored: Tensor, classes: Tensor) -> Tensor:
    """The mean squared error. Image i has logits for only the first `classes[i]`, which are all that there were."""
    had = torch.arange(stored.shape[1], device=stored.device) < classes[:, None]
    return ((logits[:, : stored.shape[1]] - stored).square() * had).sum() / had.sum()


class DERPP(AllClasses):
    @dataclass
    class Options(Lora.Options):
        buffer_size: int = 200
        images_per_class: int | None = None  # instead of buffer_size
        alpha: float = 0.1
        beta: float = 0.5

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "buffer_size images_per_class", 1, MAX_BUFFER)
            check_range(self, "alpha beta", 0)

    def keeps_images(self) -> int:
        return capacity(self)

    def begin_task(self, task: Task, settings: TaskSettings) -> AllClassesTask:
        check_capacity(self, task.classes)
        current = super().begin_task(task, settings)
        current.replayed = Replay(self, current, settings)
        return current

    def task_losses(self, current: Any, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """One draw is held to its logits, and another to its labels."""
        hidden, rows = self.read(current, batch)
        count, replayed = len(rows), current.replayed
        first, second = replayed.draw(count), replayed.draw(count)
        hidden, rows = replayed.joined(hidden, rows, torch.cat([first, second]))
        new, by_logits, by_labels = self.task_logits(model(prefix=hidden)).split([count, len(first), len(second)])
        terms = {"classification": F.cross_entropy(new, rows[:count])}
        if len(replayed):
            stored, classes = (self.replay[name][first].to(self.device) for name in ("logits", "classes"))
            terms["logits"] = self.options.alpha * logit_error(by_logits, stored, classes)
            terms["replay"] = self.options.beta * F.cross_entropy(by_labels, rows[-len(second) :])
        return terms

    def end_task(self, current: Any, entry: dict[str, Any]) -> None:
        replayed, store = current.replayed, self.replay
        chosen = replayed.keep_at_random(self.options.buffer_size, self.options.images_per_class)
        old = chosen < len(replayed)
        logits, classes = torch.zeros(len(chosen), len(self.classes)), torch.full_like(chosen, len(self.classes))
        logits[~old] = self.task_logits(replayed.tokens(chosen[~old]).to(self.device)).cpu()
        if old.any():
            logits[old, : store["logits"].shape[1]] = store["logits"][chosen[old]]
            classes[old] = store["classes"][chosen[old]]
        store |= {"logits": logits, "classes": classes}
        super().end_task(current, entry)
