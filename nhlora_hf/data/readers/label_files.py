"""Finds the label files of a folder, gives each to the reader that recognises it, and joins their rows."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from nhlora_hf.data.columns import class_name
from nhlora_hf.data.readers.coco import read_coco
from nhlora_hf.data.readers.documents import LABEL_SUFFIXES, LIST_SUFFIXES, UNREAD_SUFFIXES, Document, read_documents
from nhlora_hf.data.readers.edge_impulse import read_edge_impulse
from nhlora_hf.data.readers.finder import Finder
from nhlora_hf.data.readers.label_studio import read_label_studio
from nhlora_hf.data.readers.one_hot import read_one_hot, read_roboflow
from nhlora_hf.data.readers.rows import AmbiguousError, Choice, Layout, Row, Rule
from nhlora_hf.data.readers.sagemaker import read_sagemaker
from nhlora_hf.data.readers.sheet import are_numbers, read_sheet
from nhlora_hf.data.readers.text_list import name_numbers, names_classes, read_list
from nhlora_hf.data.readers.vertex import read_vertex
from nhlora_hf.data.splits import SPLITS, LoadOptions, only_split_in, words
from nhlora_hf.data.tree import IMAGE_SUFFIXES, File, Folder
from nhlora_hf.defaults import MAX_LABELS
from nhlora_hf.errors import NHLoraError, require, shortlist

# A reader returns None unless it recognises the document. The first that does is used, so the general ones are last.
READERS: dict[str, Callable[[Document, Finder, LoadOptions], list[Row] | None]] = {
    "coco": read_coco,
    "label-studio": read_label_studio,
    "edge-impulse": read_edge_impulse,
    "vertex": read_vertex,
    "sagemaker": read_sagemaker,
    "roboflow": read_roboflow,
    "list": read_list,
    "one-hot": read_one_hot,
    "sheet": read_sheet,
}
WITHOUT_COLUMNS = ("coco", "edge-impulse", "vertex")
LABEL_WORDS = {"label", "labels", "metadata", "annotation", "annotations", "targets", "meta", "classes", "manifest"}
NO_LABEL = {"unlabeled", "unlabelled"}  # as Roboflow and Edge Impulse mark an image without one
SPREADSHEET_ERRORS = {"#N/A", "#REF!", "#NAME?", "#VALUE!", "#DIV/0!"}
SAMPLE = 50


@dataclass
class LabelFile:
    format: str
    document: Document
    rows: list[Row]


def is_named_as_labels(name: str) -> bool:
    return any(word in LABEL_WORDS or word in SPLITS for word in words(name))


def possible_label_files(root: Folder) -> list[File]:
    """Every file that could hold labels, except READMEs, dummy submissions and annotations of single images."""
    stems = {name for file in root.images for name in (file.path.stem, file.path.name)}

    def is_possible(file: File) -> bool:
        stem = file.path.stem
        of_one_image = stem in stems and file.suffix in (".txt", ".json", ".xml")
        if of_one_image and stem.lower() not in {*LABEL_WORDS, *SPLITS}:
            return False
        return not {"readme", "license", "licence", "submission"}.intersection(words(stem))

    return [file for file in root.all_files if file.suffix in LABEL_SUFFIXES + UNREAD_SUFFIXES and is_possible(file)]


def read_label_files(files: list[File], finder: Finder, reading: LoadOptions) -> tuple[list[LabelFile], Layout]:
    """The files that a reader recognises, with the image of each row looked up; and a layout without rows yet."""
    layout = Layout("", finder.root.path)
    found: list[LabelFile] = []
    declined: list[Document] = []
    for file in files:
        try:
            documents = read_documents(file)
        except NHLoraError:
            is_note = file.suffix in LIST_SUFFIXES + UNREAD_SUFFIXES and not is_named_as_labels(file.path.stem)
            if is_note and not _holds_image_names(file):
                continue
            raise
        for document in documents:
            if label_file := _recognised(document, finder, reading):
                found.append(label_file)
            else:
                declined.append(document)
    for document in declined:
        if _mentions_images(document, finder):
            chosen = reading.format or reading.label_column or reading.image_column
            require(chosen, f"{document.name} names images, but is in no format that can be read (see docs/data.md)")
            layout.leave_out(Rule.OTHER_LABELS, [document.file])
    lists = [row for each in found if each.format == "list" for row in each.rows]
    names = [document for document in declined if names_classes(document) and document.text.strip()]
    numbers = {label for row in lists for label in row.labels}
    if names and numbers and are_numbers(numbers) and not numbers & reading.known_classes:
        name_numbers(lists, min(names, key=lambda document: "label" in document.file.path.stem))
        layout.label_files += [document.file for document in names]
    for each in found:
        _locate(each, finder)
    if reading.format not in ("sheet", "list"):
        rows = [row for each in found if each.format in ("sheet", "list") for row in each.rows]
        _separate_labels([row for row in rows if not (row.is_list and reading.multi_label)], reading.multi_label)
    return found, layout


def _recognised(document: Document, finder: Finder, reading: LoadOptions) -> LabelFile | None:
    for name in [reading.format] if reading.format in READERS else READERS:
        if rows := READERS[name](document, finder, reading):
            given = {reading.image_column or "image", reading.label_column or "label"}
            obeyed = name not in WITHOUT_COLUMNS or given == {"image", "label"}
            require(obeyed, f"{document.name} is in the format {name}, which has no columns to choose from")
            return LabelFile(name, document, rows)
    return None


def _holds_image_names(file: File) -> bool:
    """For a file that is not UTF-8. Without its zero bytes, UTF-16 spells an extension as ASCII does."""
    content = file.read().replace(b"\0", b"").lower() if file.size < 2**24 else b""
    return sum(content.count(suffix.encode()) for suffix in IMAGE_SUFFIXES) > 1


def _mentions_images(document: Document, finder: Finder) -> bool:
    text = document.text or " ".join(cell for _, cells in document.grid for cell in cells)
    names = [word for word in re.split(r"""[\s"'<>,;=/\\]+""", text) if word.lower().endswith(IMAGE_SUFFIXES)]
    start = document.file.path.parent
    return sum(1 for name in [*dict.fromkeys(names)][:SAMPLE] if finder.find(name, start)) > 2


def _locate(label_file: LabelFile, top: Finder) -> None:
    """Give each row its file, and its split: that of its own cell, else of the label file, else of its folder."""
    document = label_file.document
    start = document.file.path.parent
    stated = only_split_in(document.worksheet) or only_split_in(document.file.path.stem)
    stated = stated or top.split_of(document.file)
    finder = top
    # A bare name means an image beside or below the label file, if there is one.
    if (folder := top.folder_at(top.folders_of(document.file))) and folder is not top.root:
        near = Finder(folder)
        if all(near.find(row.image, start) or "/" not in row.image for row in label_file.rows[:SAMPLE]):
            finder = near if any(near.find(row.image, start) for row in label_file.rows[:SAMPLE]) else top
    for row in label_file.rows:
        labels = [class_name(label) for label in row.labels if label.lower() not in NO_LABEL]
        row.labels = tuple(dict.fromkeys(labels))
        row.split = row.split or stated
        files = finder.find(row.image, start, row.split) if row.image else []
        if len(files) == 1:
            row.file = files[0]
            row.split = row.split or top.split_of(row.file, row.labels)
        elif files:
            row.fault = f"may mean {shortlist([str(file.path) for file in files[:3]])} (write the whole path)"
        if any("\n" in text or "\r" in text for text in (row.image, *row.labels)):
            row.fault = "ends a cell of several lines (a quote above may be unclosed)"
        elif errors := SPREADSHEET_ERRORS.intersection(row.labels):
            row.fault = f"has the spreadsheet error {min(errors)} for a label"


def _separate_labels(rows: list[Row], expected: bool) -> None:
    """`ant bee` or `ant|bee` is several labels if its parts are labels in other rows, or if several are `expected`."""
    cells = {label for row in rows for label in row.labels}
    listed = {cell: [part.strip() for part in re.split(r"[|;,]", cell) if part.strip()] for cell in cells}
    uses = Counter(part for parts in listed.values() for part in set(parts))
    is_spaced = expected and all(len(parts) < 2 for parts in listed.values())
    several = {}
    for cell, parts in listed.items():
        spaced = [part for part in re.split(r"[\s+&/]+", cell) if part]
        shared = [uses[part] > 1 for part in parts]
        # A comma is common within one name, as in `tench, Tinca tinca`, so it needs more evidence.
        if len(parts) > 1 and (
            expected or all(shared) or cells.intersection(parts) or ("," not in cell and any(shared))
        ):
            several[cell] = parts
        elif len(set(spaced)) > 1 and (
            cells.issuperset(spaced)
            or (is_spaced and cells.intersection(spaced))
            or all(map(str.isdecimal, cell.split()))
        ):
            several[cell] = spaced
    for row in rows:
        if any(label in several for label in row.labels):
            row.labels = tuple(dict.fromkeys(part for label in row.labels for part in several.get(label, [label])))
            row.is_separated = True


def join_label_files(found: list[LabelFile], layout: Layout) -> Layout:
    """One row for each image. Rows of one file add up their labels; files that disagree are refused."""
    layout.format = " + ".join(dict.fromkeys(each.format for each in found))
    layout.label_files = list(dict.fromkeys([*(each.document.file for each in found), *layout.label_files]))
    formats = [Choice(format=name) for name in dict.fromkeys(each.format for each in found)]
    choices = [*(formats if len(formats) > 1 else []), *(Choice(file.path) for file in layout.label_files)]
    joined: dict[str, Row] = {}
    for each in found:
        layout.left_out[Rule.TITLE] += each.document.title_rows
        own: dict[str, Row] = {}
        for row in each.rows:
            if row.file is None or row.fault:
                layout.rows.append(row)
            elif (first := own.setdefault(row.file.key, row)) is not row:
                _merge(first, row, layout, choices)
        for key, row in own.items():
            if (first := joined.setdefault(key, row)) is row:
                layout.rows.append(row)
            elif first.labels and row.labels and set(first.labels) != set(row.labels):
                labels = [f"{shortlist(one.labels, 3):.100} ({one.place})" for one in (first, row)]
                raise AmbiguousError(f"label files conflict: {row.image:.200} is {' and '.join(labels)}", choices)
            else:
                _merge(first, row, layout, choices)
    return layout


def _merge(first: Row, row: Row, layout: Layout, choices: list[Choice]) -> None:
    if first.split and row.split and first.split != row.split:
        places = " and ".join(f"{each.split} ({each.place})" for each in (first, row))
        cause = f"the splits overlap: {row.image:.200} is in {places}. Keep each image in one split"
        raise AmbiguousError(f"{cause}, and the files of only one fold", choices if len(choices) > 1 else [])
    first.split = first.split or row.split
    first.task = first.task or row.task
    first.is_list |= row.is_list
    first.absent = first.absent if row.absent is None else (*(first.absent or ()), *row.absent)
    added = [label for label in row.labels if label not in first.labels]
    if not added:
        layout.left_out[Rule.REPEAT].append(row.place)
    elif len(first.labels) <= MAX_LABELS:  # any more are refused anyway
        if len(first.labels) < SAMPLE:
            first.place = f"{first.place} and {row.place.rpartition(', ')[2]}" if first.labels else row.place
        first.labels += tuple(added)
