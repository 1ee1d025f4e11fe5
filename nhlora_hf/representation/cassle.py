"""CaSSLe (Fini et al., 2022): a predictor must recover the last task's projections from today's."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from nhlora_hf.fields import check_range
from nhlora_hf.representation import losses
from nhlora_hf.representation.method import ChoiceOfAdapters, per_view, perceptron
from nhlora_hf.representation.ssl_finetune import SSLLesson, SSLMethod

DISTILLATIONS: dict[str, Any] = {
    "simclr": losses.contrastive_distillation,
    "barlow": losses.barlow_distillation,
    "byol": losses.cosine_distance,
    "vicreg": losses.vicreg_distillation,
}


class CaSSLeLesson(SSLLesson):
    def distils(self) -> bool:
        return bool(self.method.log)

    def heads(self) -> list[nn.Module]:
        return [head for name, head in self.method.memory.items() if name != "distiller" or self.distils()]

    def has_new_head(self) -> bool:
        return len(self.method.log) < 2

    def projection_terms(self, prefix: Tensor, views: Tensor) -> dict[str, Tensor]:
        terms = super().projection_terms(prefix, views)
        if self.distils():
            frozen, distance = self.taught(prefix), DISTILLATIONS[self.options.base_loss]
            with self.exact():
                predicted = per_view(self.method.memory.distiller, views)
                terms["distillation"] = self.options.distillation_weight * distance(predicted, frozen)
        return terms


class CaSSLe(SSLMethod):
    @dataclass
    class Options(SSLMethod.Options, ChoiceOfAdapters):
        base_loss: Literal["simclr", "barlow", "byol", "vicreg"] = "simclr"
        distillation_weight: float = 1.0

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "distillation_weight", 0)

    lesson = CaSSLeLesson
    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 2e-3}

    def make_heads(self) -> dict[str, nn.Module]:
        output = self.projection_width
        return super().make_heads() | {"distiller": perceptron(output, self.options.projector_width, output)}
