"""The format `sheet`: a table with a column of images and a column of labels."""

import re

from nhlora_hf.data.columns import LABEL_TITLES, SUBJECT_TITLES, mentions_labels, titled
from nhlora_hf.data.readers.documents import Document
from nhlora_hf.data.readers.finder import Finder
from nhlora_hf.data.readers.records import Table, column_labels, read_table
from nhlora_hf.data.readers.rows import AmbiguousError, Choice, Row
from nhlora_hf.data.splits import LoadOptions, only_split_in, words
from nhlora_hf.errors import shortlist

# Label Studio's records of who and when, a model's opinions, and facts about the file.
NEVER_LABELS = (
    "id annotator annotationid createdat updatedat leadtime agreement suggestion score novelty unnamed index "
    "width height size",
)
MANY_ROWS = 20  # among so many, some class has two images


class LabelColumnError(AmbiguousError):
    """No column is the labels for certain."""

    def __init__(self, source: str, columns: list[str]) -> None:
        options = shortlist([f"{name:.60}" for name in columns])
        super().__init__(
            f"cannot tell which column of {source} holds the labels; set label_column to one of {options}",
            [Choice(label_column=name) for name in columns],
        )


def read_sheet(document: Document, finder: Finder, reading: LoadOptions) -> list[Row] | None:
    """A sheet without a column of labels, such as a competition's test.csv, gives rows without labels."""
    table = read_table(document, finder, reading)
    if table is None:
        return None
    column = None if reading.unlabeled else _label_column(table)
    rows = table.rows(column_labels(table, column) if column else [()] * len(table.records))
    for row, (_, cells) in zip(rows, table.records, strict=True) if column else ():
        cell = cells.get(str(column))
        row.is_list = isinstance(cell, list) or bool(re.fullmatch(r"\[.*\]", str(cell).strip(), re.S))
        if reading.multi_label and re.fullmatch(r"\[[^'\"]*\]", "".join(row.labels)):  # as in `[3]` or `[cat, dog]`
            row.labels = tuple(filter(None, map(str.strip, row.labels[0][1:-1].split(","))))
    if not table.has_header:
        require_classes(rows, document, reading, "sheet")
    return rows


def require_classes(rows: list[Row], document: Document, reading: LoadOptions, format: str) -> None:
    """Without a title that says so, values that never repeat are likelier captions or ids than labels."""
    labels = [row.labels for row in rows if row.labels]
    chosen = reading.format or reading.label_column or reading.unlabeled
    if not chosen and len(set(labels)) == len(labels) >= MANY_ROWS:
        cause = f"every image in {document.name} has a different label, so these may be captions or ids"
        raise AmbiguousError(cause, [Choice(format=format)])


def _label_column(table: Table) -> str | None:
    if table.reading.label_column:
        return table.named(table.reading.label_column)
    filled = [name for name in table.other_columns if any(table.texts(name))]
    possible = [name for name in filled if not titled([name], NEVER_LABELS)]
    repeating = [name for name in possible if _repeats(table.texts(name))]
    usual = [name for line in LABEL_TITLES for name in titled(table.other_columns, [line])]
    usual += [name for name in possible if name not in usual and mentions_labels(name)]
    from_label_studio = {"annotation_id", "annotator"} <= set(table.columns)  # the column is named after the control
    if not usual and len(possible) == 1 and (from_label_studio or not table.has_header):
        return possible[0]
    if not usual and len(repeating) <= 1:
        usual = titled(repeating or possible, SUBJECT_TITLES)
    if not usual:
        # A competition's test.csv has every column of train.csv but the labels.
        for_testing = only_split_in(table.document.worksheet or table.document.file.path.stem) == "test"
        if not for_testing and (repeating or (possible and len(table.records) < MANY_ROWS)):
            raise LabelColumnError(table.document.name, repeating or possible)
        return None
    rivals = [name for name in usual if name in filled]
    if not all(_correspond(table.texts(rivals[0]), table.texts(name)) for name in rivals[1:]):
        raise LabelColumnError(table.document.name, rivals)
    return _prefer_names(table, rivals[0], [*rivals, *repeating]) if rivals else usual[0]


def _prefer_names(table: Table, column: str, others: list[str]) -> str:
    """A column of numbers gives way to the column that names them, unless the adapter has learnt the numbers."""
    numbers = table.texts(column)
    if not are_numbers(numbers) or table.reading.known_classes.intersection(numbers) or len(set(numbers)) < 2:
        return column
    texts = [name for name in dict.fromkeys(others) if not are_numbers(table.texts(name))]
    names = [name for name in texts if _correspond(numbers, table.texts(name))]
    sure = titled(names, [*LABEL_TITLES, *SUBJECT_TITLES]) or [name for name in names if "name" in words(name)]
    if names and len(sure) != 1:
        raise LabelColumnError(table.document.name, [*names, column])
    return sure[0] if names else column


def are_numbers(cells: list[str] | set[str]) -> bool:
    return all(re.fullmatch(r"(-?\d+(\.0)?)?", cell) for cell in set(cells))


def _repeats(cells: list[str]) -> bool:
    filled = [*filter(None, cells)]
    return len(set(filled)) < len(filled)


def _correspond(first: list[str], second: list[str]) -> bool:
    """Whether two columns divide the rows in the same way, and differ in no more than their names for the parts."""
    pairs = set(zip(first, second, strict=True))
    shared = set(first) & set(second)
    swapped = any(one != other and (one in shared or other in shared) for one, other in pairs)
    return len(pairs) == len(set(first)) == len(set(second)) and not swapped
