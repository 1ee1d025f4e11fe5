"""Which reading of a file or a folder is meant: a saved data set, Parquet, label sheets or class folders."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nhlora_hf.data.columns import LABEL_TITLES, class_name, titled
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.finder import Finder
from nhlora_hf.data.folders import (
    class_roots,
    container_split,
    is_container,
    read_class_folders,
    read_unlabeled,
    split_folders,
)
from nhlora_hf.data.lazy import datasets
from nhlora_hf.data.sheet_rows import Row, image_columns, label_columns, row_splits, sheet_rows
from nhlora_hf.data.sheets import SHEET_SUFFIXES, WORKBOOK_SUFFIXES, Sheet, read_sheet
from nhlora_hf.data.splits import SPLITS, Reading, split_in, words
from nhlora_hf.data.tables import holds_images, image_tables, parquet_splits, read_parquet, saved_folders, saved_splits
from nhlora_hf.data.tree import File, Folder, open_path, warn_of_sidecars
from nhlora_hf.errors import NHLoraError, require, shortlist

# A reader for each split, under None if there are no splits.
Readers = Mapping[str | None, Callable[[], "Examples | datasets.Dataset"]]
SHEET_WORDS = {"label", "labels", "metadata", "annotations", "targets"}  # in the name of a file of labels
AGREEING_SHARE = 0.8  # of a sheet's rows must agree with the folders, for those to be taken as its classes
logger = logging.getLogger(__name__)


def read_layout(entry: File | Folder, reading: Reading) -> Readers:
    """A reader for each split of a file or a folder."""
    if isinstance(entry, File):
        return _read_file(entry, reading)
    saved = saved_folders(entry)
    if saved == [entry] or (saved and not entry.images):
        return saved_splits(saved)
    if tables := image_tables(entry):
        return parquet_splits(entry, tables)
    root = _zipped_folder(entry)
    if reading.unlabeled:
        return {
            name: partial(read_unlabeled, own, reading.skip_unreadable) for name, own in split_folders(root).items()
        }
    return _read_found_sheets(root, reading) or _read_folders(root, reading)


def _zipped_folder(root: Folder) -> Folder:
    """Zipping `photos` gives `photos.zip` with `photos/` inside, and that zip stands for that folder."""
    lone = root.folders[0] if root.archive and len(root.entries) == len(root.folders) == 1 else None
    return lone if lone and lone.name == root.path.stem != root.name and lone.image_folders else root


def _read_file(file: File, reading: Reading) -> Readers:
    if holds_images(file):
        return {None: partial(read_parquet, [file], file.path.parent)}
    require(
        file.suffix in SHEET_SUFFIXES,
        f"{file.path} is a file that holds no data we can read; give a folder, a zip, a Parquet file, or a label sheet "
        "saved as CSV, TSV, JSON or JSON Lines",
    )
    rows, finder = rows_of_sheet(file, reading)
    splits = row_splits(rows, finder, reading)
    return splits if len(splits) > 1 else {None: splits.popitem()[1]}


def rows_of_sheet(file: File, reading: Reading) -> tuple[list[Row], Finder]:
    """The rows of a sheet that the user has named, and what found their files.

    Args:
        file: The sheet.
        reading: The user's options. With `unlabeled`, the sheet needs no labels.
    """
    sheet, folder = _filled_sheet(file), open_path(file.path.parent)
    assert isinstance(folder, Folder)
    finder = Finder(folder, (folder.path / "..", Path()))
    images = _one_column(sheet, image_columns(sheet, finder, reading), "image_column")
    labels = None if reading.unlabeled else _one_column(sheet, label_columns(sheet, images, reading), "label_column")
    _mention_a_guess(sheet, labels, reading)
    rows = sheet_rows(sheet, finder, (images, labels), split_in(file.path.stem), reading)
    require(rows, f"{file.path} names no image in its column {images!r}")
    return rows, finder


def _filled_sheet(file: File) -> Sheet:
    sheet = read_sheet(file)
    require(sheet.records, f"{file.path} has no rows; a sheet needs one for each image, with a file and a label")
    return sheet


def _one_column(sheet: Sheet, fitting: list[str], option: str) -> str:
    choices = shortlist([f"{name:.60}" for name in fitting or sheet.columns])
    kind = option.removesuffix("_column")
    require(
        len(fitting) == 1, f"cannot tell the {kind}s' column in {sheet.file.path}; set {option} to one of {choices}"
    )
    return fitting[0]


def _is_guess(label_column: str | None, reading: Reading) -> bool:
    return bool(label_column and not reading.label_column and not titled([label_column], LABEL_TITLES))


def _mention_a_guess(sheet: Sheet, label_column: str | None, reading: Reading) -> None:
    if _is_guess(label_column, reading):
        logger.warning("took the column %r of %s for the labels", label_column, sheet.file.path)


def _read_folders(root: Folder, reading: Reading) -> Readers:
    for given, own in [(reading.image_column, "image"), (reading.label_column, "label")]:
        require(given in (None, own), f"unknown column {given!r}; no label sheet in {root.path} has it")
    roots = class_roots(root, reading)
    inside = {file for folder in roots.values() for file in folder.all_files}
    outside = [file for file in root.all_files if file not in inside]
    return {name: partial(read_class_folders, own, outside, reading.skip_unreadable) for name, own in roots.items()}


@dataclass(frozen=True)
class _Found:
    """A sheet that lies beside the images, and has a column of files and one of labels."""

    sheet: Sheet
    label_column: str
    rows: list[Row]
    guessed: bool

    @property
    def rank(self) -> tuple[bool, bool]:
        return any(row.files and row.labels for row in self.rows), not self.guessed

    @property
    def splits(self) -> set[str]:
        return {row.split for row in self.rows if row.split}


@dataclass(frozen=True)
class _Failed:
    error: NHLoraError
    likely: bool  # its name or its columns say that it was meant as the labels


def _sheet_files(folder: Folder, split: str | None = None) -> Iterator[tuple[File, str | None]]:
    """The sheets outside any class folder, each with the split that its name or its folder mentions."""
    for file in folder.files:
        has_dummy_labels = "submission" in file.path.stem.lower()
        if file.suffix in SHEET_SUFFIXES + WORKBOOK_SUFFIXES and not has_dummy_labels:
            yield file, split or split_in(file.path.stem)
    for inner in folder.folders:
        if not inner.images or is_container(inner.name) or len(folder.image_folders) == 1:
            yield from _sheet_files(inner, split or container_split(inner.name))


def _find_sheets(finder: Finder, reading: Reading) -> tuple[list[_Found], list[_Failed]]:
    """The sheets most likely to be the labels, and why others that may have been meant cannot be read."""
    found, failed = [], []
    for file, split in _sheet_files(finder.root):
        likely = any(word in SHEET_WORDS or word in SPLITS for word in words(file.path.stem))
        try:
            sheet = _filled_sheet(file)
            if not (fitting := image_columns(sheet, finder, reading)):
                require(not likely, f"{file.path} has no column that names images; give it one called file")
                continue
            likely, images = True, _one_column(sheet, fitting, "image_column")
            if fitting := label_columns(sheet, images, reading):
                labels = _one_column(sheet, fitting, "label_column")
                rows = sheet_rows(sheet, finder, (images, labels), split, reading)
                found.append(_Found(sheet, labels, rows, _is_guess(labels, reading)))
            else:
                require(split not in (None, "train"), f"{file.path} has no column of labels; give it one called label")
        except NHLoraError as error:
            failed.append(_Failed(error, likely))
    return _likeliest(found), failed


def _likeliest(found: list[_Found]) -> list[_Found]:
    """The best, the best for training, and those like them for other splits, so that missing files are named."""
    best = []
    for rivals in (found, [each for each in found if "train" in each.splits]):
        top = max((each.rank for each in rivals), default=None)
        best += [each for each in rivals if each.rank == top]
    titles, chosen = {each.label_column for each in best}, {each.sheet.file for each in best}
    return [each for each in found if each.sheet.file in chosen or (each.label_column in titles and each.splits)]


def _folder_labels(root: Folder, reading: Reading) -> dict[str, str]:
    """The class that each file would have by its folder."""
    try:
        folders = [inner for own in class_roots(root, reading).values() for inner in own.image_folders]
    except NHLoraError:
        return {}
    return {file.key: class_name(folder.name) for folder in folders for file in folder.images}


def _read_found_sheets(root: Folder, reading: Reading) -> Readers | None:
    """Readers for the sheets beside the images, unless there are none or the folders are the classes."""
    finder = Finder(root)
    sheets, failed = _find_sheets(finder, reading)
    if not sheets and not failed:
        return None
    by_folder = _folder_labels(root, reading)
    classes, failed = set(by_folder.values()), sorted(failed, key=lambda each: not each.likely)
    if failed and not sheets:
        lone = len(classes) == 1 and reading.may_wrap(*classes)
        if all(map(is_container, classes)) or (lone and failed[0].likely):
            raise failed[0].error
    if failed:
        logger.warning("passed over a sheet: %s", shortlist([str(each.error) for each in failed], 2))
    if not sheets or not _sheets_are_meant(sheets, by_folder, root, reading):
        return None
    for each in sheets:
        _mention_a_guess(each.sheet, each.label_column, reading)
    used = {each.sheet.file for each in sheets}
    warn_of_sidecars(file for file in root.all_files if file not in used)
    splits = row_splits([row for each in sheets for row in each.rows], finder, reading)
    return _with_split_folders(splits, root, reading)


def _with_split_folders(splits: Readers, root: Folder, reading: Reading) -> Readers:
    """A split that no sheet covers may have class folders instead."""
    named = {container_split(folder.name): folder for folder in root.image_folders if container_split(folder.name)}

    def read(folder: Folder) -> Examples:
        while len(folder.image_folders) == 1 and is_container(folder.image_folders[0].name):
            folder = folder.image_folders[0]
        return read_class_folders(folder, [], reading.skip_unreadable)

    by_folder = {split: partial(read, own) for split, own in named.items()}
    return splits if None in splits else by_folder | dict(splits)


def _sheets_are_meant(sheets: list[_Found], by_folder: dict[str, str], root: Folder, reading: Reading) -> bool:
    """Whether the sheets or the folders give the classes. Where both may, it is refused."""
    if reading.label_column:
        return True
    rows = [row for each in sheets for row in each.rows if row.file and row.labels]
    pairs = [(by_folder[row.files[0].key], row.labels[0]) for row in rows if row.files[0].key in by_folder]
    agreeing = sum(folder == label for folder, label in pairs)
    if pairs and agreeing == len(rows):
        return False
    classes = sorted(name for name in set(by_folder.values()) if not is_container(name))
    unsure = sheets[0].guessed or not rows
    mostly = bool(pairs) and agreeing >= AGREEING_SHARE * len(rows)
    if not mostly and (not classes or (len(classes) == 1 and (reading.may_wrap(classes[0]) or not unsure))):
        return True
    if not pairs and any(row.split for row in rows):  # they label one split, and folders another
        return True
    labels = sorted({f"{row.labels[0]:.60}" for row in rows})
    names = shortlist([str(each.sheet.file.path) for each in sheets], 3)
    renamed = len(set(pairs)) == len(dict(pairs)) == len({label for _, label in pairs}) > 1
    require(
        mostly or unsure or renamed,
        f"{root.path} can be read in two ways: by its folders, as the classes {shortlist(classes, 5)}; or by {names}, "
        f"as {shortlist(labels, 5)}. For the sheet's classes, give the sheet or set label_column to "
        f"{sheets[0].label_column}; for the folders', move the sheet away",
    )
    if rows:
        logger.warning(
            "took the classes from the folders, though %s labels %s images otherwise; for its labels, give the sheet",
            names,
            f"{len(rows) - agreeing:,}",
        )
    return False
