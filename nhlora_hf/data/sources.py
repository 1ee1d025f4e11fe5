"""The one way in: from whatever a user hands over to `Examples`, or to a list of images to predict."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

from nhlora_hf.data.columns import ImageColumn, image_column_of
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.images import Source
from nhlora_hf.data.in_memory import examples_in_memory, has_splits
from nhlora_hf.data.lazy import datasets
from nhlora_hf.data.readers import Part, read_splits
from nhlora_hf.data.readers.choosing import read_named_file
from nhlora_hf.data.readers.documents import LABEL_SUFFIXES
from nhlora_hf.data.readers.tables import holds_images, image_tables, read_parquet, read_saved, saved_folders
from nhlora_hf.data.sequences import Computed, Joined
from nhlora_hf.data.splits import LoadOptions, first_labelled, matching_splits
from nhlora_hf.data.tree import File, Folder, open_path, warn_of_sidecars
from nhlora_hf.errors import NHLoraError, require, require_known
from nhlora_hf.locations import hub_failure, require_hub_id

_Entry = tuple[str, Callable[[], Source]]


class Splits(Mapping[str, "datasets.Dataset"]):
    """Data of any kind by split, each read when it is first used. Data without splits has the one key `train`."""

    def __init__(self, data: Any, reading: LoadOptions) -> None:
        self._data, self._reading = data, reading
        if isinstance(data, Splits):  # only now are the columns known, which a sheet needs
            self._data = data._data
            earlier = data._reading
            chosen = reading.format or earlier.format
            self._reading = replace(reading, skip_unreadable=earlier.skip_unreadable, format=chosen)
            if data._reading == self._reading:
                self._readers = data._readers

    @cached_property
    def _readers(self) -> dict[str | None, Callable[[], Any]]:
        data = self._data
        if isinstance(data, str | PathLike):
            if entry := open_path(Path(data)):
                return {name: cache(reader) for name, reader in read_splits(entry, self._reading).items()}
            data = _from_hub(str(data))
        parts = {str(name): part for name, part in data.items()} if has_splits(data) else {None: data}
        on_disk = all(isinstance(part, str | PathLike) for part in parts.values())
        require(on_disk or not self._reading.format, "format chooses a reader of files on disk; leave it out")
        return {name: partial(lambda part: part, part) for name, part in parts.items()}

    def __getitem__(self, name: str) -> datasets.Dataset:
        part = self._part(name)
        part = part.data if isinstance(part, Part) else part
        return part if isinstance(part, datasets.Dataset) else self.examples(name).to_dataset()

    def _part(self, name: str) -> Any:
        return self._readers[None if name == "train" and None in self._readers else name]()

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __iter__(self) -> Iterator[str]:
        return (name or "train" for name in self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def examples(self, name: str) -> Examples:
        """One split."""
        part = self._part(name)
        if isinstance(part, str | PathLike):  # as in {"train": "photos", "test": "checks"}
            return replace(Splits(part, self._reading).first([name, "train"]), split=name)
        split = None if None in self._readers else name
        if not isinstance(part, Part):
            return replace(examples_in_memory(part, self._reading), split=split)
        examples = examples_in_memory(part.data, self._reading)
        part.announce()
        return replace(examples, split=split, format=part.format, left_out=part.counts)

    def first(self, wanted: list[str]) -> Examples:
        """The first split that is present, under any of its names, and has labels.

        Args:
            wanted: Split names in order of preference. Data in memory without splits answers for any.
        """
        if None in self._readers and not isinstance(self._data, str | PathLike):
            wanted = ["train"]
        names = matching_splits(wanted, self)
        require_known(names or wanted[:1], self, "split")
        found = first_labelled(names[:-1], self.examples)
        return self.examples(names[-1]) if found is None else found


def _from_hub(name: str) -> Any:
    require_hub_id(name, "data")
    try:
        return datasets.load_dataset(name)
    except Exception as error:
        failure = hub_failure(error, "check the name, or give a local folder")
        raise NHLoraError(f"{name} is no folder, and could not be loaded from the Hub: {failure}") from error


def load_splits(
    source: str | Path, skip_unreadable: bool = False, unlabeled: bool = False, format: str | None = None
) -> Splits:
    """The splits of some data, to cut into a stream of tasks.

    Args:
        source: A folder, a zip, a label sheet, a Parquet file or a Hub id.
        skip_unreadable: Leave out image files that are missing or cannot be decoded, instead of refusing them.
        unlabeled: Read no labels.
        format: The name of the reader. Needed only if the data is ambiguous.
    """
    return Splits(source, LoadOptions(skip_unreadable=skip_unreadable, unlabeled=unlabeled, format=format))


def load_examples(
    data: Any,
    splits: list[str],
    image_column: str | None,
    label_column: str | None,
    skip_unreadable: bool,
    unlabeled: bool = False,
    *,
    first_round: bool = True,
    scored_as: Collection[str] | None = None,
    format: str | None = None,
    known: Collection[str] = (),
    multi_label: bool = False,
) -> Examples:
    """One split, with every image known to be readable, in an order that depends only on the classes and the pixels.

    Args:
        data: A path, a Hub id, a data set, or images and labels in memory; docs/data.md lists the forms.
        splits: The first of these that `data` has, with labels, is read.
        image_column: Needed only if several columns hold or name images.
        label_column: Needed only if several columns may be the labels.
        skip_unreadable: Leave out images that are missing or cannot be decoded, instead of refusing them.
        unlabeled: Read no labels.
        format: The name of the reader. Needed only if the data is ambiguous.
        first_round: No class is known yet, so a lone folder of subfolders is a wrapper and not one new class.
        scored_as: The classes that the images are to be scored against. A lone folder of another name is a wrapper.
        known: The classes that the adapter has learnt. A folder of such a name is that class.
        multi_label: Read any number of labels for each image.
    """
    reading = LoadOptions(image_column, label_column, skip_unreadable, unlabeled, first_round, scored_as)
    reading = replace(reading, format=format, known=known, multi_label=multi_label)
    return Splits(data, reading).first(splits).canonical(skip_unreadable)


class ImageList(Sequence[tuple[str, Source]]):
    """Named images. A zip's member or a table's row is read only when it is asked for, so iterating streams."""

    def __init__(self, entries: Sequence[_Entry], indices: range | None = None) -> None:
        self._entries, self._indices = entries, range(len(entries)) if indices is None else indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return ImageList(self._entries, self._indices[index])
        name, read = self._entries[self._indices[index]]
        return name, read()

    def name(self, index: int) -> str:
        return self._entries[self._indices[index]][0]


def list_images(paths: Iterable[str | Path], image_column: str | None = None) -> ImageList:
    """Each image under some paths, as a name to print and a source for `open_image`. No label is read.

    Args:
        paths: Images, folders, zips, label files, Parquet files and saved data sets. A file named here is always tried.
        image_column: Needed only if several columns hold or name images.
    """
    parts: list[Sequence[_Entry]] = []
    passed_over: list[File] = []
    for path in paths:
        entry = open_path(path)
        if entry is None:
            raise NHLoraError(f"no file or folder at {path}")
        if isinstance(entry, Folder):
            tables, saved = image_tables(entry), saved_folders(entry)
            parts.append(list(map(_named, entry.images)))
            parts += [part for table in tables + saved for part in _table_images(table, image_column)]
            read = {*tables, *(file for folder in saved for file in folder.all_files)}
            passed_over += [file for file in entry.all_files if file not in read]
        elif holds_images(entry):
            parts += _table_images(entry, image_column)
        else:
            parts.append(_listed_images(entry, image_column) if entry.suffix in LABEL_SUFFIXES else [_named(entry)])
    warn_of_sidecars(passed_over)
    return ImageList(Joined((part, range(len(part))) for part in parts))


def _named(file: File) -> _Entry:
    return str(file.path), partial(_source, file)


def _source(file: File) -> Source:
    try:
        return file.source()
    except NHLoraError:  # a damaged member of a zip, which the caller will name or skip as any unreadable image
        return b""


def _table_images(table: File | Folder, column: str | None) -> Iterator[Sequence[_Entry]]:
    """Those of a Parquet file, or of each split in a folder from `save_to_disk`."""

    def entry(place: Path, images: ImageColumn, row: int) -> _Entry:
        return f"{place}, row {row}", partial(images.__getitem__, row)

    splits = (
        read_saved(table) if isinstance(table, Folder) else {None: read_parquet([table], table.path.parent, column)}
    )
    for split, part in splits.items():
        images = image_column_of(part, column)
        yield Computed(partial(entry, table.path / (split or ""), images), len(images))


def _listed_images(file: File, column: str | None) -> list[_Entry]:
    rows = [row for row in read_named_file(file, LoadOptions(image_column=column, unlabeled=True)).rows if row.image]
    for row in rows:
        require(not row.fault, f"{row.place} {row.fault}")
    return list(dict(_named(row.file or File(file.path.parent / row.image)) for row in rows).items())
