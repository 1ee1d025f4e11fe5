"""Label sheets as records of text: CSV as spreadsheets save it, JSON, JSON Lines and Label Studio's exports."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from nhlora_hf.data.columns import IMAGE_TITLES, LABEL_TITLES, names_an_image, titled
from nhlora_hf.data.tables import open_parquet
from nhlora_hf.data.tree import File
from nhlora_hf.errors import NHLoraError, first_line, require

SHEET_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods")
MAX_SHEET_BYTES = 2**28
HEADER_ROWS = 30  # how far down the header may be
SURPLUS = ""  # the key of the cells to the right of the header's last
Record = tuple[str, dict[str, Any]]  # where it is in the sheet, and its cells


@dataclass(frozen=True)
class Sheet:
    file: File
    records: list[Record]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for _, cells in self.records for name in cells if name != SURPLUS))


def read_sheet(file: File) -> Sheet:
    """A file's records. JSON of some other shape has none."""
    require(file.suffix not in WORKBOOK_SUFFIXES, f"{file.path} is a workbook; save its labels as CSV UTF-8")
    try:
        if file.suffix == ".parquet":
            return Sheet(file, [(f"row {n}", row) for n, row in enumerate(open_parquet(file).read().to_pylist())])
        size = file.member.file_size if file.member else file.path.stat().st_size
        require(size <= MAX_SHEET_BYTES, f"{file.path} is over the limit of {MAX_SHEET_BYTES >> 20} MB for a sheet")
        text = file.read().decode("utf-8-sig")
        require("\0" not in text, f"{file.path} is not UTF-8 text; save it as CSV UTF-8")
        return Sheet(file, _csv_records(text) if file.suffix in (".csv", ".tsv") else _json_records(text))
    except NHLoraError:
        raise
    except UnicodeDecodeError as error:
        raise NHLoraError(f"{file.path} is not UTF-8 text; save it as UTF-8 (in a spreadsheet, CSV UTF-8)") from error
    except (csv.Error, ValueError, RecursionError, OSError, pa.ArrowException) as error:
        raise NHLoraError(f"cannot read the sheet {file.path} ({first_line(error)})") from error


def cell_values(cell: Any) -> list[str]:
    """A cell as text: no value, one, or the several of a multiple choice. `007` and `NA` stay as they are."""
    if isinstance(cell, str) and re.match(r'\s*(\{\s*"choices"|\[\s*["{\]])', cell):  # JSON, put in a CSV cell
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if isinstance(cell, dict):
        return cell_values(cell.get("choices") or cell.get("path"))
    if isinstance(cell, list):
        return [value for part in cell for value in cell_values(part)]
    if cell is None or cell != cell:  # NaN is pandas' empty cell
        return []
    text = str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()
    return [text] if text else []


def _csv_records(text: str) -> list[Record]:
    delimiter = max(",;\t|", key=lambda delimiter: _fit(list(_csv_rows(text[:50_000], delimiter))))
    rows = list(_csv_rows(text, delimiter))
    position = _header_position(rows)
    if position is None:
        header = [""] * max((len(cells) for _, cells in rows[:HEADER_ROWS]), default=0)
    else:
        header, rows = rows[position][1], rows[position + 1 :]
    names, seen = [], Counter[str]()
    for number, title in enumerate(header, 1):
        seen[title] += 1
        names.append(f"column {number}" if not title else title if seen[title] == 1 else f"{title} ({seen[title]})")
    return [
        (f"line {line}", dict(zip(names, cells, strict=False)) | {SURPLUS: "".join(cells[len(names) :])})
        for line, cells in rows
        if cells != header  # sheets that were joined end to end repeat it
    ]


def _csv_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if any(stripped := [cell.strip().strip("\ufeff") for cell in cells]):
            yield reader.line_num, stripped


def _known_titles(cells: list[str]) -> int:
    return bool(titled(cells, IMAGE_TITLES)) + bool(titled(cells, LABEL_TITLES))


def _fit(rows: list[tuple[int, list[str]]]) -> tuple[int, int]:
    """How well a delimiter cuts the text: into a header that we know, and into rows of one width."""
    position = _header_position(rows)
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    return 0 if position is None else _known_titles(rows[position][1]), max(widths.values(), default=0)


def _header_position(rows: list[tuple[int, list[str]]]) -> int | None:
    """Of the rows above the first image, the one most like a header. The others are titles and notes."""
    top = [cells for _, cells in rows[:HEADER_ROWS]]
    first_image = next((n for n, cells in enumerate(top) if any(map(names_an_image, cells))), len(top))
    scores = [(_known_titles(cells), sum(map(bool, cells))) for cells in top[:first_image]]
    widest = max((sum(map(bool, cells)) for cells in top), default=0)
    fitting = [n for n, (_, filled) in enumerate(scores) if filled >= min(2, widest)]
    return max(
        fitting, key=lambda n: (scores[n][0], scores[n][1] * (scores[n][0] or first_image < len(top))), default=None
    )


def _json_records(text: str) -> list[Record]:
    """One document or one a line, whatever the suffix says: `Dataset.to_json` writes lines into `.json`."""
    documents, position, decoder = [], 0, json.JSONDecoder()
    while start := re.compile(r"\S").search(text, position):
        document, position = decoder.raw_decode(text, start.start())
        documents.append(document)
    entries = _entries(documents[0]) if len(documents) == 1 else documents
    return [
        (f"record {number}", cells)
        for number, entry in enumerate(entries, 1)
        if isinstance(entry, dict)
        for cells in _annotations(entry)
    ]


def _entries(document: Any) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else []
    if document and all(map(names_an_image, document)):
        return [
            {"file": name} | (cell if isinstance(cell, dict) else {"label": cell}) for name, cell in document.items()
        ]
    lists = [value for value in document.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    return lists[0] if len(lists) == 1 and not isinstance(document.get("data"), dict) else [document]


def _annotations(entry: dict[str, Any]) -> list[dict[str, Any]]:
    """A Label Studio task as a record for each annotation that was not cancelled. Its predictions are no labels."""
    if not (isinstance(entry.get("data"), dict) and isinstance(entry.get("annotations"), list)):
        return [{name.strip(): cell for name, cell in entry.items() if name.strip()}]
    images = {name: cell for name, cell in entry["data"].items() if names_an_image(cell)} or entry["data"]
    records = []
    for annotation in _dicts(entry["annotations"]):
        results = [] if annotation.get("was_cancelled") else _dicts(annotation.get("result"))
        chosen = {
            str(result.get("from_name")): result.get("value") for result in results if result.get("type") == "choices"
        }
        records.append(images | chosen)
    return records or [images]


def _dicts(values: Any) -> list[dict[str, Any]]:
    return [value for value in values if isinstance(value, dict)] if isinstance(values, list) else []
