"""Hard training: its schedule, and the augmentation that a task's images allow. NH-LoRA and `retrain` share it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.distributed import on_main_process
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.interface import ContinualMethod
from nhlora_hf.learning.training_items import CropAndTurn

FULL_EPOCHS = 8
BATCH_SIZE = 16
LARGE_PIXELS = 518**2  # past this, a batch gets fewer images, so that training needs no more memory
TURNED_IMAGES, TURNED_CLASSES = 32, 8
UPRIGHT = 0.08  # the share of a turn's effect that a class's images have in common, past which they have a way up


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


def choose_augmentation(method: ContinualMethod, cache: FeatureCache) -> CropAndTurn:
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
