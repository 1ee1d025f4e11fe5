"""The preprocessing of published tables: a centre crop to test on, and a random one to train on."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import BitImageProcessorPil

RATIO, ATTEMPTS = 4 / 3, 10


def centre_crop_processor(size: int, normalised_as: Any = None) -> Any:
    """For 224: the shorter side to 256, bicubic, then the centre.

    Pixels are scaled as the processor `normalised_as` does, or else left in [0, 1] as in the PILOT toolbox.
    """
    keys = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
    scaling = {key: getattr(normalised_as, key) for key in keys} if normalised_as else {"do_normalize": False}
    return BitImageProcessorPil(
        size={"shortest_edge": int(size * 256 / 224)},
        crop_size={"height": size, "width": size},
        resample=Image.Resampling.BICUBIC,
        **scaling,
    )


def random_box(width: int, height: int, least: float = 0.05) -> tuple[int, int, int, int]:
    """At `least` this share of the area, with sides from 3:4 to 4:3. It draws from torch's generator."""
    for share, tilt, across, down in torch.rand(ATTEMPTS, 4).tolist():
        area, ratio = width * height * (least + share * (1 - least)), RATIO ** (2 * tilt - 1)
        wide, high = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < wide <= width and 0 < high <= height:
            left, top = int(across * (width - wide + 1)), int(down * (height - high + 1))
            break
    else:
        wide, high = min(width, round(height * RATIO)), min(height, round(width * RATIO))
        left, top = (width - wide) // 2, (height - high) // 2
    return left, top, left + wide, top + high


@dataclass
class CropAndFlip:
    """The augmentation: a random resized crop and a mirror image, scaled as `processor` scales."""

    processor: Any
    size: int

    def __call__(self, image: Image.Image) -> Tensor:
        image = image.crop(random_box(*image.size)).resize((self.size, self.size), Image.Resampling.BILINEAR)
        if torch.rand(()) < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return self.processor([image], do_resize=False, do_center_crop=False, return_tensors="pt")["pixel_values"][0]
