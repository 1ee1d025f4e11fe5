"""`labels.csv`: a row for each image, which `learn` reads as it is. The page writes the same rows in JavaScript."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from nhlora_hf.data.examples import Examples
from nhlora_hf.data.images import kept, undecoded

SHEET_NAME = "labels.csv"
COPIES_NAME = "images"
COLUMNS = ("file", "label", "suggestion")
# It has no width. Before `=`, it keeps a spreadsheet from running the cell, and our reader drops it again.
# The usual apostrophe would become part of the class's name.
MARK = "\ufeff"


def as_cell(text: str) -> str:
    """Text that no spreadsheet takes for a formula."""
    return re.sub(r"^(?=\s*[=+\-@])", MARK, text)


def list_cell(labels: Sequence[str]) -> str:
    """Several labels in one cell: `cat; dog`, or JSON where that could be misread."""
    is_plain = labels and all(re.fullmatch(r"[\w-]+", label) for label in labels)
    return "; ".join(labels) if is_plain else json.dumps(list(labels), ensure_ascii=False)


def sheet_text(rows: Iterable[Sequence[str]]) -> str:
    file = io.StringIO()
    csv.writer(file, lineterminator="\r\n").writerows([COLUMNS, *(map(as_cell, row) for row in rows)])
    text = file.getvalue()
    return text if text.isascii() else MARK + text  # at the start, it tells a spreadsheet that the file is UTF-8


def sheet_files(examples: Examples, folder: Path) -> tuple[list[str], dict[int, Path]]:
    """Each image's whole path, since a download lands in another folder; and the copies that those paths need.

    An image in a zip or a table has no file that a sheet could name, so it gets one under `folder`.
    """
    paths, copies = [], {}
    for index in range(len(examples)):
        source = examples.source(index)
        path = os.path.abspath(source) if isinstance(source, str | Path) else ""  # noqa: PTH100 (links stay as named)
        if not _fits_a_cell(path):
            copies[index] = folder.resolve() / COPIES_NAME / f"{index:06d}.{_suffix(source)}"
        paths.append(str(copies.get(index, path)))
    return paths, copies


def write_copies(examples: Examples, copies: dict[int, Path], partial: Path) -> None:
    """Write them into `partial`, the hidden folder that will become the one that the paths name."""
    for index, final_path in copies.items():
        path = partial / COPIES_NAME / final_path.name
        path.parent.mkdir(exist_ok=True)
        source = examples.source(index)
        if isinstance(source, str | Path | bytes):
            path.write_bytes(source if isinstance(source, bytes) else Path(source).read_bytes())
        else:
            image = examples.image(index)
            if kept(image).image.mode in ("RGB", "RGBA", "LA", "L", "P"):  # with its transparency and colour profile
                image = kept(image).image
            (image.convert("I;16") if image.mode == "I" else image).save(path)


def _fits_a_cell(path: str) -> bool:
    """A sheet is UTF-8, its cells are one line and are trimmed, and it reads a backslash as a separator."""
    return bool(path) and path == path.strip() and not re.search(r"[\0-\x1f\\\ud800-\udfff]", Path(path).as_posix())


def _suffix(source: object) -> str:
    if not isinstance(source, str | Path | bytes):
        return "png"
    with undecoded(source, "an image") as image:
        return str(image.format).lower()
