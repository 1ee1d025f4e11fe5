"""`Examples`: images with class names. Labels are read at once; an image is decoded only when asked for."""

import hashlib
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import datasets
import numpy as np
from PIL import Image

from nhlora_hf.data.images import open_image, pixel_digests
from nhlora_hf.errors import require, require_known, shortlist

# The description of a data set that was made from files which all decoded.
DECODED_ONCE = "nhlora: all images are readable"
UNLABELED = "(none)"


def class_name(value: object) -> str:
    return unicodedata.normalize("NFC", str(value))


def column_values(dataset: datasets.Dataset, column: str) -> tuple[list[str], list[str]]:
    """Each row's value as a name, and the distinct names in the column's own order."""
    require_known([column], dataset.column_names, "column")
    feature = dataset.features[column]
    require(_holds_names(feature), f"column {column!r} holds {feature}; choose one of class labels, integers or text")
    values = dataset.with_format("arrow")[column].to_pylist()
    named = isinstance(feature, datasets.ClassLabel)
    require(
        None not in values and "" not in values and not (named and -1 in values),
        f"column {column!r} has rows without a value; filter them out, or use a labelled split",
    )
    names = {value: class_name(feature.int2str(value) if named else value) for value in sorted(set(values))}
    repeated = [name for name, count in Counter(names.values()).items() if count > 1]
    require(not (named and repeated), f"column {column!r} gives two labels the name {shortlist(repeated)}; rename one")
    return [names[value] for value in values], list(dict.fromkeys(names.values()))


def _holds_names(feature: Any) -> bool:
    return isinstance(feature, datasets.ClassLabel | datasets.Value) and any(
        kind in feature.dtype for kind in ("int", "string", "bool")
    )


def _only(candidates: list[str], dataset: datasets.Dataset, option: str) -> str:
    require(len(candidates) == 1, f"set {option} to one of {shortlist(candidates or dataset.column_names)}")
    return candidates[0]


class _Sources(Sequence[Any]):
    """An image column as bytes or paths."""

    def __init__(self, dataset: datasets.Dataset, column: str) -> None:
        self.rows = dataset.with_format(None).select_columns([column]).cast_column(column, datasets.Image(decode=False))
        self.column = column
        self.decoded_once = dataset.info.description == DECODED_ONCE

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: Any) -> Any:
        image = self.rows[row][self.column] or {}
        return image.get("bytes") or image.get("path") or b""


def _image_sources(dataset: datasets.Dataset, column: str | None) -> _Sources:
    require(isinstance(dataset, datasets.Dataset), f"expected a datasets.Dataset, not {type(dataset).__name__}")
    images = [name for name, feature in dataset.features.items() if isinstance(feature, datasets.Image)]
    column = column or _only(images, dataset, "image_column")
    require_known([column], dataset.column_names, "column")
    require(column in images, f"column {column!r} holds no images; cast it to datasets.Image()")
    return _Sources(dataset, column)


class _Joined(Sequence[Any]):
    def __init__(self, parts: Sequence["Examples"]) -> None:
        self.places = [(part.sources, row) for part in parts for row in part.rows]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, position: Any) -> Any:
        sources, row = self.places[position]
        return sources[row]


@dataclass(frozen=True)
class Examples:
    sources: Sequence[Any]
    rows: list[int]
    labels: list[str]
    order: list[str]
    split: str | None = None

    @classmethod
    def of(
        cls,
        dataset: datasets.Dataset,
        image_column: str | None = None,
        label_column: str | None = None,
        ignore: Collection[str] = (),
    ) -> Self:
        """Columns are inferred when only one fits."""
        sources = _image_sources(dataset, image_column)
        features = {name: feature for name, feature in dataset.features.items() if name not in ignore}
        labelled = [name for name, feature in features.items() if isinstance(feature, datasets.ClassLabel)]
        labelled = labelled or [name for name, feature in features.items() if _holds_names(feature)]
        labels, order = column_values(dataset, label_column or _only(labelled, dataset, "label_column"))
        return cls(sources, list(range(len(labels))), labels, order)

    @classmethod
    def unlabeled(cls, dataset: datasets.Dataset, image_column: str | None = None) -> Self:
        sources = _image_sources(dataset, image_column)
        return cls(sources, list(range(len(sources))), [UNLABELED] * len(sources), [UNLABELED])

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        labels = [label for part in parts for label in part.labels]
        order = list(dict.fromkeys(name for part in parts for name in part.classes))
        return cls(_Joined(parts), list(range(len(labels))), labels, order)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def classes(self) -> list[str]:
        present = set(self.labels)
        return [name for name in self.order if name in present]

    def image(self, index: int) -> Image.Image:
        return open_image(self.source(index), self.name(index))

    def source(self, index: int) -> Any:
        """An image as `open_image` takes it."""
        return self.sources[self.rows[index]]

    def name(self, index: int) -> str:
        """What messages call an image."""
        source = self.source(index)
        return source if isinstance(source, str) else f"row {self.rows[index]}, of class {self.labels[index]}"

    def digests(self) -> list[bytes]:
        """A digest of each image's pixels."""
        return list(pixel_digests(self.image, len(self), False).values())

    def select(self, indices: Iterable[int], order: list[str] | None = None) -> Self:
        chosen = list(indices)
        rows, labels = [self.rows[i] for i in chosen], [self.labels[i] for i in chosen]
        return replace(self, rows=rows, labels=labels, order=order or self.order)

    @cached_property
    def _by_class(self) -> dict[str, list[int]]:
        members = defaultdict(list)
        for index, label in enumerate(self.labels):
            members[label].append(index)
        return dict(members)

    def of_classes(self, classes: list[str], limit: int | None = None) -> Self:
        """The first `limit` examples of each of `classes`."""
        return self.select((i for name in classes for i in self._by_class.get(name, [])[:limit]), classes)

    def hold_out(self, fraction: float, seed: int, limit: int | None = None) -> tuple[Self, Self]:
        """A seeded, stratified split into (kept, held). Every class keeps at least one example."""
        generator, held = np.random.default_rng(seed), set()
        for name in self.classes:
            members = self._by_class[name]
            held.update(generator.permutation(members)[: int(fraction * len(members))][:limit].tolist())
        return self.select(i for i in range(len(self)) if i not in held), self.select(sorted(held))

    def exist(self) -> bool:
        """False once a user has deleted their files."""
        return all(Path(path).exists() for path in self._paths)

    @cached_property
    def _paths(self) -> list[str]:
        return [source for row in self.rows if isinstance(source := self.sources[row], str)]

    def readable(self, skip_unreadable: bool) -> Self:
        if isinstance(self.sources, _Sources) and self.sources.decoded_once:
            return self
        return self.select(pixel_digests(self.image, len(self), skip_unreadable))

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for row, label in zip(self.rows, self.labels, strict=True):
            source = self.sources[row]
            content = source if isinstance(source, bytes) else Path(source).read_bytes()
            digest.update(hashlib.sha256(content).digest() + label.encode())
        return digest.hexdigest()[:16]
