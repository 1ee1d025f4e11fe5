"""Several labels on an image: for each image and label, whether it is there, is not there, or was not annotated."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from nhlora_hf.data.columns import LABEL_TITLES, SUBJECT_TITLES, class_name, only_column, titled
from nhlora_hf.data.lazy import datasets
from nhlora_hf.data.splits import NoLabelsError
from nhlora_hf.errors import require, require_known

UNKNOWN = -1
MAX_CELLS = 20_000_000  # images times labels, in one round
SEPARATORS = re.compile(r"[|;,]")


class Statement(NamedTuple):
    """What the data says of one image. Without `absent`, all other labels that the data mentions are absent."""

    present: Collection[str]
    absent: Collection[str] | None = None


@dataclass(frozen=True, eq=False)
class Annotations:
    """`values` [images, labels] are 1, 0 or `UNKNOWN`."""

    names: list[str]
    values: np.ndarray

    @classmethod
    def of(cls, statements: Sequence[Statement | None]) -> Self:
        """None stands for an image that was not annotated."""
        names = sorted({name for own in statements if own for name in (*own.present, *(own.absent or ()))})
        if not names:
            raise NoLabelsError(
                "no image has a label; give each a list of its labels, or a 0 or 1 in a column for each"
            )
        require(
            len(statements) * len(names) <= MAX_CELLS,
            f"{len(statements):,} images with {len(names):,} labels are over the limit of {MAX_CELLS:,} annotations",
        )
        columns = {name: column for column, name in enumerate(names)}
        values = np.full((len(statements), len(names)), UNKNOWN, np.int8)
        for row, own in zip(values, statements, strict=True):
            if own:
                row[slice(None) if own.absent is None else [columns[name] for name in own.absent]] = 0
                row[[columns[name] for name in own.present]] = 1
        return cls(names, values)

    def of_labels(self, names: Sequence[str]) -> np.ndarray:
        """[images, len(names)]."""
        columns = {name: column for column, name in enumerate(self.names)}
        padded = np.pad(self.values, ((0, 0), (0, 1)), constant_values=UNKNOWN)
        return padded[:, [columns.get(name, -1) for name in names]]

    def renamed(self, rename: Mapping[str, str]) -> Self:
        """Two labels that get one name are there if either is."""
        new = [rename.get(name, name) for name in self.names]
        names = sorted(set(new))
        return type(self)(names, np.stack([self.values[:, np.equal(new, name)].max(axis=1) for name in names], axis=1))

    def shown(self, image: int) -> list[str]:
        return [self.names[column] for column in np.flatnonzero(self.values[image] > 0)]


def dataset_annotations(dataset: Any, label_column: str | None, ignore: Collection[str]) -> Annotations:
    """Of a `datasets.Dataset`, whose class labels are numbers with names."""
    columns = {}
    for name, feature in dataset.features.items():
        element = getattr(feature, "feature", feature)
        if name not in ignore and isinstance(element, datasets.ClassLabel | datasets.Value):
            cells = dataset.with_format("arrow")[name].to_pylist()
            columns[name] = [_named(cell, element.names) for cell in cells] if hasattr(element, "names") else cells
    return column_annotations(columns, label_column)


def _named(cell: Any, names: list[str]) -> list[str] | None:
    if cell is None or cell == -1:
        return None
    numbers = cell if isinstance(cell, list) else [cell]
    require(all(own in range(len(names)) for own in numbers), f"the labels {cell!r:.60} have no names in the data set")
    return [names[number] for number in numbers]


def column_annotations(columns: Mapping[str, Sequence[Any]], label_column: str | None) -> Annotations:
    """From the column of labels, or else from a column of zeros and ones for each label."""
    plain = {
        name: [cell.tolist() if hasattr(cell, "tolist") else cell for cell in own] for name, own in columns.items()
    }
    flags = [name for name, cells in plain.items() if all(_is_blank(cell) or cell in (0, 1) for cell in cells)]
    lists = [name for name, cells in plain.items() if any(isinstance(cell, list | tuple | set) for cell in cells)]
    fitting = titled(plain, [*LABEL_TITLES, *SUBJECT_TITLES]) or lists
    if not (label_column or fitting) and flags:
        return Annotations.of([_flagged(flags, cells) for cells in zip(*map(plain.get, flags), strict=True)])  # type: ignore[arg-type]
    if not plain:
        raise NoLabelsError("the images have no labels")
    column = label_column or only_column(fitting, plain, "label_column")
    require_known([column], plain, "column")
    cells = plain[column]
    if _are_multi_hot(cells):
        return Annotations.of([None if cell is None else _flagged(map(str, range(len(cell))), cell) for cell in cells])
    return Annotations.of([None if _is_blank(cell) else Statement(_labels_in(cell, column)) for cell in cells])


def _is_blank(cell: Any) -> bool:
    return cell is None or cell == "" or cell != cell  # NaN is pandas' empty cell


def _flagged(names: Iterable[str], cells: Iterable[Any]) -> Statement:
    pairs = [(class_name(name), cell) for name, cell in zip(names, cells, strict=True)]
    return Statement([name for name, cell in pairs if cell == 1], [name for name, cell in pairs if cell == 0])


def _are_multi_hot(cells: list[Any]) -> bool:
    """Vectors of zeros and ones, as transformers takes labels. A list of the labels 0 and 1 never repeats one."""
    vectors = [cell for cell in cells if cell is not None]
    if not all(isinstance(cell, list | tuple) and all(own in (0, 1) for own in cell) for cell in vectors):
        return False
    is_no_list = any(len(set(cell)) < len(cell) or any(type(own) is not int for own in cell) for cell in vectors)
    return len(set(map(len, vectors))) == 1 and is_no_list


def _labels_in(cell: Any, column: str) -> list[str]:
    labels = list(cell) if isinstance(cell, list | tuple | set) else [cell]
    require(
        all(isinstance(label, str | int) for label in labels),
        f"column {column!r} must hold lists of names or whole numbers, but has {cell!r:.60}",
    )
    parts = [part.strip() for part in SEPARATORS.split(cell)] if isinstance(cell, str) else labels
    return [class_name(part) for part in parts if part != ""]
