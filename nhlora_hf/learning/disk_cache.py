"""Hidden states that are too many for memory, in files that a resumed task finds again."""

import logging
import math
import os
import shutil
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from nhlora_hf.distributed import host_rank

GIGABYTE = 2**30
SPARE_BYTES = GIGABYTE  # of the disk, left for checkpoints and the task's folder
SAME_MODEL = 0.05  # the relative difference that another device or batch size can make, in bfloat16
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StateFile:
    """One row for each image, with no header. It holds no open file, so loader workers can take a copy."""

    path: Path
    shape: tuple[int, ...]  # images first
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def written(self) -> int:
        """How many rows are whole."""
        return self.path.stat().st_size // self.row_bytes if self.path.exists() else 0

    def read(self, index: int) -> Tensor:
        with self.path.open("rb") as file:
            file.seek(index * self.row_bytes)
            return torch.frombuffer(bytearray(file.read(self.row_bytes)), dtype=self.dtype).view(self.shape[1:])

    def mapped(self) -> Tensor:
        """All rows. The operating system keeps in memory as many as it has room for."""
        return torch.from_file(str(self.path), True, math.prod(self.shape), dtype=self.dtype).view(self.shape)

    def sound_rows(self, batch_size: int) -> int:
        """How many to keep: all but the last batch, which a power cut may have torn."""
        return max(math.ceil(self.written() / batch_size) - 1, 0) * batch_size

    def truncate(self, rows: int) -> None:
        with self.path.open("ab") as file:
            file.truncate(rows * self.row_bytes)

    def append(self, rows: Tensor) -> None:
        """Not through the map, where a full disk would kill the process."""
        with self.path.open("ab") as file:
            file.write(rows.cpu().contiguous().view(torch.uint8).numpy().data)
            file.flush()
            os.fsync(file.fileno())


@dataclass(frozen=True)
class DiskCache:
    """A folder for one task's hidden states, and the most that it may hold. Whoever names the folder removes it."""

    folder: Path
    gigabytes: float

    def reserve(self, fingerprint: str, first: Tensor, images: int) -> StateFile | None:
        """The file for these images, which an earlier attempt may have begun. None if it would not fit.

        Args:
            fingerprint: Of the images.
            first: The first one's hidden states, which tell whether a file is from the same frozen blocks.
            images: How many there are.
        """
        stem = f"{fingerprint}-{first.nbytes}" + (f"-host{host_rank()}" if host_rank() else "")
        files = (StateFile(self.folder / f"{stem}-{n}.bin", (images, *first.shape), first.dtype) for n in count())
        file = next(file for file in files if not file.written() or _agree(file.read(0), first))
        needed, missing = images * file.row_bytes, (images - file.written()) * file.row_bytes
        others = sum(path.stat().st_size for path in self.folder.glob("*.bin") if path != file.path)
        free = shutil.disk_usage(next(place for place in (self.folder, *self.folder.parents) if place.exists())).free
        if others + needed > self.gigabytes * GIGABYTE:
            obstacle = f"prefix_disk_gb is {self.gigabytes:g}"
        elif missing and missing + SPARE_BYTES > free:
            obstacle = f"the disk has {free / GIGABYTE:.3g} GB free"
        else:
            self.folder.mkdir(parents=True, exist_ok=True)
            return file
        logger.warning(
            "the frozen blocks' output needs %.3g GB and %s, so it is computed at each step, which is slower",
            (others + needed) / GIGABYTE,
            obstacle,
        )
        return None


def _agree(stored: Tensor, fresh: Tensor) -> bool:
    fresh = fresh.cpu().float()
    return bool((stored.float() - fresh).norm() <= SAME_MODEL * fresh.norm())
