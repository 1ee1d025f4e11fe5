"""Everything that depends on a backbone's module names."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.errors import require


@dataclass(frozen=True)
class Family:
    blocks: str
    attention_norm: str
    mlp_norm: str
    after_attention: tuple[str, ...]
    after_mlp: tuple[str, ...]
    embedding_options: dict[str, Any]


FAMILIES = {
    "vit": Family(
        "layers", "layernorm_before", "layernorm_after", ("dropout",), ("dropout",), {"interpolate_pos_encoding": True}
    ),
    "dinov2": Family(
        "encoder.layer", "norm1", "norm2", ("layer_scale1", "drop_path"), ("layer_scale2", "drop_path"), {}
    ),
}


def check_supported(model_type: str | None) -> None:
    require(
        model_type in FAMILIES,
        f"unsupported backbone of type {model_type!r}; use a ViT or DINOv2 model, such as facebook/dinov2-small",
    )


class Backbone:
    """A view of a ViT or DINOv2 model, with or without a classification head."""

    def __init__(self, model: Any) -> None:
        check_supported(getattr(getattr(model, "config", None), "model_type", None))
        self.family = FAMILIES[model.config.model_type]
        self.encoder = model.base_model
        self.blocks = self.encoder.get_submodule(self.family.blocks)
        self.width: int = model.config.hidden_size
        self.patch_size: int = model.config.patch_size
        self.blocks_path = self.family.blocks
        if self.encoder is not model:
            self.blocks_path = f"{model.base_model_prefix}.{self.blocks_path}"

    def projections(self, index: int, roles: list[str]) -> list[str]:
        """Paths, from the block, of the linear layers that play `roles`."""
        mlp = [f"mlp.{name}" for name, child in self.blocks[index].mlp.named_children() if hasattr(child, "weight")]
        paths = {"q": ["attention.q_proj"], "v": ["attention.v_proj"], "mlp": mlp}
        return [path for role, group in paths.items() if role in roles for path in group]

    def first_and_last_module(self, index: int) -> tuple[nn.Module, nn.Module]:
        """Hooks on these are replayed by gradient checkpointing; hooks on the block itself are not."""
        return self.blocks[index].get_submodule(self.family.attention_norm), self.blocks[index].mlp

    def embed(self, pixel_values: Tensor) -> Tensor:
        dtype = self.encoder.embeddings.patch_embeddings.projection.weight.dtype
        return self.encoder.embeddings(pixel_values.to(dtype), **self.family.embedding_options)

    def stock_forward(self, pixel_values: Tensor, **options: Any) -> Any:
        options |= self.family.embedding_options | {"return_dict": True}
        return type(self.encoder).forward(self.encoder, pixel_values, **options)

    def final_norm(self, tokens: Tensor) -> Tensor:
        return self.encoder.layernorm(tokens)

    def last_block_class_token(self, tokens: Tensor) -> Tensor:
        """[B, T, d] -> [B, 1, d]. Nothing reads the other tokens, so they are only attended to."""
        block, family = self.blocks[-1], self.family

        def finish(branch: Tensor, steps: tuple[str, ...]) -> Tensor:
            for step in steps:
                branch = block.get_submodule(step)(branch)
            return branch

        attended = _attend_from_class_token(block.attention, block.get_submodule(family.attention_norm)(tokens))
        token = tokens[:, :1] + finish(attended, family.after_attention)
        return token + finish(block.mlp(block.get_submodule(family.mlp_norm)(token)), family.after_mlp)

    def fingerprint(self) -> str:
        """A hash of the weights' signs, which half precision keeps and any training changes."""
        frozen = [weight for name, weight in self.blocks.named_parameters() if "nhlora_" not in name]
        frozen += self.encoder.embeddings.patch_embeddings.parameters()
        digests = [hashlib.sha256(np.packbits(weight.signbit().cpu().numpy()).tobytes()).digest() for weight in frozen]
        return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def _attend_from_class_token(attention: Any, tokens: Tensor) -> Tensor:
    """With one query, the key and value projections move across the sums: they run once a head, not once a token."""
    width = attention.head_dim
    # On a strided view, torch picks a kernel by requires_grad, and results would differ after a reload.
    queries = attention.q_proj(tokens[:, :1].contiguous()).unflatten(2, (-1, width))[:, 0] * width**-0.5
    # The keys' bias adds the same to every score, which the softmax ignores.
    queries = torch.einsum("bhk,hkd->bhd", queries, attention.k_proj.weight.unflatten(0, (-1, width)))
    weights = F.dropout((queries @ tokens.mT).softmax(dim=2), attention.attention_dropout, attention.training)
    values = attention.v_proj(weights @ tokens).unflatten(2, (-1, width))  # each head keeps its own part
    return attention.o_proj(values.diagonal(dim1=1, dim2=2).mT.flatten(1).unsqueeze(1))
