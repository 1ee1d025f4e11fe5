"""The columns of a `datasets.Dataset`: which hold the images and the labels, and what they hold."""

from __future__ import annotations

import shlex
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from os.path import expanduser
from typing import Any

from nhlora_hf.data.lazy import datasets
from nhlora_hf.data.sequences import Spool
from nhlora_hf.data.splits import NoLabelsError, words
from nhlora_hf.data.tree import IMAGE_SUFFIXES
from nhlora_hf.errors import NHLoraError, require, require_known, shortlist

# The titles that people give a column. Those of an earlier line beat those of a later one.
LABEL_TITLES = (
    "label labels choice choices",
    "labelname classname categoryname",
    "class category target",
    "classid labelid categoryid",
)
# These name the labels only where no other column could.
SUBJECT_TITLES = ("species breed diagnosis defect defecttype tag tags classification classes categories groundtruth y",)
IMAGE_TITLES = (
    "file filepath path imagepath imgpath imagefile image images img",
    "filename filenames imagename imagefilename photo picture",
    "imageid imgid url imageurl",
    "id",
)
SEVERAL = ", unless you start an adapter with `nhlora learn --multi_label`"
NOT_LABELS = {"predicted", "prediction", "pred", "suggested", "score", "confidence", "source", "by", "date", "time"}


def titled(columns: Iterable[str], titles: Sequence[str]) -> list[str]:
    """The columns with the best of some titles, whatever their case and punctuation.

    Args:
        columns: The names to choose among.
        titles: `LABEL_TITLES` or `IMAGE_TITLES`.
    """
    plain = {column: "".join(words(column)) for column in columns}
    return next(filter(None, ([name for name in plain if plain[name] in line.split()] for line in titles)), [])


def mentions_labels(title: str) -> bool:
    """Whether a title such as `fine_label` or `corrected class` speaks of labels, and not of a model's output."""
    own = set(words(title))
    return bool(own & {"label", "labels", "class"}) and not own & NOT_LABELS


def only_column(candidates: list[str], columns: Collection[str], option: str) -> str:
    """The one candidate, or an error that asks the user to choose.

    Args:
        candidates: The columns that fit.
        columns: All of them, which are offered if none fits.
        option: `image_column` or `label_column`.
    """
    require(len(candidates) == 1, f"set {option} to one of {shortlist(candidates or columns)}")
    return candidates[0]


def names_an_image(value: object) -> bool:
    """Whether a value is a path or an address with an image's extension."""
    return isinstance(value, str) and any(part.endswith(IMAGE_SUFFIXES) for part in value.lower().split("?"))


def class_name(value: object) -> str:
    """A label as text in NFC. The bytes of a folder's name that are not UTF-8 become escapes, as in `caf\\xe9`."""
    text = str(value)
    try:
        encoded = text.encode(errors="surrogateescape")
    except UnicodeEncodeError:  # half a character, which JSON allows
        encoded = text.encode(errors="backslashreplace")
    return unicodedata.normalize("NFC", encoded.decode(errors="backslashreplace"))


def value_names(values: Sequence[Any], what: str) -> tuple[list[str], list[str]]:
    """Each value as a name, and the distinct names in the order of the values.

    Args:
        values: Text, whole numbers or truth values, perhaps as NumPy's or torch's scalars.
        what: What an error calls them.
    """
    plain = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    plain = [value[0] if isinstance(value, list) and len(value) == 1 else value for value in plain]
    plain = [int(value) if isinstance(value, float) and value.is_integer() else value for value in plain]
    for row, value in enumerate(plain):
        if value == "" or not isinstance(value, str | int):
            found = "several labels: " if isinstance(value, list | tuple) and value else ""
            raise NHLoraError(
                f"{what} must hold one name or whole number for each image, but row {row} has {found}{value!r:.60}"
                + (SEVERAL if found else "")
            )
    order = sorted(set(plain), key=lambda value: (isinstance(value, str), value))
    return list(map(class_name, plain)), list(dict.fromkeys(map(class_name, order)))


def column_values(dataset: datasets.Dataset, column: str) -> tuple[list[str], list[str]]:
    """Each row's value as a name, and the distinct names in the column's own order."""
    require_known([column], dataset.column_names, "column")
    feature = dataset.features[column]
    is_list = _holds_names(getattr(feature, "feature", None))
    feature = feature.feature if is_list else feature
    require(_holds_names(feature), f"column {column!r} holds {feature}; choose one of class labels, integers or text")
    values = dataset.with_format("arrow")[column].to_pylist()
    if is_list:
        several = sum(len(value or ()) > 1 for value in values)
        require(
            not several, f"{several:,} rows have several labels in {column!r}, and an image can have only one{SEVERAL}"
        )
        values = [value[0] if value else None for value in values]
    named = isinstance(feature, datasets.ClassLabel)
    distinct, missing = set(values), {None, "", -1} if named else {None, ""}
    if distinct & missing:
        kind = NoLabelsError if distinct <= missing else NHLoraError
        raise kind(f"column {column!r} has rows without a value; filter them out, or use a labelled split")
    require(
        not named or all(0 <= value < feature.num_classes for value in distinct),
        f"column {column!r} has numbers that its list of class names does not reach; mend the list",
    )
    names = {value: class_name(feature.int2str(value) if named else value) for value in sorted(distinct)}
    repeated = [name for name, count in Counter(names.values()).items() if count > 1]
    require(not (named and repeated), f"column {column!r} gives two labels the name {shortlist(repeated)}; rename one")
    return [names[value] for value in values], list(dict.fromkeys(names.values()))


def label_column_of(dataset: datasets.Dataset, ignore: Collection[str]) -> str:
    """The one `ClassLabel` column, else the column of integers or text that is titled as labels are.

    Args:
        dataset: Any data set.
        ignore: Columns that are known to be something else.
    """
    features = {name: feature for name, feature in dataset.features.items() if name not in ignore}
    fitting = [name for name, feature in features.items() if isinstance(feature, datasets.ClassLabel)]
    if not fitting:
        fitting = [name for name in features if _holds_names(features[name]) and not _holds_paths(dataset, name)]
    if not fitting and not titled(features, LABEL_TITLES):
        raise NoLabelsError(f"no column holds labels; set label_column to one of {shortlist(dataset.column_names)}")
    chosen = titled(fitting, LABEL_TITLES) or fitting or titled(features, LABEL_TITLES)
    column = only_column(chosen, dataset.column_names, "label_column")
    return column if isinstance(features[column], datasets.ClassLabel) else require_titled_labels(column)


def require_titled_labels(column: str) -> str:
    """Refuse to infer the labels from a column such as `photographer`, even if it is the only one that fits."""
    require(
        titled([column], [*LABEL_TITLES, *SUBJECT_TITLES]) or mentions_labels(column),
        f"no column is titled as labels are; if {column!r} holds them, pass --label_column {shlex.quote(column)}",
    )
    return column


def _holds_names(feature: Any) -> bool:
    return isinstance(feature, datasets.ClassLabel | datasets.Value) and any(
        kind in feature.dtype for kind in ("int", "string", "bool")
    )


def _holds_paths(dataset: datasets.Dataset, column: str) -> bool:
    text = _is_value(dataset.features[column], "string")
    return text and any(map(names_an_image, dataset.with_format(None).select_columns([column])[:20][column]))


def _is_value(feature: Any, kind: str) -> bool:
    return isinstance(feature, datasets.Value) and kind in feature.dtype


def _holds_files(feature: Any) -> bool:
    return _is_value(feature, "binary") or (isinstance(feature, dict) and "bytes" in feature)


def _pixel_type(feature: Any) -> str | None:
    """The type of the numbers in a column of arrays with two or three axes."""
    if isinstance(feature, datasets.Array2D | datasets.Array3D):
        return str(feature.dtype)
    axes = 0
    while hasattr(feature, "feature"):
        feature, axes = feature.feature, axes + 1
    return feature.dtype if axes in (2, 3) and (_is_value(feature, "int") or _is_value(feature, "float")) else None


class ImageColumn(Sequence[Any]):
    """A data set's images as bytes, paths or arrays. None is decoded, and nothing is written to a cache."""

    def __init__(self, dataset: datasets.Dataset, column: str | None) -> None:
        features = dataset.features
        kinds = [
            [name for name in features if isinstance(features[name], datasets.Image)],
            [name for name in features if _holds_files(features[name])],
            [name for name in features if _pixel_type(features[name])],
        ]
        if column is None:
            fitting = next(filter(None, kinds), None) or [name for name in features if _holds_paths(dataset, name)]
            column = only_column(titled(fitting, IMAGE_TITLES) or fitting, features, "image_column")
        require_known([column], dataset.column_names, "column")
        require(
            any(column in kind for kind in kinds) or _is_value(features[column], "string"),
            f"column {column!r} holds no images; choose one of images, bytes, paths or arrays",
        )
        require(
            dataset.format["type"] != "custom",
            "the data set has a transform, which would be ignored. Apply it with `map`, or remove it with "
            "`with_format(None)` to read the stored images",
        )
        self.dataset, self.column = dataset.with_format(None), column
        self.rows: Any = self.dataset.select_columns([column])
        if column in kinds[0]:
            self.rows = self.rows.cast_column(column, datasets.Image(decode=False))
        elif column in kinds[2]:
            self.rows = self.rows.with_format("numpy", dtype=_pixel_type(features[column]))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: Any) -> Any:
        return as_source(self.rows[row][self.column])


class SpooledColumn(ImageColumn):
    """The images of a table that is too large for memory, on disk. `dataset` has its other columns."""

    def __init__(self, images: Spool, others: datasets.Dataset, column: str) -> None:
        self.rows, self.dataset, self.column = images, others, column

    def __getitem__(self, row: Any) -> Any:
        return self.rows[row]


def image_column_of(table: datasets.Dataset | SpooledColumn, column: str | None) -> ImageColumn:
    return table if isinstance(table, SpooledColumn) else ImageColumn(table, column)


def as_source(image: Any) -> Any:
    """An image in any of the forms that a cell may hold, as `open_image` takes it.

    Args:
        image: A path, bytes, a dict of those two, a PIL image, an array, or None, which will be unreadable.
    """
    if isinstance(image, dict):
        image = image.get("bytes") or image.get("path")
    if isinstance(image, str) or hasattr(image, "__fspath__"):
        return expanduser(image) or b""  # noqa: PTH111 (leaves an unknown ~user as it is)
    return b"" if image is None else image
