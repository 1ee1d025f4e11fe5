"""What LUMP and DER share: a reservoir that is offered every batch of every epoch."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nhlora_hf.fields import check_range
from nhlora_hf.representation.method import MAX_BUFFER
from nhlora_hf.representation.reservoir import Reservoir
from nhlora_hf.representation.ssl_finetune import SSLLesson, SSLMethod


class ReplayLesson(SSLLesson):
    def entry(self, image: Tensor) -> dict[str, Tensor]:
        """The parts of one entry, given a blank image."""
        raise NotImplementedError

    def _open(self) -> list[nn.Parameter]:
        image = torch.zeros(*self.views.size[::-1], 3, dtype=torch.uint8)
        self.buffer = Reservoir(self.method.replay, self.options.buffer_size, self.seed, **self.entry(image))
        return super()._open()

    def step_state(self) -> dict[str, Tensor]:
        return super().step_state() | {f"replay.{name}": part for name, part in self.method.replay.items()}


class ReplayMethod(SSLMethod):
    @dataclass
    class Options(SSLMethod.Options):
        buffer_size: int = 256

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "buffer_size", 1, MAX_BUFFER)

    def keeps_images(self) -> int:
        return self.options.buffer_size
