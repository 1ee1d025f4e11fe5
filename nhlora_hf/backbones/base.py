"""Everything that depends on a backbone's module names."""

import hashlib
from collections.abc import Callable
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
    patches: str = "embeddings.patch_embeddings.projection"
    first_norm: str | None = None
    final_norm: str = "layernorm"
    attention: str = "attention"
    attention_output: str = "o_proj"
    attention_dropout: str = "attention_dropout"


FAMILIES = {
    "vit": Family(
        "layers", "layernorm_before", "layernorm_after", ("dropout",), ("dropout",), {"interpolate_pos_encoding": True}
    ),
    "dinov2": Family(
        "encoder.layer", "norm1", "norm2", ("layer_scale1", "drop_path"), ("layer_scale2", "drop_path"), {}
    ),
    "clip_vision_model": Family(
        "encoder.layers",
        "layer_norm1",
        "layer_norm2",
        (),
        (),
        {"interpolate_pos_encoding": True},
        patches="embeddings.patch_embedding",
        first_norm="pre_layrnorm",
        final_norm="post_layernorm",
        attention="self_attn",
        attention_output="out_proj",
        attention_dropout="dropout",
    ),
}
# From a projection's role (q, k or v), its input and its output, to what attention uses instead.
Projection = Callable[[str, Tensor, Tensor], Tensor]


def check_supported(model_type: str | None) -> None:
    require(
        model_type in FAMILIES,
        f"unsupported backbone of type {model_type!r}; use a ViT, DINOv2 or CLIP vision model",
    )


class Backbone:
    """A view of a ViT, DINOv2 or CLIP vision model, with or without a classification head."""

    def __init__(self, model: Any) -> None:
        check_supported(getattr(getattr(model, "config", None), "model_type", None))
        self.family = FAMILIES[model.config.model_type]
        require(not hasattr(model, "vision_model"), "load CLIP as a CLIPVisionModel, without its projection")
        self.encoder = model.base_model
        self.final_norm = self.encoder.get_submodule(self.family.final_norm)
        self.blocks = self.encoder.get_submodule(self.family.blocks)
        self.width: int = model.config.hidden_size
        self.patch_size: int = model.config.patch_size
        self.blocks_path = self.family.blocks
        if self.encoder is not model:
            self.blocks_path = f"{model.base_model_prefix}.{self.blocks_path}"

    def projections(self, index: int, roles: list[str]) -> list[str]:
        """Paths, from the block, of the linear layers that play `roles`."""
        mlp = [f"mlp.{name}" for name, child in self.blocks[index].mlp.named_children() if hasattr(child, "weight")]
        paths = {role: [f"{self.family.attention}.{role}_proj"] for role in "qv"} | {"mlp": mlp}
        return [path for role, group in paths.items() if role in roles for path in group]

    def first_and_last_module(self, index: int) -> tuple[nn.Module, nn.Module]:
        """Hooks on these are replayed by gradient checkpointing; hooks on the block itself are not."""
        return self.blocks[index].get_submodule(self.family.attention_norm), self.blocks[index].mlp

    def embed(self, pixel_values: Tensor) -> Tensor:
        family, encoder = self.family, self.encoder
        dtype = encoder.get_submodule(family.patches).weight.dtype
        tokens = encoder.embeddings(pixel_values.to(dtype), **family.embedding_options)
        return encoder.get_submodule(family.first_norm)(tokens) if family.first_norm else tokens

    def stock_forward(self, pixel_values: Tensor, **options: Any) -> Any:
        options |= self.family.embedding_options | {"return_dict": True}
        return type(self.encoder).forward(self.encoder, pixel_values, **options)

    def stock_token(self, outputs: Any) -> Tensor:
        """The final class token in what `stock_forward` returned. CLIP norms only its pooled output."""
        return outputs.pooler_output if self.family.first_norm else outputs.last_hidden_state[:, 0]

    def patches(self, tokens: Tensor, height: int) -> Tensor:
        """[B, T, d] of images that are `height` pixels high -> [B, rows, columns, d], without the special tokens."""
        return tokens[:, 1:].unflatten(1, (height // self.patch_size, -1))

    def through(self, tokens: Tensor, start: int, stop: int) -> Tensor:
        for index in range(start, stop):
            tokens = self.blocks[index](tokens, None)  # no attention mask
        return tokens

    def class_token(self, tokens: Tensor, start: int) -> Tensor:
        """[B, T, d], as they enter block `start` -> [B, d], after the final norm."""
        tokens = self.through(tokens, start, len(self.blocks) - 1)
        return self.final_norm(self.last_block_class_token(tokens))[:, 0]

    def last_block_class_token(self, tokens: Tensor) -> Tensor:
        """[B, T, d] -> [B, 1, d]. Nothing reads the other tokens, so they are only attended to."""
        block, family = self.blocks[-1], self.family
        attention, normed = block.get_submodule(family.attention), block.get_submodule(family.attention_norm)(tokens)
        attended = _attend_from_class_token(attention, normed, getattr(attention, family.attention_dropout))
        return self._finish_block(block, tokens[:, :1], attended)

    def altered_block(
        self,
        index: int,
        tokens: Tensor,
        project: Projection = lambda role, inputs, outputs: outputs,
        beside_mlp: Callable[[Tensor], Tensor] | None = None,
        first: int | None = None,
    ) -> Tensor:
        """A block with other projections, or a branch beside its MLP. With `first`, only those tokens come out."""
        block, family = self.blocks[index], self.family
        attention, normed = block.get_submodule(family.attention), block.get_submodule(family.attention_norm)(tokens)

        def heads(role: str, inputs: Tensor) -> Tensor:
            projected = project(role, inputs, attention.get_submodule(f"{role}_proj")(inputs))
            return projected.unflatten(2, (-1, attention.head_dim)).transpose(1, 2)

        parts = heads("q", normed[:, :first].contiguous()), heads("k", normed), heads("v", normed)
        dropout = getattr(attention, family.attention_dropout) * attention.training
        attended = F.scaled_dot_product_attention(*parts, dropout_p=dropout).transpose(1, 2).flatten(2)
        return self._finish_block(block, tokens[:, :first], attended, beside_mlp)

    def _finish_block(
        self, block: Any, tokens: Tensor, attended: Tensor, beside_mlp: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        family = self.family

        def apply(branch: Tensor, *steps: str) -> Tensor:
            for step in steps:
                branch = block.get_submodule(step)(branch)
            return branch

        tokens = tokens + apply(attended, f"{family.attention}.{family.attention_output}", *family.after_attention)
        outputs = tokens + apply(tokens, family.mlp_norm, "mlp", *family.after_mlp)
        return outputs if beside_mlp is None else outputs + beside_mlp(tokens)

    def fingerprint(self) -> str:
        """A hash of the weights' signs, which half precision keeps and any training changes."""
        frozen = [weight for name, weight in self.blocks.named_parameters() if "nhlora_" not in name]
        frozen += self.encoder.get_submodule(self.family.patches).parameters()
        digests = [hashlib.sha256(np.packbits(weight.signbit().cpu().numpy()).tobytes()).digest() for weight in frozen]
        return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def _attend_from_class_token(attention: Any, tokens: Tensor, dropout: float) -> Tensor:
    """With one query, the key and value projections move across the sums: they run once a head, not once a token."""
    width = attention.head_dim
    # On a strided view, torch picks a kernel by requires_grad, and results would differ after a reload.
    queries = attention.q_proj(tokens[:, :1].contiguous()).unflatten(2, (-1, width))[:, 0] * width**-0.5
    # The keys' bias adds the same to every score, which the softmax ignores.
    queries = torch.einsum("bhk,hkd->bhd", queries, attention.k_proj.weight.to(queries).unflatten(0, (-1, width)))
    weights = F.dropout((queries @ tokens.mT).softmax(dim=2), dropout, attention.training)
    values = attention.v_proj(weights @ tokens).unflatten(2, (-1, width))  # each head keeps its own part
    return values.diagonal(dim1=1, dim2=2).mT.flatten(1).unsqueeze(1)
