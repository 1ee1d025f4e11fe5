"""The model that is being served, and the move to its next version."""

import hashlib
import io
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from nhlora_hf.errors import first_line, require
from nhlora_hf.handler import CLASSES_NAME, MAX_PIXELS, MODEL_NAME, PROCESSOR_NAME, Model, Parameters

RETRY_SECONDS = 30  # between two attempts to load the same files
FileStamps = dict[str, tuple[int, int, int]]
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Files:
    """The state of a folder. It changes with any of the folder's files, and when a link to the folder moves."""

    folder: Path
    stamps: FileStamps

    @classmethod
    def of(cls, folder: Path) -> "Files":
        stats = {path.name: path.stat() for path in sorted(folder.iterdir()) if path.is_file() and path.name[0] != "."}
        return cls(folder, {name: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()})


@dataclass(frozen=True, eq=False)
class Version:
    model: Model
    files: Files

    @property
    def name(self) -> str:
        return hashlib.sha256(repr(self.files).encode()).hexdigest()[:12]


class Versions:
    """`current` is replaced only by a version that has loaded whole and scored an image. A request keeps its own.

    Args:
        locate: Gives the folder that is to be served now, and why it may not be the newest version, if it may not.
        load: From that folder to its model.
        defaults: Which every version must be able to answer.
    """

    def __init__(
        self, locate: Callable[[], tuple[Path, str | None]], load: Callable[[Path], Model], defaults: Parameters
    ) -> None:
        self._locate, self._load, self._defaults = locate, load, defaults
        self.reloads = self.failures = 0
        folder, self.problem = locate()
        if self.problem:
            logger.warning("%s", self.problem)
        self._seen = Files.of(folder)
        self._failed: Files | None = None
        self._retry_at = 0.0
        self.current = Version(self._checked(folder), self._seen)

    def _checked(self, folder: Path) -> Model:
        model, blank = self._load(folder), io.BytesIO()
        Image.new("RGB", (8, 8), "grey").save(blank, "PNG")
        (scored,) = model.score(model.pixels(blank.getvalue(), MAX_PIXELS, False)[None])
        require(np.isfinite(scored.logits).all(), f"{folder} gives scores that are not finite")
        self._defaults.reply(model, scored)
        return model

    def poll(self) -> None:
        """Move to the newest version if there is one. Otherwise `problem` says what is in the way."""
        try:
            self._update()
        except Exception as error:  # whatever is wrong with the new files, the old model still answers
            if first_line(error) != self.problem:
                self.problem = first_line(error)
                self.failures += 1
                logger.warning("still serving version %s, as the update failed: %s", self.current.name, self.problem)

    def _update(self) -> None:
        folder, stale = self._locate()
        require(stale is None, str(stale))
        before, files = self._seen, Files.of(folder)
        self._seen = files
        if files == self.current.files:
            self.problem = self._failed = None
            return
        # A change counts once two polls agree on it, so that a folder is not read while it is being copied.
        if files != before or (files == self._failed and time.monotonic() < self._retry_at):
            return
        self._failed = files
        self._retry_at = time.monotonic() + RETRY_SECONDS
        model = self._checked(folder)
        if Files.of(folder) == files:
            self._require_whole_update(model, files)
            self.current = Version(model, files)
            self.problem = self._failed = None
            self.reloads += 1
            logger.warning("now serving version %s, of %d classes", self.current.name, len(model.classes))

    def _require_whole_update(self, model: Model, files: Files) -> None:
        """Nothing ties together the files of an export of version 0.1.0, so an update must replace them all."""
        served = self.current.files
        if MODEL_NAME in files.stamps and "export_id" not in model.config and files.folder == served.folder:
            names = (MODEL_NAME, CLASSES_NAME, PROCESSOR_NAME)
            unchanged = [name for name in names if files.stamps[name] == served.stamps.get(name)]
            require(
                len(unchanged) in (0, len(names)),
                f"only part of the export has changed; replace {' and '.join(unchanged)} too, or restart the server",
            )

    def watch(self, seconds: float, stop: threading.Event) -> None:
        while not stop.wait(seconds):
            self.poll()
