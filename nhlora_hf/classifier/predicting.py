"""From whatever `predict` is given to batches of pixels, and from their logits to answers."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import datasets
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nhlora_hf.data.bit_depth import bits_used, warn_of_misfit
from nhlora_hf.data.images import CHANNELS, Source, open_image
from nhlora_hf.data.in_memory import examples_in_memory
from nhlora_hf.data.preprocessing import preprocess
from nhlora_hf.data.splits import Reading
from nhlora_hf.errors import require
from nhlora_hf.heads.novelty import logits_and_features
from nhlora_hf.methods.base import Method
from nhlora_hf.methods.open_task import method_of
from nhlora_hf.serving.rejection import Rejection
from nhlora_hf.text import expand_home
from nhlora_hf.tuner.adapter import Adapter, measuring

BATCH_SIZE = 32
DARK_BY_CHANCE = 2  # bits that the images of one call may leave unused without a warning
Images: TypeAlias = Iterable[Source] | np.ndarray | Tensor | datasets.Dataset | datasets.IterableDataset


@dataclass(frozen=True)
class Prediction:
    """The answer for one image.

    Args:
        label: The likeliest class, or None if the image was rejected.
        score: The probability of the likeliest class.
        top: The `top_k` likeliest classes, each with its probability.
        novelty: How unlike every class the image is, from 0 to 1: the share of known images that score higher. None
            from a method other than NH-LoRA, or while no class has two images.
    """

    label: str | None
    score: float
    top: list[tuple[str, float]]
    novelty: float | None = None


def opened(images: Images, image_column: str | None) -> Iterator[Image.Image]:
    """Each image, decoded when its turn comes."""
    require(not isinstance(images, Mapping), "pass a list of images or one split of a data set, not a dict")
    if isinstance(images, datasets.Dataset | datasets.IterableDataset):
        rows = examples_in_memory(images, Reading(image_column, unlabeled=True))
        images = map(rows.source, range(len(rows)))
    require(not _is_one_image(images), "pass a list of images, or a batch [N, H, W, C] or [N, C, H, W]")
    sources = (expand_home(image) if isinstance(image, str | Path) else image for image in images)
    return (open_image(source, f"image {index}") for index, source in enumerate(sources))


def _is_one_image(images: object) -> bool:
    if isinstance(images, np.ndarray | Tensor) and images.ndim in (2, 3):
        return images.ndim == 2 or images.shape[0] in CHANNELS or images.shape[-1] in CHANNELS
    return isinstance(images, str | bytes | Path | Image.Image)


def pixel_batches(processor: Any, images: Iterator[Image.Image], slack: int = DARK_BY_CHANCE) -> Iterator[Tensor]:
    """[B, 3, H, W] each. It ends with a warning if the images leave more than `slack` of their bits unused."""
    read = ((preprocess(processor, image), bits_used(processor, image)) for image in images)
    most_bits = 0
    while batch := list(islice(read, BATCH_SIZE)):
        pixels, bits = zip(*batch, strict=True)
        most_bits = max(most_bits, *bits)
        yield torch.stack(pixels)
    warn_of_misfit(processor, most_bits, slack)


def predictions(
    model: Any, batches: Iterable[Tensor], top_k: int = 1, reject: bool = False, reject_rate: float | None = None
) -> Iterator[Prediction]:
    """A `reject_rate` implies `reject`."""
    classes, reject = method_of(model).classes, reject or reject_rate is not None
    require(top_k >= 1, f"top_k must be at least 1, not {top_k}")
    require(not (reject and isinstance(model, Method)), "`reject` needs an NH-LoRA adapter, and this is another method")
    require(classes, "this classifier has learnt no class yet")
    rejection = None if isinstance(model, Method) else Rejection(Adapter(model), reject_rate)
    for pixels in batches:
        novelties, unlike = [None] * len(pixels), [False] * len(pixels)
        with _quietly(model):
            if rejection is None:
                logits = model(pixel_values=pixels.to(model.device)).logits
            else:
                logits, features = logits_and_features(model, rejection.head, pixels.to(model.device))
                novelty, rejected = rejection(logits, features)
                novelties = novelty.tolist() if rejection.scores else novelties
                unlike = rejected.tolist() if reject else unlike
        scores, rows = logits.softmax(dim=1).topk(min(top_k, len(classes)), dim=1)
        for own_scores, own_rows, *others in zip(scores.tolist(), rows.tolist(), unlike, novelties, strict=True):
            top = [(classes[row], score) for row, score in zip(own_rows, own_scores, strict=True)]
            yield Prediction(None if others[0] else top[0][0], top[0][1], top, others[1])


def embeddings(model: Any, batches: Iterable[Tensor]) -> np.ndarray:
    """[images, width], each of length 1."""
    method = method_of(model)
    with _quietly(model):
        parts = [method.probe_features(method.frozen_blocks(pixels)).float().cpu() for pixels in batches]
    return torch.nn.functional.normalize(torch.cat(parts or [torch.zeros(0, method.backbone.width)]), dim=1).numpy()


def _quietly(model: Any) -> AbstractContextManager[Any]:
    """Other threads share the model, so its mode is left alone unless someone has set it to train."""
    return measuring(model) if model.training else torch.no_grad()
