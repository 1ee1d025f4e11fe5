"""What a head reads beside the final token: patch tokens of the frozen blocks, which never drift."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.devices import adaptive_average


def pool_patches(patches: Tensor, grid: int) -> Tensor:
    """[B, rows, columns, d] -> [B, d * grid * grid]: where things are, which the final token drops."""
    if not grid:
        return patches.new_zeros(patches.shape[0], 0, dtype=torch.float32)
    return adaptive_average(F.layer_norm(patches.float(), patches.shape[-1:]).permute(0, 3, 1, 2), grid).flatten(1)
