"""What the trainer needs of an open task, whatever the method."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from nhlora_hf.data.examples import Examples
from nhlora_hf.data.feed import Feed, as_rgb, preprocess
from nhlora_hf.distributed import sum_over_processes
from nhlora_hf.errors import NHLoraError, require

# An image goes on through the image processor. A tensor is taken for finished pixel values.
Transform = Callable[[Image.Image], Image.Image | Tensor]


def task_seed(seed: int, task_index: int) -> int:
    return (seed * 1009 + task_index) % 2**32


class TrainingItems(Dataset[dict[str, Any]]):
    """Holds no model, so that loader workers can take a copy."""

    def __init__(self, feed: Feed, transform: Transform | None) -> None:
        self.source: Tensor | Examples | None = feed.examples if feed.cache is None else feed.cache
        self.labels, self.processor, self.transform = feed.labels.tolist(), feed.processor, transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = {"indices": index, "labels": self.labels[index]}
        if self.source is None:
            raise NHLoraError("this task has ended, and its images are gone")
        if isinstance(self.source, Tensor):
            return item | {"prefix": self.source[index]}
        image = as_rgb(self.processor, self.source.image(index))
        view = self.transform(image) if self.transform else image
        return item | {"pixel_values": view if isinstance(view, Tensor) else preprocess(self.processor, view)}


class BaseLesson(ABC):
    trains: bool
    dataset: TrainingItems

    def __init__(self) -> None:
        self._names: list[str] = []
        self._sums: Tensor | None = None

    @abstractmethod
    def optimizer(
        self, learning_rate: float, weight_decay: float, kind: Callable[..., torch.optim.Optimizer], **options: Any
    ) -> torch.optim.Optimizer: ...

    @abstractmethod
    def loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor: ...

    def before_step(self, batch: dict[str, Tensor]) -> None:  # noqa: B027
        """For a method that takes a step of its own on each batch."""

    def step_state(self) -> dict[str, Tensor]:
        """What changes from step to step without being a weight. A checkpoint saves it, and restores it in place."""
        return {}

    def mean_losses(self, reset: bool = True) -> dict[str, float]:
        """Each term's mean since the last reset. Raises if one is not finite. Call it in every process."""
        if self._sums is None:
            return {}
        sums = self._sums.clone()
        sum_over_processes(sums)
        require(sums.isfinite().all(), "the loss is not finite, so the task was not saved; lower learning_rate")
        if reset:
            self._sums = None
        return {f"loss_{name}": float(total / sums[-1]) for name, total in zip(self._names, sums[:-1], strict=True)}

    def _tally(self, terms: dict[str, Tensor]) -> None:
        values = torch.stack(list(terms.values())).detach().float()
        values = torch.cat([values, values.new_ones(1)])
        self._names, self._sums = list(terms), values if self._sums is None else self._sums + values
