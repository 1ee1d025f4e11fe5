"""DINOv2 (Oquab et al., 2023): each branch of a block ends in a learnt scale."""

from typing import Any, ClassVar

from nhlora_hf.backbones.base import Backbone


class Dinov2(Backbone):
    wrapped_as = "dinov2"
    blocks_name = "encoder.layer"
    attention_norm = "norm1"
    after_attention = ("attention.o_proj", "layer_scale1", "drop_path")
    mlp_norm = "norm2"
    after_mlp = ("layer_scale2", "drop_path")
    embedding_options: ClassVar[dict[str, Any]] = {}  # it always fits its positions to the image
