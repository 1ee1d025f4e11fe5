"""`continual_state.safetensors`: the log of tasks, and the tensors that only further learning needs."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NotRequired, Self, TypedDict

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nhlora_hf.defaults import STATE_NAME
from nhlora_hf.errors import NHLoraError, matches, require
from nhlora_hf.heads.calibration import QUANTILES
from nhlora_hf.heads.novelty import MIN_ROWS, novelty_scores
from nhlora_hf.locations import hub_failure
from nhlora_hf.tuner.migrate import migrate_state

LOG_KEY = "log"
MAX_HEADER_LOG_BYTES = 95_000_000  # safetensors reads no header over 100 MB


class DecisionRecord(TypedDict):
    block: int
    action: str
    slot: int | None
    novelty: float
    conflict: float
    rank_budget: int
    consolidation: float
    gate: float


class ConsolidationRecord(TypedDict):
    block: int
    kind: str
    kept: bool


class SlotsRecord(TypedDict):
    block: int
    ranks: list[int]
    usage: list[float]
    dead: list[int]


class HeldBackRecord(TypedDict):
    accuracy: float


class EffortRecord(TypedDict):
    reason: str
    epochs: float | None
    augmentation: str | None


class EditRecord(TypedDict):
    rename: dict[str, str]
    merge: dict[str, str]
    retire: list[str]


class ParentRecord(TypedDict):
    name: str
    task: int
    fingerprint: str


class TaskRecord(TypedDict):
    task: int
    classes: list[str]
    images: int
    fingerprint: str
    data_fingerprint: str | None
    head_only: str | None
    decisions: list[DecisionRecord]
    consolidation: list[ConsolidationRecord]
    slots: list[SlotsRecord]
    unlabeled: NotRequired[bool]
    held_back: NotRequired[HeldBackRecord | None]
    effort: NotRequired[EffortRecord]
    rehearsed: NotRequired[int]
    indexed: NotRequired[bool]  # whether its images are in the index
    bfloat16: NotRequired[bool]  # whether the backbone ran in that precision
    query_slot: NotRequired[bool]  # whether the task added one
    parts: NotRequired[list[str]]  # the class of each row that was added for a further look
    removed: NotRequired[dict[str, int]]  # how many images left each class
    dropped_rows: NotRequired[list[int]]  # those that this left empty, as they were numbered before
    calibrated: NotRequired[int]  # on how many images
    edit: NotRequired[EditRecord]
    parents: NotRequired[list[str]]  # fingerprints; by default, that of the entry before
    combined: NotRequired[list[ParentRecord]]
    pooled: NotRequired[bool]  # of a merge in format 1, which gave the class one row


class StateUnreachableError(NHLoraError):
    """The state is on the Hub, which cannot be reached or refuses."""


@dataclass(frozen=True)
class ContinualState:
    """Never changed in place, so copies of an adapter can share one."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    log: list[dict[str, Any]] = field(default_factory=list)

    @cached_property
    def novelty_scores(self) -> list[float]:
        """The little of it that prediction needs. Empty if it is damaged, which learning will say."""
        names = ("quantiles", "distances", "images", "units")
        quantiles, distances, images, units = (self.tensors.get(f"confidence.{name}", torch.zeros(0)) for name in names)
        unit, rows = float(units.mean()), images.numel()
        if rows >= MIN_ROWS and distances.any():
            quantiles, unit = distances, 1.0
        whole = (quantiles.shape, images.shape) == ((rows, QUANTILES), (rows,)) and (images >= 0).all()
        return (
            novelty_scores(quantiles, images, unit) if whole and (quantiles.T * images * unit).isfinite().all() else []
        )

    def save(self, folder: Path) -> None:
        """Write the state. The log goes in the file's header while it fits there, and else in a tensor.

        Args:
            folder: The adapter's folder.
        """
        text = json.dumps(self.log)
        if len(json.dumps(text)) <= MAX_HEADER_LOG_BYTES:  # the header is JSON too, and escapes it again
            save_file(self.tensors, folder / STATE_NAME, metadata={LOG_KEY: text})
        else:
            save_file(self.tensors | {LOG_KEY: log_tensor(self.log)}, folder / STATE_NAME)


class StateSource:
    """Reads the state on first use: prediction never needs it, and it is the largest file."""

    def __init__(self, state: ContinualState | Callable[[], ContinualState | None]) -> None:
        self._state: ContinualState | Callable[[], ContinualState | None] | None = state
        self.is_stored = callable(state)  # or else learning has just made it
        self.stale: str | None = None  # says why a cached version was loaded, if the Hub may have a newer one

    @classmethod
    def stored(cls, location: str, subfolder: str | None, hub_options: dict[str, Any]) -> Self:
        if Path(location).is_dir():
            return cls(partial(_read, Path(location, subfolder or "", STATE_NAME).resolve()))
        return cls(partial(_download, location, subfolder, hub_options))

    def get(self) -> ContinualState | None:
        if callable(self._state):
            self._state = self._state()
        return self._state

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def log_tensor(log: list[Any]) -> Tensor:
    """A log as the bytes of its JSON, to be stored under `LOG_KEY`.

    Args:
        log: The record of each task.
    """
    return torch.frombuffer(bytearray(json.dumps(log).encode()), dtype=torch.uint8)


def read_log(path: Path) -> list[dict[str, Any]]:
    """The log of tasks alone, from a file's header or its tensor.

    Args:
        path: A safetensors file.
    """
    with _opened(path) as file:
        stored_as_tensor = LOG_KEY in file.keys()  # noqa: SIM118
        log = json.loads(file.get_tensor(LOG_KEY).numpy().tobytes() if stored_as_tensor else file.metadata()[LOG_KEY])
        require(matches(log, list[TaskRecord]), "its log of tasks is malformed")
        return log


def _download(repo: str, subfolder: str | None, hub_options: dict[str, Any]) -> ContinualState | None:
    try:
        path = hf_hub_download(repo, STATE_NAME, subfolder=subfolder, **hub_options)
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:
        failure = hub_failure(error, "try again when the Hub can be reached")
        raise StateUnreachableError(
            f"cannot fetch {STATE_NAME} of {repo}, which prediction does without: {failure}"
        ) from error
    return _read(Path(path))


def _read(path: Path) -> ContinualState | None:
    if not path.is_file():
        return None
    with _opened(path) as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.keys() if name != LOG_KEY}  # noqa: SIM118
    return ContinualState(migrate_state(tensors), read_log(path))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, FileNotFoundError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise NHLoraError(f"{path} is damaged ({error}); copy or download the adapter again") from error
