"""What a head reads beside the final token: patch tokens of the frozen blocks, pooled. They never drift.

The final token says what an image shows, and drops the fine detail that tells near classes apart. Earlier blocks still
have it. Its mean over the image is drowned by the background, so the middle, where people put the thing that they
photograph or crop, is pooled apart.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.backbones.base import Backbone
from nhlora_hf.devices import adaptive_average

MIDDLE = 0.25  # of the image's height and width


def pooled_count(grid: int | None) -> int:
    """How many vectors `pool_patches` gives."""
    return 4 if grid is None else grid**2


def pooled_depths(depth: int) -> tuple[int, int]:
    """After how many blocks the patches are read, if `depth` blocks are frozen."""
    return depth // 2, depth


def run_blocks(backbone: Backbone, pixel_values: Tensor, depths: Iterable[int]) -> dict[int, Tensor]:
    """The hidden states [B, T, d] after each of these numbers of blocks."""
    states, tokens, start = {}, backbone.embed(pixel_values), 0
    for depth in sorted(set(depths)):
        states[depth] = tokens = backbone.through(tokens, start, depth)
        start = depth
    return states


def pool_patches(backbone: Backbone, states: Any, depth: int, height: int, grid: int | None) -> Tensor:
    """[B, pooled_count, d], in float32. `states` are by depth, of images that are `height` pixels high.

    With a `grid`, the patches after `depth` blocks are averaged in grid x grid cells. With None, those at both
    `pooled_depths` are averaged over the whole image and over its middle.
    """

    def normed(depth: int) -> Tensor:
        return F.layer_norm(backbone.patches(states[depth], height).float(), (backbone.width,))

    if grid is None:
        return torch.cat([_whole_and_middle(normed(depth)) for depth in pooled_depths(depth)], dim=1)
    if not grid:
        return states[depth][:, :0].float()
    return adaptive_average(normed(depth).permute(0, 3, 1, 2), grid).flatten(1).unflatten(1, (-1, backbone.width))


def _whole_and_middle(patches: Tensor) -> Tensor:
    """[B, rows, columns, d] -> [B, 2, d]. A patch counts towards the middle by the area that it has there."""

    def shares(length: int) -> Tensor:
        starts, low, high = torch.arange(length, device=patches.device), (1 - MIDDLE) / 2, (1 + MIDDLE) / 2
        return (((starts + 1) / length).clamp(low, high) - (starts / length).clamp(low, high)) / MIDDLE

    middle = (patches * torch.outer(*map(shares, patches.shape[1:3]))[:, :, None]).sum(dim=(1, 2))
    return torch.stack([patches.mean(dim=(1, 2)), middle], dim=1)
