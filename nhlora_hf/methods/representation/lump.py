"""LUMP (Madaan et al., 2022): the base loss on blends of the task's images with buffered ones."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from nhlora_hf.data.streams import Task
from nhlora_hf.fields import check_range
from nhlora_hf.methods.baselines.replay import MAX_BUFFER
from nhlora_hf.methods.interface import TaskSettings
from nhlora_hf.methods.representation.base import ViewMethod, ViewTask
from nhlora_hf.methods.representation.reservoir import open_reservoir
from nhlora_hf.methods.representation.views import picture


def blend(views: Tensor, partners: Tensor, share: float) -> Tensor:
    """[N, 2, ...]: both views of an image keep one `share`, beside one partner. Images past the last stay whole."""
    blended = views.float()
    return torch.cat([partners.to(blended).lerp(blended[: len(partners)], share), blended[len(partners) :]])


class LUMP(ViewMethod):
    @dataclass
    class Options(ViewMethod.Options):
        adapters: Literal["lora", "nhlora"] = "lora"
        buffer_size: int = 256
        base_loss: Literal["simsiam", "barlow"] = "simsiam"
        alpha: float = 0.4

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "buffer_size", 1, MAX_BUFFER)
            check_range(self, "alpha", 1e-3)

    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 2e-5}

    def keeps_images(self) -> int:
        return self.options.buffer_size

    def begin_task(self, task: Task, settings: TaskSettings) -> ViewTask:
        current = super().begin_task(task, settings)
        open_reservoir(self, current, images=current.views.blank(), second_views=current.views.blank())
        return current

    def view_losses(self, current: ViewTask, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        images, buffer, alpha = batch["pixel_values"], current.buffer, self.options.alpha
        views, places = images[:, :2], buffer.draw(len(images))
        if len(places):
            fresh = [current.views.view(picture(image), False) for image in buffer.store["images"][places]]
            partners = torch.stack([torch.stack(fresh), buffer.store["second_views"][places]], dim=1)
            views = blend(views, partners, buffer.chance().beta(alpha, alpha))
        buffer.offer(images=images[:, 2], second_views=images[:, 1])
        return super().view_losses(current, model, {"pixel_values": views})
