"""Readers of data on disk: one for each named format, which recognises its input for certain or declines.

Every image, row and possible label file is used, or is left out by a `Rule` and counted. Data that has more than one
reading is refused, with the arguments that select each.
"""

from __future__ import annotations

import logging
import shlex
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from nhlora_hf.data.columns import SpooledColumn
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.lazy import datasets
from nhlora_hf.data.readers.choosing import FOLDER_FORMATS, read_folder, read_named_file
from nhlora_hf.data.readers.label_files import READERS
from nhlora_hf.data.readers.rows import (
    AmbiguousError,
    Choice,
    Layout,
    LeftOut,
    Rule,
    rows_by_split,
    split_examples,
    usable_rows,
)
from nhlora_hf.data.readers.tables import TABLE_FORMATS, Tables, read_tables
from nhlora_hf.data.splits import LoadOptions, NoLabelsError
from nhlora_hf.data.tree import File, Folder, open_path
from nhlora_hf.errors import NHLoraError, require_known, shortlist

FORMATS = (*FOLDER_FORMATS, *READERS, *TABLE_FORMATS)
MAX_CHOICES = 6
QUIET_RULES = (Rule.OTHER_SPLIT, Rule.TITLE, Rule.REPEAT, Rule.UNREADABLE, Rule.OUTPUT)  # harmless, or named already
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Part:
    """One split. A table stays a `Dataset`, so that its other columns remain."""

    data: Examples | datasets.Dataset | SpooledColumn
    format: str
    left_out: LeftOut
    label_files: tuple[Path, ...] = ()

    @property
    def counts(self) -> dict[str, int]:
        return {str(rule): len(self.left_out[rule]) for rule in Rule if self.left_out.get(rule)}

    def announce(self) -> None:
        """Log the format and the counts in one line, and name what a user may not expect to be left out."""
        files = f" ({shortlist([path.name for path in self.label_files], 3)})" if self.label_files else ""
        counts = ", ".join(f"{rule}: {count:,}" for rule, count in self.counts.items())
        logger.info("format: %s%s; %s", self.format, files, f"left out {counts}" if counts else "nothing left out")
        for rule in Rule:
            if (places := self.left_out.get(rule)) and rule not in QUIET_RULES:
                logger.warning("left out %s (%s): %s", rule, f"{len(places):,}", shortlist(places, 3))


def read_splits(entry: File | Folder, reading: LoadOptions) -> Mapping[str | None, Callable[[], Part]]:
    """A function for each split that reads it. The key is None if there are no splits."""
    require_known([reading.format] if reading.format else [], FORMATS, "format")
    try:
        found = _read(entry, reading)
    except AmbiguousError as error:
        raise NHLoraError(f"{error}{_offers(entry, reading, error.choices)}") from error
    if isinstance(found, Tables):
        return {split: partial(_table_part, found, split) for split in found.splits}
    return {split: partial(_file_part, entry, found, split, reading) for split in rows_by_split(found)}


def _read(entry: File | Folder, reading: LoadOptions) -> Tables | Layout:
    if tables := read_tables(entry, reading):
        return tables
    return read_named_file(entry, reading) if isinstance(entry, File) else read_folder(entry, reading)


def _table_part(tables: Tables, split: str | None) -> Part:
    return Part(tables.splits[split](), tables.format, tables.left_out)


def _file_part(entry: File | Folder, layout: Layout, split: str | None, reading: LoadOptions) -> Part:
    try:
        examples, left_out = split_examples(layout, split, reading)
    except NoLabelsError as error:
        several = isinstance(entry, Folder) and sum(1 for folder in entry.folders if folder.images) > 1
        literal = [Choice(format="top-folders")] if several and split is None and layout.format == "folders" else []
        raise NoLabelsError(f"{error}{_offers(entry, reading, literal)}") from error
    return Part(examples, layout.format, left_out, tuple(file.path for file in layout.label_files))


def _offers(entry: File | Folder, reading: LoadOptions, choices: list[Choice]) -> str:
    """The arguments of each choice that works, with what it gives. Each is tried, so none is offered in vain."""
    choices = list(dict.fromkeys(choices))
    offers = []
    problems = []
    for choice in choices if len(choices) <= MAX_CHOICES else [*choices[: MAX_CHOICES - 1], choices[-1]]:
        path = choice.path or entry.path
        arguments = [str(path)]
        arguments += ["--format", choice.format] if choice.format else []
        arguments += ["--label_column", choice.label_column] if choice.label_column else []
        own = replace(
            reading, format=choice.format or reading.format, label_column=choice.label_column or reading.label_column
        )
        try:
            if other := entry if path == entry.path else open_path(path):
                offers.append(f"`{shlex.join(arguments)}` for {_summary(_read(other, own), own)}")
        except NHLoraError as error:
            problems += [f". As {choice.format} it cannot be read: {error}"] if choice.format in READERS else []
    offered = f". Run the command with {'; or with '.join(offers)}" if offers else ""
    return "".join(problems[:1]) + offered


def _summary(found: Tables | Layout, reading: LoadOptions) -> str:
    if isinstance(found, Tables):
        return "the rows of the tables"
    splits = rows_by_split(found)
    split = "train" if "train" in splits else next(iter(splits))
    rows, _ = usable_rows(found, split, reading)
    counts = sorted(Counter(label for row in rows for label in row.labels).items())
    classes = shortlist([f"{name:.40} ({count:,})" for name, count in counts], 4)
    return f"the classes {classes}" + (f" in the split {split}" if split else "")
