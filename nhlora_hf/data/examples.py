"""`Examples`: images with class names. Labels are read at once; an image is decoded only when asked for."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from nhlora_hf.data.annotations import Annotations
from nhlora_hf.data.columns import (
    ImageColumn,
    SpooledColumn,
    class_name,
    column_values,
    image_column_of,
    label_column_of,
    value_names,
)
from nhlora_hf.data.images import open_image, pixel_digests
from nhlora_hf.data.lazy import datasets
from nhlora_hf.data.sequences import Joined, Spool
from nhlora_hf.data.tree import File
from nhlora_hf.errors import NHLoraError, require, require_known

UNLABELED = "(none)"


class Listed(Sequence[Any]):
    """Files, or images in memory, with whatever other columns came with them."""

    def __init__(self, images: Sequence[Any], columns: Mapping[str, Sequence[Any]] | None = None) -> None:
        self.images, self.columns = images, columns or {}

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, row: Any) -> Any:
        image = self.images[row]
        return image.source() if isinstance(image, File) else image


@dataclass(frozen=True)
class Examples:
    sources: Sequence[Any]
    rows: list[int]
    labels: list[str]
    order: list[str]
    split: str | None = None  # the split that was read, if the data has splits
    known_digests: Mapping[int, bytes] = field(default_factory=dict, repr=False, compare=False)  # by row
    format: str | None = field(default=None, compare=False)  # the reader's name, or None for data in memory
    left_out: Mapping[str, int] = field(default_factory=dict, compare=False)  # how much each rule left out
    annotations: Annotations | None = field(default=None, compare=False)  # by row. The `labels` are then all UNLABELED

    @classmethod
    def of(
        cls,
        dataset: datasets.Dataset | SpooledColumn,
        image_column: str | None = None,
        label_column: str | None = None,
        ignore: Collection[str] = (),
    ) -> Self:
        """The rows of a data set, in their own order.

        Args:
            dataset: Its images may be files' bytes, paths or arrays.
            image_column: Inferred when only one column fits.
            label_column: Inferred when only one column fits, or one is called `label`.
            ignore: Columns that are not to be taken for the labels.
        """
        sources = image_column_of(dataset, image_column)
        dataset = sources.dataset
        labels, order = column_values(dataset, label_column or label_column_of(dataset, [sources.column, *ignore]))
        return cls(sources, list(range(len(labels))), labels, order)

    @classmethod
    def unlabeled(cls, dataset: datasets.Dataset | SpooledColumn, image_column: str | None = None) -> Self:
        """The rows of a data set, without reading any label."""
        sources = image_column_of(dataset, image_column)
        return cls(sources, list(range(len(sources))), [UNLABELED] * len(sources), [UNLABELED])

    @classmethod
    def of_files(
        cls, files: list[File], labels: list[str], skip_unreadable: bool, tasks: Mapping[str, list[str]] | None = None
    ) -> Self:
        """Files that are all readable. They have no order of their own, so they are put in the canonical one.

        Args:
            files: On disk or in a zip.
            labels: The class name of each.
            skip_unreadable: Leave out those that cannot be decoded, instead of refusing them.
            tasks: The task column, under its name, if there is one.
        """
        labels = list(map(class_name, labels))
        found = cls(Listed(files), list(range(len(files))), labels, sorted(set(labels))).canonical(skip_unreadable)
        require(found, f"no readable image among the {len(files):,} files, of which one is {files[0].path}")
        columns = {name: [values[row] for row in found.rows] for name, values in (tasks or {}).items()}
        sources = Listed([files[row] for row in found.rows], columns)
        return replace(
            found, sources=sources, rows=[*range(len(found))], known_digests=dict(enumerate(found.digests()))
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        labels = [label for part in parts for label in part.labels]
        order = list(dict.fromkeys(name for part in parts for name in part.classes))
        sources = Joined((part.sources, part.rows) for part in parts)
        digests = enumerate(part.known_digests.get(row) for part in parts for row in part.rows)
        known = {row: digest for row, digest in digests if digest}
        return cls(sources, list(range(len(labels))), labels, order, known_digests=known)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def classes(self) -> list[str]:
        present = set(self.labels)
        return [name for name in self.order if name in present]

    @property
    def is_spooled(self) -> bool:
        """Whether the images are from a stream or a large table, and are kept on disk."""
        return isinstance(self.sources, SpooledColumn) or isinstance(getattr(self.sources, "images", None), Spool)

    def annotated(self) -> Annotations:
        """The several labels of each example, and no label that none of them is annotated for."""
        if self.annotations is None:
            raise NHLoraError("a multi-label adapter learns through `Classifier.learn`, which reads several labels")
        values = self.annotations.values[self.rows]
        is_used = (values >= 0).any(axis=0)
        return Annotations([self.annotations.names[column] for column in np.flatnonzero(is_used)], values[:, is_used])

    def with_annotations(self, given: Annotations) -> Self:
        """`given` has a row for each example. Those that are annotated for no label are left out."""
        values = np.zeros((max(self.rows, default=-1) + 1, len(given.names)), np.int8)
        values[self.rows] = given.values
        kept = np.flatnonzero((given.values >= 0).any(axis=1))
        return replace(self, annotations=Annotations(given.names, values)).select(kept.tolist())

    @property
    def label_names(self) -> list[str]:
        """`classes`, or the labels that several of may be on an image."""
        return self.classes if self.annotations is None else self.annotated().names

    def image(self, index: int, least_side: int | None = None) -> Image.Image:
        image = self._unread(self.rows[index])
        return open_image(image.source() if isinstance(image, File) else image, self._name(image, index), least_side)

    def source(self, index: int) -> Any:
        """An image as `open_image` takes it: a path, a file's bytes, a PIL image or an array."""
        return self.sources[self.rows[index]]

    def name(self, index: int) -> str:
        """What messages call an image: its path, which may run through a zip, or else its row."""
        return self._name(self._unread(self.rows[index]), index)

    def _name(self, image: Any, index: int) -> str:
        if isinstance(image, File | str | Path):
            return str(image.path if isinstance(image, File) else image)
        return f"row {self.rows[index]}" + ("" if self.annotations else f", of class {self.labels[index]}")

    def _unread(self, row: int) -> Any:
        return self.sources.images[row] if isinstance(self.sources, Listed) else self.sources[row]

    def digests(self) -> list[bytes]:
        """A digest of each image's pixels. Nothing is decoded again after `readable`."""
        known = self.readable(False).known_digests
        return [known[row] for row in self.rows]

    def column(self, name: str) -> tuple[list[str], list[str]]:
        """Each example's value in another column of its data, and the distinct values in the column's own order."""
        if isinstance(self.sources, ImageColumn):
            values, order = column_values(self.sources.dataset, name)
        else:
            columns = self.sources.columns if isinstance(self.sources, Listed) else {}
            require(columns, f"the data has no column {name!r}; give a label sheet or a data set that has it")
            require_known([name], columns, "column")
            values, order = value_names(columns[name], f"column {name!r}")
        return [values[row] for row in self.rows], order

    def select(self, indices: Iterable[int], order: list[str] | None = None) -> Self:
        chosen = list(indices)
        rows, labels = [self.rows[i] for i in chosen], [self.labels[i] for i in chosen]
        return replace(self, rows=rows, labels=labels, order=order or self.order)

    @cached_property
    def by_class(self) -> dict[str, list[int]]:
        members = defaultdict(list)
        for index, label in enumerate(self.labels):
            members[label].append(index)
        return dict(members)

    def of_classes(self, classes: list[str], limit: int | None = None) -> Self:
        """The first `limit` examples of each of `classes`."""
        return self.select((i for name in classes for i in self.by_class.get(name, [])[:limit]), classes)

    def exist(self) -> bool:
        """False once a user has deleted their files."""
        return all(Path(path).exists() for path in self._paths)

    @cached_property
    def _paths(self) -> set[str | Path]:
        images = map(self._unread, self.rows)
        places = ((image.archive or image).path if isinstance(image, File) else image for image in images)
        return {place for place in places if isinstance(place, str | Path)}

    def readable(self, skip_unreadable: bool) -> Self:
        """These examples, each decoded once to be sure that it can be."""
        if all(row in self.known_digests for row in self.rows):
            return self
        digests = pixel_digests(self.image, len(self), skip_unreadable)
        return replace(self.select(digests), known_digests={self.rows[i]: digest for i, digest in digests.items()})

    def canonical(self, skip_unreadable: bool) -> Self:
        """The readable examples by class and pixels, so that no file name, row order or format changes a result."""
        readable = self.readable(skip_unreadable)
        keys = list(zip(readable.labels, readable.digests(), strict=True))
        return readable.select(sorted(range(len(keys)), key=keys.__getitem__))

    def to_dataset(self) -> datasets.Dataset:
        """The columns `image` and `label`. A file on disk stays there, unless Arrow cannot hold its name."""

        def cell(index: int) -> Any:
            source = self.source(index)
            if isinstance(source, str) and source.isprintable():
                return {"path": source, "bytes": None}
            return {"path": None, "bytes": self._content(index)} if isinstance(source, str | bytes) else source

        features = datasets.Features({"image": datasets.Image(), "label": datasets.Value("string")})
        return datasets.Dataset.from_dict({"image": [*map(cell, range(len(self)))], "label": self.labels}, features)

    def in_row_order(self) -> Self:
        """In the order of the data's own rows, which is the one that version 0.1.0 learnt a data set in."""
        return self.select(sorted(range(len(self)), key=self.rows.__getitem__))

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for index, label in enumerate(self.labels):
            digest.update(hashlib.sha256(self._content(index)).digest() + label.encode())
        if self.annotations:
            digest.update(repr(self.label_names).encode() + self.annotated().values.tobytes())
        return digest.hexdigest()[:16]

    def _content(self, index: int) -> bytes:
        source = self.source(index)
        if isinstance(source, str | Path):
            return Path(source).read_bytes()
        return source if isinstance(source, bytes) else self.image(index).tobytes()
