"""A `Trainer`'s data set and collator as `Examples`. The user's own transforms make the pixel values."""

import hashlib
import random
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from nhlora_hf.data.columns import class_name
from nhlora_hf.data.examples import Examples
from nhlora_hf.errors import require

UNLEARNT = -100  # cross-entropy ignores it, and no prediction equals it


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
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
        with _seeded(index) if self.fixed else nullcontext():
            return self.collate([self.dataset[index]])


@dataclass(frozen=True)
class CollatedExamples(Examples):
    digest: str = ""

    @classmethod
    def read(cls, dataset: Any, collate: Callable[[list[Any]], Any], names: dict[int, str]) -> Self:
        """Reads every item once, for its label. `names` are by label."""
        require(isinstance(dataset, Sized), "a task is read several times, so train_dataset must have a length")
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

    @contextmanager
    def random_views(self) -> Iterator[None]:
        batches: Any = self.sources
        batches.fixed = False
        try:
            yield
        finally:
            batches.fixed = True


def with_renumbered_labels(collate: Any, names: dict[int, str], classes: list[str], items: list[Any]) -> Any:
    """Collate, and turn each label into its class's position in `classes`."""
    batch = collate(items)
    if "labels" in batch:
        position = {name: index for index, name in enumerate(classes)}
        labels = batch["labels"].flatten().tolist()
        batch["labels"] = torch.tensor([position.get(_name(names, label), UNLEARNT) for label in labels])
    return batch


def _name(names: dict[int, str], label: int) -> str:
    return class_name(names.get(label, f"LABEL_{label}"))  # as transformers names a label that has no name
