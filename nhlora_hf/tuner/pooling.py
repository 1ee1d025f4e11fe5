"""Pooling patch tokens to a grid."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.devices import adaptive_average


def pool_prefix(prefix: Tensor, rows: int, grid: int) -> Tensor:
    """[B, 1 + patches, d] -> [B, d * grid * grid]: the layout that the class token drops."""
    if not grid:
        return prefix.new_zeros(prefix.shape[0], 0, dtype=torch.float32)
    patches = F.layer_norm(prefix[:, 1:].float(), prefix.shape[-1:])
    return adaptive_average(patches.transpose(1, 2).unflatten(2, (rows, -1)), grid).flatten(1)
