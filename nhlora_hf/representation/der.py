"""DER (Buzzega et al., 2020) over SimSiam: a buffered view must keep the features that it had when it was stored."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.fields import check_range
from nhlora_hf.representation.replay import ReplayLesson, ReplayMethod


class DERLesson(ReplayLesson):
    def entry(self, image: Tensor) -> dict[str, Tensor]:
        return {"images": image, "tokens": torch.zeros(self.method.width)}

    def terms(self, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        views, buffer = batch["pixel_values"][:, :2], self.buffer
        places = buffer.draw(len(views))
        prefix = self.prefix(torch.cat([views.flatten(0, 1), buffer.store["images"][places].to(views)])[:, None])
        tokens, replayed = self.tokens(model, prefix).split([2 * len(views), len(places)])
        shift = F.mse_loss(replayed, buffer.store["tokens"][places].to(replayed), reduction="sum")
        buffer.offer(images=views[:, 0], tokens=tokens[::2])
        terms = self.view_terms(prefix[: len(tokens)], tokens)
        return terms | {"replay": self.options.alpha * shift / max(replayed.numel(), 1)}


class DER(ReplayMethod):
    @dataclass
    class Options(ReplayMethod.Options):
        alpha: float = 0.1

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "alpha", 0)

    lesson = DERLesson
