"""The formats `one-hot` and `roboflow`: a table with a column of zeros and ones for each class."""

from nhlora_hf.data.columns import LABEL_TITLES, class_name, mentions_labels, titled
from nhlora_hf.data.readers.documents import Document
from nhlora_hf.data.readers.finder import Finder
from nhlora_hf.data.readers.records import Table, read_table
from nhlora_hf.data.readers.rows import AmbiguousError, Choice, Row
from nhlora_hf.data.splits import LoadOptions

ONES = {"1", "1.0", "1,0", "true", "yes", "x"}
ZEROS = {"0", "0.0", "0,0", "false", "no", ""}


def read_roboflow(document: Document, finder: Finder, reading: LoadOptions) -> list[Row] | None:
    """`_classes.csv`, in which a row of zeros is an image that has not been labelled."""
    if document.file.path.name.lower() != "_classes.csv" or reading.label_column:
        return None
    table = read_table(document, finder, reading)
    if table is None or not table.other_columns:
        return None
    return _rows(table, table.other_columns)


def read_one_hot(document: Document, finder: Finder, reading: LoadOptions) -> list[Row] | None:
    """Two or more columns of zeros and ones, and no column that is titled as labels are."""
    table = None if reading.label_column or reading.unlabeled else read_table(document, finder, reading)
    if table is None or not table.has_header:
        return None
    chosen = reading.format == "one-hot"
    flags = [name for name in table.other_columns if _is_flag(table.texts(name))]
    others = [name for name in table.other_columns if name not in flags]
    has_labels = titled(others, LABEL_TITLES) or any(map(mentions_labels, others))
    if len(flags) < (1 if reading.multi_label else 2) or (has_labels and not chosen):
        return None
    rows = _rows(table, flags)
    if reading.multi_label:
        return rows if chosen or not titled(flags, LABEL_TITLES) else None
    if (usual := titled(flags, LABEL_TITLES)) and not chosen:
        if any(len(row.labels) != 1 for row in rows):
            return None
        raise AmbiguousError(
            f"the column {usual[0]!r} of {document.name} may hold the labels, or be one of its one-hot columns",
            [Choice(format="one-hot"), Choice(label_column=usual[0])],
        )
    zeros = [row.place for n, row in enumerate(rows) if not row.labels and any(table.texts(c)[n] for c in flags)]
    if zeros and not chosen and len(zeros) < len(rows):
        raise AmbiguousError(
            f"{len(zeros):,} rows of one-hot columns hold only zeros, from {zeros[0]} on. They may be unlabelled, or a "
            "class without a column; if they are a class, add its column",
            [Choice(format="one-hot")],
        )
    return rows


def _is_flag(cells: list[str]) -> bool:
    """Nearly all cells must fit, so that one typing error is named and does not remove a class."""
    filled = [cell.lower() for cell in cells if cell]
    fitting = sum(cell in ONES or cell in ZEROS for cell in filled)
    return bool(filled) and fitting >= 0.9 * len(filled)


def _rows(table: Table, classes: list[str]) -> list[Row]:
    records = list(zip(*(table.texts(name) for name in classes), strict=True))
    rows = table.rows([n for n, cell in zip(classes, cells, strict=True) if cell.lower() in ONES] for cells in records)
    for row, cells in zip(rows, records, strict=True):
        row.absent = tuple(
            class_name(name) for name, cell in zip(classes, cells, strict=True) if cell and cell.lower() in ZEROS
        )
        if odd := [cell for cell in cells if cell.lower() not in ONES and cell.lower() not in ZEROS]:
            row.fault = f"has {odd[0]!r:.60} in a one-hot column, where 0 or 1 belongs"
    return rows
