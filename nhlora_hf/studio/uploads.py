"""Taking in a photo or a zip. A file that cannot be used is named with its reason, and the others go on."""

import os
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nhlora_hf.data.columns import class_name
from nhlora_hf.data.images import open_image, pixel_digest
from nhlora_hf.data.splits import USUAL
from nhlora_hf.data.tree import IMAGE_SUFFIXES, File, Folder, open_path
from nhlora_hf.errors import NHLoraError, first_line, require
from nhlora_hf.studio.editing import add_class, destination, editing, file_name
from nhlora_hf.studio.project import Project
from nhlora_hf.studio.session import Studio
from nhlora_hf.text import printable

MAX_PHOTO_BYTES = 100_000_000
MAX_ZIP_BYTES = 2_000_000_000


def count_wrappers(paths: list[str]) -> int:
    """The folders that all paths start with, less one if no path goes deeper. The page does the same for a drop."""
    folders = [path.split("/")[:-1] for path in paths]
    common = len(os.path.commonprefix(folders))  # noqa: RUF071  # of lists, so by whole names
    return common if any(len(own) > common for own in folders) else max(common - 1, 0)


@dataclass
class Upload:
    """Where the files are to go, and how it went.

    Attributes:
        area: `images`, `inbox` or `checks`.
        label: Their class. Without one, each file's outermost folder names its class, as in `images/`, and a loose file
            goes to the inbox.
        edit: The entry of the history that they join, so that one undo takes back a whole drop.
        wrappers: How many folders at the start of each path only hold the classes' folders.
    """

    area: str
    label: str | None
    edit: int | None
    wrappers: int = 0
    added: int = 0

    def receive(self, studio: Studio, file: Path, name: str) -> list[dict[str, str]]:
        """`name` is the path that the browser gave. Returns each file that was left out, with the `reason`."""
        refused = []
        try:
            for own_name, member in self._members(file, name):
                try:
                    self._take(studio, member, own_name)
                except NHLoraError as error:
                    refused.append({"name": printable(own_name), "reason": first_line(error.__cause__ or error)})
        except NHLoraError as error:
            refused.append({"name": printable(name), "reason": str(error).replace(str(file), "the zip")})
        return refused

    def _members(self, file: Path, name: str) -> Iterator[tuple[str, File]]:
        opened = open_path(file)
        if isinstance(opened, Folder):
            members = {own.path.relative_to(file).as_posix(): own for own in opened.all_files}
            self.wrappers = count_wrappers([path for path, own in members.items() if not own.is_sidecar])
            yield from members.items()
        else:
            yield name, File(file)

    def _class_of(self, project: Project, name: str) -> str | None:
        """A wrapper counts only if it names a known class, as does any folder in a project with several labels."""
        folders = [class_name(part) for part in re.split(r"[/\\]", name)[:-1] if part]
        with project.lock:
            classes = set(project.classes)
        inner = [own for own in folders[self.wrappers :] if own.lower() not in USUAL and not project.is_multi_label]
        outer = [own for own in folders[: self.wrappers] if own in classes]
        return next(iter(outer + (inner or [own for own in folders if own in classes])), None)

    def _take(self, studio: Studio, member: File, name: str) -> None:
        is_sheet = name.lower().endswith(".csv")
        require(not is_sheet, "a label file cannot be uploaded; copy it and its photos into the project folder")
        require(not File(Path(name)).is_sidecar, "it is not a photo")
        require(member.size <= MAX_PHOTO_BYTES, f"it is over the limit of {MAX_PHOTO_BYTES // 10**6} MB")
        project, content = studio.project, member.read()
        digest = pixel_digest(open_image(content))
        label = self.label or self._class_of(project, name)
        area = self.area if label else "inbox"
        stored = file_name(name)
        if not stored.lower().endswith(IMAGE_SUFFIXES):
            stored += ".jpg" if content.startswith(b"\xff\xd8") else ".png"  # decoders go by the content
        partial = studio.work / secrets.token_hex(8)
        partial.write_bytes(content)
        try:
            with editing(
                project,
                f"Added photos to {self.label or ('the inbox' if area == 'inbox' else 'their classes')}",
                self.edit,
            ) as edit:
                labels = [add_class(edit, label)] if label and area != "inbox" else []
                path = edit.add(partial, destination(edit, area, labels, stored), digest)
                if labels and project.is_multi_label:
                    edit.annotate(path, {own: int(own in labels) for own in project.classes})
        finally:
            partial.unlink(missing_ok=True)
        self.edit, self.added = edit.id, self.added + 1
