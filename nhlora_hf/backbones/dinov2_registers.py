"""DINOv2 with registers (Darcet et al., 2023): spare tokens after the class token, which nothing reads."""

from typing import Any

from nhlora_hf.backbones.dinov2 import Dinov2


class Dinov2WithRegisters(Dinov2):
    wrapped_as = "dinov2_with_registers"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.special_tokens = 1 + self.encoder.config.num_register_tokens
