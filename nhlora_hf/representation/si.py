"""Synaptic Intelligence (Zenke et al., 2017) over SimSiam: a weight is held by how much it has lowered the loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from nhlora_hf.fields import check_range
from nhlora_hf.representation.ssl_finetune import SSLLesson, SSLMethod


class SILesson(SSLLesson):
    def _open(self) -> list[nn.Parameter]:
        self.adapters = list(self.method.trainable())
        self.start = parameters_to_vector(self.adapters)
        self.path = torch.zeros_like(self.start)
        return super()._open()

    def step_state(self) -> dict[str, Tensor]:
        return super().step_state() | {"path": self.path}

    def _moved(self) -> Tensor:
        return parameters_to_vector(self.adapters) - self.start

    def _stiffness(self) -> Tensor:
        return self.options.strength * self.method.memory.importance

    def terms(self, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return super().terms(model, batch) | {"synaptic": self._stiffness() @ self._moved().square()}

    def optimizer(
        self, learning_rate: float, weight_decay: float, kind: Callable[..., torch.optim.Optimizer], **options: Any
    ) -> torch.optim.Optimizer:
        optimizer = super().optimizer(learning_rate, weight_decay, kind, **options)
        optimizer.register_step_pre_hook(lambda *_: self._note_gradient())
        return optimizer

    @torch.no_grad()
    def _note_gradient(self) -> None:
        """Of the task's loss alone, so without the penalty's."""
        gradients: list[Any] = [weight.grad for weight in self.adapters]
        self._before = self._moved()
        self._gradient = parameters_to_vector(gradients) - 2 * self._stiffness() * self._before

    def after_step(self) -> None:
        super().after_step()
        self.path -= self._gradient * (self._moved() - self._before)

    def _close(self) -> dict[str, Any]:
        self.method.memory.importance += self.path.clamp_min(0) / (self._moved().square() + self.options.damping)
        return super()._close()


class SI(SSLMethod):
    @dataclass
    class Options(SSLMethod.Options):
        strength: float = 100.0
        damping: float = 1e-3

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "strength", 0)
            check_range(self, "damping", 1e-12)

    lesson = SILesson

    def build(self) -> None:
        super().build()
        self.memory.register_buffer("importance", torch.zeros(sum(weight.numel() for weight in self.trainable())))
