"""DER (Buzzega et al., 2020) over SimSiam: a buffered view must keep the features that it had when it was stored."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.data.streams import Task
from nhlora_hf.fields import check_range
from nhlora_hf.methods.baselines.replay import MAX_BUFFER
from nhlora_hf.methods.interface import TaskSettings
from nhlora_hf.methods.representation.base import ViewMethod, ViewTask
from nhlora_hf.methods.representation.reservoir import open_reservoir


class DER(ViewMethod):
    @dataclass
    class Options(ViewMethod.Options):
        buffer_size: int = 256
        alpha: float = 0.1

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "buffer_size", 1, MAX_BUFFER)
            check_range(self, "alpha", 0)

    def keeps_images(self) -> int:
        return self.options.buffer_size

    def begin_task(self, task: Task, settings: TaskSettings) -> ViewTask:
        current = super().begin_task(task, settings)
        open_reservoir(self, current, images=current.views.blank(), tokens=torch.zeros(self.width))
        return current

    def view_losses(self, current: ViewTask, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        views, buffer = batch["pixel_values"][:, :2], current.buffer
        places = buffer.draw(len(views))
        images = torch.cat([views.flatten(0, 1), buffer.store["images"][places].to(views)])
        hidden = self.hidden_views(current, images[:, None])
        tokens, replayed = self.view_tokens(current, model, hidden).split([2 * len(views), len(places)])
        shift = F.mse_loss(replayed, buffer.store["tokens"][places].to(replayed), reduction="sum")
        buffer.offer(images=views[:, 0], tokens=tokens[::2])
        terms = self.projection_losses(current, hidden[: len(tokens)], self.project(tokens))
        return terms | {"replay": self.options.alpha * shift / max(replayed.numel(), 1)}
