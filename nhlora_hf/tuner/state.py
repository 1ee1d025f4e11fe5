"""`continual_state.safetensors`: what only further learning needs. The tuner carries it without reading it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nhlora_hf.errors import NHLoraError, require
from nhlora_hf.fields import matches
from nhlora_hf.tuner.log import TaskRecord

STATE_NAME = "continual_state.safetensors"


@dataclass(frozen=True)
class ContinualState:
    """Never changed in place, so copies of an adapter can share one."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    log: list[dict[str, Any]] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        save_file(self.tensors, folder / STATE_NAME, metadata={"log": json.dumps(self.log)})


class StateSource:
    """Reads the state on first use: prediction never needs it, and it is the largest file."""

    def __init__(self, state: ContinualState | Callable[[], ContinualState | None]) -> None:
        self._state: ContinualState | Callable[[], ContinualState | None] | None = state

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


def _download(repo: str, subfolder: str | None, hub_options: dict[str, Any]) -> ContinualState | None:
    try:
        return _read(Path(hf_hub_download(repo, STATE_NAME, subfolder=subfolder, **hub_options)))
    except RemoteEntryNotFoundError:
        return None


def _read(path: Path) -> ContinualState | None:
    if not path.is_file():
        return None
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            log = json.loads(file.metadata()["log"])
        require(matches(log, list[TaskRecord]), "its log of tasks is malformed")
        return ContinualState(tensors, log)
    except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise NHLoraError(f"{path} is damaged ({error}); copy or download the adapter again") from error
