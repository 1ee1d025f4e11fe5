"""Folders on disk and in zips, as one kind of tree. A zip is read in place, so no image is copied anywhere."""

import logging
import lzma
import os
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from nhlora_hf.errors import NHLoraError, as_user_error, first_line, require, shortlist

MAX_DEPTH = 64
MAX_MEMBERS = 500_000
MAX_MEMBER_BYTES = 2**29
MAX_UNPACKED_BYTES = 2**34
SYSTEM_FILES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "@eadir"}
ADAPTER_FILES = ("adapter_config.json", "method_config.json")
_PICTURES = "jpg jpeg jpe jfif png gif bmp tif tiff webp heic heif avif jp2 ppm pgm pbm tga"
_OTHERS = (
    "txt md rst log xml xmp aae json jsonl ndjson csv tsv yaml yml toml ini cfg htm html pdf doc docx xls xlsx ods "
    "py ipynb sh url lnk lock db sqlite zip tar gz tgz 7z rar parquet arrow npy npz mat h5 pkl pt pth safetensors onnx "
    "labels manifest lst list names xlsm mov mp4 m4v avi mkv webm wav mp3"
)
IMAGE_SUFFIXES = tuple(f".{suffix}" for suffix in _PICTURES.split())
SIDECAR_SUFFIXES = {f".{suffix}" for suffix in _OTHERS.split()}
# What a damaged file or zip raises.
DAMAGE = (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
logger = logging.getLogger(__name__)


class Archive:
    """A zip that any thread or data loader's worker may read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._opened: dict[int, zipfile.ZipFile] = {}  # by process, as a fork would share the file's position

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "_opened": {}}

    @property
    def zip(self) -> zipfile.ZipFile:
        if os.getpid() not in self._opened:
            # macOS writes UTF-8 names without setting the flag that says so.
            self._opened[os.getpid()] = zipfile.ZipFile(self.path, metadata_encoding="utf-8")
        return self._opened[os.getpid()]


@dataclass(frozen=True, eq=False)
class File:
    """A file on disk, or a member of a zip, whose path then runs through the zip: `photos.zip/cat/1.png`."""

    path: Path
    archive: Archive | None = None
    member: zipfile.ZipInfo | None = None

    @cached_property
    def key(self) -> str:
        """Equal for every spelling of the path. Links are not followed: each is an image of its own."""
        return os.path.abspath(self.path)  # noqa: PTH100

    @cached_property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @cached_property
    def is_sidecar(self) -> bool:
        """Plainly no image. A file of an unknown kind is tried as one."""
        return self.suffix in SIDECAR_SUFFIXES or self.path.name.lower() in ("readme", "license", "licence")

    @property
    def size(self) -> int:
        """In bytes. A file that cannot be reached has none, and reading it says why."""
        try:
            return self.member.file_size if self.member else self.path.stat().st_size
        except OSError:
            return 0

    def source(self) -> str | bytes:
        """The path of a file on disk, or the bytes of a member."""
        return self.read() if self.archive else str(self.path)

    def read(self) -> bytes:
        """The file's content."""
        with as_user_error(f"cannot read {self.path}", *DAMAGE):
            if self.archive is None or self.member is None:
                require(self.path.is_file(), "it is not a regular file")  # reading a pipe would never end
                return self.path.read_bytes()
            require(self.member.file_size <= MAX_MEMBER_BYTES, f"over the limit of {MAX_MEMBER_BYTES >> 20} MB")
            with self.archive.zip.open(self.member) as opened:
                return opened.read(self.member.file_size + 1)  # bounded, should the header lie


@dataclass(eq=False)
class Folder:
    """A folder without what operating systems leave in it. One on disk is listed when first looked into."""

    path: Path
    archive: Archive | None = None
    members: list[tuple[tuple[str, ...], zipfile.ZipInfo]] = field(default_factory=list, repr=False)
    above: tuple[Path, ...] = ()  # the real paths of the folders that led here
    passed_over: list[Path] = field(default_factory=list, repr=False)  # outputs and looping links, shared by the tree

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def entries(self) -> "list[File | Folder]":
        with as_user_error(f"cannot list {self.path}", OSError):
            found = list(self._in_archive() if self.archive else self._on_disk())
        kept: list[File | Folder] = []
        for entry in sorted(found, key=lambda entry: entry.path.name):
            if isinstance(entry, Folder) and entry._is_output():
                logger.warning("passed over %s, which holds an adapter, a run or a review", entry.path)
                self.passed_over.append(entry.path)
            else:
                kept.append(entry)
        return kept

    @property
    def files(self) -> list[File]:
        return [entry for entry in self.entries if isinstance(entry, File)]

    @property
    def folders(self) -> "list[Folder]":
        return [entry for entry in self.entries if isinstance(entry, Folder)]

    @cached_property
    def all_files(self) -> list[File]:
        """At any depth, in the order of their paths."""
        return [file for entry in self.entries for file in ([entry] if isinstance(entry, File) else entry.all_files)]

    @cached_property
    def images(self) -> list[File]:
        """The files at any depth that may be images."""
        return [file for file in self.all_files if not file.is_sidecar]

    @property
    def loose_images(self) -> list[File]:
        return [file for file in self.files if not file.is_sidecar]

    @cached_property
    def by_name(self) -> "dict[str, File | Folder]":
        return {entry.path.name: entry for entry in self.entries}

    def _on_disk(self) -> "Iterator[File | Folder]":
        require(len(self.above) <= MAX_DEPTH, f"{self.path} lies past the limit of {MAX_DEPTH} folders deep")
        above = (*self.above, self.path.resolve())
        for path in filter(lambda path: is_shown(path.name), self.path.iterdir()):
            if not path.is_dir():
                yield File(path)
            elif path.is_symlink() and any(real.is_relative_to(path.resolve()) for real in above):
                logger.warning("passed over %s, a link that leads back up to %s", path, path.resolve())
                self.passed_over.append(path)
            else:
                yield Folder(path, above=above, passed_over=self.passed_over)

    def _in_archive(self) -> "Iterator[File | Folder]":
        below = defaultdict(list)
        for parts, member in self.members:
            if not parts or not is_shown(parts[0]):
                continue
            if len(parts) == 1 and not member.filename.endswith(("/", "\\")):
                yield File(self.path / parts[0], self.archive, member)
            else:
                below[parts[0]].append((parts[1:], member))
        for name, members in below.items():
            yield Folder(self.path / name, self.archive, members, passed_over=self.passed_over)

    def _is_output(self) -> bool:
        marks = [*ADAPTER_FILES, "review.html", *(f"task-001/{name}" for name in ADAPTER_FILES)]
        if self.archive:
            return any("/".join(parts) in marks for parts, _ in self.members)
        return any(os.path.exists(f"{self.path}/{mark}") for mark in marks)  # noqa: PTH110 (never raises)


def is_shown(name: str) -> bool:
    return not name.startswith((".", "~$")) and name.lower() not in SYSTEM_FILES


def open_path(given: str | Path) -> File | Folder | None:
    """What lies at a path, or None. A zip is a folder, and the path may go on inside it: `photos.zip/2024`."""
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (leaves an unknown ~user as it is)
    found = next((place for place in (path, *path.parents) if os.path.exists(place)), None)  # noqa: PTH110
    if found is None or found.is_dir() or found.suffix.lower() != ".zip":
        return None if found != path else Folder(path) if path.is_dir() else File(path)
    entry: File | Folder | None = _open_zip(found)
    for name in path.relative_to(found).parts:
        entry = entry.by_name.get(name) if isinstance(entry, Folder) else None
    return entry


def _open_zip(path: Path) -> Folder:
    archive = Archive(path)
    try:
        members = archive.zip.infolist()
    except UnicodeDecodeError as error:
        raise NHLoraError(
            f"the names in {path} are not encoded as UTF-8; unpack it on the system that made it and give the folder"
        ) from error
    except DAMAGE as error:
        raise NHLoraError(f"cannot read {path} ({first_line(error)}); it may be cut short, so copy it again") from error
    names = [tuple(part for part in m.filename.replace("\\", "/").split("/") if part not in ("", ".")) for m in members]
    size = sum(member.file_size for member in members)
    files = [parts for parts, member in zip(names, members, strict=True) if not member.filename.endswith(("/", "\\"))]
    for broken, cause in [
        (len(members) > MAX_MEMBERS, f"is over the limit of {MAX_MEMBERS:,} files"),
        (size > MAX_UNPACKED_BYTES, f"unpacks to over the limit of {MAX_UNPACKED_BYTES >> 30} GB"),
        (any(len(parts) > MAX_DEPTH for parts in names), f"goes past the limit of {MAX_DEPTH} folders deep"),
        (any(member.flag_bits & 1 for member in members), "needs a password"),
        (any(".." in parts for parts in names), "has paths that lead out of it"),
        (len(set(files)) < len(files), "holds two files of one name"),
    ]:
        require(not broken, f"{path} {cause}; unpack it and give the folder")
    return Folder(path, archive, list(zip(names, members, strict=True)))


def warn_of_sidecars(files: Iterable[File]) -> None:
    """Count, in one line, the files that are plainly no images."""
    if sidecars := [file for file in files if file.is_sidecar]:
        kinds = Counter(file.suffix or file.path.name for file in sidecars).most_common()
        counts = shortlist([f"{count:,} {kind}" for kind, count in kinds], 5)
        names = shortlist([str(file.path) for file in sidecars], 2)
        logger.warning("passed over files that are no images (%s): %s", counts, names)
