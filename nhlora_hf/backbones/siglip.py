"""The vision tower of SigLIP (Zhai et al., 2023), and of SigLIP 2 at a fixed resolution, which is the same model.

There is no class token. A frozen attention head pools the patches.
"""

from typing import Any

from torch import Tensor

from nhlora_hf.backbones.clip import Tower
from nhlora_hf.errors import require


class Siglip(Tower):
    special_tokens = 0
    has_class_token = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        require(self.encoder.use_head, "this SigLIP has no pooling head; choose a checkpoint with vision_use_head")

    def pool(self, tokens: Tensor) -> Tensor:
        return self.encoder.head(self.final_norm(tokens))
