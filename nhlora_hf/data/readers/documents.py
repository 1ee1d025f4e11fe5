"""A possible label file, parsed once for all readers: its text, its JSON values, or its grid of cells."""

import csv
import io
import json
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from nhlora_hf.data.columns import IMAGE_TITLES, LABEL_TITLES, titled
from nhlora_hf.data.readers.tables import open_parquet
from nhlora_hf.data.tree import File
from nhlora_hf.errors import NHLoraError, first_line, require

MAX_UNPACKED_BYTES = 2**27
MAX_CELLS = 2**23  # the empty ones between filled ones count too
Grid = list[tuple[int, list[str]]]  # each row that is not blank, with its number

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".manifest", ".labels")
LIST_SUFFIXES = (".txt", ".lst", ".list", ".names")
UNREAD_SUFFIXES = (".xml", ".yaml", ".yml")  # they may hold labels, in no format that is read
LABEL_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".xlsm", ".xls", ".ods", *JSON_SUFFIXES, *LIST_SUFFIXES)
MAX_SHEET_BYTES = 2**28
MAX_LINES = 2_000_000
MAX_NESTING = 8  # of lists in one cell
HEADER_ROWS = 30  # how far down the header may be


def read_workbook(file: File) -> dict[str, Grid]:
    """Each worksheet's cells as text. A formula gives the value that was saved with it."""
    from openpyxl import load_workbook  # slow to import

    content = file.read()
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive, warnings.catch_warnings(action="ignore"):
            size = sum(member.file_size for member in archive.infolist())
            limit = f"the limit of {MAX_UNPACKED_BYTES >> 20} MB"
            require(size <= MAX_UNPACKED_BYTES, f"{file.path} unpacks to over {limit}; save its labels as CSV UTF-8")
            book = load_workbook(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)
            reader = _CellReader(file, archive)
            return {sheet.title: reader.grid(sheet) for sheet in book.worksheets}
    except NHLoraError:
        raise
    except Exception as error:  # openpyxl has no error of its own for a damaged file
        raise NHLoraError(
            f"cannot read the workbook {file.path} ({first_line(error)}); save it again without a password, or as CSV"
        ) from error


class _CellReader:
    def __init__(self, file: File, archive: zipfile.ZipFile) -> None:
        self.file = file
        self.archive = archive
        self.cells = 0

    def grid(self, sheet: Any) -> Grid:
        sheet.reset_dimensions()  # some programs state a wrong size
        rows = {}
        for number, cells in enumerate(sheet.iter_rows(), 1):
            self._count(len(cells) + 1)
            if any(texts := [_text(cell) for cell in cells]):
                rows[number] = texts
        self._fill_merged(sheet, rows)
        width = max(map(len, rows.values()), default=0)
        self._count(sum(width - len(cells) for cells in rows.values()))
        return [(number, cells + [""] * (width - len(cells))) for number, cells in rows.items()]

    def _count(self, cells: int) -> None:
        self.cells += cells
        if self.cells > MAX_CELLS:
            raise NHLoraError(f"{self.file.path} is over the limit of {MAX_CELLS:,} cells; save it as CSV UTF-8")

    def _fill_merged(self, sheet: Any, rows: dict[int, list[str]]) -> None:
        """A label that is merged over several rows belongs to each. openpyxl's streaming mode drops the ranges."""
        from openpyxl.utils import range_boundaries

        for cells in re.findall(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"', self.archive.read(sheet._worksheet_path)):
            column, top, _, bottom = range_boundaries(cells.decode())
            value = rows.get(top, [])[column - 1 : column]
            self._count(max(0, bottom - top) * column)
            for row in filter(None, map(rows.get, range(top + 1, bottom + 1))) if value else ():
                row += [""] * (column - len(row))
                row[column - 1] = value[0]


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()  # as the spreadsheet shows it, and saves it in CSV
    if isinstance(value, int | float) and float(value).is_integer():
        padding = cell.number_format if re.fullmatch("0+", cell.number_format or "") else ""
        return str(int(value)).zfill(len(padding))  # 7 in the format 000 shows as 007
    return str(value).strip().strip("\ufeff")


@dataclass(eq=False)
class Document:
    file: File
    text: str = ""
    grid: Grid = field(default_factory=list)
    values: list[Any] = field(default_factory=list)  # one JSON document, one for each line, or Parquet's rows
    worksheet: str = ""
    title_rows: list[str] = field(default_factory=list)  # filled in when the header is found

    @property
    def name(self) -> str:
        return f"{self.file.path} [{self.worksheet}]" if self.worksheet else str(self.file.path)

    @property
    def records(self) -> list[Any]:
        """The lines of JSON Lines, or the items of a JSON list."""
        return self.values[0] if len(self.values) == 1 and isinstance(self.values[0], list) else self.values

    @property
    def mapping(self) -> dict[str, Any]:
        """The JSON object that is the whole file, else an empty one."""
        return as_dict(self.values[0]) if len(self.values) == 1 else {}

    def numbered(self, records: list[Any]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each record with its place. All must be objects."""
        for number, record in enumerate(records, 1):
            place = f"{self.name}, record {number}"
            require(isinstance(record, dict), f"{place} is not a JSON object, as the others are; mend it")
            yield place, record


def read_documents(file: File) -> list[Document]:
    """One document, or one for each worksheet of a workbook."""
    require(file.suffix not in (".xls", ".ods"), f"cannot read the workbook {file.path}; save it as .xlsx or CSV UTF-8")
    require(file.size <= MAX_SHEET_BYTES, f"{file.path} is over the limit of {MAX_SHEET_BYTES >> 20} MB for a sheet")
    if file.suffix in (".xlsx", ".xlsm"):
        return [Document(file, grid=grid, worksheet=title) for title, grid in read_workbook(file).items()]
    try:
        if file.suffix == ".parquet":
            return [Document(file, values=[_parquet_rows(file)])]
        text = file.read().decode("utf-8-sig")
        require("\0" not in text, f"{file.path} is not UTF-8 text; save it as UTF-8 (in a spreadsheet, CSV UTF-8)")
        if file.suffix in JSON_SUFFIXES:
            return [Document(file, text, values=_json_values(text))]
        lines = max(map(text.count, "\r\n"))
        require(lines <= MAX_LINES, f"{file.path} is over the limit of {MAX_LINES:,} lines for a sheet")
        return [Document(file, text, csv_grid(text) if file.suffix in (".csv", ".tsv") else [])]
    except NHLoraError:
        raise
    except UnicodeDecodeError as error:
        raise NHLoraError(f"{file.path} is not UTF-8 text; save it as UTF-8 (in a spreadsheet, CSV UTF-8)") from error
    except (csv.Error, ValueError, OverflowError, RecursionError, OSError, pa.ArrowException) as error:
        raise NHLoraError(f"cannot read {file.path} ({first_line(error)})") from error


def _parquet_rows(file: File) -> list[dict[str, Any]]:
    table = open_parquet(file)
    cells = table.metadata.num_rows * table.metadata.num_columns  # a few bytes can stand for any number of equal rows
    require(cells <= MAX_SHEET_BYTES >> 4, f"{file.path} is over the limit of {MAX_SHEET_BYTES >> 4:,} cells")
    return list(table.read().to_pylist())


def _json_values(text: str) -> list[Any]:
    """One document or one a line, whatever the suffix says: `Dataset.to_json` writes lines into `.json`."""
    values = []
    position = 0
    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)
    while start := re.compile(r"\S").search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        values.append(value)
    return values


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would silently keep the last of two labels for one file."""
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if found[key] is not value and found[key] != value:
                raise ValueError(f"the key {key!r:.100} is repeated with several labels or values")
    return found


def csv_grid(text: str) -> Grid:
    """The rows that are not blank, cut at the delimiter that gives a known header, else rows of one width."""

    def fit(delimiter: str) -> tuple[int, int]:
        rows = [cells for _, cells in _csv_rows(text[:50_000], delimiter)]
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        return max(map(known_titles, rows[:HEADER_ROWS]), default=0), max(widths.values(), default=0)

    return list(_csv_rows(text, max(",;\t|", key=fit)))


def _csv_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if any(stripped := [cell.strip().strip("\ufeff") for cell in cells]):
            yield reader.line_num, stripped


def known_titles(cells: list[str]) -> int:
    """How many of the two columns, images and labels, a row has a usual title for."""
    return sum(1 for usual in (IMAGE_TITLES, LABEL_TITLES) if has_title(cells, usual))


def has_title(cells: list[str], usual: tuple[str, ...]) -> bool:
    """Whether a cell is one of some titles. `image_001` and `class 3` are values."""
    return bool(titled([cell for cell in cells if len(cell) < 40 and not re.search(r"\d", cell)], usual))


def cell_values(cell: Any, depth: int = 0) -> list[str]:
    """A cell as text: no value, one, or the several of a list. `007` and `NA` stay as they are."""
    require(depth <= MAX_NESTING, f"a cell is nested past the limit of {MAX_NESTING} lists; write the label as text")
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        cell = _parsed(cell)
    if isinstance(cell, dict):
        if "taxonomy" in cell:  # Label Studio gives the path from the root to each chosen node
            return ["/".join(cell_values(path, depth + 1)) for path in as_list(cell["taxonomy"])]
        return cell_values(next((cell[key] for key in ("choices", "path", "name") if key in cell), None), depth + 1)
    if isinstance(cell, list):
        return [value for part in cell for value in cell_values(part, depth + 1)]
    if cell is None or cell != cell:  # NaN is pandas' empty cell
        return []
    text = str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()
    return [text] if text else []


def _parsed(cell: str) -> Any:
    """A list that JSON or pandas wrote into a CSV cell. Other text, such as `[1]`, stays as it is."""
    if re.match(r'\{\s*"(choices|taxonomy)"|\[\s*(["{\]]|\d+\s*,)', cell):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    if re.fullmatch(r"\['[^']*'(,? '[^']*')*\]", cell):
        return re.findall(r"'([^']*)'", cell)
    return cell


def cell_text(cell: Any) -> str:
    return " ".join(cell_values(cell))


def as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
