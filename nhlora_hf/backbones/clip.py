"""The vision tower of CLIP (Radford et al., 2021), without its projection."""

from typing import Any

from torch import Tensor

from nhlora_hf.backbones.base import Backbone
from nhlora_hf.errors import require


class Tower(Backbone):
    """The module names that the vision towers of CLIP and SigLIP share."""

    wrapped_as = "vision_model"
    patches_name = "embeddings.patch_embedding"
    blocks_name = "encoder.layers"
    final_norm_name = "post_layernorm"
    attention_norm = "layer_norm1"
    attention = "self_attn"
    after_attention = ("self_attn.out_proj",)
    mlp_norm = "layer_norm2"
    after_mlp = ()
    attention_dropout = "dropout"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        require(
            not hasattr(model, "text_model") and not hasattr(model, "visual_projection"),
            f"load it as a {type(self.encoder).__name__}, without its text tower and its projection",
        )

    def stock_token(self, outputs: Any) -> Tensor:
        return outputs.pooler_output


class Clip(Tower):
    def embed(self, pixel_values: Tensor) -> Tensor:
        return self.encoder.pre_layrnorm(super().embed(pixel_values))
