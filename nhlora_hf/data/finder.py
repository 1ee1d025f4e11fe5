"""From what a sheet calls an image to the file that it means. An address is matched by name, and never fetched."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from nhlora_hf.data.folders import container_split
from nhlora_hf.data.tree import File, Folder


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _as_uploaded(name: str) -> str:
    """Label Studio stores `my cat (2).jpg` as `my_cat_2.jpg`, behind eight random digits."""
    return re.sub(r"[^-\w.]", "", _plain(name).replace(" ", "_"))


def _address_path(cell: str) -> str:
    """The path in an address, which for Label Studio's local files is in the query."""
    local = re.search(r"[?&]d=([^&]*)", cell)
    return unquote(local[1] if local else cell.partition("?")[0]).replace("\\", "/")


class Finder:
    """Finds images by path, and failing that by name at any depth of `root`."""

    def __init__(self, root: Folder, elsewhere: tuple[Path, ...] = ()) -> None:
        """`elsewhere` holds more folders that paths may start in. They are tried last, and never searched."""
        self.root, self.elsewhere = root, elsewhere

    def find(self, cell: str, start: Path, split: str | None) -> list[File]:
        """The files that a cell may mean: none if it is missing, and several if it is ambiguous.

        Args:
            cell: A path, an address, or a name with or without its extension.
            start: The sheet's folder.
            split: The split that the row is known to belong to.
        """
        path = cell.replace("\\", "/")
        found = self._at(path, [start, self.root.path]) or self._named(path, split)
        if not found and (address := _address_path(cell)) != path:
            found = self._at(address, [start, self.root.path]) or self._named(address, split, foreign=True)
        return found or self._at(path, list(self.elsewhere) if "/" in path else [])

    def split_of(self, file: File) -> str | None:
        """The split of the folder that a file lies in."""
        inside = Path(file.key).is_relative_to(self._root_key)
        folders = Path(file.key).relative_to(self._root_key).parts[:-1] if inside else ()
        return next(filter(None, map(container_split, folders)), None)

    @cached_property
    def _root_key(self) -> str:
        return File(self.root.path).key

    @cached_property
    def _members(self) -> dict[str, File]:
        return {file.key: file for file in self.root.images}

    def _at(self, path: str, starts: list[Path]) -> list[File]:
        for start in starts:
            file = File(start / os.path.expanduser(path))  # noqa: PTH111 (leaves an unknown ~user as it is)
            if self.root.archive and file.key in self._members:
                return [self._members[file.key]]
            if not self.root.archive and not file.is_sidecar and os.path.isfile(file.path):  # noqa: PTH113
                return [file]
        return []

    @cached_property
    def _by_name(self) -> dict[str, list[File]]:
        index = defaultdict(list)
        for file in self.root.images:
            for name in {_plain(file.path.name), _plain(file.path.stem), f"/{_as_uploaded(file.path.name)}"}:
                index[name].append(file)
        return dict(index)

    @cached_property
    def _folder_names(self) -> set[str]:
        return {name for file in self.root.images for name in self._folders(file)}

    @cached_property
    def _splits(self) -> set[str | None]:
        return set(map(container_split, self._folder_names))

    def _folders(self, file: File) -> list[str]:
        return [_plain(name) for name in file.path.parts[len(self.root.path.parts) : -1]]

    def _named(self, path: str, split: str | None, foreign: bool = False) -> list[File]:
        *folders, name = [_plain(part) for part in PurePosixPath(path).parts if part != ".."] or [""]
        files = self._by_name.get(name, [])
        if not files and "upload" in folders:
            files = self._by_name.get("/" + _as_uploaded(re.sub("^[0-9a-f]{8}-", "", name)), [])
        # Folders that mean nothing here are another machine's. Others must fit, or a lost cat/1.png would be dog/1.png.
        foreign = foreign or path.startswith(("/", "..")) or ":" in path
        if not (foreign and folders and ("upload" in folders or folders[-1] not in self._folder_names)):
            files = [file for file in files if _one_ends_the_other(self._folders(file), folders)]
            longest = max((len(self._folders(file)) for file in files), default=0) if folders else 0
            files = [file for file in files if len(self._folders(file)) >= min(longest, len(folders))]
        if split in self._splits - {None}:
            return [file for file in files if self.split_of(file) in (split, None)]
        trained = [file for file in files if self.split_of(file) == "train"]
        return trained if trained and all(map(self.split_of, files)) else files


def _one_ends_the_other(first: list[str], second: list[str]) -> bool:
    return all(one == other for one, other in zip(reversed(first), reversed(second), strict=False))
