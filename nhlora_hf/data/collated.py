"""A `Trainer`'s data set and collator as `Examples`: the user's own pixel values, or else plain images."""

import hashlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nhlora_hf.data.columns import class_name
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.images import open_image
from nhlora_hf.data.preprocessing import preprocess
from nhlora_hf.errors import require

UNLEARNT = -100  # cross-entropy ignores it, and no prediction equals it
PROBED = 16  # items that are read twice, to tell whether their transform is random


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Transforms draw from all three generators: torchvision's from torch's, timm's from Python's and NumPy's."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class _Batches(Sequence[dict[str, Tensor]]):
    """Each item as a batch of one. It is measured before and after training, and must look the same both times."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset, self.collate, self.fixed = dataset, collate, True

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        with seeded(index) if self.fixed else nullcontext():
            return self.collate([self.dataset[index]])


@dataclass(frozen=True)
class CollatedExamples(Examples):
    digest: str = ""

    @classmethod
    def read(cls, dataset: Any, collate: Callable[[list[Any]], Any], names: dict[int, str]) -> Self:
        """Reads every item once, for its label. `names` are by label."""
        batches, ids, digest = _Batches(dataset, collate), [], hashlib.sha256()
        for index in range(len(batches)):
            batch = batches[index]
            require({"pixel_values", "labels"} <= set(batch), "the collator must give `pixel_values` and `labels`")
            label = batch["labels"]
            require(label.numel() == 1 and not label.is_floating_point(), "each image needs one label, a whole number")
            require(label >= 0, f"item {index} has the label {int(label)}; leave out the images that have none")
            ids.append(int(label))
            digest.update(batch["pixel_values"].float().numpy().tobytes() + _name(names, ids[-1]).encode())
        order = [_name(names, label) for label in sorted(set(ids))]
        require(len(set(order)) == len(order), "two labels have the same name; give each class its own")
        labels = [_name(names, label) for label in ids]
        return cls(batches, list(range(len(ids))), labels, order, digest=digest.hexdigest()[:16])

    def image(self, index: int, least_side: int | None = None) -> Any:
        return self.source(index)["pixel_values"][0]

    @property
    def fingerprint(self) -> str:
        return self.digest

    def varies(self) -> bool:
        """Whether the user's transform augments the images."""
        with self.random_views(), seeded(0):
            sampled = range(0, len(self), max(len(self) // PROBED, 1))
            return any(not torch.equal(self.image(index), self.image(index)) for index in sampled)

    @contextmanager
    def random_views(self) -> Iterator[None]:
        batches: Any = self.sources
        batches.fixed = False
        try:
            yield
        finally:
            batches.fixed = True


class _PlainImages(Sequence[Any]):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return _images_in(self.dataset[index])[0]


def is_plain_image(item: Any) -> bool:
    """Whether an item holds a PIL image that no transform has turned into pixel values."""
    return not (isinstance(item, Mapping) and "pixel_values" in item) and bool(_images_in(item))


def plain_examples(dataset: Any, names: dict[int, str]) -> Examples:
    """A data set of images and labels, which are numbers or names. `names` are by number."""
    labels = []
    for index in range(len(dataset)):
        item = dataset[index]
        require(len(_images_in(item)) == 1, f"item {index} must hold one image; remove the other columns")
        label = _label_in(item)
        is_sound = isinstance(label, str) or (isinstance(label, int | np.integer) and label >= 0)
        require(
            is_sound, f"item {index} has the label {label!r:.40}; give each image a `label`, a whole number or a name"
        )
        labels.append(label)
    order = [_name(names, label) for label in sorted(set(labels), key=lambda own: (isinstance(own, str), own))]
    require(len(set(order)) == len(order), "two labels have the same name; give each class its own")
    return Examples(_PlainImages(dataset), list(range(len(labels))), [_name(names, label) for label in labels], order)


def collate_plain(processor: Any, names: dict[int, str], classes: list[str], items: list[Any]) -> dict[str, Tensor]:
    """Preprocess plain images, and number their labels as `with_renumbered_labels` does."""
    batch = {"pixel_values": torch.stack([preprocess(processor, open_image(_images_in(item)[0])) for item in items])}
    labels = [_label_in(item) for item in items]
    return batch if None in labels else batch | {"labels": _positions(labels, names, classes)}


def _images_in(item: Any) -> list[Image.Image]:
    values = item.values() if isinstance(item, Mapping) else item if isinstance(item, tuple | list) else ()
    return [value for value in values if isinstance(value, Image.Image)]


def _label_in(item: Any) -> Any:
    return item.get("labels", item.get("label")) if isinstance(item, Mapping) else item[-1]


def with_renumbered_labels(collate: Any, names: dict[int, str], classes: list[str], items: list[Any]) -> Any:
    """Collate, and turn each label into its class's position in `classes`."""
    batch = collate(items)
    if "labels" in batch:
        batch["labels"] = _positions(batch["labels"].flatten().tolist(), names, classes)
    return batch


def _positions(labels: list[Any], names: dict[int, str], classes: list[str]) -> Tensor:
    position = {name: index for index, name in enumerate(classes)}
    return torch.tensor([position.get(_name(names, label), UNLEARNT) for label in labels])


def _name(names: dict[int, str], label: int | str) -> str:
    if isinstance(label, str):
        return class_name(label)
    return class_name(names.get(label, f"LABEL_{label}"))  # as transformers names a label that has no name
