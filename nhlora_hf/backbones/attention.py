"""Attention in bfloat16, as an attention function of transformers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

BFLOAT16_ATTENTION = "nhlora_bfloat16"
MAX_PLAIN_TOKENS = 600  # the weights of plain attention take memory in the square of this


def bfloat16_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """[B, heads, T, head_dim] each -> [B, T, heads, head_dim], in the type of `query`."""
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    queries, keys, values = (own.bfloat16() for own in (query * scale, key, value))
    if query.is_cpu and attention_mask is None and query.shape[2] <= MAX_PLAIN_TOKENS:
        # On a CPU, two plain products take half the time of torch's fused kernel, forwards and backwards.
        weights = (queries.contiguous() @ keys.contiguous().mT).softmax(dim=3)
        attended = F.dropout(weights, dropout) @ values.contiguous()
    else:
        attended = F.scaled_dot_product_attention(queries, keys, values, attention_mask, dropout, scale=1.0)
    return attended.transpose(1, 2).to(query.dtype, memory_format=torch.contiguous_format), None


AttentionInterface.register(BFLOAT16_ATTENTION, bfloat16_attention)
AttentionMaskInterface.register(BFLOAT16_ATTENTION, AttentionMaskInterface()["sdpa"])
