"""A task's images as the hidden states that leave the frozen blocks, computed once and kept in memory or on disk."""

import logging
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any, Protocol

import torch
from accelerate.utils import tqdm
from torch import Tensor

from nhlora_hf.data.decoding import most_bits_used, stored_bit_depth, warn_of_misfit
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.images import is_deep
from nhlora_hf.data.preprocessing import jpeg_side, preprocess
from nhlora_hf.data.threads import in_threads
from nhlora_hf.distributed import host_rank, on_each_host, rank, sum_over_processes, world_size
from nhlora_hf.heads.features import Batch

logger = logging.getLogger(__name__)

GIGABYTE = 2**30
SPARE_BYTES = GIGABYTE  # of the disk, left for checkpoints and the task's folder
SAME_MODEL = 0.05  # the relative difference that another device or batch size can make, in bfloat16

DELAY_SECONDS = 10  # before a pass shows its bar
PassDisplay = Callable[[Sequence[Tensor], str], Iterable[Tensor]]  # from a pass's batches and its name
_DISPLAY: ContextVar[PassDisplay | None] = ContextVar("display", default=None)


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


def balanced_sample(labels: Tensor, size: int) -> Tensor:
    """Up to `size` indices, drawn from the classes in turn; the same in every process."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    grouped = shuffled[labels[shuffled].argsort(stable=True)]
    counts = labels.bincount()
    turn = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels[grouped]]
    return grouped[turn.argsort(stable=True)[:size]]


class FrozenBlocks(Protocol):
    """The part of a model that no learning changes."""

    @property
    def device(self) -> torch.device: ...

    def frozen_blocks(self, pixel_values: Tensor) -> Tensor:
        """[B, T, d]: the hidden states that enter the first block that learns."""

    def patch_features(self, hidden: Tensor, height: int) -> Tensor:
        """What the head reads of the hidden states of images that are `height` pixels high."""


class FeatureCache:
    def __init__(
        self,
        frozen: FrozenBlocks,
        examples: Examples,
        processor: Any,
        batch_size: int,
        budget: float,
        disk: DiskCache | None = None,
    ) -> None:
        """`budget` is in gigabytes of memory; past it, `kept` maps a file on `disk`. The model must be in eval mode."""
        self.frozen, self.examples, self.processor, self.batch_size = frozen, examples, processor, batch_size
        self.classes = examples.classes
        position = {name: label for label, name in enumerate(self.classes)}
        self.labels = torch.tensor([position[name] for name in examples.labels])
        if (
            processor and stored_bit_depth(processor) is None and is_deep(examples.image(0))
        ):  # a processor that the user made
            warn_of_misfit(processor, most_bits_used(processor, [examples]))
        pixels = self.pixels([0])
        self.height, self.width = pixels.shape[2:]
        first = frozen.frozen_blocks(pixels)[0]
        self.kept: Tensor | None = None
        self.file: StateFile | None = None
        if first.nbytes * len(self) <= budget * GIGABYTE:
            self.kept = self._fill(first)
        elif disk is not None:
            files = dict(on_each_host(lambda: (host_rank(), disk.reserve(examples.fingerprint, first, len(self)))))
            self.file = files[host_rank()] if all(files.values()) else None
            self.kept = None if self.file is None else self._fill_file(first, self.file)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def gigabytes(self) -> float:
        """Of memory."""
        return 0.0 if self.kept is None or self.file else self.kept.nbytes / GIGABYTE

    def pixels(self, indices: list[int]) -> Tensor:
        return torch.stack(list(map(self._image, indices)))

    def _image(self, index: int) -> Tensor:
        return preprocess(self.processor, self.examples.image(index, jpeg_side(self.processor)))

    def _frozen(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        """The hidden states of each batch of indices. The next is decoded meanwhile."""
        indices = (index for batch in batches for index in batch.tolist())
        # A data set's own transform draws from the global generators, so it must stay on this thread.
        images = in_threads(self._image, indices, self.batch_size) if self.processor else map(self._image, indices)
        for batch in batches:
            pixels = torch.stack(list(islice(images, len(batch))))
            yield self.frozen.frozen_blocks(pixels.pin_memory() if self.frozen.device.type == "cuda" else pixels)

    def hidden(self, indices: Tensor) -> Tensor:
        if self.kept is None:
            return self.frozen.frozen_blocks(self.pixels(indices.tolist()))
        if self.file is not None and len(indices):  # what is read through the map would stay in this process's memory
            return torch.stack([self.file.read(index) for index in indices.tolist()]).to(self.frozen.device)
        return self.kept[indices].to(self.frozen.device)

    def batches(self, indices: Tensor | None = None) -> Iterator[Batch]:
        """This process's share of `indices`, or of all examples."""
        indices = torch.arange(len(self)) if indices is None else indices
        device = self.frozen.device
        own = torch.arange(len(indices)).split(self.batch_size)[rank() :: world_size()] if len(indices) else ()
        wanted = [indices[positions] for positions in own]
        states = self._frozen(wanted) if self.kept is None else map(self.hidden, wanted)
        for positions, hidden in zip(with_bar(own, "measuring"), states, strict=True):
            labels = self.labels[indices[positions]].to(device)
            patches = self.frozen.patch_features(hidden, self.height)
            yield Batch(positions.to(device), labels, hidden, patches, self.height)

    def balanced_sample(self, size: int) -> Tensor:
        return balanced_sample(self.labels, size)

    def release(self) -> None:
        """Let go of the file, whose room on the disk is not freed while it is mapped."""
        if self.file is not None:
            self.kept = self.file = None

    def _fill(self, first: Tensor) -> Tensor:
        cache = torch.empty(len(self), *first.shape, dtype=first.dtype)
        for indices, tokens in self._computed(first, 0):
            cache[indices] = tokens.cpu()
        return cache

    def _fill_file(self, first: Tensor, file: StateFile) -> Tensor:
        """The first process of each host writes, and all read."""
        start = min(on_each_host(lambda: file.sound_rows(self.batch_size * world_size())))
        on_each_host(lambda: file.truncate(start))
        for _, tokens in self._computed(first, start):
            on_each_host(partial(file.append, tokens))
        return file.mapped()

    def _computed(self, first: Tensor, start: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Indices from `start` on, and their hidden states. The processes share the work, and each gets all."""
        batches = torch.arange(start, len(self)).split(self.batch_size * world_size())
        own = slice(rank() * self.batch_size, (rank() + 1) * self.batch_size)
        states = self._frozen([indices[own] for indices in batches if len(indices[own])])
        for indices in with_bar(batches, "frozen blocks"):
            tokens = first.new_zeros(len(indices), *first.shape)
            if len(indices[own]):
                tokens[own] = next(states)
            sum_over_processes(tokens)
            yield indices, tokens


@contextmanager
def showing_passes(show: PassDisplay | None) -> Iterator[None]:
    """Within it, each pass over a task's images goes through `show`, unless that is None."""
    token = _DISPLAY.set(show or _DISPLAY.get())
    try:
        yield
    finally:
        _DISPLAY.reset(token)


def slow_pass_bar(batches: Sequence[Tensor], name: str) -> Iterable[Tensor]:
    return tqdm(batches, desc=name, unit="batch", delay=DELAY_SECONDS, leave=False)


def with_bar(batches: Sequence[Tensor], name: str) -> Iterable[Tensor]:
    return show(batches, name) if (show := _DISPLAY.get()) else batches
