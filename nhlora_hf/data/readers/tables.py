"""The formats `parquet` and `saved`: images inside Parquet files, and in folders written by `save_to_disk`."""

from __future__ import annotations

import io
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from nhlora_hf.data.columns import ImageColumn, SpooledColumn, as_source, titled
from nhlora_hf.data.lazy import datasets
from nhlora_hf.data.readers.rows import AmbiguousError, Choice, Rule
from nhlora_hf.data.readers.split_column import SPLIT_TITLES, split_column, splits_of
from nhlora_hf.data.sequences import Spool
from nhlora_hf.data.splits import LoadOptions, split_in
from nhlora_hf.data.tree import File, Folder
from nhlora_hf.errors import NHLoraError, as_user_error, first_line, require, shortlist

TableReaders = dict[str | None, Callable[[], "datasets.Dataset | SpooledColumn"]]
DAMAGE = (pa.ArrowException, OSError, ValueError, TypeError, KeyError)  # what a damaged table raises
TABLE_FORMATS = ("parquet", "saved")
MAX_HELD_BYTES = 2**26  # of Parquet files. The images of larger ones are kept on disk
CHUNK_ROWS = 256
MAX_STRAYS = 10  # image files beside a saved data set


@dataclass(frozen=True)
class Tables:
    format: str
    splits: TableReaders
    left_out: dict[Rule, list[str]] = field(default_factory=dict)


def open_parquet(file: File) -> pq.ParquetFile:
    """A Parquet file, of which only the footer has been read."""
    with as_user_error(f"cannot read the Parquet file {file.path}", pa.ArrowException, OSError, UnicodeError):
        return pq.ParquetFile(
            io.BytesIO(file.read()) if file.archive else file.path, buffer_size=2**20, pre_buffer=False
        )


def holds_images(file: File) -> bool:
    """Whether a file is a Parquet table with a column of images. One that only names files is a label sheet."""
    return file.suffix == ".parquet" and any(map(_may_be_images, open_parquet(file).schema_arrow.types))


def _may_be_images(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return str(kind).count("list<") in (2, 3) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def image_tables(root: Folder) -> list[File]:
    """The Parquet files of images under a folder. A damaged one is an error, unless it is a stray among image files."""
    tables, damaged = [], []
    for file in root.all_files:
        try:
            tables += [file] if holds_images(file) else []
        except NHLoraError as error:
            damaged.append(error)
    if damaged and (tables or not root.images):
        raise damaged[0]
    return tables


def read_tables(entry: File | Folder, reading: LoadOptions) -> Tables | None:
    """The data sets that `save_to_disk` wrote, or the Parquet files that hold images. None if there are neither."""
    if reading.format not in (None, *TABLE_FORMATS):
        return None
    if isinstance(entry, File):
        splits = _parquet_splits([entry], entry.path.parent, reading) if holds_images(entry) else {}
        # A file that the user has named is read whatever its name says.
        found = Tables("parquet", splits if len(splits) > 1 else {None: splits.popitem()[1]}) if splits else None
    elif reading.format != "parquet" and (saved := saved_folders(entry)):
        inside = [file for folder in saved for file in folder.all_files]
        found = _accounted(Tables("saved", saved_splits(saved)), entry, inside, reading)
    elif tables := image_tables(entry):
        found = _accounted(Tables("parquet", _parquet_splits(tables, entry.path, reading)), entry, tables, reading)
    else:
        found = None
    fits = reading.format is None or (found and found.format == reading.format)
    require(fits, f"{entry.path} holds no table of images in the format {reading.format}; leave out --format")
    return found


def _accounted(tables: Tables, root: Folder, used: list[File], reading: LoadOptions) -> Tables:
    """Count the other files. A few images, such as a data set card's, are left out; more are another reading."""
    others = sorted(set(root.all_files) - set(used), key=lambda file: file.path)
    tables.left_out[Rule.NO_IMAGE] = [str(file.path) for file in others if file.is_sidecar]
    if tables.format == "parquet" and any(map(_points_at_files, used)):
        return tables
    images = [file for file in others if not file.is_sidecar]
    tables.left_out[Rule.BESIDE_TABLE] = [str(file.path) for file in images]
    in_classes = sum(count > 1 for count in Counter(file.path.parent for file in images).values()) > 1
    rows = sum(open_parquet(file).metadata.num_rows for file in used) if tables.format == "parquet" else MAX_STRAYS
    if images and not reading.format and (in_classes or len(images) >= rows):
        names = shortlist([str(file.path) for file in used], 3)
        raise AmbiguousError(
            f"{root.path} can be read in two ways: as {len(images):,} image files, or as the rows of {names}",
            [Choice(format=name) for name in (tables.format, "folders")],
        )
    return tables


def _parquet_splits(tables: list[File], root: Path, reading: LoadOptions) -> TableReaders:
    """A reader for each split that the files' paths mention, or else that a column states."""
    splits = [split_in(str(file.path.relative_to(root))) for file in tables]
    if len(set(splits)) == 1 and (stated := _stated_splits(tables, reading)):
        read = partial(read_parquet, tables, root, reading.image_column)
        return {split: partial(read, [own == split for own in stated]) for split in dict.fromkeys(stated)}
    files: dict[str | None, list[File]] = defaultdict(list)
    for file, split in zip(tables, splits, strict=True):
        files[split or ("train" if any(splits) else None)].append(file)
    return {split: partial(read_parquet, own, root, reading.image_column) for split, own in files.items()}


def _stated_splits(tables: list[File], reading: LoadOptions) -> list[str]:
    """Each row's split, if a column of text assigns the rows to several."""
    stated: list[str] = []
    for file in tables:
        table = open_parquet(file)
        names = titled(table.schema_arrow.names, SPLIT_TITLES)
        names = [name for name in names if name not in (reading.label_column, reading.task_column)]
        with as_user_error(f"cannot read the Parquet file {file.path}", *DAMAGE):
            cells = table.read(names).to_pydict() if names else {}
        columns = {name: [str(cell or "") for cell in own] for name, own in cells.items()}
        if not (column := split_column(columns, None)):
            return []
        stated += [split or "train" for split in splits_of(column, columns[column], str(file.path))]
    return stated if len(set(stated)) > 1 else []


def _points_at_files(file: File) -> bool:
    try:
        first = next(open_parquet(file).iter_batches(1), None)
    except (pa.ArrowException, OSError):
        return False  # reading it whole will say why
    cells = first.to_pylist()[0].values() if first else []
    return any(isinstance(cell, dict) and cell.get("path") and not cell.get("bytes") for cell in cells)


def read_parquet(
    files: list[File], root: Path, image_column: str | None, wanted: list[bool] | None = None
) -> datasets.Dataset | SpooledColumn:
    """The files' rows. `load_dataset` would leave a copy of every image in its cache.

    Args:
        files: The Parquet files of one split.
        root: The data's folder. Paths in the table may start there, and folders below it may be partitions.
        image_column: Needed only if several columns hold images.
        wanted: Whether to keep each row. By default all are kept.
    """
    is_large, marks = sum(file.size for file in files) > MAX_HELD_BYTES, iter(wanted or ())
    images, parts = Spool(), []
    with _naming(files):
        for file in files:
            for table in _chunks(file) if is_large else [open_parquet(file).read()]:
                table = _plain_table(table, file, root)
                if wanted:
                    table = table.filter(pa.array(list(islice(marks, len(table))), pa.bool_()))
                part = datasets.Dataset(table)
                if is_large:
                    column = ImageColumn(part, image_column)
                    image_column = column.column
                    for source in column.rows[image_column][:] if len(part) else ():
                        images.append(as_source(source))
                    part = part.remove_columns(image_column)
                parts.append(part)
        if all(part.features == parts[0].features for part in parts):
            whole = datasets.Dataset(pa.concat_tables([part.data.table for part in parts]))
        else:
            whole = _joined_by_name(parts)
    return SpooledColumn(images, whole, str(image_column)) if is_large else whole


@contextmanager
def _naming(files: list[File]) -> Iterator[None]:
    """Around reading them. An error of our own already says what to do."""
    try:
        yield
    except NHLoraError:
        raise
    except DAMAGE as error:
        names = shortlist([str(file.path) for file in files], 3)
        raise NHLoraError(f"cannot read the Parquet files {names} ({first_line(error)})") from error


def _chunks(file: File) -> Iterator[pa.Table]:
    parquet = open_parquet(file)
    for batch in parquet.iter_batches(CHUNK_ROWS, use_threads=False):
        yield pa.Table.from_batches([batch], parquet.schema_arrow)


def _plain_table(table: pa.Table, file: File, root: Path) -> pa.Table:
    """Without pandas' index and categories, with Spark's `label=cat/` as a column, and with paths that open."""
    table.validate(full=True)
    table = table.drop_columns([name for name in table.column_names if name.startswith("__index_level_")])
    for position, own in enumerate(table.schema):
        column = table[position]
        if pa.types.is_dictionary(own.type):
            table = table.set_column(position, own.name, column.cast(own.type.value_type))
        elif _lacks_bytes(column):
            cells = [cell and _located(cell, [file.path.parent, root]) for cell in column.to_pylist()]
            table = table.set_column(position, own.name, pa.array(cells, datasets.Image.pa_type))
    for name, equals, value in (part.partition("=") for part in file.path.relative_to(root).parent.parts):
        if equals and name not in table.column_names:
            table = table.append_column(name, pa.array([unquote(value)] * len(table), pa.string()))
    return table


def _lacks_bytes(column: pa.ChunkedArray) -> bool:
    images = pa.types.is_struct(column.type) and {part.name for part in column.type} == {"bytes", "path"}
    return images and column.flatten()[column.type.get_field_index("bytes")].null_count > 0


def _located(cell: dict, folders: list[Path]) -> dict:
    places = [] if cell["bytes"] or not cell["path"] else [folder / cell["path"] for folder in folders]
    return cell | {"path": next((str(place) for place in places if place.is_file()), cell["path"])}


def _joined_by_name(parts: list[datasets.Dataset]) -> datasets.Dataset:
    """Each file may number its classes in its own way, so the numbers give way to the names."""
    tables = [part.data.table.replace_schema_metadata() for part in parts]
    for column in dict.fromkeys(name for part in parts for name in part.features):
        features = [part.features.get(column) for part in parts]
        lists = [feature.names if isinstance(feature, datasets.ClassLabel) else None for feature in features]
        distinct = {tuple(names) for names in lists if names}
        for position, (table, names) in enumerate(zip(tables, lists, strict=True)):
            if distinct and column in table.column_names and pa.types.is_integer(table[column].type):
                require(names or len(distinct) == 1, f"one has numbers in {column!r} and no names for them")
                known = dict(enumerate(names or next(iter(distinct))))
                values = pa.array([known.get(number) for number in table[column].to_pylist()], pa.string())
                tables[position] = table.set_column(table.column_names.index(column), column, values)
    joined = pa.concat_tables(tables, promote_options="permissive")
    return datasets.Dataset(joined)


def saved_folders(root: Folder) -> list[Folder]:
    """The folders at or under `root` that `save_to_disk` wrote."""
    names = {file.path.name for file in root.files}
    if "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= names:
        return [root]
    return [saved for folder in root.folders for saved in saved_folders(folder)]


def saved_splits(folders: list[Folder]) -> TableReaders:
    """A reader for each split of one saved data set, or of several that are named as splits."""
    if len(folders) == 1:
        return {split: partial(lambda part: part, part) for split, part in read_saved(folders[0]).items()}
    splits = {split_in(folder.name): folder for folder in folders}
    require(
        len(splits) == len(folders) and None not in splits,
        f"there are several data sets from save_to_disk; give one of {shortlist([str(f.path) for f in folders], 3)}",
    )
    return {split: saved_splits([folder]).popitem()[1] for split, folder in splits.items()}


def read_saved(folder: Folder) -> dict[str | None, datasets.Dataset]:
    """The splits that `save_to_disk` wrote, mapped from their files. The key is None if there are no splits."""
    require(not folder.archive, f"{folder.path} was written by save_to_disk; unpack the zip and give the folder")
    with as_user_error(f"cannot read {folder.path}, which save_to_disk wrote", *DAMAGE):
        data = datasets.load_from_disk(str(folder.path.resolve()))
        splits = dict(data) if isinstance(data, datasets.DatasetDict) else {None: data}
        for part in splits.values():
            part.data.validate(full=True)  # a damaged offset would otherwise be followed
    return splits
