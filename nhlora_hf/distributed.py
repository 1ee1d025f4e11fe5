"""The few collectives that learning needs. With one process they do nothing, and import no torch."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count, islice
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
GATHERED_AT_ONCE = 32


def _group() -> Any:
    """`torch.distributed`, once the processes have joined."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def world_size() -> int:
    return dist.get_world_size() if (dist := _group()) else 1


def rank() -> int:
    return dist.get_rank() if (dist := _group()) else 0


def local_rank() -> int:
    """Among the processes of this host."""
    return int(os.environ.get("LOCAL_RANK", 0))


def host_rank() -> int:
    """The rank of this host's first process."""
    return rank() - local_rank() if world_size() > 1 else 0


def is_launched() -> bool:
    """Whether `accelerate launch` or `torchrun` has started several processes."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ


def join_launched_processes() -> None:
    """For work that has no trainer to do so. Only objects will travel."""
    if is_launched() and not _group():
        import torch.distributed

        torch.distributed.init_process_group("gloo")


def leave_processes() -> None:
    if dist := _group():
        dist.destroy_process_group()


def from_all(own: T) -> list[T]:
    """Each process's object, by rank."""
    parts: list[Any] = [own] * world_size()
    if world_size() > 1:
        _group().all_gather_object(parts, own)
    return parts


def interleave(own: Iterator[T]) -> Iterator[T]:
    """Every process gets all items in order, where each gives those at `rank()::world_size()`."""
    if world_size() == 1:
        yield from own
        return
    for turn in count(1):
        parts = from_all(list(islice(own, min(turn, GATHERED_AT_ONCE))))
        if not parts[0]:
            return
        yield from (part[index] for index in range(len(parts[0])) for part in parts if index < len(part))


def sum_over_processes(*tensors: Any) -> None:
    if world_size() > 1:
        for tensor in tensors:
            _group().all_reduce(tensor)


def on_main_process(action: Callable[[], T]) -> T:
    """Run `action` once. Every process gets its result or its exception, so none is left waiting."""
    if world_size() == 1:
        return action()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = action()
        except Exception as error:
            outcome[1] = error
    _group().broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def on_each_host(action: Callable[[], T]) -> list[T]:
    """Run `action` in the first process of each host. Every process gets all results, or the first exception."""
    if world_size() == 1:
        return [action()]
    outcome: list[Any] = []
    if not local_rank():
        try:
            outcome.append(action())
        except Exception as error:
            outcome.append(error)
    outcomes = [own for part in from_all(outcome) for own in part]
    for own in outcomes:
        if isinstance(own, Exception):
            raise own
    return outcomes


def as_on_main_host(path: Path) -> Path:
    """A file or a folder's files as the main process has them: `path` where this host has the same, or else a copy."""
    if world_size() == 1:
        return path

    def files() -> list[Path]:
        return sorted(own for own in (path.iterdir() if path.is_dir() else [path]) if own.is_file())

    digests = from_all({file.name: hashlib.sha256(file.read_bytes()).digest() for file in files()})
    if all(own == digests[0] for own in digests):
        return path
    is_folder, contents = on_main_process(lambda: (path.is_dir(), {file.name: file.read_bytes() for file in files()}))
    if digests[rank()] == digests[0]:
        return path
    copy = Path(tempfile.mkdtemp(dir=_scratch().name), path.name)
    folder = copy if is_folder else copy.parent
    folder.mkdir(exist_ok=True)
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return copy


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """It lasts as long as the process, since an adapter reads its continual state only when it is needed."""
    return tempfile.TemporaryDirectory(prefix="nhlora-")
