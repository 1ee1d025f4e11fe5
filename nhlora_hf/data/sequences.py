"""Sequences of images that are not held in memory."""

import mmap
import pickle
import tempfile
import weakref
from array import array
from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

from nhlora_hf.errors import as_user_error


class Joined(Sequence[Any]):
    """The chosen rows of several sequences, one part after another."""

    def __init__(self, parts: Iterable[tuple[Sequence[Any], Sequence[int]]]) -> None:
        self.parts = list(parts)
        self.starts = list(accumulate((len(rows) for _, rows in self.parts), initial=0))

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: Any) -> Any:
        part = bisect(self.starts, index) - 1
        items, rows = self.parts[part]
        return items[rows[index - self.starts[part]]]


class Computed(Sequence[Any]):
    """Each item is made when it is asked for."""

    def __init__(self, make: Callable[[int], Any], length: int) -> None:
        self.make, self.indices = make, range(length)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return self.make(self.indices[index])


class Spool(Sequence[Any]):
    """A list in a temporary file. The file has no name, so it goes with the list, or with a killed process."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends = array("q", [0])
        weakref.finalize(self, self._file.close)

    def append(self, item: Any) -> None:
        with as_user_error(
            "cannot keep the images on disk", OSError, advice="set TMPDIR to a folder with room for them"
        ):
            self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(item)))
            self._file.flush()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        start, end = self._ends[index : index + 2]
        # A map of its own needs no file position, which threads and forked workers would share.
        page = start - start % mmap.ALLOCATIONGRANULARITY
        with mmap.mmap(self._file.fileno(), end - page, access=mmap.ACCESS_READ, offset=page) as window:
            return pickle.loads(window[start - page :])
