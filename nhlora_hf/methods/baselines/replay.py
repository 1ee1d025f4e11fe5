"""Images kept from earlier tasks: how they are chosen, stored in a method's `replay`, and drawn in training.

They are stored as the image processor left them, in bytes [H, W, 3], each with its class's row in the head.
"""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nhlora_hf.data.examples import Examples
from nhlora_hf.data.feature_cache import FeatureCache
from nhlora_hf.data.preprocessing import preprocess
from nhlora_hf.distributed import rank, world_size
from nhlora_hf.errors import require
from nhlora_hf.methods.base import Method
from nhlora_hf.methods.interface import TaskSettings, TaskState

MAX_BUFFER = 20_000
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Scale:
    """Between bytes and pixel values. An image processor resizes in bytes, so nothing is lost."""

    black: Tensor
    white: Tensor

    def pixels(self, image: Tensor) -> Tensor:
        return self.black.lerp(self.white, image.movedim(-1, -3) / 255)

    def image(self, pixels: Tensor) -> Tensor:
        return (255 * (pixels - self.black) / (self.white - self.black)).round().clamp(0, 255).byte().movedim(-3, -1)


class _Kept(Examples):
    """Its sources are the images, and the `_Scale` that finishes them."""

    def image(self, index: int, least_side: int | None = None) -> Any:
        images, scale = self.sources
        return scale.pixels(images[index])


class Replay:
    """A method's kept images during one task. They change only when it ends, so their hidden states can be cached."""

    def __init__(self, method: Method, current: TaskState, settings: TaskSettings) -> None:
        self.method, self.store, self.settings = method, method.replay, settings
        self.task_cache, self.task_rows = current.cache, current.rows.cpu()[current.cache.labels]
        self.scale = _Scale(*(preprocess(settings.processor, Image.new("RGB", (8, 8), c)) for c in ("black", "white")))
        self.draws = current.step_state["draws"] = torch.tensor(0)
        self.rows = self.store.get("rows", torch.arange(0))
        self.cache: FeatureCache | None = None
        if len(self):
            kept = _Kept((self.store["images"], self.scale), [*range(len(self))], [""] * len(self), [""])
            budget = 0 if settings.transform else settings.cache_gb - current.cache.gigabytes
            self.cache = FeatureCache(method, kept, None, settings.batch_size, budget)
        elif method.log:
            logger.warning("a task's folder holds no kept images, so none is replayed; resume the run to have them")

    def __len__(self) -> int:
        return len(self.rows)

    def draw(self, count: int) -> Tensor:
        """`count` places for this process, or as many as there are. The same after a resume."""
        chance = np.random.default_rng([self.settings.seed, len(self.method.log), int(self.draws)])
        self.draws += 1
        count = min(count, -(-len(self) // world_size()))
        return torch.from_numpy(np.resize(chance.permutation(len(self)), (world_size(), count))[rank()])

    def joined(self, hidden: Tensor, rows: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        """A batch's hidden states and rows, followed by those of the images at `places`, augmented as the batch is."""
        if self.cache is None:
            return hidden, rows
        if transform := self.settings.transform:
            views = (transform(Image.fromarray(image.numpy())) for image in self.store["images"][places])
            old = self.method.frozen_blocks(torch.stack([preprocess(self.settings.processor, view) for view in views]))
        else:
            old = self.cache.hidden(places)
        return torch.cat([hidden, old]), torch.cat([rows, self.rows[places].to(rows.device)])

    # Candidates are numbered through the kept images, and then through the task's.

    def candidate_rows(self) -> Tensor:
        return torch.cat([self.rows, self.task_rows])

    def tokens(self, candidates: Tensor) -> Tensor:
        """[candidates, d] under the model as it is, on the CPU. Every process computes all."""
        tokens = torch.zeros(len(candidates), self.method.width)
        old = candidates < len(self)
        for cache, among, first in [(self.cache, old, 0), (self.task_cache, ~old, len(self))]:
            if cache is None or not among.any():
                continue
            for positions in among.nonzero()[:, 0].split(self.settings.batch_size):
                tokens[positions] = self.method(prefix=cache.hidden(candidates[positions] - first)).float().cpu()
        return tokens

    def keep(self, candidates: Tensor) -> None:
        """These become the method's kept images, in this order."""

        def image(number: int) -> Tensor:
            if number < len(self):
                return self.store["images"][number]
            return self.scale.image(self.task_cache.pixels([number - len(self)])[0])

        images = torch.stack(list(map(image, candidates.tolist())))
        self.store |= {"images": images.contiguous(), "rows": self.candidate_rows()[candidates]}

    def keep_at_random(self, size: int, per_class: int | None) -> Tensor:
        """Keep `size` of all images so far, or `per_class` of each class's, each with the same chance. Returns them.

        Every image draws a ticket when its task ends, and the lowest tickets stay.
        """
        drawn = np.random.default_rng([self.settings.seed, len(self.method.log)]).random(len(self.task_rows))
        tickets = torch.cat([self.store.get("tickets", torch.zeros(0)), torch.from_numpy(drawn).float()])
        order = tickets.argsort(stable=True)
        rows = self.candidate_rows()[order]
        chosen = torch.cat([order[rows == row][:per_class] for row in rows.unique()]) if per_class else order[:size]
        self.keep(chosen)
        self.store["tickets"] = tickets[chosen]
        return chosen


def capacity(method: Method) -> int:
    """For a method whose options have `buffer_size` and `images_per_class`."""
    per_class = method.options.images_per_class
    return per_class * len(method.classes) if per_class else method.options.buffer_size


def check_capacity(method: Method, task_classes: list[str]) -> None:
    """Before a task. The trainer cannot say how many images a limit for each class will come to, so this does."""
    if per_class := method.options.images_per_class:
        total = per_class * len({*method.classes, *task_classes})
        require(total <= MAX_BUFFER, f"images_per_class would keep {total} images, and at most {MAX_BUFFER} can be")
        if not method.log:
            logger.warning("this method is not rehearsal-free: it keeps up to %d images of each class", per_class)
