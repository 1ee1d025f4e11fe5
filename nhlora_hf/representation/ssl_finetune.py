"""Self-supervised learning, task after task, with nothing against forgetting. The other methods build on it."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.func import functional_call

from nhlora_hf.representation import losses
from nhlora_hf.representation.lesson import ViewLesson
from nhlora_hf.representation.method import ViewMethod, per_view, perceptron

NARROW = 256  # the output of SimCLR's and BYOL's heads
MOMENTUM = 0.99
SYMMETRIC = {"simclr": losses.simclr, "barlow": losses.barlow_twins, "vicreg": losses.vicreg}


class SSLLesson(ViewLesson):
    method: "SSLMethod"

    def _open(self) -> list[nn.Parameter]:
        weights = super()._open()
        self.average: dict[str, Tensor] = {}
        if self.method.base_loss == "byol":
            trained = set(map(id, weights))
            for name, weight in self.method.named_parameters():
                if name.startswith(("base.", "memory.projector.")) and (weight.requires_grad or id(weight) in trained):
                    self.average[name] = weight.detach().clone()
        return weights

    def step_state(self) -> dict[str, Tensor]:
        return super().step_state() | {f"average.{name}": value for name, value in self.average.items()}

    def after_step(self) -> None:
        super().after_step()
        for name, value in self.average.items():
            value.lerp_(self.method.get_parameter(name), 1 - MOMENTUM)

    def terms(self, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        prefix = self.prefix(batch["pixel_values"][:, :2])
        return self.view_terms(prefix, self.tokens(model, prefix))

    def view_terms(self, prefix: Tensor, tokens: Tensor) -> dict[str, Tensor]:
        with self.exact():
            views = self.project(self.method.memory.projector, tokens)
        return self.projection_terms(prefix, views)

    def projection_terms(self, prefix: Tensor, views: Tensor) -> dict[str, Tensor]:
        base, averaged = self.method.base_loss, self._averaged(prefix) if self.average else None
        with self.exact():
            if base in SYMMETRIC:
                return {base: SYMMETRIC[base](views)}
            predicted = per_view(self.method.memory.predictor, views)
            return {base: losses.simsiam(predicted, views) if averaged is None else losses.byol(predicted, averaged)}

    @torch.no_grad()
    def _averaged(self, prefix: Tensor) -> Tensor:
        tokens = functional_call(self.method, self.average, (), {"prefix": prefix})
        projector = self.method.memory.projector
        own = {name: self.average[f"memory.projector.{name}"] for name, _ in projector.named_parameters()}
        with self.exact():
            return self.project(partial(functional_call, projector, own), tokens)


class SSLMethod(ViewMethod):
    lesson = SSLLesson

    @property
    def base_loss(self) -> str:
        return getattr(self.options, "base_loss", "simsiam")

    @property
    def projection_width(self) -> int:
        wide = self.options.projector_width
        return min(wide, NARROW) if self.base_loss in ("simclr", "byol") else wide

    def make_heads(self) -> dict[str, nn.Module]:
        width, wide, output = self.width, self.options.projector_width, self.projection_width
        if self.base_loss == "simsiam":
            projector = perceptron(width, wide, wide).append(nn.BatchNorm1d(wide, track_running_stats=False))
            return {"projector": projector, "predictor": perceptron(wide, wide // 4, wide)}
        if self.base_loss == "byol":
            return {"projector": perceptron(width, 2 * wide, output), "predictor": perceptron(output, 2 * wide, output)}
        if self.base_loss == "simclr":
            return {"projector": perceptron(width, wide, output, norm=False)}
        return {"projector": perceptron(width, wide, wide, wide)}


class SSLFinetune(SSLMethod):
    @dataclass
    class Options(SSLMethod.Options):
        base_loss: Literal["simsiam", "barlow", "simclr", "byol", "vicreg"] = "simsiam"
