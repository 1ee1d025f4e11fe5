"""Every change to a project, as steps that can be undone. No file is ever overwritten or deleted."""

import json
import os
import re
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from nhlora_hf.data.columns import class_name
from nhlora_hf.data.tree import is_shown
from nhlora_hf.errors import require
from nhlora_hf.studio.project import Cells, Photo, Project

MAX_NAME_BYTES = 120
FORBIDDEN = re.compile(r'[\x00-\x1f\x7f/\\<>:"|?*]' if os.name == "nt" else r"[\x00-\x1f\x7f/\\]")


class Edit:
    """One change. Each step takes effect at once, and is recorded with what it replaced."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self.steps: list[list[Any]] = []
        self.id: int | None = None  # in the history, once it is over
        self.skipped = 0  # steps of an undo whose photos have changed since
        self._bin = f"bin/{time.strftime('%Y-%m-%d')}-{secrets.token_hex(3)}"

    def free_path(self, wanted: str) -> str:
        """A path within the project at which there is no file yet. Its folder is made."""
        path, root = PurePosixPath(wanted), self.project.root
        require((root / path).resolve().is_relative_to(root), f"{wanted} leads out of the project")
        for parent in reversed(path.parents[:-1]):
            self.folder(str(parent), exists=True)
        names = (str(path.with_stem(f"{path.stem} ({number})")) if number > 1 else wanted for number in count(1))
        return next(name for name in names if not os.path.lexists(root / name))

    def add(self, source: Path, wanted: str, digest: bytes) -> str:
        """Take in a file that was uploaded."""
        path = self.free_path(wanted)
        source.rename(self.project.root / path)
        self.project.note_file(path, digest)
        self.steps.append(["add", path])
        return path

    def move(self, source: str, wanted: str) -> str:
        """A photo's labels go with it, except into the inbox."""
        if source == wanted:
            return source
        project, cells = self.project, self.project.cells.get(source)
        path = self.free_path(wanted)
        (project.root / source).rename(project.root / path)
        if project.photos.pop(source, None):
            project.note_file(path)
        self.annotate(source, None)
        self.steps.append(["move", source, path])
        self.annotate(path, None if path.startswith("inbox/") else cells)
        return path

    def discard(self, path: str) -> None:
        self.move(path, f"{self._bin}/{path}")

    def annotate(self, path: str, cells: Cells | None) -> None:
        before = self.project.cells.pop(path, None)
        if cells:
            self.project.cells[path] = cells
        if before != (cells or None):
            self.steps.append(["cells", path, before, cells or None])

    def folder(self, path: str, exists: bool) -> None:
        """Make one, or remove one that is empty."""
        folder, (area, _, name) = self.project.root / path, path.partition("/")
        if folder.is_dir() == exists or (not exists and (not name or any(folder.iterdir()))):
            return
        (folder.mkdir if exists else folder.rmdir)()
        if area in self.project.folders and name and "/" not in name:
            self.project.folders[area].pop(class_name(name), None)
            self.project.folders[area] |= {class_name(name): path} if exists else {}
        self.steps.append(["folder", path, not exists])

    def set(self, key: str, value: Any) -> None:
        if (before := self.project.settings[key]) != value:
            self.project.settings[key] = value
            self.steps.append(["setting", key, before, value])

    def undo(self, steps: list[list[Any]]) -> None:
        """Take back each step whose result still stands. What was changed since, perhaps in another tab, stays."""
        project, returned = self.project, dict[str, str]()
        for kind, place, *values in reversed(steps):
            place = returned.get(place, place) if kind == "cells" else place
            if kind == "folder":
                self.folder(place, values[0])
            elif kind == "setting" and project.settings[place] == values[1]:
                self.set(place, values[0])
            elif kind == "cells" and project.cells.get(place) == values[1] and place in project.photos:
                self.annotate(place, values[0])
            elif kind == "move" and (project.root / values[0]).is_file():
                returned[place] = self.move(values[0], place)
            elif kind == "add" and place in project.photos:
                self.discard(place)
            else:
                self.skipped += 1


@contextmanager
def editing(project: Project, title: str, joining: int | None = None) -> Iterator[Edit]:
    """Hold the project for one change, then save it. It enters the history, or joins an earlier entry there."""
    with project.lock:
        require(not project.problem, f"{project.problem}. Nothing can be changed until then")
        edit = Edit(project)
        try:
            yield edit
        finally:
            _save(edit, title, joining)


def _save(edit: Edit, title: str, joining: int | None) -> None:
    project, edit.id = edit.project, joining
    if not edit.steps:
        return
    project.revision += 1
    if any(kind == "setting" for kind, *_ in edit.steps):
        project.save_settings()
    areas = {place.partition("/")[0] for kind, place, *_ in edit.steps if kind == "cells"}
    for area in {"images" if own == "inbox" else own for own in areas}:
        project.save_sheet(area)
    # Steps are lines of JSON, so that joining an entry does not read it.
    steps = "".join(f"{json.dumps(step)}\n" for step in edit.steps)
    if not project.db.execute(
        "UPDATE edits SET steps = steps || ? WHERE id = ? AND NOT undone", (steps, joining)
    ).rowcount:
        edit.id = project.db.execute(
            "INSERT INTO edits VALUES (NULL, ?, ?, ?, 0)", (time.time(), title, steps)
        ).lastrowid


def undo(project: Project, number: int) -> Edit:
    with project.lock:
        entry = project.db.execute("SELECT title, steps FROM edits WHERE id = ? AND NOT undone", (number,)).fetchone()
        require(entry, "That change has already been undone")
        with editing(project, f"Undid: {entry[0]}") as edit:
            edit.undo(list(map(json.loads, entry[1].splitlines())))
        project.db.execute("UPDATE edits SET undone = 1 WHERE id = ?", (number,))
    return edit


def checked_name(text: str) -> str:
    """A class's name, which must also do for a folder."""
    name = class_name(text).strip()
    require(name, "Type a name")
    require(len(name.encode()) <= MAX_NAME_BYTES, "That name is too long")
    require(not FORBIDDEN.search(name), "A name cannot hold a slash or another character that a folder cannot have")
    require(is_shown(name) and not name.endswith("."), "A name cannot start or end with a full stop")
    return name


def file_name(text: str) -> str:
    """That of an upload, without its folders or anything that would hide the file."""
    path = PurePosixPath(FORBIDDEN.sub("_", class_name(re.split(r"[/\\]", text)[-1])).lstrip(".~$") or "photo")
    return path.stem.encode()[:MAX_NAME_BYTES].decode(errors="ignore") + path.suffix[:8]


def add_class(edit: Edit, text: str, absent_so_far: bool = True) -> str:
    """Returns its name, or that of the class which is already spelt like it."""
    project, name = edit.project, checked_name(text)
    if same := next((own for own in project.classes if own.casefold() == name.casefold()), None):
        return same
    edit.set("retired", [own for own in project.settings["retired"] if own != name])
    edit.set("renamed", {old: new for old, new in project.settings["renamed"].items() if old != name})
    if not project.is_multi_label:
        edit.folder(f"images/{name}", exists=True)
        return name
    edit.set("labels", [*project.settings["labels"], name])
    for path, cells in list(project.cells.items()) if absent_so_far else ():
        if not path.startswith("bin/"):
            edit.annotate(path, cells | {name: 0})
    return name


def destination(edit: Edit, area: str, labels: list[str], name: str) -> str:
    """Where a file with these labels belongs."""
    if area == "inbox" or edit.project.is_multi_label:
        return f"{area}/{name}"
    require(len(labels) == 1, "Choose one class")
    return f"{edit.project.folders[area].get(labels[0], f'{area}/{labels[0]}')}/{name}"


def place(edit: Edit, photo: Photo, area: str, labels: list[str] | None) -> None:
    """Move a photo to an area. Without `labels`, it keeps its own."""
    project = edit.project
    own = project.labels_of(photo) if labels is None else labels
    require(area == "inbox" or own is not None, "Give these photos a class first")
    stays = photo.area == area and (project.is_multi_label or own == project.labels_of(photo))
    path = photo.path if stays else edit.move(photo.path, destination(edit, area, own or [], photo.name))
    if project.is_multi_label and labels is not None:
        edit.annotate(path, {name: int(name in labels) for name in project.classes})


def mark(edit: Edit, photo: Photo, area: str, labels: list[str], present: bool, suggested: list[str]) -> None:
    """With several labels: say that a photo shows these, or does not. Its others stay as they are, or as suggested."""
    require(edit.project.is_multi_label, "A photo has one class in this project")
    if edit.project.labels_of(photo) is None:
        place(edit, photo, area, [own for own in suggested if own not in labels] + (labels if present else []))
    else:
        edit.annotate(photo.path, edit.project.cells[photo.path] | dict.fromkeys(labels, int(present)))


def restore(edit: Edit, photo: Photo) -> None:
    """From the bin, to where it was. Its class may have another name by now, or be retired, and then returns."""
    project, (area, *inside) = edit.project, photo.path.split("/")[2:] or [""]
    if area not in ("images", "checks", "inbox") or not inside:
        area, inside = "inbox", [photo.name]
    if area == "inbox" or project.is_multi_label or len(inside) == 1:
        edit.move(photo.path, "/".join([area, *inside]))
    else:
        name = add_class(edit, project.present_names().get(class_name(inside[0])) or inside[0])
        edit.move(photo.path, destination(edit, area, [name], "/".join(inside[1:])))


def rename_class(edit: Edit, old: str, text: str) -> None:
    """To the name of another class, it is a merge."""
    project, name = edit.project, checked_name(text)
    others = [own for own in project.classes if own != old]
    name = next((own for own in others if own.casefold() == name.casefold()), name)
    if name == old:
        return
    if name.casefold() == old.casefold() and not project.is_multi_label:  # many file systems take these for one folder
        rename_class(edit, old, between := secrets.token_hex(8))
        old = between
    normal = project.settings["normal"]
    require(
        name not in others or normal not in (old, name),
        "The class of good photos cannot be merged; move photos instead",
    )
    if project.is_multi_label:
        for path, cells in list(project.cells.items()):
            if old in cells:
                edit.annotate(path, _without(cells, old) | {name: max(cells[old], cells.get(name, 0))})
        edit.set("labels", sorted({*project.settings["labels"], name} - {old}))
    else:
        edit.folder(project.folders["images"].get(name, f"images/{name}"), exists=True)
        for folder, path in _files_of_class(edit, old):
            area = folder.partition("/")[0]
            edit.move(path, destination(edit, area, [name], path.removeprefix(f"{folder}/")))
    renamed = {own: name if new == old else new for own, new in project.settings["renamed"].items()} | {old: name}
    edit.set("renamed", {own: new for own, new in renamed.items() if own != name})
    edit.set("retired", [own for own in project.settings["retired"] if own != name])
    edit.set("normal", name if normal == old else normal)


def retire_class(edit: Edit, name: str) -> None:
    """Its photos go to the bin. With several labels on a photo, only the label goes."""
    project = edit.project
    require(name != project.settings["normal"], "The class of good photos cannot be retired")
    if project.is_multi_label:
        for path, cells in list(project.cells.items()):
            edit.annotate(path, _without(cells, name))
        edit.set("labels", [own for own in project.settings["labels"] if own != name])
    else:
        for _, path in _files_of_class(edit, name):
            edit.discard(path)
    edit.set("retired", sorted({*project.settings["retired"], name}))


def _without(cells: Cells, name: str) -> Cells:
    return {own: value for own, value in cells.items() if own != name}


def _files_of_class(edit: Edit, name: str) -> Iterable[tuple[str, str]]:
    """Its folders with each file in them, notes included. The caller moves each, and the empty folders then go."""
    root = edit.project.root
    for folder in [own[name] for own in edit.project.folders.values() if name in own]:
        inside = sorted((root / folder).rglob("*"), reverse=True)
        yield from (
            (folder, path.relative_to(root).as_posix()) for path in inside if path.is_symlink() or not path.is_dir()
        )
        for path in [*inside, root / folder]:
            with suppress(OSError):
                edit.folder(path.relative_to(root).as_posix(), exists=False)
