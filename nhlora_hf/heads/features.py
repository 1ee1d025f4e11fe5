"""The head's features: the CLS token, and patch tokens pooled at several depths.

The CLS token drops the fine detail that separates similar classes, which the patch tokens of earlier blocks still have.
Their mean over the image is dominated by the background. So they are also pooled around the centre, where a framed
subject is, and over the salient patches, which finds small evidence anywhere:

    salience of a patch = its squared distance from its image's mean patch, standardised over the image
    attention = softmax(SHARPNESS * salience - (distance from the image's centre)^2 / (2 WIDE^2))

No pooling has a parameter, so the statistics of all tasks add up.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.backbones.base import Backbone
from nhlora_hf.devices import adaptive_average

QUARTERS = (3, 2, 1)  # of the backbone's depth. The deepest comes first, so that the features which drift are adjacent
# What `salient` pooling reads at each of those depths. All nine would make the continual state a third larger.
GROUPS = (("whole", "centre", "salient"), ("centre", "salient"), ("whole", "centre"))
SHARPNESS = 3.0
NARROW, WIDE = 0.12, 0.3  # standard deviations of the weights around the centre, as shares of the image's side
MIDDLE = 0.25  # the side of the square that `centre` pooling averages, likewise


@dataclass
class Batch:
    """Images after the frozen blocks."""

    positions: Tensor  # in the indices that were asked for
    labels: Tensor  # in the cache's classes
    hidden: Tensor
    patches: Tensor  # of the frozen blocks, pooled
    height: int  # of the images, in pixels


@dataclass(frozen=True)
class Pooling:
    """After how many blocks the patches are read, and how they are pooled.

    `kind` is `salient`; `centre`, for the whole image and its middle; or the side of a grid of cells to average.
    """

    kind: str | int
    adapted: tuple[int, ...]  # depths at which training changes the patches
    frozen: tuple[int, ...]  # depths at which it does not

    @classmethod
    def of_adapter(cls, kind: str | int, blocks: int, frozen_blocks: int) -> Self:
        if isinstance(kind, int):
            return cls.of_frozen_blocks(kind, frozen_blocks)
        depths = quarter_depths(blocks)
        return cls(kind, tuple(d for d in depths if d > frozen_blocks), tuple(d for d in depths if d <= frozen_blocks))

    @classmethod
    def of_frozen_blocks(cls, grid: int | None, blocks: int) -> Self:
        """For methods that run the other blocks in their own way. A `grid` of 0 reads nothing."""
        if grid is None:
            return cls("centre", (), (blocks // 2, blocks))
        return cls(grid, (), (blocks,) if grid else ())

    @property
    def adapted_count(self) -> int:
        """How many vectors `pool_adapted` gives."""
        return sum(self._counts()[: len(self.adapted)])

    @property
    def frozen_count(self) -> int:
        """How many vectors `pool_frozen` gives."""
        return sum(self._counts()[len(self.adapted) :])

    def pool_frozen(self, backbone: Backbone, states: Sequence[Tensor], height: int) -> list[Tensor]:
        """[B, vectors, d] in float32 for each of the `frozen` depths, from the hidden states [B, T, d] there."""
        return self._pool(patch_grids(backbone, states, height), GROUPS[len(self.adapted) :])

    def pool_adapted(self, backbone: Backbone, states: Sequence[Tensor], height: int) -> list[Tensor]:
        """Likewise for the `adapted` depths. Further, shallower `states` may follow, and count towards the salience."""
        if not self.adapted:
            return []
        return self._pool(patch_grids(backbone, states, height), GROUPS[: len(self.adapted)])

    def _counts(self) -> list[int]:
        if self.kind == "salient":
            return [len(groups) for groups in GROUPS]
        return [self.kind**2 if isinstance(self.kind, int) else 2 for _ in self.adapted + self.frozen]

    def _pool(self, grids: list[Tensor], wanted: Sequence[Sequence[str]]) -> list[Tensor]:
        if isinstance(self.kind, int):
            cells = (adaptive_average(patches.permute(0, 3, 1, 2), self.kind) for patches in grids)
            return [means.flatten(1).unflatten(1, (-1, means.shape[1])) for means in cells]
        if self.kind == "centre":
            return [_whole_and_middle(patches) for patches in grids[: len(wanted)]]
        if not grids:
            return []
        salient = SHARPNESS * _salience(grids) + _closeness(grids[0], WIDE)
        logits = {
            "whole": torch.zeros_like(salient),
            "centre": _closeness(grids[0], NARROW).expand_as(salient),
            "salient": salient,
        }
        with torch.autocast(salient.device.type, enabled=False):
            return [
                torch.stack([logits[group] for group in groups], dim=1).softmax(dim=2) @ patches.flatten(1, 2)
                for patches, groups in zip(grids, wanted, strict=False)
            ]


def quarter_depths(blocks: int) -> list[int]:
    """The depths at which patches are read, deepest first."""
    return [blocks * quarter // 4 for quarter in QUARTERS]


def pooled_groups(kind: str | int) -> tuple[str, ...]:
    """The group of each pooled vector that an adapter's head reads."""
    if kind == "salient":
        return tuple(group for groups in GROUPS for group in groups)
    return ("patches",) * (kind**2 if isinstance(kind, int) else 2 * len(QUARTERS))


def query_inputs(backbone: Backbone, states: Sequence[Tensor], height: int) -> Tensor:
    """[B, patches, d + 2]: each patch's mean token over the two deepest `states`, its salience, and its closeness."""
    grids = patch_grids(backbone, states, height)
    tokens = torch.stack(grids[:2]).mean(dim=0).flatten(1, 2)
    salience = _salience(grids)
    return torch.cat([tokens, torch.stack([salience, _closeness(grids[0], WIDE).expand_as(salience)], dim=2)], dim=2)


def join_features(token: Tensor, pooled: Iterable[Tensor]) -> Tensor:
    """[B, features]: the final token at length 1, then the pooled patches."""
    return torch.cat([token, *(part.flatten(1).float() for part in pooled)], dim=1)


def run_blocks(backbone: Backbone, pixel_values: Tensor, depths: Iterable[int]) -> dict[int, Tensor]:
    """The hidden states [B, T, d] after each of these numbers of blocks."""
    states, tokens, start = {}, backbone.embed(pixel_values), 0
    for depth in sorted(set(depths)):
        states[depth] = tokens = backbone.through(tokens, start, depth)
        start = depth
    return states


def patch_grids(backbone: Backbone, states: Sequence[Tensor], height: int) -> list[Tensor]:
    """[B, rows, columns, d] each, for images that are `height` pixels high."""
    return [F.layer_norm(backbone.patches(tokens, height).float(), (backbone.width,)) for tokens in states]


def _salience(grids: Sequence[Tensor]) -> Tensor:
    """[B, patches], with mean 0 and variance 1 in each image. Every depth counts alike."""

    def standardised(values: Tensor) -> Tensor:
        return F.layer_norm(values, values.shape[1:])

    distances = [(grid - grid.mean(dim=(1, 2), keepdim=True)).square().sum(dim=3).flatten(1) for grid in grids]
    return standardised(torch.stack([standardised(own) for own in distances]).sum(dim=0))


def _closeness(grid: Tensor, deviation: float) -> Tensor:
    """[patches]: the logarithm of a Gaussian around the image's centre."""
    down, across = ((torch.arange(side, device=grid.device) + 0.5) / side - 0.5 for side in grid.shape[1:3])
    return -(down[:, None].square() + across.square()).flatten() / (2 * deviation**2)


def _whole_and_middle(patches: Tensor) -> Tensor:
    """[B, rows, columns, d] -> [B, 2, d]. A patch counts towards the middle by the area that it has there."""

    def shares(length: int) -> Tensor:
        starts, low, high = torch.arange(length, device=patches.device), (1 - MIDDLE) / 2, (1 + MIDDLE) / 2
        return (((starts + 1) / length).clamp(low, high) - (starts / length).clamp(low, high)) / MIDDLE

    middle = (patches * torch.outer(*map(shares, patches.shape[1:3]))[:, :, None]).sum(dim=(1, 2))
    return torch.stack([patches.mean(dim=(1, 2)), middle], dim=1)
