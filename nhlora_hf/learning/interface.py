"""What is asked of a method, NH-LoRA or any other.

`Learner` is all that learning a task needs. `Scored` is what evaluation reads, and `ContinualMethod` adds what a run
folder records.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from nhlora_hf.backbones.base import Backbone
from nhlora_hf.data.streams import Task
from nhlora_hf.heads.features import Batch
from nhlora_hf.learning.feature_cache import FrozenBlocks
from nhlora_hf.learning.open_task import OpenTask, TaskSettings
from nhlora_hf.locations import public_name

EFFORTS = ("head", "auto", "full")
NO_EFFORT = "effort is for NH-LoRA; leave it out. Of the other methods, simplecil and linear_probe never train"
PROBE = "probe"


class Learner(FrozenBlocks, Protocol):
    @property
    def classes(self) -> list[str]: ...

    @property
    def log(self) -> list[dict[str, Any]]:
        """An entry for each task so far."""

    def begin_task(self, task: Task, settings: TaskSettings) -> OpenTask:
        """Make room for the task's classes, and unfreeze what is to train."""

    def task_losses(self, current: Any, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """The terms of the loss. `current` is from `begin_task`, and `model` may be wrapped for DDP."""

    def end_task(self, current: Any, entry: dict[str, Any]) -> None:
        """Fit the head, and add `entry` to the log with the method's own fields and the new fingerprint."""

    def take_snapshot(self) -> Any:
        """A copy of all that a task can change, so that a failed one can be undone."""

    def restore_snapshot(self, snapshot: Any) -> None: ...


class Scored(FrozenBlocks, Protocol):
    backbone: Backbone

    @property
    def classes(self) -> list[str]: ...

    def scorers(self) -> list[str]:
        """The names of the heads, of which the first predicts. `PROBE` leads if kNN is to stand in for one."""

    def head_logits(self, batch: Batch) -> Tensor:
        """[heads, B, classes]: the logits under each head."""

    def probe_features(self, hidden: Tensor) -> Tensor:
        """[B, features]: what the kNN and linear probes read."""

    def switched_off(self) -> AbstractContextManager[None]:
        """Disable the method, leaving the bare backbone."""


class ContinualMethod(Learner, Scored, Protocol):
    replay: dict[str, Tensor]  # images that the method keeps; they join no task's folder

    def arrange(self, stream: Iterable[Task]) -> Iterable[Task]:
        """The tasks to learn, given the whole stream."""

    def keeps_images(self) -> int:
        """The most images that `replay` will hold."""

    def stored_sizes(self) -> list[dict[str, int]]:
        """For each scorer: `parameters_stored`, all that inference needs; `head_parameters`; `active_rank`."""

    def run_settings(self) -> dict[str, Any]:
        """What `results.json` records, and a resumed run must share."""

    def default_to(self, options: dict[str, Any]) -> None:
        """Before any task: take these values for the options that are at their defaults."""

    def write_files(self, folder: Path, results: dict[str, Any] | None) -> None:
        """For `storage.folder.save_model`. `results` are those of the run, for a model card."""

    def read_files(self, folder: Path) -> None: ...


def log_entry(number: int, head_only: str | None, task: Task | None = None, new_classes: int = 0) -> dict[str, Any]:
    """The fields that every method shares, but for the fingerprint. An edit of the classes has no `task`."""
    return {
        "task": number,
        "name": task.name if task else None,
        "classes": task.classes if task else [],
        "new_classes": new_classes,
        "images": len(task.train) if task else 0,
        "data_fingerprint": task.train.fingerprint if task else None,
        "head_only": head_only,
        "decisions": [],
        "consolidation": [],
        "slots": [],
    }


def is_nhlora(model: Any) -> bool:
    """Any other method is a model that is its own `ContinualMethod`."""
    return not hasattr(type(model), "begin_task")


def last_task(method: Learner) -> int:
    return method.log[-1]["task"] if method.log else 0


def base_settings(name: str | None, backbone: Backbone, fingerprint: str | None) -> dict[str, Any]:
    revision = getattr(backbone.encoder.config, "_commit_hash", None)
    return {"base_model": public_name(name or ""), "base_revision": revision, "base_fingerprint": fingerprint}
