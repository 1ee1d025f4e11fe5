"""A sheet's records as rows with a file, a label and a split, and those rows as `Examples`."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from nhlora_hf.data.columns import IMAGE_TITLES, LABEL_TITLES, class_name, names_an_image, titled
from nhlora_hf.data.examples import UNLABELED, Examples
from nhlora_hf.data.finder import Finder
from nhlora_hf.data.sheets import SURPLUS, Sheet, cell_values
from nhlora_hf.data.splits import SPLITS, NoLabelsError, Reading, words
from nhlora_hf.data.tree import File
from nhlora_hf.errors import NHLoraError, require, shortlist

SPLIT_TITLES = ("split set subset dataset partition",)
# Label Studio's records of who and when, and a model's opinions.
NO_LABELS = "id annotator annotationid createdat updatedat leadtime agreement suggestion score split unnamed index"
SAMPLE = 50  # the rows from which a column's kind is judged
NAMED = 5  # the rows that one message names
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Row:
    place: str  # the sheet and the line
    cell: str  # what the sheet calls the image
    files: list[File]  # what that may mean
    labels: list[str]
    split: str | None
    task: str = ""
    overflows: bool = False  # it has more cells than the header

    @property
    def file(self) -> File | None:
        return self.files[0] if len(self.files) == 1 else None


def _sample(sheet: Sheet, column: str) -> list[str]:
    return [value for _, cells in sheet.records[:SAMPLE] for value in cell_values(cells.get(column))]


def _given(sheet: Sheet, column: str) -> list[str]:
    return [column] if column in sheet.columns else [name for name in sheet.columns if name.lower() == column.lower()]


def image_columns(sheet: Sheet, finder: Finder, reading: Reading) -> list[str]:
    """The columns that may name the images: by their extensions, else their title, else the files that they match."""
    if reading.image_column:
        return _given(sheet, reading.image_column)
    samples = {column: _sample(sheet, column) for column in sheet.columns}
    fitting = [column for column, values in samples.items() if 2 * sum(map(names_an_image, values)) > len(values)]
    if not fitting:
        distinct = [column for column, values in samples.items() if 2 * len(set(values)) > len(values)]
        find = partial(finder.find, start=sheet.file.path.parent, split=None)
        fitting = [name for name in distinct if not titled([name], LABEL_TITLES) and any(map(find, samples[name]))]
    return titled(fitting or samples, IMAGE_TITLES) or fitting


def label_columns(sheet: Sheet, image_column: str, reading: Reading) -> list[str]:
    """The columns that may be the labels: by their title, else all whose values repeat."""
    if reading.label_column:
        return _given(sheet, reading.label_column)
    others = [name for name in sheet.columns if name not in (image_column, reading.task_column, _split_column(sheet))]

    def repeats(column: str) -> bool:
        values = [value for _, cells in sheet.records for value in cell_values(cells.get(column))]
        return len(set(values)) < len(values)

    return titled(others, LABEL_TITLES) or [
        name for name in others if "".join(words(name)) not in NO_LABELS.split() and repeats(name)
    ]


def _split_column(sheet: Sheet) -> str | None:
    for column in titled(sheet.columns, SPLIT_TITLES):
        if any(value.lower() in SPLITS for value in _sample(sheet, column)):
            return column
    return None


def sheet_rows(
    sheet: Sheet, finder: Finder, columns: tuple[str, str | None], split: str | None, reading: Reading
) -> list[Row]:
    """Each record with its file. Its split is that of its own cell, else of the sheet, else of the file's folder.

    Args:
        sheet: Any sheet.
        finder: Finds files beside it.
        columns: The column of images, and that of labels if they are wanted.
        split: The split that the sheet's name or folder mentions.
        reading: May name a task column.
    """
    (image_column, label_column), split_column, rows = columns, _split_column(sheet), []
    for place, cells in sheet.records:
        cell, said, task = (
            " ".join(cell_values(cells.get(name))) if name else ""
            for name in (image_column, split_column, reading.task_column)
        )
        labels = cell_values(cells.get(label_column)) if label_column else [UNLABELED] * bool(cell)
        if not cell and not labels:
            continue
        own = SPLITS.get(said.lower(), said) or split
        files = finder.find(cell, sheet.file.path.parent, own) if cell else []
        own = own or (finder.split_of(files[0]) if files else None)
        names = list(dict.fromkeys(map(class_name, labels)))
        rows.append(Row(f"{sheet.file.path}, {place}", cell, files, names, own, task, bool(cells.get(SURPLUS))))
    return rows


def row_splits(rows: list[Row], finder: Finder, reading: Reading) -> dict[str | None, Callable[[], Examples]]:
    """A reader for each split. Where only some rows have one, the other images are for training."""
    placed = {row.file.key: row.split for row in rows if row.file and row.split}
    default = "train" if any(row.split for row in rows) else None
    splits = defaultdict(list)
    for row in rows:
        splits[row.split or placed.get(row.file.key if row.file else "", default)].append(row)
    listed = {file.key for row in rows for file in row.files}
    return {split: partial(_examples, own, listed, finder, reading) for split, own in splits.items()}


def _examples(rows: list[Row], listed: set[str], finder: Finder, reading: Reading) -> Examples:
    if waiting := [row.place for row in rows if not row.labels]:
        if len(waiting) == len(rows):
            raise NoLabelsError(f"no row has a label, from {waiting[0]} on; fill them in, or set label_column")
        logger.warning("skipped %s rows that have no label yet: %s", f"{len(waiting):,}", shortlist(waiting, 2))
    rows = _present([row for row in rows if row.labels], finder, reading.skip_unreadable)
    first: dict[str, Row] = {}
    conflicts = []
    for row in rows:
        earlier = first.setdefault(row.files[0].key, row)
        if earlier.labels != row.labels:
            labels = [f"{each.labels[0]!r:.60} ({each.place})" for each in (earlier, row)]
            conflicts.append(f"{row.cell:.200} is both {' and '.join(labels)}")
    require(not conflicts, f"rows conflict: {shortlist(conflicts, NAMED)}. Keep one label for each image")
    files = [row.files[0] for row in first.values()]
    _warn_of_unlisted(files, listed, finder)
    tasks = {reading.task_column: [row.task for row in first.values()]} if reading.task_column else None
    return Examples.of_files(files, [row.labels[0] for row in first.values()], reading.skip_unreadable, tasks)


def _present(rows: list[Row], finder: Finder, skip_missing: bool) -> list[Row]:
    """The rows whose file exists, once every row is known to mean one file and one label."""
    faults = [f"{row.place} {fault}" for row in rows if (fault := row_fault(row))]
    require(not faults, f"{shortlist(faults, NAMED)}. Mend the sheet")
    missing = [f"{row.cell[:200] or 'no file'} ({row.place})" for row in rows if not row.files]
    said = f"{len(missing):,} of {len(rows):,} files are missing from {finder.root.path}: {shortlist(missing, NAMED)}"
    if len(missing) == len(rows):
        raise NHLoraError(f"{said}. Put the sheet beside its images; an address is never fetched")
    if missing:
        require(skip_missing, f"{said}. Restore them, remove their rows, or pass --skip_unreadable")
        logger.warning("skipped: %s", said)
    return [row for row in rows if row.files]


def row_fault(row: Row) -> str | None:
    """What keeps a row from meaning one file and one label."""
    if row.overflows:
        return "has more cells than the header (put quotes round a cell that holds the separator)"
    if len(row.labels) > 1:
        return f"has several labels ({shortlist(row.labels, 3):.200}), where an image can have one"
    if any("\n" in text or "\r" in text for text in (row.cell, *row.labels)):
        return "ends a cell of several lines (a quote above may be unclosed)"
    if len(row.files) > 1:
        return f"may mean {shortlist([str(file.path) for file in row.files], 3)} (write the whole path)"
    return None


def _warn_of_unlisted(files: list[File], listed: set[str], finder: Finder) -> None:
    folders, pending, unlisted = {File(file.path.parent).key for file in files}, [finder.root], []
    while pending:
        folder = pending.pop()
        key = File(folder.path).key
        if any(used.startswith(key) for used in folders):  # the sheet may lie at the top of a whole disk
            pending += folder.folders
            unlisted += [str(file.path) for file in folder.loose_images if key in folders and file.key not in listed]
    if unlisted:
        logger.warning("skipped %s images that have no row: %s", f"{len(unlisted):,}", shortlist(unlisted, 3))
