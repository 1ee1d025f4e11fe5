"""The index of learnt images: a short digest of each one's pixels, with its class and its task. It holds no feature.

An image that is forgotten, relabelled or retired keeps its entry, marked as gone. So a file that still lies in an old
folder does not undo the correction.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from nhlora_hf.data.collated import CollatedExamples
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.images import image_key, label_key

PREFIX = "index."
LIVE = -1  # in `gone`
KINDS = {"digests": torch.int64, "slots": torch.int16, "views": torch.int8}  # the other columns are int32


def image_keys(examples: Examples) -> Tensor:
    """[images]: 64 bits of each image's digest. Empty for finished pixel values, which a transform may have varied."""
    digests = [] if isinstance(examples, CollatedExamples) else examples.digests()
    return torch.tensor(list(map(image_key, digests)), dtype=torch.int64)


def images_with_keys(examples: Examples, keys: Tensor) -> Examples:
    """The image for each of `keys`, all of which `examples` must hold."""
    places = {key: place for place, key in enumerate(image_keys(examples).tolist())}
    return examples.select(places[key] for key in keys.tolist())


def label_keys(names: Iterable[str]) -> Tensor:
    return torch.tensor(list(map(label_key, names)), dtype=torch.int32)


@dataclass
class ImageIndex:
    """One entry for each time that an image was learnt, as columns on the CPU. An entry takes 27 bytes.

    Attributes:
        digests: From `image_keys`.
        labels: From `label_keys`.
        rows: The image's row in the head, or -1 once it is gone.
        tasks: The position in the log of the task that learnt it.
        gone: The position of the task that took it out again, or `LIVE`.
        slots: Bit i is set if the statistics of query slot i hold it. In a multi-label adapter, which has an entry for
            each label that an image is annotated for, it is 1 if the image shows the label.
        views: Bit i is set if the scatter holds its augmented view number i.
    """

    digests: Tensor
    labels: Tensor
    rows: Tensor
    tasks: Tensor
    gone: Tensor
    slots: Tensor
    views: Tensor

    @classmethod
    def empty(cls) -> Self:
        return cls(*(torch.zeros(0, dtype=KINDS.get(item.name, torch.int32)) for item in fields(cls)))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(torch.cat([getattr(part, item.name) for part in parts]) for item in fields(cls)))

    @classmethod
    def read(cls, tensors: Mapping[str, Tensor]) -> Self:
        """From the continual state. Formats 1 and 2 have no index."""
        return cls(**{name: tensors.get(PREFIX + name, own).clone() for name, own in vars(cls.empty()).items()})

    def tensors(self) -> dict[str, Tensor]:
        return {PREFIX + name: column for name, column in vars(self).items()}

    def is_sound(self, rows: int, tasks: int) -> bool:
        """Whether it fits a head of `rows` rows and a log of `tasks` entries."""
        shape, blank = (self.digests.numel(),), vars(self.empty())
        if any(own.shape != shape or own.dtype != blank[name].dtype for name, own in vars(self).items()):
            return False
        has_row = (self.rows >= -1) & (self.rows < rows) & ((self.rows >= 0) == self.live)
        has_task = (self.tasks >= 0) & (self.tasks < tasks) & (self.gone >= LIVE) & (self.gone < tasks)
        return bool((has_row & has_task).all())

    def __len__(self) -> int:
        return len(self.digests)

    def __getitem__(self, entries: Tensor) -> Self:
        return type(self)(*(column[entries] for column in vars(self).values()))

    @property
    def live(self) -> Tensor:
        """[entries]: whether the statistics hold the image now."""
        return self.gone == LIVE

    def before(self, task: int) -> Self:
        """As it stood before the task at this position of the log. Images that it took out have no row here."""
        index = self[self.tasks < task]
        index.gone[index.gone >= task] = LIVE
        return index

    def pairs(self) -> Tensor:
        """[entries]: one key for the image and its label together."""
        return self.digests ^ self.labels.long()

    def find(self, digests: Tensor) -> Tensor:
        """For each of `digests`, its latest live entry, or -1."""
        entries = self.live.nonzero().flatten()
        if not len(entries):
            return torch.full_like(digests, -1)
        ordered, order = self.digests[entries].sort(stable=True)
        places = (torch.searchsorted(ordered, digests, right=True) - 1).clamp_min(0)
        return torch.where(ordered[places] == digests, entries[order[places]], -1)

    def holding(self, digests: Tensor) -> Tensor:
        """The live entries of these images."""
        return (self.live & torch.isin(self.digests, digests)).nonzero().flatten()

    def was_removed(self, digests: Tensor, labels: Tensor) -> Tensor:
        """For each image, whether it was once taken out of the class that it now comes under."""
        return torch.isin(digests ^ labels.long(), self.pairs()[~self.live])

    def add(
        self, digests: Tensor, labels: Tensor, rows: Tensor, task: int, slots: Tensor, views: Tensor | None = None
    ) -> None:
        """Record images that `task` has learnt. `slots` [query slots, images] says which slots hold each."""
        bits = (slots.cpu().long() << torch.arange(len(slots))[:, None]).sum(dim=0).short()
        views = torch.zeros_like(labels, dtype=torch.int8) if views is None else views
        new = type(self)(
            digests, labels, rows.cpu().int(), torch.full_like(labels, task), torch.full_like(labels, LIVE), bits, views
        )
        vars(self).update(vars(self.joined([self, new])))

    def put_in_slots(self, count: int) -> None:
        """Record that each of `count` query slots holds every live image."""
        self.slots[self.live] = 2**count - 1

    def mark_gone(self, entries: Tensor, task: int) -> None:
        self.rows[entries] = -1
        self.gone[entries] = task
        self.slots[entries] = 0
        self.views[entries] = 0

    def keep_rows(self, rows: Tensor, count: int, task: int) -> None:
        """Renumber the `count` rows, of which `rows` stay. The images of the others are gone."""
        places = torch.full((count + 1,), -1, dtype=torch.int32)  # the last is for -1
        places[rows.cpu()] = torch.arange(len(rows), dtype=torch.int32)
        self.rows = places[self.rows.long()]
        self.mark_gone(self.live & (self.rows < 0), task)

    def rename(self, names: Mapping[str, str]) -> None:
        """Follow classes that are renamed or merged."""
        before = self.labels.clone()
        for old, new in zip(label_keys(names), label_keys(names.values()), strict=True):
            self.labels[before == old] = new

    def in_slot(self, slot: int) -> Tensor:
        """[entries]: whether a query slot holds the image."""
        return (self.slots & (1 << slot)) > 0

    def move_slots(self, places: Sequence[int | None]) -> None:
        """Give each query slot the number at its position in `places`, or drop it for None."""
        moved = torch.zeros_like(self.slots)
        for slot, place in enumerate(places):
            if place is not None:
                moved[self.in_slot(slot)] |= 1 << place
        self.slots = moved
