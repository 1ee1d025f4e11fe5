"""A progress bar for a pass over a task's images. It appears only if a trainer asks, and the pass is slow."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from accelerate.utils import tqdm
from torch import Tensor

DELAY_SECONDS = 10
_SHOWN = ContextVar("shown", default=False)


@contextmanager
def showing_passes(shown: bool) -> Iterator[None]:
    token = _SHOWN.set(shown)
    try:
        yield
    finally:
        _SHOWN.reset(token)


def with_bar(batches: Sequence[Tensor], name: str) -> Iterable[Tensor]:
    return tqdm(batches, desc=name, unit="batch", delay=DELAY_SECONDS, leave=False) if _SHOWN.get() else batches
