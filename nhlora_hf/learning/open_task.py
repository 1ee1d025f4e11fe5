"""One task of any method, from `begin_task` to `end_task`. Trainers and hand-written loops all come here."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from peft import PeftModel
from torch import Tensor, nn

from nhlora_hf.data.collated import CollatedExamples
from nhlora_hf.data.preprocessing import require_one_size
from nhlora_hf.data.streams import Task
from nhlora_hf.distributed import sum_over_processes, world_size
from nhlora_hf.errors import NHLoraError, require, require_known
from nhlora_hf.learning.disk_cache import DiskCache
from nhlora_hf.learning.interface import (
    EFFORTS,
    ContinualMethod,
    TaskSettings,
    TaskState,
    is_nhlora,
    last_task,
    log_entry,
)
from nhlora_hf.learning.nhlora import NHLora
from nhlora_hf.learning.processors import default_processor, keep_processor, require_same_view
from nhlora_hf.learning.recipe import Schedule
from nhlora_hf.learning.training_items import TrainingItems, Transform, hidden_states
from nhlora_hf.storage.folder import require_current
from nhlora_hf.tuner.adapter import eval_no_grad


def method_of(model: Any) -> ContinualMethod:
    return NHLora(model) if is_nhlora(model) else model


def task_seed(seed: int, task_index: int) -> int:
    return (seed * 1009 + task_index) % 2**32


@dataclass
class OpenTask:
    """What `begin_task` returns. If it `trains`, take steps on `dataset` with `loss`; then pass it to `end_task`."""

    _model: Any
    _method: ContinualMethod
    _before: Any  # a snapshot
    _known: set[str]  # the classes before the task
    _current: TaskState | None
    trains: bool
    """False when the task only updates the head."""
    dataset: TrainingItems
    """The task's images, for a `DataLoader`."""
    _optimizer: Any = None
    _tally: tuple[list[str], Tensor] | None = None  # the terms' names; their sums, then the number of steps

    @property
    def head_only(self) -> str | None:
        """Why the adapters do not train on this task, if they do not."""
        return self._current.head_only if self._current else None

    @property
    def schedule(self) -> Schedule:
        """The epochs, batch size and learning rate that the plan asks for."""
        return replace(Schedule(), **cast(Any, self.state.schedule))

    @property
    def state(self) -> TaskState:
        """What the method holds while the task trains."""
        if self._current is None or not self.trains:
            raise NHLoraError("this task has ended, or only updates the head: check its `trains`")
        return self._current

    def parameter_groups(self, learning_rate: float, weight_decay: float = 0.0) -> list[dict[str, Any]]:
        """What trains, as an optimizer takes it.

        Args:
            learning_rate: Each group has its own multiple of it.
            weight_decay: For the groups that decay.
        """
        rates, groups = self._current.rates if self._current else {}, defaultdict(list)
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad:
                part = next((part for part in rates if part in name), None)
                require(part is not None, f"{name} is trainable, but the method needs the backbone frozen")
                groups[part].append(parameter)
        return [
            {"params": groups[part], "lr": learning_rate * factor, "weight_decay": weight_decay * decays}
            for part, (factor, decays) in rates.items()
            if part in groups
        ]

    def optimizer(
        self,
        learning_rate: float | None = None,
        weight_decay: float = 0.0,
        kind: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW,
        **options: Any,
    ) -> torch.optim.Optimizer:
        """One that gives each part its rate and leaves masked ranks untouched.

        Args:
            learning_rate: The slots' rate, by default that of `schedule`. The other parts have multiples of it.
            weight_decay: For the adapters' factors.
            kind: The optimizer's class.
            **options: For its constructor.
        """
        hooks = self.state.optimizer_hooks
        rate = self.schedule.learning_rate if learning_rate is None else learning_rate
        self._optimizer = kind(self.parameter_groups(rate, weight_decay), **options)
        for hook in hooks:
            hook(self._optimizer)
        return self._optimizer

    def loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        """The weighted sum of the method's terms.

        Args:
            model: As `accelerator.prepare` returned it.
            batch: Items of `dataset`, collated.
        """
        current, batch = self.state, dict(batch)
        if current.separate_step:
            with torch.autocast(self._method.device.type, enabled=False):
                self._step_on(current.separate_step(hidden_states(self._method, batch)))
        terms = self._method.task_losses(current, model, batch)
        values = F.pad(torch.stack(list(terms.values())).detach().float(), (0, 1), value=1.0)
        self._tally = list(terms), values if self._tally is None else self._tally[1] + values
        return torch.stack([current.loss_weights.get(name, 1.0) * term for name, term in terms.items()]).sum()

    def _step_on(self, gradients: dict[nn.Parameter, Tensor]) -> None:
        """Leaves the accumulated gradients as they are."""
        if gradients:
            require(self._optimizer, "this method takes steps of its own, so make its optimizer with `optimizer()`")
            sum_over_processes(*gradients.values())
            accumulated = {weight: weight.grad for group in self._optimizer.param_groups for weight in group["params"]}
            for weight in accumulated:
                weight.grad = gradients[weight] / world_size() if weight in gradients else None
            self._optimizer.step()
            for weight, gradient in accumulated.items():
                weight.grad = gradient

    def step_state(self) -> dict[str, Tensor]:
        """What changes from step to step without being a weight. A checkpoint saves it, and restores it in place."""
        return self._current.step_state if self._current else {}

    def mean_losses(self, reset: bool = True) -> dict[str, float]:
        """Each term's mean since the last reset. Raises if one is not finite. Call it in every process.

        Args:
            reset: Whether to start the means afresh.
        """
        if self._tally is None:
            return {}
        names, sums = self._tally[0], self._tally[1].clone()
        sum_over_processes(sums)
        require(sums.isfinite().all(), "the loss is not finite, so the task was not saved; lower learning_rate")
        if reset:
            self._tally = None
        return {f"loss_{name}": float(total / sums[-1]) for name, total in zip(names, sums[:-1], strict=True)}

    def abandon(self) -> None:
        """Return the model to what it was before the task, even if that has ended."""
        self._release()
        self._method.restore_snapshot(self._before)

    def _release(self) -> None:
        if self._current is not None:
            self.dataset.release()
            self._current.cache.release()
            del self._model.objective, self._model.open_task
        self._current = self._optimizer = None


def begin_task(
    model: Any,
    task: Task,
    processor: Any = None,
    *,
    seed: int = 42,
    batch_size: int = 32,
    prefix_cache_gb: float = 2.0,
    transform: Transform | None = None,
    effort: str = "auto",
    disk_cache: DiskCache | None = None,
) -> OpenTask:
    """Open a task: NH-LoRA senses, plans and grows. Call it in every process, before the model is wrapped for DDP.

    Args:
        model: A `PeftModel` with an NH-LoRA adapter, or a `Method`.
        task: What to learn.
        processor: The image processor, which must give every image one size. By default the one that the model has
            learnt with, or for a new model that of `learn`: the whole image, without a crop.
        seed: With the task's number, it decides how new weights start.
        batch_size: For the passes that measure the task.
        prefix_cache_gb: The frozen blocks' output is computed once if it fits in this many gigabytes.
        transform: Augments each training image, which turns that cache off.
        effort: As in `ContinualArguments`.
        disk_cache: For `ContinualTrainer` alone: the place in its run folder for a cache past `prefix_cache_gb`.
    """
    require(
        isinstance(model, PeftModel) or not is_nhlora(model),
        "learning needs a PeftModel, from get_peft_model or from_pretrained",
    )
    require(not hasattr(model, "open_task"), "a task is still open on this model; call end_task first")
    require_known([effort], EFFORTS, "effort")
    method = method_of(model)
    is_preprocessed = isinstance(task.train, CollatedExamples)  # then the processor is only kept, for prediction
    if processor is None and not is_preprocessed:
        processor = default_processor(model)
    if processor is not None:
        require_one_size(processor)
        require_same_view(model, processor)
    if isinstance(method, NHLora):
        require_current(method.config.state_source)
    reader = None if is_preprocessed else processor
    before, known = method.take_snapshot(), set(method.classes)
    try:
        with eval_no_grad(model), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(task_seed(seed, last_task(method)))
            current = method.begin_task(
                task, TaskSettings(reader, seed, batch_size, prefix_cache_gb, transform, effort, disk_cache)
            )
    except BaseException:
        method.restore_snapshot(before)
        raise
    keep_processor(model, processor)
    model.objective = current.objective  # a child of the model, so that DDP averages its gradients too
    model.open_task = OpenTask(model, method, before, known, current, current.trains, current.dataset)
    return model.open_task


def end_task(lesson: OpenTask) -> None:
    """Close a task: NH-LoRA damps, consolidates and calibrates. If that fails, the model is as it was before the task.

    Args:
        lesson: What `begin_task` returned.
    """
    method, current = lesson._method, lesson._current
    if current is None:
        raise NHLoraError("this task has already ended")
    task, added = current.task, len(set(method.classes) - lesson._known)
    try:
        lesson.mean_losses()
        entry = log_entry(last_task(method) + 1, current.head_only, task, added)
        with eval_no_grad(lesson._model):
            method.end_task(current, entry)
    except BaseException:
        lesson.abandon()
        raise
    lesson._release()
