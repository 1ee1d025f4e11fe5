"""What the training loop reads: a task's images, their augmentation, and the schedule."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from nhlora_hf.data.collated import seeded
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.preprocessing import as_rgb, jpeg_side, preprocess
from nhlora_hf.distributed import on_main_process
from nhlora_hf.errors import NHLoraError
from nhlora_hf.learning.feature_cache import FeatureCache, FrozenBlocks, StateFile

if TYPE_CHECKING:
    from nhlora_hf.learning.interface import Scored

LEAST_SIDE = 0.8
DECODED_BYTES = 2**29  # if a task's pixel values fit, its images are decoded once for all epochs

FULL_EPOCHS = 8
BATCH_SIZE = 16
LARGE_PIXELS = 518**2  # past this, a batch gets fewer images, so that training needs no more memory
TURNED_IMAGES, TURNED_CLASSES = 32, 8
UPRIGHT = 0.08  # the share of a turn's effect that a class's images have in common, past which they have a way up


@dataclass(frozen=True)
class CropAndTurn:
    """The augmentation of hard training: a mild crop and, if it `turns`, one of the eight symmetries of a square."""

    turns: bool

    def __str__(self) -> str:
        return "crops, mirrors and quarter turns" if self.turns else "crops"

    def __call__(self, pixels: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """[3, H, W] -> the same. By default it draws from torch's own generator."""
        height, width = pixels.shape[1:]
        scale, down, across, symmetry = torch.rand(4, generator=generator).tolist()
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
        self.seed = 0  # of the task
        self.epoch: int | None = None  # unless the trainer sets it, augmentation draws from the global generators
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
        # Loaders read ahead, and differently in each process. With its own seed, an image is augmented alike after a
        # resume and under any number of processes.
        with nullcontext() if self.epoch is None else seeded(hash((self.seed, self.epoch, index)) % 2**32):
            return item | {"pixel_values": self._augmented(self.source, index)}

    def _augmented(self, examples: Examples, index: int) -> Tensor:
        pixels = self._decoded.get(index)
        if pixels is None:
            pixels = self._pixels(examples, index)
            is_fixed = self.processor and not self.transform and get_worker_info() is None
            if is_fixed and pixels.nbytes * len(self) <= DECODED_BYTES:
                self._decoded[index] = pixels
        return self.augmentation(pixels) if self.augmentation else pixels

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


@dataclass(frozen=True)
class Schedule:
    """How to train a task, in the names of `TrainingArguments`. The learning rate falls along a cosine.

    Args:
        num_train_epochs: Passes over the task's images.
        per_device_train_batch_size: Images in a step.
        learning_rate: The highest rate of the slots.
        warmup_steps: The share of the steps over which the rate rises to that.
        max_grad_norm: The norm at which gradients are clipped, or 0 for no clipping.
    """

    num_train_epochs: int = 3
    per_device_train_batch_size: int = 32
    learning_rate: float = 2e-3
    warmup_steps: float = 0
    max_grad_norm: float = 0.0


def hard_schedule(epochs: int, learning_rate: float = 1e-3, pixels: int = 1) -> dict[str, float]:
    """Small batches, since a round of few images has few steps to give. Images of many `pixels` get smaller ones."""
    batch_size = min(max(BATCH_SIZE * LARGE_PIXELS // pixels, 2), BATCH_SIZE)
    steps = {"per_device_train_batch_size": batch_size, "warmup_steps": 0.1, "max_grad_norm": 1.0}
    return {"num_train_epochs": epochs, "learning_rate": learning_rate} | steps


def choose_augmentation(method: "Scored", cache: FeatureCache) -> CropAndTurn:
    """Turns, if a turned image looks like any other of its class.

    Mirrors go with them. Alone they cannot be tested so: a pretrained token is all but blind to a mirror, even between
    signs that say left and right.
    """

    def allows_turns() -> bool:
        shuffled = cache.balanced_sample(len(cache))
        indices = shuffled[
            torch.isin(cache.labels[shuffled], cache.labels.bincount().argsort(stable=True)[-TURNED_CLASSES:])
        ]
        changes = []
        for part in indices[:TURNED_IMAGES].split(cache.batch_size):
            pixels = cache.pixels(part.tolist())
            if pixels.shape[2] != pixels.shape[3]:
                return False
            upright, turned = (
                F.normalize(method.probe_features(hidden).float(), dim=1)
                for hidden in (cache.hidden(part), method.frozen_blocks(pixels.rot90(1, (2, 3))))
            )
            changes.append((turned - upright).cpu())
        return common_share(torch.cat(changes), cache.labels[indices[:TURNED_IMAGES]]) < UPRIGHT

    return CropAndTurn(on_main_process(allows_turns))


def common_share(changes: Tensor, labels: Tensor) -> float:
    """Of the changes' squared length, the share that two images of a class have in common. 1 if no class has two."""
    products, pairs = changes @ changes.T, (labels[:, None] == labels).fill_diagonal_(False)
    return float(products[pairs].mean() / products.diagonal().mean().clamp_min(1e-12)) if pairs.any() else 1.0
