"""Images and labels as Python programs hold them: arrays, lists, dicts and streams."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from typing import Any

from PIL import Image

from nhlora_hf.data.annotations import Annotations, column_annotations, dataset_annotations
from nhlora_hf.data.columns import (
    IMAGE_TITLES,
    LABEL_TITLES,
    SpooledColumn,
    as_source,
    names_an_image,
    only_column,
    require_titled_labels,
    titled,
    value_names,
)
from nhlora_hf.data.examples import UNLABELED, Examples, Listed
from nhlora_hf.data.lazy import datasets
from nhlora_hf.data.sequences import Spool
from nhlora_hf.data.splits import SPLITS, LoadOptions, NoLabelsError
from nhlora_hf.errors import NHLoraError, require, require_known

MAX_STREAMED_ROWS = 10_000_000  # so that a stream without an end cannot fill the disk unnoticed
FORMS = "a path, a Dataset, (images, labels), a list of (image, label) pairs, or a dict from class names to images"
logger = logging.getLogger(__name__)


def has_splits(data: Any) -> bool:
    """Whether a dict maps split names to data, and not columns or classes to their values."""
    if not isinstance(data, Mapping) or not data:
        return False
    if all(isinstance(part, datasets.Dataset | datasets.IterableDataset | Examples) for part in data.values()):
        return True
    return all(str(name).lower() in SPLITS and not _are_images(part) for name, part in data.items())


def examples_in_memory(data: Any, reading: LoadOptions) -> Examples:
    """One split's images and labels, in the order given."""
    if isinstance(data, Examples):
        return data
    if isinstance(data, datasets.Dataset | SpooledColumn):
        if reading.unlabeled:
            return Examples.unlabeled(data, reading.image_column)
        if reading.multi_label:
            examples = Examples.unlabeled(data, reading.image_column)
            table: Any = examples.sources
            return _annotated(examples, dataset_annotations(table.dataset, reading.label_column, [table.column]))
        return Examples.of(data, reading.image_column, reading.label_column, [*filter(None, [reading.task_column])])
    columns = _columns(data, reading)
    require(any(map(len, columns.values())), "the data holds no images")
    image_column, fitting = _image_column(columns, reading.image_column)
    others = {name: values for name, values in columns.items() if name != image_column and name not in fitting}
    cells = columns[image_column]
    images = Listed(cells if isinstance(cells, Spool) else [as_source(image) for image in cells], others)
    if reading.multi_label and not reading.unlabeled:
        annotations = column_annotations(others, reading.label_column)
        require(
            len(annotations.values) == len(images),
            f"there are {len(images):,} images, but {len(annotations.values):,} rows of labels",
        )
        return _annotated(
            Examples(images, list(range(len(images))), [UNLABELED] * len(images), [UNLABELED]), annotations
        )
    labels, order = ([UNLABELED] * len(images), [UNLABELED]) if reading.unlabeled else _labels(others, reading)
    require(len(labels) == len(images), f"there are {len(images):,} images, but {len(labels):,} labels")
    return Examples(images, list(range(len(images))), labels, order)


def _annotated(examples: Examples, annotations: Annotations) -> Examples:
    kept = examples.with_annotations(annotations)
    if len(kept) < len(examples):
        logger.warning("left out rows that have no label (%s)", f"{len(examples) - len(kept):,}")
    return kept


def streamed_images(stream: Any, image_column: str | None) -> Iterator[Any]:
    """The images of an `IterableDataset`, one at a time."""
    for row in _undecoded(stream):
        if image_column not in row:
            image_column, _ = _image_column({name: [cell] for name, cell in row.items()}, image_column)
        yield as_source(row[image_column])


def _image_column(columns: Mapping[str, Sequence[Any]], given: str | None) -> tuple[str, list[str]]:
    """The one to read, and all that hold images."""
    fitting = [name for name, values in columns.items() if _are_images(values)]
    chosen = given or only_column(titled(fitting or columns, IMAGE_TITLES) or fitting, columns, "image_column")
    require_known([chosen], columns, "column")
    return chosen, fitting


def _labels(columns: dict[str, Sequence[Any]], reading: LoadOptions) -> tuple[list[str], list[str]]:
    fitting = [name for name in columns if name != reading.task_column]
    if not fitting:
        raise NoLabelsError(f"the images have no labels; give {FORMS}")
    column = reading.label_column or require_titled_labels(
        only_column(titled(fitting, LABEL_TITLES) or fitting, columns, "label_column")
    )
    require_known([column], columns, "column")
    if all(value is None for value in columns[column]):
        raise NoLabelsError(f"column {column!r} has no values; use a labelled split")
    return value_names(columns[column], f"column {column!r}")


def _columns(data: Any, reading: LoadOptions) -> dict[str, Sequence[Any]]:
    if hasattr(data, "columns") and hasattr(data, "items"):  # a pandas DataFrame
        return {str(name): list(values) for name, values in data.items()}
    if isinstance(data, Mapping):
        return _dict_columns(data, reading)
    require(_is_collection(data), f"cannot read data from a {type(data).__name__}; give {FORMS}")
    if _is_images_and_labels(data):
        return {"image": list(data[0]), "label": list(data[1])}
    if not hasattr(data, "__len__"):
        return _with_class_names(_streamed_columns(_undecoded(data)), getattr(data, "features", None) or {})
    rows = list(map(_cells, _rows(data)))
    require(all(row.keys() == rows[0].keys() for row in rows if row.keys() <= {"image", "label"}), f"expected {FORMS}")
    columns: dict[str, Sequence[Any]] = {str(name): [row.get(name) for row in rows] for name in (rows or [{}])[0]}
    return _with_class_names(columns, getattr(data, "features", None) or {})


def _cells(row: Any) -> Mapping[Any, Any]:
    """A row by column: from a dict, a pair or a lone image."""
    if isinstance(row, Mapping):
        return row
    if not isinstance(row, tuple | list):
        return {"image": row}
    require(len(row) == 2, f"expected {FORMS}")
    return {"image": row[0], "label": row[1]}


def _undecoded(stream: Any) -> Any:
    """A stream that gives its images as their files' bytes, which are far smaller than their pixels."""
    if isinstance(stream, datasets.IterableDataset):
        for name, feature in (stream.features or {}).items():
            if isinstance(feature, datasets.Image) and feature.decode:
                stream = stream.cast_column(name, datasets.Image(decode=False))
    return stream


def _streamed_columns(stream: Iterable[Any]) -> dict[str, Sequence[Any]]:
    """A stream is read once. Its images go to disk, since learning passes over them several times."""
    columns: dict[Any, Any] = {}
    for count, row in enumerate(map(_cells, stream)):
        if count == MAX_STREAMED_ROWS:
            raise NHLoraError(f"the stream is over the limit of {MAX_STREAMED_ROWS:,} images; shorten it with `take`")
        columns = columns or {name: Spool() if _is_image(cell) else [] for name, cell in row.items()}
        for name, cells in columns.items():
            cells.append(as_source(row.get(name)) if isinstance(cells, Spool) else row.get(name))
    return {str(name): cells for name, cells in columns.items()}


def _dict_columns(data: Mapping[Any, Any], reading: LoadOptions) -> dict[str, Sequence[Any]]:
    if not any(map(_is_collection, data.values())):
        return {"image": list(data), "label": list(data.values())}
    require(all(map(_is_collection, data.values())), f"the dict mixes lists with single values; give {FORMS}")
    lists = {name: _rows(values) for name, values in data.items()}
    named = reading.image_column or titled(map(str, lists), IMAGE_TITLES[:1])
    by_class = all(_are_images(values) for values in lists.values() if values)
    if by_class and not reading.image_column and not (named and len(lists) == 1):
        labels = [name for name, images in lists.items() for _ in images]
        return {"image": [image for images in lists.values() for image in images], "label": labels}
    return {str(name): values for name, values in lists.items()}


def _with_class_names(columns: dict[str, Sequence[Any]], features: Any) -> dict[str, Sequence[Any]]:
    """A stream gives class labels as numbers, and -1 for none."""
    for name in columns:
        feature: Any = features.get(name) if isinstance(features, Mapping) else None
        if isinstance(feature, datasets.ClassLabel):
            names = dict(enumerate(feature.names))
            columns[name] = [None if value is None else names.get(int(value)) for value in columns[name]]
        elif isinstance(getattr(feature, "feature", None), datasets.ClassLabel):
            columns[name] = [None if cell is None else feature.feature.int2str(cell) for cell in columns[name]]
    return columns


def _rows(data: Any) -> list[Any]:
    # A torch data set has no __iter__.
    return list(data) if isinstance(data, Iterable) else [data[row] for row in range(len(data))]


def _is_collection(value: Any) -> bool:
    sized = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    single = isinstance(value, str | bytes) or getattr(value, "ndim", 1) == 0
    return (sized or isinstance(value, Iterable)) and not single


def _is_image(value: Any) -> bool:
    is_file = isinstance(value, bytes | PathLike) or (isinstance(value, dict) and "bytes" in value)
    return is_file or isinstance(value, Image.Image) or names_an_image(value) or getattr(value, "ndim", 0) in (2, 3)


def _are_images(values: Any) -> bool:
    return _is_collection(values) and hasattr(values, "__len__") and _is_image(next(iter(values), None))


def _is_images_and_labels(data: Any) -> bool:
    """Two pairs are also two lists; but then each starts with an image."""
    two_lists = isinstance(data, tuple | list) and len(data) == 2 and all(map(_is_collection, data))
    if not two_lists or isinstance(data[1], Mapping):
        return False
    return not _are_images(data[1]) and not (_is_image(data[0]) and _is_image(data[1]) and data[0].ndim == data[1].ndim)
