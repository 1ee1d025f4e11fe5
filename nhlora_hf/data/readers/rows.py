"""What every reader returns: rows of an image and its labels, and an account of all that it left out."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from nhlora_hf.data.tree import File
from nhlora_hf.errors import NHLoraError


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
    """One statement about one image. A row may have any number of labels; `checks.one_label_each` limits that."""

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
