"""The model that is being served, and the move to its next version."""

import hashlib
import io
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from nhlora_hf.errors import first_line, require
from nhlora_hf.handler import MAX_PIXELS, Parameters, Scored

logger = logging.getLogger(__name__)


class Model(Protocol):
    """An exported folder's `EndpointHandler`, or a classifier that is dressed as one."""

    classes: list[str]

    def pixels(self, image: bytes, max_pixels: int) -> np.ndarray: ...

    def score(self, pixels: np.ndarray) -> list[Scored]: ...


@dataclass(frozen=True, eq=False)
class Version:
    model: Model
    name: str


def folder_stamp(folder: Path) -> str:
    """It changes with any of the folder's files, and when a link to the folder moves."""
    files = [(path.name, path.stat()) for path in sorted(folder.iterdir()) if path.is_file() and path.name[0] != "."]
    facts = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in files]
    return hashlib.sha256(repr([str(folder), facts]).encode()).hexdigest()[:12]


class Versions:
    """`current` is replaced only by a version that has loaded whole and scored an image. A request keeps its own.

    Args:
        locate: Gives the folder that is to be served now.
        load: From that folder to its model.
        defaults: Which every version must be able to answer.
    """

    def __init__(self, locate: Callable[[], Path], load: Callable[[Path], Model], defaults: Parameters) -> None:
        self._locate, self._load, self._defaults = locate, load, defaults
        self.reloads = self.failures = 0
        self.problem: str | None = None
        folder = locate()
        self._seen = self._tried = folder_stamp(folder)
        self.current = Version(self._checked(folder), self._tried)

    def _checked(self, folder: Path) -> Model:
        model, blank = self._load(folder), io.BytesIO()
        Image.new("RGB", (8, 8), "grey").save(blank, "PNG")
        (scored,) = model.score(model.pixels(blank.getvalue(), MAX_PIXELS)[None])
        require(np.isfinite(scored.logits).all(), f"{folder} gives scores that are not finite")
        self._defaults.reply(model.classes, scored)
        return model

    def poll(self) -> None:
        """A change counts once two polls agree on it, so that a folder is not read while it is being copied."""
        try:
            folder = self._locate()
            before, self._seen = self._seen, folder_stamp(folder)
            if self._seen == self.current.name:
                self._tried, self.problem = self._seen, None
            if self._seen != before or self._seen == self._tried:
                return
            self._tried, self.problem = self._seen, None
            model = self._checked(folder)
            if folder_stamp(folder) == self._tried:
                self.current = Version(model, self._tried)
                self.reloads += 1
                logger.warning("now serving version %s, of %d classes", self.current.name, len(model.classes))
        except Exception as error:  # whatever is wrong with the new files, the old model still answers
            if first_line(error) != self.problem:
                self.problem = first_line(error)
                self.failures += 1
                logger.warning("still serving version %s, as the new one failed: %s", self.current.name, self.problem)

    def watch(self, seconds: float, stop: threading.Event) -> None:
        while not stop.wait(seconds):
            self.poll()
