"""Stock PEFT LoRA, trained task after task with nothing against forgetting: the floor."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import nn

from nhlora_hf.backbones.base import Backbone
from nhlora_hf.fields import check_range
from nhlora_hf.methods.base import Method
from nhlora_hf.tuner.config import ROLES


def reset_lora(backbone: Backbone, blocks: list[int], r: int) -> None:
    """Give the layers that NH-LoRA adapts a fresh LoRA."""
    if not _lora_layers(backbone):
        paths = [(index, path) for index in blocks for path in backbone.projections(index, list(ROLES))]
        targets = [f"{backbone.blocks_name}.{index}.{path}" for index, path in paths]
        inject_adapter_in_model(LoraConfig(r=r, lora_alpha=r, target_modules=targets), backbone.encoder)
    for layer in _lora_layers(backbone):
        for factors in (layer.lora_A, layer.lora_B):
            factors.float()  # PEFT gives them the backbone's type
        layer.reset_lora_parameters("default", True)


def lora_weights(backbone: Backbone) -> list[nn.Parameter]:
    return [weight for name, weight in backbone.encoder.named_parameters() if ".lora_" in name]


def _lora_layers(backbone: Backbone) -> list[Any]:
    return [module for module in backbone.encoder.modules() if isinstance(module, LoraLayer)]


class Lora(Method):
    @dataclass
    class Options(Method.Options):
        r: int = 12

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "r", 1, 256)

    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 7e-4}

    def build(self) -> None:
        reset_lora(self.backbone, self.layers, self.options.r)

    def trainable(self) -> Iterable[nn.Parameter]:
        return lora_weights(self.backbone)

    def active_rank(self) -> int:
        return self.options.r * len(self.layers)
