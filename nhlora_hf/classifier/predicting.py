"""From whatever `predict` is given to batches of pixels, and from their logits to answers."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nhlora_hf.data.images import CHANNELS, Source
from nhlora_hf.data.in_memory import examples_in_memory
from nhlora_hf.data.lazy import datasets, is_dataset
from nhlora_hf.data.read_ahead import DARK_BY_CHANCE, read_ahead
from nhlora_hf.data.sources import ImageList, list_images
from nhlora_hf.data.splits import LoadOptions
from nhlora_hf.errors import NHLoraError, require
from nhlora_hf.heads.novelty import logits_and_features
from nhlora_hf.learning.interface import is_nhlora
from nhlora_hf.learning.open_task import method_of
from nhlora_hf.serving.rejection import Rejection
from nhlora_hf.text import expand_home
from nhlora_hf.tuner.adapter import Adapter, eval_no_grad

BATCH_SIZE = 32
CPU_BATCH_PIXELS = 4 * 224**2  # a larger batch falls out of a CPU's caches
Images: TypeAlias = "Source | Iterable[Source] | np.ndarray | Tensor | datasets.Dataset | datasets.IterableDataset"
Item = TypeVar("Item")


@dataclass(frozen=True)
class Prediction:
    """The answer for one image.

    Args:
        label: The likeliest class, or None if the image was rejected.
        score: The probability of the likeliest class.
        top: The `top_k` likeliest classes, each with its probability.
        novelty: How unlike every class the image is, from 0 to 1: the share of known images that score higher. None
            from a method other than NH-LoRA, or while no class has two images.
        path: The image's file, if it was given as a path or found in a folder.
    """

    label: str | None
    score: float
    top: list[tuple[str, float]]
    novelty: float | None = None
    path: str | None = field(default=None, compare=False)


class FilePath(str):
    """The name of an image that came from a file."""


def named(images: Images, image_column: str | None) -> Iterator[tuple[str, Source]]:
    """Each image, undecoded, with what an error would call it."""
    require(not isinstance(images, Mapping), "pass a list of images or one split of a data set, not a dict")
    if isinstance(images, ImageList):
        yield from ((FilePath(name), source) for name, source in images)
        return
    if is_dataset(images):
        rows = examples_in_memory(images, LoadOptions(image_column, unlabeled=True))
        images = map(rows.source, range(len(rows)))
    else:
        require(image_column is None, "image_column is for a data set; leave it out")
    given: Any = [images] if _is_one_image(images) else images
    for index, image in enumerate(given):
        if not isinstance(image, str | PathLike):
            yield f"image {index}", image
        elif (path := Path(expand_home(image))).is_dir() or path.suffix.lower() == ".zip":
            found = list_images([path])
            require(found, f"no images in {path}")
            yield from ((FilePath(name), source) for name, source in found)
        else:
            yield FilePath(path), str(path)


def _is_one_image(images: object) -> bool:
    if isinstance(images, np.ndarray | Tensor) and images.ndim in (2, 3):
        return images.ndim == 2 or images.shape[0] in CHANNELS or images.shape[-1] in CHANNELS
    return isinstance(images, str | bytes | PathLike | Image.Image)


def in_batches(items: Iterable[Item], device: torch.device, first: int = BATCH_SIZE) -> Iterator[list[Item]]:
    """Of pixel values, and whatever else comes among them. A small `first` batch gives its answer at once."""
    batch, size, most = [], first, BATCH_SIZE
    for item in items:
        batch.append(item)
        if isinstance(item, Tensor) and device.type == "cpu":
            most = min(max(CPU_BATCH_PIXELS * torch.get_num_threads() // item[0].numel(), 1), BATCH_SIZE)
        if len(batch) >= min(size, most):
            yield batch
            batch, size = [], most
    if batch:
        yield batch


def pixel_batches(
    processor: Any, images: Iterable[tuple[str, Source]], device: torch.device, slack: int = DARK_BY_CHANCE
) -> Iterator[Tensor]:
    """[B, 3, H, W] each, of named images that must all be readable. `slack` is as for `read_ahead`."""

    def readable(pixels: Tensor | NHLoraError) -> Tensor:
        if isinstance(pixels, NHLoraError):
            raise pixels
        return pixels

    return map(torch.stack, in_batches(map(readable, read_ahead(processor, images, slack)), device))


class Scorer:
    """From a batch of pixel values to its answers. A `reject_rate` implies `reject`."""

    def __init__(self, model: Any, top_k: int = 1, reject: bool = False, reject_rate: float | None = None) -> None:
        self.model, self.classes, self.top_k = model, method_of(model).classes, top_k
        self.reject = reject or reject_rate is not None
        is_other = not is_nhlora(model)
        require(top_k >= 1, f"top_k must be at least 1, not {top_k}")
        require(not (self.reject and is_other), "`reject` needs an NH-LoRA adapter, and this is another method")
        require(self.classes, "this classifier has learnt no class yet")
        self.rejection = None if is_other else Rejection(Adapter(model), reject_rate)

    def outputs(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, whether each image is unlike every class, and its novelty or NaN."""
        model, pixels = self.model, pixels.to(self.model.device)
        with _quietly(model):
            if self.rejection is None:
                absent = torch.full((len(pixels),), torch.nan)
                return model(pixel_values=pixels).logits, torch.zeros(len(pixels), dtype=torch.bool), absent
            logits, features = logits_and_features(model, self.rejection.head, pixels)
            novelties, unlike = self.rejection(logits, features)
        return logits, unlike, novelties

    def __call__(self, pixels: Tensor) -> list[Prediction]:
        logits, unlike, novelties = self.outputs(pixels)
        best, answers = logits.softmax(dim=1).topk(min(self.top_k, len(self.classes)), dim=1), []
        for scores, rows, is_unlike, novelty in zip(*(x.tolist() for x in (*best, unlike, novelties)), strict=True):
            top = [(self.classes[row], score) for row, score in zip(rows, scores, strict=True)]
            label = None if self.reject and is_unlike else top[0][0]
            answers.append(Prediction(label, top[0][1], top, None if math.isnan(novelty) else novelty))
        return answers


def predictions(
    model: Any, batches: Iterable[Tensor], top_k: int = 1, reject: bool = False, reject_rate: float | None = None
) -> Iterator[Prediction]:
    scorer = Scorer(model, top_k, reject, reject_rate)
    return (answer for pixels in batches for answer in scorer(pixels))


def embeddings(model: Any, batches: Iterable[Tensor]) -> np.ndarray:
    """[images, width], each of length 1."""
    method = method_of(model)
    with _quietly(model):
        parts = [method.probe_features(method.frozen_blocks(pixels)).float().cpu() for pixels in batches]
    return torch.nn.functional.normalize(torch.cat(parts or [torch.zeros(0, method.backbone.width)]), dim=1).numpy()


def _quietly(model: Any) -> AbstractContextManager[Any]:
    """Other threads share the model, so its mode is left alone unless someone has set it to train."""
    return eval_no_grad(model) if model.training else torch.no_grad()
