"""Decoding on other threads, a little ahead of the model. Pillow releases the interpreter's lock while it works."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

AHEAD = 32
MAX_WORKERS = 16
Item = TypeVar("Item")
Result = TypeVar("Result")


def workers() -> int:
    """This process's share of the host's cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1), MAX_WORKERS)


def in_threads(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    ahead: int = AHEAD,
    can_wait: Callable[[Item], bool] = lambda item: True,
) -> Iterator[Result]:
    """`map`, with at most `ahead` results in memory. An item that cannot wait is done before the next is taken."""
    pool = ThreadPoolExecutor(workers())
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if not can_wait(item):
                pending[-1].result()
            while pending and (len(pending) > ahead or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
