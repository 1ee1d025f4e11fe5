"""The families of ViTs, by the `model_type` of their transformers config."""

import math
import re
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from nhlora_hf.backbones.base import Backbone
from nhlora_hf.errors import require
from nhlora_hf.registry import Registry


class ViT(Backbone):
    """The original vision transformer (Dosovitskiy et al., 2021), whose module names are `Backbone`'s defaults."""

    load_options: ClassVar[dict[str, Any]] = {"add_pooling_layer": False}  # many checkpoints have no such weights


class DeiT(ViT):
    """Distilled DeiT (Touvron et al., 2021): a ViT with a distillation token after the class token."""

    wrapped_as = "deit"
    special_tokens = 2


class Dinov2(Backbone):
    """DINOv2 (Oquab et al., 2023): each branch of a block ends in a learnt scale."""

    wrapped_as = "dinov2"
    blocks_name = "encoder.layer"
    attention_norm = "norm1"
    after_attention = ("attention.o_proj", "layer_scale1", "drop_path")
    mlp_norm = "norm2"
    after_mlp = ("layer_scale2", "drop_path")
    embedding_options: ClassVar[dict[str, Any]] = {}  # it always fits its positions to the image


class Dinov2WithRegisters(Dinov2):
    """DINOv2 with registers (Darcet et al., 2023): spare tokens after the class token, which nothing reads."""

    wrapped_as = "dinov2_with_registers"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.special_tokens = 1 + self.encoder.config.num_register_tokens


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
    """The vision tower of CLIP (Radford et al., 2021), without its projection."""

    def embed(self, pixel_values: Tensor) -> Tensor:
        return self.encoder.pre_layrnorm(super().embed(pixel_values))


class Siglip(Tower):
    """The vision tower of SigLIP (Zhai et al., 2023), and of SigLIP 2 at a fixed resolution, which is the same model.

    There is no class token. A frozen attention head pools the patches.
    """

    special_tokens = 0
    has_class_token = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        require(self.encoder.use_head, "this SigLIP has no pooling head; choose a checkpoint with vision_use_head")

    def pool(self, tokens: Tensor) -> Tensor:
        return self.encoder.head(self.final_norm(tokens))


class Dinov3(Dinov2):
    """DINOv3 (Siméoni et al., 2025): registers, and positions that rotate the queries and keys in every block.

    Blocks are run on cached tokens, without their image. So the grid is taken from the number of tokens, and is square.
    """

    wrapped_as = "dinov3_vit"
    patches_name = "embeddings.patch_embeddings"
    blocks_name = "model.layer"
    final_norm_name = "norm"
    attention_dropout = "dropout"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.special_tokens = 1 + self.encoder.config.num_register_tokens

    @classmethod
    def load_processor(cls, name: str, revision: str | None) -> Any:
        """Its own class needs torchvision. ViT's also resizes, rescales and normalises."""
        kind = transformers.ViTImageProcessorPil
        stored = kind.get_image_processor_dict(name, revision=revision)[0]
        defaults = {"image_mean": IMAGENET_DEFAULT_MEAN, "image_std": IMAGENET_DEFAULT_STD}
        keys = ("size", "do_rescale", "rescale_factor", "do_normalize", *defaults)
        return kind(**defaults | {key: stored[key] for key in keys if stored.get(key) is not None})

    def embed(self, pixel_values: Tensor) -> Tensor:
        height, width = pixel_values.shape[2:]
        require(height == width, f"DINOv3 takes square images here, not {height} by {width}; set the processor's size")
        return super().embed(pixel_values)

    def _rotation(self, tokens: Tensor, prompts: int) -> tuple[Tensor, Tensor]:
        """Cosines and sines [patches, head_dim]. The model's own are jittered in training, anew at each call."""
        patches = tokens.shape[1] - self.special_tokens - prompts
        side = round(patches**0.5)
        require(side * side == patches, "DINOv3 cannot place these tokens; pass the number that you added as `prompts`")
        centres = 2 * ((torch.arange(side, device=tokens.device) + 0.5) / side) - 1
        places = torch.stack(torch.meshgrid(centres, centres, indexing="ij"), dim=2).flatten(0, 1)
        angles = (2 * math.pi * places[:, :, None] * self.encoder.rotary_emb.inv_freq.float()).flatten(1).tile(2)
        return angles.cos().to(tokens.dtype), angles.sin().to(tokens.dtype)

    def _block_options(self, tokens: Tensor, prompts: int) -> dict[str, Any]:
        return {"position_embeddings": self._rotation(tokens, prompts)}

    def _positioned(self, queries: Tensor, keys: Tensor, tokens: Tensor, prompts: int) -> tuple[Tensor, Tensor]:
        cosines, sines = self._rotation(tokens, prompts)

        def rotated(heads: Tensor, length: int) -> Tensor:
            """`heads` are the first of `length` tokens, which end with the patches. Only patches turn."""
            before, count = (0, 0, length - len(cosines), 0), heads.shape[2]
            first, second = heads.chunk(2, dim=3)
            turned = torch.cat([-second, first], dim=3)
            return heads * F.pad(cosines, before, value=1)[:count] + turned * F.pad(sines, before)[:count]

        return rotated(queries, tokens.shape[1]), rotated(keys, keys.shape[2])

    def _last_block(self, tokens: Tensor, prompts: int) -> Tensor:
        """Each key turns by its own angle, so their projection cannot move across the sum."""
        return self.altered_block(len(self.blocks) - 1, tokens, first=1, prompts=prompts)


BACKBONES: Registry[Backbone] = Registry(
    "backbone",
    Backbone,
    vit=ViT,
    deit=DeiT,
    dinov2=Dinov2,
    dinov2_with_registers=Dinov2WithRegisters,
    dinov3_vit=Dinov3,
    clip=Clip,
    clip_vision_model=Clip,
    siglip=Siglip,
    siglip_vision_model=Siglip,
)


def register_backbone(model_type: str, backbone: type[Backbone]) -> None:
    """Make a family of models available as base models. Register it before loading an adapter that uses it, too.

    Args:
        model_type: The `model_type` in the config.json of the family's checkpoints.
        backbone: A subclass of `Backbone`.
    """
    BACKBONES.add(model_type, backbone)


def family_of(config: Any) -> type[Backbone]:
    model_type = getattr(config, "model_type", "")
    require(
        model_type in BACKBONES or model_type not in ("siglip2", "siglip2_vision_model"),
        "SigLIP 2's NaFlex checkpoints, whose images vary in size, are not supported; choose one of a fixed "
        "resolution, such as google/siglip2-base-patch16-224",
    )
    require(
        model_type in BACKBONES,
        f"unsupported backbone of type {model_type!r}; use one of {', '.join(BACKBONES)}, or add it with "
        "nhlora_hf.backbones.register_backbone",
    )
    return BACKBONES[model_type]


def backbone_of(model: Any) -> Backbone:
    """The view of a transformers model, with or without a classification head, that its family gives."""
    return family_of(getattr(model, "config", None))(model)


def without_wrappers(key: str) -> str:
    """A tensor's name without what PEFT and a classification model put before it."""
    names = "|".join(re.escape(family.wrapped_as) for family in BACKBONES.values())
    return re.sub(rf"^(base_model\.model\.)?(({names})\.)?", "", key)
