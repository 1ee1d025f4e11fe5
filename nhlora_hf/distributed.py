"""The few collectives that learning needs. With one process they do nothing."""

import os
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
GATHERED_AT_ONCE = 32


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def join_launched_processes() -> None:
    """Under `accelerate launch` or `torchrun`, for work that has no trainer to do so. Only objects will travel."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ and not dist.is_initialized():
        dist.init_process_group("gloo")


def interleave(own: Iterator[T]) -> Iterator[T]:
    """Every process gets all items in order, where each gives those at `rank()::world_size()`."""
    if world_size() == 1:
        yield from own
        return
    for turn in count(1):
        parts: list[Any] = [None] * world_size()
        dist.all_gather_object(parts, list(islice(own, min(turn, GATHERED_AT_ONCE))))
        if not parts[0]:
            return
        yield from (part[index] for index in range(len(parts[0])) for part in parts if index < len(part))


def sum_over_processes(*tensors: Tensor) -> None:
    if world_size() > 1:
        for tensor in tensors:
            dist.all_reduce(tensor)


def gather(rows: Tensor) -> Tensor:
    """All processes' rows, of which each has as many. A loss on them gives DDP the gradient of one large batch."""
    return _Gather.apply(rows) if world_size() > 1 else rows


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        parts = [torch.empty_like(rows, memory_format=torch.contiguous_format) for _ in range(world_size())]
        dist.all_gather(parts, rows.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient)
        return gradient.chunk(world_size())[rank()]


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
    dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]
