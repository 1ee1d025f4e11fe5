"""The augmentation of hard training. It acts on finished pixel values, so it suits any image processor."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

LEAST_SIDE = 0.8


@dataclass(frozen=True)
class CropAndTurn:
    """A mild crop; and, if it `turns`, one of the eight symmetries of a square."""

    turns: bool

    def __str__(self) -> str:
        return "crops, mirrors and quarter turns" if self.turns else "crops"

    def __call__(self, pixels: Tensor) -> Tensor:
        """[3, H, W] -> the same. From torch's generator, which checkpoints keep."""
        (height, width), (scale, down, across, symmetry) = pixels.shape[1:], torch.rand(4).tolist()
        high, wide = (round(side * (LEAST_SIDE + scale * (1 - LEAST_SIDE))) for side in (height, width))
        top, left = int(down * (height - high + 1)), int(across * (width - wide + 1))
        crop = pixels[None, :, top : top + high, left : left + wide]
        pixels = F.interpolate(crop, (height, width), mode="bilinear")[0]
        mirrored, quarters = divmod(int(8 * symmetry) * self.turns, 4)
        return (pixels.flip(2) if mirrored else pixels).rot90(quarters, (1, 2))
