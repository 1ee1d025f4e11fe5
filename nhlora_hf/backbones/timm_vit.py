"""A timm ViT checkpoint as a `ViTModel`, without timm."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers import ViTConfig, ViTModel

from nhlora_hf.backbones.checkpoint import require_no_dropped_tokens, require_whole
from nhlora_hf.errors import NHLoraError, require

HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16, "huge": 16}
DEPTHS = {"tiny": 12, "small": 12, "base": 12, "large": 24, "huge": 32}
RENAMES = {
    "cls_token": "embeddings.cls_token",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj.": "embeddings.patch_embeddings.projection.",
    "blocks.": "layers.",
    ".norm1.": ".layernorm_before.",
    ".norm2.": ".layernorm_after.",
    ".attn.proj.": ".attention.o_proj.",
}


def is_timm(stored: dict[str, Any]) -> bool:
    """From the contents of config.json."""
    return "pretrained_cfg" in stored and "architecture" in stored


def load_timm_vit(name: str, stored: dict[str, Any], checkpoint: dict[str, Tensor]) -> Any:
    """Convert a plain timm ViT.

    Args:
        name: Its folder or Hub id.
        stored: The contents of its config.json.
        checkpoint: Its weights, under timm's names.
    """
    require_no_dropped_tokens(name, checkpoint.keys())
    plain = re.fullmatch(rf"vit_({'|'.join(HEADS)})_patch\d+_\d+", str(stored["architecture"]))
    unsupported = f"{name} is timm's {stored['architecture']!r:.60}; only plain ViTs load, such as vit_base_patch16_224"
    if plain is None:
        raise NHLoraError(unsupported)
    weights = _converted(checkpoint)
    sizing = (
        "embeddings.patch_embeddings.projection.weight",
        "embeddings.position_embeddings",
        "layers.0.mlp.fc1.weight",
    )
    require_whole(name, [key for key in sizing if key not in weights], [])
    try:
        width, _, _, patch = weights["embeddings.patch_embeddings.projection.weight"].shape
        config = ViTConfig(
            hidden_size=width,
            num_hidden_layers=stored.get("model_args", {}).get("depth", DEPTHS[plain[1]]),
            num_attention_heads=stored.get("model_args", {}).get("num_heads", HEADS[plain[1]]),
            intermediate_size=len(weights["layers.0.mlp.fc1.weight"]),
            image_size=patch * round((weights["embeddings.position_embeddings"].shape[1] - 1) ** 0.5),
            patch_size=patch,
            layer_norm_eps=1e-6,
            name_or_path=name,
        )
        with torch.device("meta"):
            model = ViTModel(config, add_pooling_layer=False)
        shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        misshapen = [key for key in shapes if key in weights and weights[key].shape != shapes[key]]
        require_whole(name, shapes.keys() - weights.keys(), misshapen)
        model.load_state_dict(weights, assign=True)
    except (IndexError, RuntimeError) as error:
        raise NHLoraError(unsupported) from error
    require(config.hidden_size % config.num_attention_heads == 0, unsupported)
    return model.eval()


def _converted(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    converted: dict[str, Tensor] = {}
    for key, tensor in weights.items():
        key, tensor = re.sub(r"^norm\.", "layernorm.", key), tensor.float()
        for old, new in RENAMES.items():
            key = key.replace(old, new)
        if ".attn.qkv." in key:
            parts = zip("qkv", tensor.chunk(3), strict=True)
            converted |= {key.replace("attn.qkv", f"attention.{role}_proj"): part.clone() for role, part in parts}
        elif not key.startswith(("head.", "pre_logits.")):
            converted[key] = tensor
    return converted
