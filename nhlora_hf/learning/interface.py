"""`ContinualMethod`: all that trainers, evaluation and storage ask of a method, NH-LoRA or any other."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from nhlora_hf.backbones.base import Backbone
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.streams import Task
from nhlora_hf.heads.features import Batch
from nhlora_hf.learning.disk_cache import DiskCache
from nhlora_hf.learning.feature_cache import FeatureCache, FrozenBlocks
from nhlora_hf.learning.training_items import TrainingItems, Transform
from nhlora_hf.locations import public_name

SPOOLED_CACHE_GB = 0.03  # of memory, for a task whose images are kept on disk. The rest goes there too
EFFORTS = ("head", "auto", "full")
NO_EFFORT = "effort is for NH-LoRA; leave it out. Of the other methods, simplecil and linear_probe never train"


class Rate(NamedTuple):
    """The learning rate and weight decay of a group of parameters."""

    factor: float  # times the learning rate
    decays: bool = False


@dataclass(frozen=True)
class TaskSettings:
    """How the trainer wants a task's images to be read and learnt.

    Args:
        processor: The image processor.
        seed: The run's seed.
        batch_size: For passes without training.
        cache_gb: The memory for cached hidden states, in GB.
        transform: The user's augmentation, if any.
        effort: As in `ContinualArguments`.
        disk: Where a larger cache may go.
    """

    processor: Any
    seed: int
    batch_size: int
    cache_gb: float
    transform: Transform | None
    effort: str
    disk: DiskCache | None = None

    def cache(self, frozen: FrozenBlocks, examples: Examples) -> FeatureCache:
        """The cache for `examples`. It stores nothing under augmentation, as the images then differ at every step."""
        budget = 0 if self.transform else self.cache_gb
        if examples.is_spooled:
            budget = min(budget, SPOOLED_CACHE_GB)
        disk = self.disk if budget and self.effort != "head" else None  # the head alone takes one pass
        return FeatureCache(frozen, examples, self.processor, self.batch_size, budget, disk)


@dataclass(kw_only=True)
class TaskState:
    """Everything that lives from a task's beginning to its end. No per-image data outlives it."""

    task: Task
    """The task that is being learnt."""
    cache: FeatureCache
    """The task's images. `labels` [images] counts from 0 within the task, and is on the CPU. `balanced_sample(n)` gives
    up to n indices, the same in every process. `hidden(indices)` gives those images' hidden states, and
    `pixels(indices.tolist())` their pixel values."""
    rows: Tensor
    """[task classes]: their rows in the head, on the model's device."""
    dataset: TrainingItems
    """The items of the training steps."""
    trains: bool = False
    """Whether the optimizer takes steps."""
    head_only: str | None = None
    """Why the adapters do not train, for the log."""
    schedule: dict[str, float] = field(default_factory=dict)
    """Training arguments, for those that the user did not set."""
    epochs: float | None = None
    """How many epochs were run, if the trainer reports it."""
    objective: Any = None
    """A module that trains beside the adapters and is not saved, such as the temporary head."""
    rates: dict[str, Rate] = field(default_factory=lambda: {"": Rate(1.0, decays=True)})
    """The rate of the parameters whose names contain each key."""
    loss_weights: dict[str, float] = field(default_factory=dict)
    """The weight of each loss term, by default 1."""
    step_state: dict[str, Tensor] = field(default_factory=dict)
    """Tensors other than weights that change from step to step. A checkpoint saves and restores them in place."""
    optimizer_hooks: list[Callable[[torch.optim.Optimizer], object]] = field(default_factory=list)
    """Each is called once with the task's optimizer."""
    separate_step: Callable[[Tensor], dict[nn.Parameter, Tensor]] | None = None
    """Gives the gradients for an extra optimizer step before each usual one."""


class ContinualMethod(FrozenBlocks, Protocol):
    backbone: Backbone
    replay: dict[str, Tensor]  # images that the method keeps; they join no task's folder

    @property
    def classes(self) -> list[str]: ...

    @property
    def log(self) -> list[dict[str, Any]]:
        """An entry for each task so far."""

    # One task.
    def begin_task(self, task: Task, settings: TaskSettings) -> TaskState:
        """Make room for the task's classes, and unfreeze what is to train."""

    def task_losses(self, current: Any, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """The terms of the loss. `current` is from `begin_task`, and `model` may be wrapped for DDP."""

    def end_task(self, current: Any, entry: dict[str, Any]) -> None:
        """Fit the head, and add `entry` to the log with the method's own fields and the new fingerprint."""

    def arrange(self, stream: Iterable[Task]) -> Iterable[Task]:
        """The tasks to learn, given the whole stream."""

    # Features, from the output of the frozen blocks.
    def scorers(self) -> list[str]:
        """The names of the heads, of which the first predicts. `PROBE` leads if kNN is to stand in for one."""

    def head_logits(self, batch: Batch) -> Tensor:
        """[heads, B, classes]: the logits under each head."""

    def probe_features(self, hidden: Tensor) -> Tensor:
        """[B, features]: what the kNN and linear probes read."""

    def switched_off(self) -> AbstractContextManager[None]:
        """Disable the method, leaving the bare backbone."""

    # State.
    def keeps_images(self) -> int:
        """The most images that `replay` will hold."""

    def stored_sizes(self) -> list[dict[str, int]]:
        """For each scorer: `parameters_stored`, all that inference needs; `head_parameters`; `active_rank`."""

    def run_settings(self) -> dict[str, Any]:
        """What `results.json` records, and a resumed run must share."""

    def default_to(self, options: dict[str, Any]) -> None:
        """Before any task: take these values for the options that are at their defaults."""

    def take_snapshot(self) -> Any: ...

    def restore_snapshot(self, snapshot: Any) -> None: ...

    def write_files(self, folder: Path, results: dict[str, Any] | None) -> None:
        """For `storage.folder.save_model`. `results` are those of the run, for a model card."""

    def read_files(self, folder: Path) -> None: ...


PROBE = "probe"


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


def last_task(method: ContinualMethod) -> int:
    return method.log[-1]["task"] if method.log else 0


def base_settings(name: str | None, backbone: Backbone, fingerprint: str | None) -> dict[str, Any]:
    revision = getattr(backbone.encoder.config, "_commit_hash", None)
    return {"base_model": public_name(name or ""), "base_revision": revision, "base_fingerprint": fingerprint}
