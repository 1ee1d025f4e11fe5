"""From whatever `predict` is given to answers, in any runtime. It imports no torch."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from itertools import islice
from os import PathLike
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from PIL import Image

from nhlora_hf.data.columns import class_name
from nhlora_hf.data.images import CHANNELS, Source
from nhlora_hf.data.in_memory import examples_in_memory, streamed_images
from nhlora_hf.data.lazy import datasets, is_dataset, is_tensor
from nhlora_hf.data.preprocessing import DARK_BY_CHANCE, read_ahead
from nhlora_hf.data.sources import ImageList, list_images
from nhlora_hf.data.splits import LoadOptions
from nhlora_hf.defaults import STATE_NAME
from nhlora_hf.errors import NHLoraError, require
from nhlora_hf.handler import Parameters, Scored
from nhlora_hf.serving.runtimes import RoutedModel
from nhlora_hf.text import expand_home

if TYPE_CHECKING:
    from torch import Tensor

Images: TypeAlias = "Source | Iterable[Source] | np.ndarray | Tensor | datasets.Dataset | datasets.IterableDataset"
NamedImages = Iterable[tuple[str, Source]]
Pixels = np.ndarray | NHLoraError  # or why the image cannot be read


@dataclass(frozen=True, slots=True)
class Prediction:
    """The answer for one image.

    Args:
        label: The likeliest class. None if the image was rejected or is an unknown defect, or if no label applies.
        score: The probability of the likeliest class.
        top: The `top_k` likeliest classes, each with its probability.
        novelty: How unlike every class the image is, from 0 to 1: the share of known images that score higher. None
            from a method other than NH-LoRA, or while no class has two images.
        path: The image's file, if it was given as a path or found in a folder.
        labels: From a multi-label adapter: the labels whose scores reach their thresholds, each with its score.
        anomaly: From an adapter with a normal class: the share of good images that look more normal, from 0 to 1.
    """

    label: str | None
    score: float
    top: list[tuple[str, float]]
    novelty: float | None = None
    path: str | None = field(default=None, compare=False)
    labels: list[tuple[str, float]] | None = None
    anomaly: float | None = None

    @classmethod
    def _of(cls, line: dict[str, Any]) -> Self:
        lists: dict[str, Any] = {
            key: [(own["label"], own["score"]) for own in line[key]] for key in ("top", "labels") if key in line
        }
        return cls(**line | lists)


class FilePath(str):
    """The name of an image that came from a file."""


def named(images: Images, image_column: str | None) -> Iterator[tuple[str, Source]]:
    """Each image, undecoded, with what an error would call it."""
    require(not isinstance(images, Mapping), "pass a list of images or one split of a data set, not a dict")
    if isinstance(images, ImageList):
        yield from ((FilePath(name), source) for name, source in images)
        return
    if is_dataset(images) and not isinstance(images, Sized):
        images = streamed_images(images, image_column)
    elif is_dataset(images):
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


def _is_one_image(images: Any) -> bool:
    if (isinstance(images, np.ndarray) or is_tensor(images)) and images.ndim in (2, 3):
        return images.ndim == 2 or images.shape[0] in CHANNELS or images.shape[-1] in CHANNELS
    return isinstance(images, str | bytes | PathLike | Image.Image)


def count_of(images: Images) -> float:
    """About how many there are, without reading any. A streamed data set counts as endless."""
    if isinstance(images, str | PathLike):
        return len(list_images([expand_home(images)])) if Path(expand_home(images)).is_dir() else 1
    if isinstance(images, Sized) and not _is_one_image(images):
        return len(images)
    return float("inf") if is_dataset(images) else 1


def parameters_for(model: RoutedModel, **given: Any) -> Parameters:
    """Those of `predict`, checked against the model before any image is read."""
    if (only := given.get("only")) is not None:
        given["only"] = list(map(class_name, [only] if isinstance(only, str) else only))
    given["top_k"] = int(given.get("top_k", 1))
    given["reject_rate"] = None if given.get("reject_rate") is None else float(given["reject_rate"])
    try:
        parameters = Parameters.read(given)
        parameters.rows(model)
    except ValueError as error:
        raise NHLoraError(str(error)) from error
    require(model.classes, "this classifier has learnt no class yet")
    if parameters.reject or parameters.reject_rate is not None:
        require(model.can_reject, "`reject` needs an NH-LoRA adapter, and this is another method")
        require("label_thresholds" not in model.config, "a multi-label adapter rejects no image; leave out reject")
    require(
        parameters.reject_rate is None or model.has_rates,
        "reject_rate needs the scores of held-out images, and this adapter has none: learn a class from two images or "
        f"more, or restore its {STATE_NAME}",
    )
    return parameters


def _batches(model: RoutedModel, images: NamedImages, slack: int, first: float) -> Iterator[list[Pixels]]:
    batch: list[Pixels] = []
    size = 1
    for pixels in read_ahead(SimpleNamespace(**model.config), model.prepare, images, slack):
        batch.append(pixels)
        if isinstance(pixels, np.ndarray):
            size = model.batch_size(pixels)
        if len(batch) >= min(size, first):
            yield batch
            batch, first = [], float("inf")
    if batch:
        yield batch


def pixel_batches(model: RoutedModel, images: NamedImages, slack: int = DARK_BY_CHANCE) -> Iterator[np.ndarray]:
    """[B, 3, H, W] each, of images that must all be readable. `slack` is as for `read_ahead`."""
    for batch in _batches(model, images, slack, first=float("inf")):
        if problem := next((pixels for pixels in batch if isinstance(pixels, NHLoraError)), None):
            raise problem
        yield np.stack([pixels for pixels in batch if isinstance(pixels, np.ndarray)])


def scores(model: RoutedModel, images: NamedImages, slack: int = DARK_BY_CHANCE) -> Iterator[Scored]:
    """For each image, all of which must be readable."""
    return (scored for pixels in pixel_batches(model, images, slack) for scored in model.score(pixels))


def predictions(
    model: RoutedModel, images: NamedImages, slack: int = DARK_BY_CHANCE, **parameters: Any
) -> Iterator[Prediction]:
    """Likewise. `parameters` are those of `Classifier.predict`."""
    asked = parameters_for(model, **parameters)
    return (Prediction._of(asked.answer(model, scored)) for scored in scores(model, images, slack))


def outcomes(model: RoutedModel, images: NamedImages) -> Iterator[Scored | NHLoraError]:
    """Each image's scores, or why it cannot be read. The first does not wait for a batch to fill."""
    for batch in _batches(model, images, DARK_BY_CHANCE, first=1):
        readable = [pixels for pixels in batch if isinstance(pixels, np.ndarray)]
        scored = iter(model.score(np.stack(readable)) if readable else [])
        for pixels in batch:
            yield from [pixels] if isinstance(pixels, NHLoraError) else islice(scored, 1)
