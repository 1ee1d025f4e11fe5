"""A task's images as the training loop reads them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from nhlora_hf.data.examples import Examples
from nhlora_hf.data.preprocessing import as_rgb, jpeg_side, preprocess
from nhlora_hf.errors import NHLoraError
from nhlora_hf.learning.disk_cache import StateFile
from nhlora_hf.learning.feature_cache import FeatureCache, FrozenBlocks

LEAST_SIDE = 0.8
DECODED_BYTES = 2**29  # if a task's pixel values fit, its images are decoded once for all epochs


@dataclass(frozen=True)
class CropAndTurn:
    """The augmentation of hard training: a mild crop and, if it `turns`, one of the eight symmetries of a square."""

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


# An image goes on through the image processor. A tensor is taken for finished pixel values.
Transform = Callable[[Image.Image], Image.Image | Tensor]


class TrainingItems(Dataset[dict[str, Any]]):
    """Holds no model, so that loader workers can take a copy."""

    def __init__(self, cache: FeatureCache, transform: Transform | None) -> None:
        kept = cache.file or cache.kept
        self.source: Tensor | StateFile | Examples | None = cache.examples if kept is None else kept
        self.labels, self.processor, self.transform = cache.labels.tolist(), cache.processor, transform
        self.augmentation: CropAndTurn | None = None
        self._decoded: dict[int, Tensor] = {}

    def augment(self, cache: FeatureCache, augmentation: CropAndTurn) -> None:
        self.source, self.augmentation = cache.examples, augmentation

    def mix_in(self, cache: FeatureCache, examples: Examples, labels: list[int]) -> None:
        """Put more images after those of `cache`. All then pass the frozen blocks at each step."""
        self.source, self.labels = Examples.joined([cache.examples, examples]), [*cache.labels.tolist(), *labels]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = {"indices": index, "labels": self.labels[index]}
        if self.source is None:
            raise NHLoraError("this task has ended, and its images are gone")
        if isinstance(self.source, Tensor):
            return item | {"hidden": self.source[index]}
        if isinstance(self.source, StateFile):
            return item | {"hidden": self.source.read(index)}
        pixels = self._decoded.get(index)
        if pixels is None:
            pixels = self._pixels(self.source, index)
            is_fixed = self.processor and not self.transform and get_worker_info() is None
            if is_fixed and pixels.nbytes * len(self) <= DECODED_BYTES:
                self._decoded[index] = pixels
        return item | {"pixel_values": self.augmentation(pixels) if self.augmentation else pixels}

    def _pixels(self, examples: Examples, index: int) -> Tensor:
        image = examples.image(index, None if self.transform else jpeg_side(self.processor))  # a transform may zoom
        image = image if isinstance(image, Tensor) else as_rgb(self.processor, image)
        return preprocess(self.processor, self.transform(image) if self.transform else image)

    def release(self) -> None:
        """Let go of the images. A hand-written loop's loader may outlive the task."""
        self.source, self._decoded = None, {}


def hidden_states(frozen: FrozenBlocks, batch: dict[str, Tensor]) -> Tensor:
    """The frozen blocks' output for a batch of training items. It joins the batch, so that they run once."""
    if "hidden" not in batch:
        batch["hidden"] = frozen.frozen_blocks(batch["pixel_values"])
    return batch["hidden"].to(frozen.device)
