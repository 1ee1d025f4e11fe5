"""A run folder: its lock, its `results.json`, and what a resumed run must agree with."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors.torch import save_file
from torch import Tensor

from nhlora_hf import __version__
from nhlora_hf.distributed import as_on_main_host, on_each_host, on_main_process
from nhlora_hf.errors import NHLoraError, TrainingInterruptedError, require
from nhlora_hf.evaluation.probes import probe_results
from nhlora_hf.results import RESULTS_NAME, RESULTS_VERSION, SECOND_HEAD, TASK_IL, summarise
from nhlora_hf.storage.delivery import SYSTEM_FILES, atomic_write
from nhlora_hf.storage.download import task_folders
from nhlora_hf.storage.folder import read_tensors, task_name
from nhlora_hf.storage.migrate import with_released_options

LOCK_NAME = ".lock"
CACHE_NAME = "feature_cache"
SECRET_KEY = re.compile(r"(^|[_.-])(token|secret|password|(api|access|secret)_?key)$", re.IGNORECASE)
LIBRARIES = ("torch", "transformers", "peft", "accelerate", "datasets")


@cache
def _versions() -> dict[str, str]:
    return {"nhlora-hf": __version__} | {name: version(name) for name in LIBRARIES}


def _without_secrets(config: Any) -> Any:
    """Settings, less any text at any depth whose key names a token or a password."""
    if isinstance(config, list | tuple):
        return [_without_secrets(value) for value in config]
    if not isinstance(config, dict):
        return config
    secrets = {key for key, value in config.items() if isinstance(value, str) and SECRET_KEY.search(str(key))}
    return {key: _without_secrets(value) for key, value in config.items() if key not in secrets}


class RunFolder:
    """Every process keeps the same record, and the main one writes it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config: dict[str, Any] = {}
        self.tasks: list[dict[str, Any]] = []
        self.pending: dict[str, Any] | None = None  # the task that the checkpoints belong to
        self.start: str | None = None  # the adapter that the run began with
        self.is_resumed = False
        self._written: str | None = None

    @property
    def is_open(self) -> bool:
        return bool(self.config)

    def task_folder(self, task: int) -> Path:
        return self.path / task_name(task)

    def checkpoints(self, task: int) -> Path:
        return self.path / "checkpoints" / task_name(task)

    def feature_cache(self, data_fingerprint: str) -> Path:
        return self.path / CACHE_NAME / data_fingerprint

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system holds the lock, so it dies with its process."""
        lock = FileLock(self.path / LOCK_NAME, blocking=False)

        def acquire() -> None:
            try:
                lock.acquire()
            except Timeout as error:
                raise NHLoraError(f"another run is using {self.path}; wait, or choose another output_dir") from error
            unchanged = self._written is None or self._written == self._read()
            require(unchanged, f"another run has changed {self.path}; make a new trainer with resume")

        try:
            on_main_process(acquire)
            yield
        finally:
            lock.release()

    def open(self, config: dict[str, Any], start: str | None, resume: bool) -> None:
        """Start a new record, or with `resume` take up the one that is there.

        Args:
            config: The resolved settings.
            start: The fingerprint of the adapter in hand.
            resume: Whether to take up an existing record.
        """
        config = json.loads(json.dumps(_without_secrets(config)))
        stored = on_main_process(lambda: self._stored(resume))
        if stored is None:
            self.config, self.start = config, start
            return
        require(stored["version"] <= RESULTS_VERSION, f"{self.path} was written by a newer release; upgrade nhlora-hf")
        stored["config"] = _without_secrets(stored["config"])
        stored["config"]["method_args"] = with_released_options(stored["config"])
        # The base's fingerprint decides: a commit that changed no weight, or was not recorded, is the same base.
        changes = "; ".join(_differences(stored["config"] | {"base_revision": config.get("base_revision")}, config))
        require(not changes, f"cannot resume {self.path}: {changes}. Restore that, or choose another output_dir")
        own = [stored["start_fingerprint"], *(task["fingerprint"] for task in stored["tasks"])]
        require(start in own, f"cannot resume {self.path}: it began with adapter {own[0]}, and this one is {start}")
        self.config, self.start = config, stored["start_fingerprint"]
        self.tasks, self.pending = stored["tasks"], stored["pending"]
        self.is_resumed = True

    def stored_config(self) -> dict[str, Any]:
        """The settings of the run that this folder holds. Empty if there is none."""
        stored = on_main_process(lambda: self._stored(resume=True) if self._read() else None)
        return stored["config"] if stored else {}

    def status(self) -> str:
        """As the record on disk has it."""
        try:
            return str(json.loads(self._read() or '{"status": "not started"}')["status"])
        except (ValueError, KeyError, TypeError):
            return "damaged"

    def _read(self) -> str | None:
        path = self.path / RESULTS_NAME
        return path.read_text(encoding="utf-8") if path.exists() else None

    def _stored(self, resume: bool) -> dict[str, Any] | None:
        text = self._read()
        if text is None:
            used = [entry for entry in self.path.iterdir() if not entry.name.startswith((".", *SYSTEM_FILES))]
            require(not used, f"{self.path} is not empty and holds no run; choose another output_dir")
            return None
        require(resume, f"{self.path} already holds a run; pass --resume true, or choose another output_dir")
        try:
            stored = json.loads(text)
            # The record of a task is written just before its folder, which alone says that the task is done.
            if (pending := stored["pending"]) and self.task_folder(pending["task"]).exists():
                stored["pending"] = None
            elif pending:
                stored["tasks"] = [task for task in stored["tasks"] if task["task"] < pending["task"]]
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise NHLoraError(f"{self.path / RESULTS_NAME} is damaged; choose another output_dir") from error
        return stored

    def results(self, status: str) -> dict[str, Any]:
        tasks, sizes = self.tasks, [task["test_images"] for task in self.tasks]

        def scores(matrix: list[Any]) -> dict[str, Any]:
            return summarise(matrix, sizes) | {"accuracy_matrix": matrix}

        extras: dict[str, Any] = {}
        if second := [task[SECOND_HEAD]["accuracies"] for task in tasks if SECOND_HEAD in task]:
            extras[SECOND_HEAD] = scores(second)
        if any(TASK_IL in task for task in tasks):
            extras[TASK_IL] = scores([task.get(TASK_IL, [None] * count) for count, task in enumerate(tasks, 1)])
        if probes := probe_results(tasks):
            extras["probes"] = probes
        return {
            "version": RESULTS_VERSION,
            "status": status,
            **scores([task["accuracies"] for task in tasks]),
            **extras,
            "tasks": self.tasks,
            "config": self.config,
            "start_fingerprint": self.start,
            "pending": self.pending,
            "versions": dict(_versions()),
        }

    def write(self, status: str) -> None:
        text = json.dumps(self.results(status), indent=1, ensure_ascii=False, allow_nan=False) + "\n"
        on_main_process(lambda: atomic_write(self.path / RESULTS_NAME, text))
        self._written = text

    def _replay(self, task: int) -> Path:
        return self.path / "replay" / f"{task_name(task)}.safetensors"

    def write_replay(self, task: int, tensors: dict[str, Tensor]) -> None:
        """Before the task's folder. The buffer of the task before it stays, in case that folder is never written."""

        def write() -> None:
            self._replay(task).parent.mkdir(exist_ok=True)
            self._replay(task - 2).unlink(missing_ok=True)
            save_file(tensors, self._replay(task))

        on_main_process(write)

    def read_replay(self, task: int) -> dict[str, Tensor]:
        path = self._replay(task)
        require(on_main_process(path.exists), f"cannot resume {self.path}: its buffer, {path}, is gone")
        return read_tensors(as_on_main_host(path))

    def clear_checkpoints(self) -> None:
        on_each_host(lambda: shutil.rmtree(self.path / "checkpoints", ignore_errors=True))

    def move_logs(self, target: Path) -> list[Path]:
        """Move what the loggers of `report_to` have written here into `target`. Returns the new paths."""
        ours = (RESULTS_NAME, "checkpoints", CACHE_NAME, "replay")
        logs = [path for path in sorted(self.path.glob("[!.]*")) if path.name not in ours]
        logs = [path for path in logs if path not in task_folders(self.path)]
        for path in logs:
            if path.is_dir():
                shutil.copytree(path, target / path.name, symlinks=True, dirs_exist_ok=True)
                shutil.rmtree(path)
            else:
                shutil.move(path, target / path.name)
        return [target / path.name for path in logs]

    @contextmanager
    def caching_features(self, data_fingerprint: str) -> Iterator[None]:
        """Around a task. Its cache on disk is removed however the task ends, unless SIGTERM has paused it."""
        cache = self.path / CACHE_NAME
        self.clear_feature_cache(unless_of=data_fingerprint)
        try:
            yield
        except TrainingInterruptedError as error:
            if cache.exists():
                error.args = (
                    f"{error}. Until then {cache} holds features of the task's images; delete it if you do not resume",
                )
            raise
        except BaseException:
            # Not through `on_main_process`: the error may have reached this process alone.
            with suppress(FileNotFoundError):
                shutil.rmtree(cache)
            raise
        self.clear_feature_cache()

    def clear_feature_cache(self, unless_of: str | None = None) -> None:
        """It holds features of single images, so a failure to remove it is an error."""

        def clear() -> None:
            root = self.path / CACHE_NAME
            if root.exists() and not (unless_of and self.feature_cache(unless_of).exists()):
                shutil.rmtree(root)

        on_main_process(clear)  # first, or hosts that share a disk would remove each other's files
        on_each_host(clear)


def _differences(stored: dict[str, Any], given: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key in given | stored:
        was, now = stored.get(key), given.get(key)
        if isinstance(was, dict) and isinstance(now, dict):
            yield from _differences(was, now, f"{prefix}{key}.")
        elif was != now:
            yield f"{prefix}{key} was {was!r:.60} and is now {now!r:.60}"
