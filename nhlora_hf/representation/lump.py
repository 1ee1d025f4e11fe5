"""LUMP (Madaan et al., 2022): the base loss on blends of the task's images with buffered ones."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from nhlora_hf.fields import check_range
from nhlora_hf.representation.method import ChoiceOfAdapters
from nhlora_hf.representation.replay import ReplayLesson, ReplayMethod
from nhlora_hf.representation.views import picture


def blend(views: Tensor, partners: Tensor, share: float) -> Tensor:
    """[N, 2, ...]: both views of an image keep one `share`, beside one partner. Images past the last stay whole."""
    blended = views.float()
    return torch.cat([partners.to(blended).lerp(blended[: len(partners)], share), blended[len(partners) :]])


class LUMPLesson(ReplayLesson):
    def entry(self, image: Tensor) -> dict[str, Tensor]:
        return {"images": image, "second_views": image}

    def terms(self, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        images, buffer, alpha = batch["pixel_values"], self.buffer, self.options.alpha
        views, places = images[:, :2], buffer.draw(len(images))
        if len(places):
            fresh = torch.stack([self.views.view(picture(image), False) for image in buffer.store["images"][places]])
            partners = torch.stack([fresh, buffer.store["second_views"][places]], dim=1)
            views = blend(views, partners, buffer.chance().beta(alpha, alpha))
        buffer.offer(images=images[:, 2], second_views=images[:, 1])
        return super().terms(model, {"pixel_values": views})


class LUMP(ReplayMethod):
    @dataclass
    class Options(ReplayMethod.Options, ChoiceOfAdapters):
        base_loss: Literal["simsiam", "barlow"] = "simsiam"
        alpha: float = 0.4

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "alpha", 1e-3)

    lesson = LUMPLesson
    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 2e-5}
