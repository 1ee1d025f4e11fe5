"""Stock PEFT LoRA, trained task after task with nothing against forgetting: the floor."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import nn

from nhlora_hf.fields import check_range
from nhlora_hf.methods.method import Method
from nhlora_hf.tuner.config import ROLES


class Lora(Method):
    @dataclass
    class Options(Method.Options):
        r: int = 12

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "r", 1, 256)

    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 7e-4}

    def _adapted(self) -> list[Any]:
        return [module for module in self.base.modules() if isinstance(module, LoraLayer)]

    def build(self) -> None:
        if not self._adapted():
            backbone, r = self.backbone, self.options.r
            paths = [(index, path) for index in self.layers for path in backbone.projections(index, list(ROLES))]
            targets = [f"{backbone.family.blocks}.{index}.{path}" for index, path in paths]
            inject_adapter_in_model(LoraConfig(r=r, lora_alpha=r, target_modules=targets), self.base)
        for layer in self._adapted():
            for factors in (layer.lora_A, layer.lora_B):
                factors.float()  # PEFT gives them the backbone's type
            layer.reset_lora_parameters("default", True)

    def trainable(self) -> Iterable[nn.Parameter]:
        return [weight for name, weight in self.base.named_parameters() if ".lora_" in name]

    def active_rank(self) -> int:
        return self.options.r * len(self.layers)

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        try:
            for layer in self._adapted():
                layer.enable_adapters(False)
            yield
        finally:
            for layer in self._adapted():
                layer.enable_adapters(True)
            self.requires_grad_(False)
