"""A project folder as it is on disk: its photos, their classes or labels, and its settings.

The files are the truth, so whatever changes them shows at the next `refresh`. `.studio/` holds only what can be worked
out again, and the history for undoing.
"""

import csv
import hashlib
import io
import json
import os
import shutil
import sqlite3
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nhlora_hf.data.annotations import Annotations, Statement
from nhlora_hf.data.columns import class_name
from nhlora_hf.data.images import image_key, open_image, pixel_digest
from nhlora_hf.data.readers.choosing import read_named_file
from nhlora_hf.data.splits import LoadOptions
from nhlora_hf.data.tree import File, is_shown
from nhlora_hf.errors import NHLoraError, as_user_error, first_line, require
from nhlora_hf.review.sheet import MARK, SHEET_NAME, as_cell
from nhlora_hf.storage.delivery import atomic_write

AREAS = ("images", "inbox", "checks", "bin")
SETTINGS_NAME = "studio.json"
SETTINGS: dict[str, Any] = {"kind": None, "normal": None, "in_use": None, "labels": [], "renamed": {}, "retired": []}
SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS digests (stamp TEXT PRIMARY KEY, digest BLOB, problem TEXT);
CREATE TABLE IF NOT EXISTS answers (version TEXT, image INTEGER, answer TEXT, PRIMARY KEY (version, image));
CREATE TABLE IF NOT EXISTS findings (kind TEXT PRIMARY KEY, content TEXT);
CREATE TABLE IF NOT EXISTS sheets (area TEXT PRIMARY KEY, stamp TEXT);
CREATE TABLE IF NOT EXISTS edits (id INTEGER PRIMARY KEY, time REAL, title TEXT, steps TEXT, undone INTEGER);
"""
Cells = dict[str, int]  # of one photo: 1 or 0 for each label that it is annotated for


@dataclass(slots=True)
class Photo:
    path: str  # from the project's root, with forward slashes
    stamp: str  # it survives a move, and changes with the content
    id: str  # how the page names it. A photo that another tab has moved has another
    digest: bytes | None = None  # of its pixels, once it has been decoded
    key: int | None = None
    problem: str | None = None  # why it cannot be

    @property
    def area(self) -> str:
        return self.path.partition("/")[0]

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class Project:
    """Hold `lock` while reading or changing it."""

    def __init__(self, root: Path) -> None:
        self.root, self.lock = root.resolve(), threading.RLock()
        for name in ("images", "inbox", "checks", "versions", ".studio"):
            (self.root / name).mkdir(parents=True, exist_ok=True)
        self.db = sqlite3.connect(self.root / ".studio/studio.db", check_same_thread=False, isolation_level=None)
        self.db.executescript(SCHEMA)
        self._decoded = {stamp: rest for stamp, *rest in self.db.execute("SELECT * FROM digests")}
        self.photos: dict[str, Photo] = {}  # by path
        self.folders: dict[str, dict[str, str]] = {}  # for images and checks: each class's folder
        self.cells: dict[str, Cells] = {}  # by path
        self.settings = dict(SETTINGS)
        self.problem: str | None = None  # with a file that the user has edited
        self.revision = 0  # it rises with every change
        self._seen: object = None
        self._has_sheet = False
        self._has_stray_rows = False  # in a sheet, whose photos may be yet to arrive
        self._scanned = 0.0
        self.refresh()

    def refresh(self, max_age: float = 0.0) -> None:
        """Look at the disk again, unless that was done in the last `max_age` seconds."""
        if time.monotonic() - self._scanned < max_age:
            return
        stamps = dict(pair for area in AREAS for pair in self._walk(area))
        folders = {
            area: {class_name(name): f"{area}/{name}" for name in self._subfolders(area)}
            for area in ("images", "checks")
        }
        if folders != self.folders or stamps != {path: photo.stamp for path, photo in self.photos.items()}:
            known, self.photos, self.folders = self.photos, {}, folders
            for path, stamp in sorted(stamps.items()):
                self.photos[path] = (
                    known[path] if path in known and known[path].stamp == stamp else self._photo(path, stamp)
                )
            self.revision += 1
            self._seen = None if self._has_stray_rows else self._seen
        if self._seen != self._text_stamps():
            self._read_texts()
        self._scanned = time.monotonic()

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        """A link could lead out of the project, so none is followed."""
        try:
            with os.scandir(self.root / folder) as entries:
                found = [entry for entry in entries if is_shown(entry.name) and not entry.is_symlink()]
        except OSError:  # it was moved a moment ago
            return []
        return [] if (self.root / folder).is_symlink() else found

    def _subfolders(self, folder: str) -> list[str]:
        return sorted(entry.name for entry in self._entries(folder) if entry.is_dir())

    def _walk(self, folder: str) -> Iterator[tuple[str, str]]:
        for entry in self._entries(folder):
            path = f"{folder}/{entry.name}"
            try:
                if entry.is_dir():
                    yield from self._walk(path)
                elif entry.is_file() and (path in self.photos or not File(Path(entry.name)).is_sidecar):
                    yield path, _stamp(os.stat(entry))  # noqa: PTH116  # on Windows, `entry.stat()` has no inode
            except OSError:
                continue

    def _photo(self, path: str, stamp: str) -> Photo:
        digest, problem = self._decoded.get(stamp, (None, None))
        own_id = hashlib.sha1(os.fsencode(path) + stamp.encode()).hexdigest()[:16]
        return Photo(path, stamp, own_id, digest, digest and image_key(digest), problem)

    def note_file(self, path: str, digest: bytes | None = None) -> None:
        """Of a file that has just arrived. `digest` saves decoding it again."""
        stamp = _stamp((self.root / path).stat())
        if digest:
            self._remember(stamp, digest, None)
        self.photos[path] = self._photo(path, stamp)

    def decode(self, photo: Photo) -> None:
        """Find its digest, or why it has none. Call it without the lock."""
        digest = problem = None
        try:
            digest = pixel_digest(open_image(self.root / photo.path))
        except NHLoraError as error:
            problem = first_line(error.__cause__ or error)
        with self.lock:
            if digest or (self.root / photo.path).exists():
                self._remember(photo.stamp, digest, problem)
            photo.digest, photo.key, photo.problem = digest, image_key(digest) if digest else None, problem
            self.revision += 1

    def _remember(self, stamp: str, digest: bytes | None, problem: str | None) -> None:
        self._decoded[stamp] = [digest, problem]
        self.db.execute("INSERT OR REPLACE INTO digests VALUES (?, ?, ?)", (stamp, digest, problem))

    @property
    def is_multi_label(self) -> bool:
        return self.settings["kind"] == "multi_label" or (not self.settings["kind"] and self._has_sheet)

    @property
    def classes(self) -> list[str]:
        if self.is_multi_label:
            cells = (own for path, own in self.cells.items() if not path.startswith("bin/"))
            return sorted({*self.settings["labels"], *set().union(*cells)})
        return sorted(self.folders["images"])

    def present_names(self) -> dict[str, str | None]:
        """What each former name of a class stands for now: another name, or None if it was retired."""
        present, retired = set(self.classes), self.settings["retired"]
        former = dict(zip(retired, retired, strict=True)) | self.settings["renamed"]
        return {
            old: None if new in retired and new not in present else new
            for old, new in former.items()
            if old not in present
        }

    def labels_of(self, photo: Photo) -> list[str] | None:
        """Its class, or the labels that it shows. None if nobody has said."""
        if self.is_multi_label:
            cells = self.cells.get(photo.path)
            return [name for name, value in cells.items() if value] if cells else None
        area, *rest = photo.path.split("/")
        return [class_name(rest[0])] if area in self.folders and len(rest) > 1 else None

    def place_of(self, photo: Photo) -> str:
        """Its area. A photo that has no class yet waits in the inbox, wherever it lies."""
        return "inbox" if photo.area != "bin" and self.labels_of(photo) is None else photo.area

    def sheet(self, area: str) -> Path:
        beside = self.root / area / SHEET_NAME
        return self.root / SHEET_NAME if area == "images" and not beside.exists() else beside

    def _text_stamps(self) -> list[str | None]:
        paths = [self.root / SETTINGS_NAME, *map(self.sheet, ("images", "checks", "bin"))]
        return [_stamp(path.stat()) if path.exists() else None for path in paths]

    def _read_texts(self) -> None:
        self._seen, self.problem, self.cells = self._text_stamps(), None, {}
        self._has_sheet = self.sheet("images").exists()
        self.revision += 1
        try:
            path = self.root / SETTINGS_NAME
            with as_user_error(f"{SETTINGS_NAME} is damaged", ValueError, TypeError, advice="mend or remove it"):
                self.settings = SETTINGS | (json.loads(path.read_bytes()) if path.exists() else {})
            for area in ("images", "checks", "bin") if self.is_multi_label else ():
                if (sheet := self.sheet(area)).exists():
                    start = sheet.parent.relative_to(self.root)
                    rows = {(start / file).as_posix(): own for file, own in _read_sheet(sheet).items()}
                    self.cells |= self._matched(rows, area)
        except NHLoraError as error:
            self.problem = str(error)
        self._has_stray_rows = not self.cells.keys() <= self.photos.keys()

    def _matched(self, rows: dict[str, Cells], area: str) -> dict[str, Cells]:
        """A row whose path leads to no photo stands for the one of that name, if only one has it and has no row."""
        named = defaultdict(list)
        for path, photo in self.photos.items():
            if photo.area == area and path not in rows:
                named[photo.name].append(path)
        stray = {path: path.rpartition("/")[2] for path in rows if path not in self.photos}
        times = Counter(stray.values())
        found = {path: named[name][0] for path, name in stray.items() if times[name] == len(named[name]) == 1}
        return {found.get(path, path): own for path, own in rows.items()}

    def save_settings(self) -> None:
        atomic_write(self.root / SETTINGS_NAME, json.dumps(self.settings, indent=2))
        self._seen = self._text_stamps()

    def save_sheet(self, area: str) -> None:
        """As one-hot columns, in which a blank cell means not annotated."""
        sheet = self.sheet(area)
        written = self.db.execute("SELECT stamp FROM sheets WHERE area = ?", (area,)).fetchone()
        if sheet.exists() and written != (_stamp(sheet.stat()),):  # the user's own, which may hold more than we read
            (self.root / "bin").mkdir(exist_ok=True)
            shutil.copy(sheet, self.root / "bin" / f"labels-{time.time_ns()}.csv")
        is_own = [path for path in self.cells if path.partition("/")[0] in (area, *["inbox"] * (area == "images"))]
        names = sorted(set().union(*map(self.cells.__getitem__, is_own)))
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(["file", *map(as_cell, names)])
        for path in sorted(is_own):
            file = Path(os.path.relpath(self.root / path, sheet.parent)).as_posix()
            writer.writerow([as_cell(file), *(self.cells[path].get(name, "") for name in names)])
        if is_own:
            atomic_write(sheet, text.getvalue() if text.getvalue().isascii() else MARK + text.getvalue())
            self.db.execute("INSERT OR REPLACE INTO sheets VALUES (?, ?)", (area, _stamp(sheet.stat())))
        else:
            sheet.unlink(missing_ok=True)
        self._seen = self._text_stamps()


def _stamp(stat: os.stat_result) -> str:
    return f"{stat.st_ino}-{stat.st_size}-{stat.st_mtime_ns}"


def _one_hot_rows(sheet: Path) -> list[list[str]] | None:
    """The header and the rows, if the sheet is laid out as we write it."""
    try:
        rows = [row for row in csv.reader(io.StringIO(sheet.read_text("utf-8").replace(MARK, ""))) if row]
    except (UnicodeError, csv.Error):
        return None
    is_ours = (
        rows
        and rows[0][0] == "file"
        and all(len(row) == len(rows[0]) and {*row[1:]} <= {"0", "1", ""} for row in rows[1:])
    )
    return rows if is_ours else None


def _read_sheet(sheet: Path) -> dict[str, Cells]:
    """By each file's path from the sheet. Any layout that `learn --multi_label` reads will do."""
    if rows := _one_hot_rows(sheet):
        names = list(map(class_name, rows[0][1:]))
        return {
            file: {name: int(cell) for name, cell in zip(names, own, strict=True) if cell} for file, *own in rows[1:]
        }
    found = [row for row in read_named_file(File(sheet), LoadOptions(multi_label=True)).rows if row.is_annotated]
    faults = [f"{row.place} {row.fault}" for row in found if row.fault]
    require(not faults, f"{next(iter(faults), '')}. Mend the label file")
    given = Annotations.of([Statement(row.labels, row.absent) for row in found])
    files = [os.path.relpath(row.file.path, sheet.parent) if row.file else row.image for row in found]
    return {
        file: {name: value for name, value in zip(given.names, values.tolist(), strict=True) if value >= 0}
        for file, values in zip(files, given.values, strict=True)
    }
