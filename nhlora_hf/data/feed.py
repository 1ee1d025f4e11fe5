"""`Feed`: examples as the tokens that enter the first adapted block, computed once when they fit the budget."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from PIL import Image
from torch import Tensor

from nhlora_hf.data.bit_depth import most_bits_used, stored_bit_depth, warn_of_misfit
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.images import is_deep, to_rgb
from nhlora_hf.distributed import rank, sum_over_processes, world_size
from nhlora_hf.errors import require

GIGABYTE = 2**30


def as_rgb(processor: Any, image: Image.Image) -> Image.Image:
    """An image in the 8 bits that processors and augmentations expect.

    Args:
        processor: The preprocessing, which holds the bit depth.
        image: From `open_image`.
    """
    return to_rgb(image, stored_bit_depth(processor))


def preprocess(processor: Any, image: Image.Image) -> Tensor:
    """Pixel values [3, H, W]. One image at a time, since a batch of full-size photos may not fit in memory.

    Args:
        processor: An image processor.
        image: From `open_image`.
    """
    return processor([as_rgb(processor, image)], return_tensors="pt")["pixel_values"][0]


def require_rgb(backbone: Any) -> None:
    """Refuse a backbone that does not take three channels.

    Args:
        backbone: A transformers model.
    """
    channels = backbone.config.num_channels
    require(
        channels == 3,
        f"{backbone.name_or_path} has num_channels {channels}; choose a base model for RGB, which also reads grey",
    )


def require_one_size(processor: Any) -> None:
    shapes = {preprocess(processor, Image.new("RGB", size)).shape for size in [(8, 12), (12, 8), (8, 8)]}
    require(len(shapes) == 1, "the image processor must give every image one size; set its height and width")


def balanced_sample(labels: Tensor, size: int) -> Tensor:
    """Up to `size` indices, drawn from the classes in turn; the same in every process."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    grouped = shuffled[labels[shuffled].argsort(stable=True)]
    counts = labels.bincount()
    turn = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels[grouped]]
    return grouped[turn.argsort(stable=True)[:size]]


class FrozenPart(Protocol):
    """The part of a model that no learning changes."""

    @property
    def device(self) -> torch.device: ...

    def prefix(self, pixel_values: Tensor) -> Tensor: ...

    def layout(self, prefix: Tensor, height: int) -> Tensor: ...


@dataclass
class Batch:
    positions: Tensor  # in the indices that were asked for
    labels: Tensor  # in the feed's classes
    prefix: Tensor
    layout: Tensor

    def features(self, token: Tensor) -> Tensor:
        """What the head reads."""
        return torch.cat([token, self.layout], dim=1)


class Feed:
    def __init__(self, frozen: FrozenPart, examples: Examples, processor: Any, batch_size: int, budget: float) -> None:
        """`budget` is in gigabytes. The model must be in evaluation mode."""
        self.frozen, self.examples, self.processor, self.batch_size = frozen, examples, processor, batch_size
        self.classes = examples.classes
        position = {name: label for label, name in enumerate(self.classes)}
        self.labels = torch.tensor([position[name] for name in examples.labels])
        if stored_bit_depth(processor) is None and is_deep(examples.image(0)):  # a processor that the user made
            warn_of_misfit(processor, most_bits_used(processor, [examples]))
        pixels = self.pixels([0])
        self._height = pixels.shape[2]
        first = frozen.prefix(pixels)[0]
        self.cache = self._fill(first) if first.nbytes * len(self) <= budget * GIGABYTE else None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def gigabytes(self) -> float:
        return 0.0 if self.cache is None else self.cache.nbytes / GIGABYTE

    def pixels(self, indices: list[int]) -> Tensor:
        return torch.stack([preprocess(self.processor, self.examples.image(index)) for index in indices])

    def prefix(self, indices: Tensor) -> Tensor:
        if self.cache is None:
            return self.frozen.prefix(self.pixels(indices.tolist()))
        return self.cache[indices].to(self.frozen.device)

    def batches(self, indices: Tensor | None = None) -> Iterator[Batch]:
        """This process's share of `indices`, or of all examples."""
        indices = torch.arange(len(self)) if indices is None else indices
        device = self.frozen.device
        for positions in torch.arange(len(indices)).split(self.batch_size)[rank() :: world_size()]:
            prefix = self.prefix(indices[positions])
            labels = self.labels[indices[positions]].to(device)
            yield Batch(positions.to(device), labels, prefix, self.frozen.layout(prefix, self._height))

    def balanced_sample(self, size: int) -> Tensor:
        return balanced_sample(self.labels, size)

    def _fill(self, first: Tensor) -> Tensor:
        cache = torch.empty(len(self), *first.shape, dtype=first.dtype)
        for indices in torch.arange(len(self)).split(self.batch_size * world_size()):
            tokens = first.new_zeros(len(indices), *first.shape)
            own = slice(rank() * self.batch_size, (rank() + 1) * self.batch_size)
            if len(indices[own]):
                tokens[own] = self.frozen.prefix(self.pixels(indices[own].tolist()))
            sum_over_processes(tokens)
            cache[indices] = tokens.cpu()
        return cache
