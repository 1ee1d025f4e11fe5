"""What every reader returns, and the checks that turn those rows into the `Examples` of a split."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from nhlora_hf.data.annotations import Annotations, Statement
from nhlora_hf.data.columns import SEVERAL, class_name
from nhlora_hf.data.examples import UNLABELED, Examples, Listed
from nhlora_hf.data.splits import LoadOptions, NoLabelsError
from nhlora_hf.data.tree import File
from nhlora_hf.errors import NHLoraError, require, shortlist

NAMED = 5  # the rows that one message names


class Rule(StrEnum):
    """Why something is left out. docs/data.md describes each."""

    OTHER_SPLIT = "images of other splits"
    NO_CLASS = "images outside any class folder"
    NO_ROW = "images that have no row"
    NO_LABEL = "rows that have no label"
    UNLABELLED_FOLDER = "images in a folder for unlabelled ones"
    MASK = "masks"
    COPY = "copies of training images"
    REPEAT = "repeated rows"
    TITLE = "title rows"
    MISSING = "missing files"
    UNREADABLE = "unreadable images"
    EMPTY_CLASS = "folders without images"
    OUTPUT = "outputs and looping links"
    BESIDE_TABLE = "image files beside the tables"
    OTHER_LABELS = "label files that were not chosen"
    NO_IMAGE = "files that hold neither images nor labels"


@dataclass(slots=True)
class Row:
    """One statement about one image. A row may have any number of labels; `one_label_each` limits that."""

    place: str  # the label file and the line, or the image's path
    image: str  # what the label file calls the image
    labels: tuple[str, ...]
    split: str | None = None
    task: str = ""
    file: File | None = None
    fault: str | None = None  # why the row cannot be used, as the rest of a sentence that starts with `place`
    rule: Rule = Rule.NO_LABEL  # under which it is left out if it has no labels
    is_separated: bool = False  # its labels were cut from one cell, which may instead be the name of one class
    is_list: bool = False  # its labels came as a list, so an empty one says that none applies
    absent: tuple[str, ...] | None = None  # the one-hot columns in which it has a zero

    @property
    def is_annotated(self) -> bool:
        return bool(self.labels or self.is_list or self.absent)

    @classmethod
    def of_file(cls, file: File, label: str | None, split: str | None, rule: Rule = Rule.NO_CLASS) -> "Row":
        return cls(str(file.path), file.path.name, () if label is None else (label,), split, file=file, rule=rule)


@dataclass
class Layout:
    """One reading of a folder or a label file."""

    format: str
    root: Path
    rows: list[Row] = field(default_factory=list)
    label_files: list[File] = field(default_factory=list)
    left_out: dict[Rule, list[str]] = field(default_factory=lambda: defaultdict(list))  # what belongs to no split
    why_no_labels: dict[str | None, str] = field(default_factory=dict)  # by split

    @property
    def labelled(self) -> list[Row]:
        return [row for row in self.rows if row.labels]

    @property
    def classes(self) -> set[str]:
        return {label for row in self.rows for label in row.labels}

    def leave_out(self, rule: Rule, files: Iterable[File]) -> None:
        self.left_out[rule] += [str(file.path) for file in files]


@dataclass(frozen=True)
class Choice:
    """Arguments that select one reading. Without a path, it is the one that the user gave."""

    path: Path | None = None
    format: str | None = None
    label_column: str | None = None


class AmbiguousError(NHLoraError):
    """The data has no certain reading. Each choice is tried, and those that work are offered to the user."""

    def __init__(self, cause: str, choices: Iterable[Choice] = ()) -> None:
        super().__init__(cause)
        self.choices = list(choices)


LeftOut = dict[Rule, list[str]]


def rows_by_split(layout: Layout) -> dict[str | None, list[Row]]:
    """Under None if there are no splits. Where only some rows have one, the others are for training."""
    default = "train" if any(row.split for row in layout.rows) else None
    splits: dict[str | None, list[Row]] = defaultdict(list)
    for row in layout.rows:
        splits[row.split or default].append(row)
    return dict(splits) or {None: []}


def usable_rows(layout: Layout, split: str | None, reading: LoadOptions) -> tuple[list[Row], LeftOut]:
    """The rows of a split that each mean one file and one label, and all that is left out. No image is decoded."""
    splits = rows_by_split(layout)
    left_out: LeftOut = defaultdict(list, {rule: list(places) for rule, places in layout.left_out.items()})
    left_out[Rule.OTHER_SPLIT] = [row.place for name, rows in splits.items() if name != split for row in rows]
    rows = []
    for row in splits[split]:
        if row.labels or (reading.multi_label and row.is_annotated):
            rows.append(row)
        else:
            left_out[row.rule].append(row.place)
    if not rows:
        raise NoLabelsError(_why_no_labels(layout, splits[split], split))
    faults = [f"{row.place} {row.fault}" for row in splits[split] if row.fault]
    require(not faults, f"{shortlist(faults, NAMED)}. Mend the label file")
    if not reading.multi_label:
        one_label_each(rows, layout)
    left_out[Rule.MISSING] = _missing(rows, layout, reading.skip_unreadable)
    return [row for row in rows if row.file], left_out


def one_label_each(rows: list[Row], layout: Layout) -> None:
    """The one place where an image is limited to one label."""
    several = [f"{row.place} has several labels ({shortlist(row.labels, 3):.200})" for row in rows if row.labels[1:]]
    may_be_names = layout.format in ("sheet", "list") and all(row.is_separated for row in rows if row.labels[1:])
    advice = f". If each such cell is the name of one class, pass --format {layout.format}" if may_be_names else ""
    require(not several, f"{shortlist(several, NAMED)}. An image can have only one{SEVERAL}{advice}")


def _why_no_labels(layout: Layout, rows: list[Row], split: str | None) -> str:
    if blank := [row.place for row in rows if row.rule is Rule.NO_LABEL]:
        return f"no row has a label, from {blank[0]} on; fill in a column called label, or set label_column"
    cause = layout.why_no_labels.get(split) or layout.why_no_labels.get(None)
    cause = cause or f"no images in class folders under {layout.root}"
    if others := layout.left_out.get(Rule.NO_IMAGE):
        cause += f", and no labels that can be read in {shortlist(others, 3)}"
    advice = "put each class's images in a subfolder named after it, or add a sheet with the columns file and label"
    return f"{cause}; {advice}"


def _missing(rows: list[Row], layout: Layout, skip: bool) -> list[str]:
    missing = [f"{row.image[:200] or 'no file'} ({row.place})" for row in rows if not row.file]
    said = f"{len(missing):,} of {len(rows):,} files are missing from {layout.root}: {shortlist(missing, NAMED)}"
    require(len(missing) < len(rows), f"{said}. Put the label file beside its images; an address is never fetched")
    require(skip or not missing, f"{said}. Restore them, remove their rows, or pass --skip_unreadable")
    return missing


def split_examples(layout: Layout, split: str | None, reading: LoadOptions) -> tuple[Examples, LeftOut]:
    """A split's images, each decoded once to be sure that it can be."""
    rows, left_out = usable_rows(layout, split, reading)
    if reading.max_images is not None and len(rows) > reading.max_images:
        raise NHLoraError(
            f"the data has {len(rows):,} images, and this command takes at most {reading.max_images:,}; divide it"
        )
    if split not in (None, "train") and reading.scored_as is not None:
        trained = [row.file for row in rows_by_split(layout).get("train", []) if row.file and row.labels]
        copies = _copies([row.file for row in rows if row.file], trained)
        require(
            len(copies) < len(rows),
            f"every image of the split {split} in {layout.root} is a copy of a training image, so a score would say "
            "nothing; put other images there",
        )
        left_out[Rule.COPY] = [str(row.file.path) for row in rows if row.file and row.file in copies]
        rows = [row for row in rows if row.file not in copies]
    files = [row.file for row in rows if row.file]
    tasks = {reading.task_column: [row.task for row in rows]} if reading.task_column and layout.label_files else None
    if reading.multi_label and not reading.unlabeled:
        examples = Examples(Listed(files), list(range(len(files))), [UNLABELED] * len(files), [UNLABELED])
        statements = [Statement(list(map(class_name, row.labels)), row.absent) for row in rows]
        examples = examples.with_annotations(Annotations.of(statements)).canonical(reading.skip_unreadable)
        require(examples, f"no readable image among the {len(files):,} files, of which one is {files[0].path}")
    else:
        examples = Examples.of_files(files, [row.labels[0] for row in rows], reading.skip_unreadable, tasks)
    if len(examples) < len(files):
        read = set(map(examples.name, range(len(examples))))
        left_out[Rule.UNREADABLE] = [str(file.path) for file in files if str(file.path) not in read]
    return replace(examples, format=layout.format), left_out


def _copies(files: list[File], originals: list[File]) -> set[File]:
    """The files with the same bytes as one of `originals`. Only files of equal size are read."""
    sizes = {file.size for file in files} & {file.size for file in originals}
    known = {_digest(file) for file in originals if file.size in sizes} - {None}
    return {file for file in files if file.size in sizes and _digest(file) in known}


def _digest(file: File) -> bytes | None:
    try:
        return hashlib.sha256(file.read()).digest()
    except NHLoraError:  # decoding names it
        return None
