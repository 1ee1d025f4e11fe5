"""`begin_task` and `end_task`: the two ends of a task, for `ContinualTrainer` and for hand-written loops."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor

from nhlora_hf.data.feed import Feed, require_one_size
from nhlora_hf.data.streams import Task
from nhlora_hf.errors import NHLoraError, require
from nhlora_hf.plasticity.boundary import Boundary
from nhlora_hf.plasticity.unlabeled import UnlabeledBoundary
from nhlora_hf.training.base_lesson import BaseLesson, TrainingItems, Transform, task_seed
from nhlora_hf.training.objective import Objective
from nhlora_hf.tuner.adapter import Adapter

# Learning rates relative to the slots', by a part of the parameter's name.
RATES = {"slot_": 1.0, "shared_": 0.2, "gates.": 10.0, "planner.": 0.1, "router.": 0.5, "objective.": 0.5}


def rated_groups(
    model: torch.nn.Module, learning_rate: float, weight_decay: float, rates: dict[str, float]
) -> list[dict[str, Any]]:
    """Only the adapters' factors decay."""
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            kind = next((kind for kind in rates if kind in name), None)
            require(kind, f"{name} is trainable, but NH-LoRA needs the backbone frozen")
            groups[kind].append(parameter)
    return [
        {"params": groups[kind], "lr": learning_rate * rate, "weight_decay": weight_decay * kind.endswith("_")}
        for kind, rate in rates.items()
        if kind in groups
    ]


class Lesson(BaseLesson):
    """One open task. Train on `dataset` with `loss` if `trains`, then pass it to `end_task` or `abandon` it."""

    def __init__(
        self, model: PeftModel, open_boundary: Callable[[Adapter], Boundary], transform: Transform | None
    ) -> None:
        require(isinstance(model, PeftModel), "learning needs a PeftModel, from get_peft_model or from_pretrained")
        require(not hasattr(model, "objective"), "a task is still open on this model; call end_task first")
        super().__init__()
        self._model, self._adapter = model, Adapter(model)
        self._adapter.model.forward.verify(self._adapter.name)
        self._before = self._adapter.snapshot()
        self._objective: Objective | None = None
        try:
            with self._adapter.measuring():
                self._boundary = open_boundary(self._adapter)
        except BaseException:
            self._adapter.restore(self._before)
            raise
        self.trains = self._boundary.trains
        self.dataset = TrainingItems(self._boundary.feed, transform)
        if not self._boundary.adaptation:
            for bank in self._adapter.banks:
                bank.let_learn(core=False)
        if self.trains:
            self._objective = Objective(self._boundary)
        # A child of the model, so that DDP averages its gradients too.
        model.objective = self._objective

    def parameter_groups(self, learning_rate: float, weight_decay: float = 0.0) -> list[dict[str, Any]]:
        return rated_groups(self._model, learning_rate, weight_decay, RATES)

    def optimizer(
        self,
        learning_rate: float = 2e-3,
        weight_decay: float = 0.0,
        kind: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW,
        **options: Any,
    ) -> torch.optim.Optimizer:
        """One that gives each part its rate and leaves masked ranks untouched."""
        optimizer = kind(self.parameter_groups(learning_rate, weight_decay), **options)
        self._open_objective().gates.guard(optimizer)
        return optimizer

    def loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        """`model` is the model as `accelerator.prepare` returned it."""
        objective, indices = self._open_objective(), batch["indices"].to(self._adapter.device)
        cached = "prefix" in batch
        prefix = batch["prefix"].to(indices.device) if cached else self._adapter.prefix(batch["pixel_values"])
        terms = objective.terms(model, prefix, batch["labels"].to(indices.device), indices)
        self._tally(terms)
        return torch.stack([objective.weights[name] * term for name, term in terms.items()]).sum()

    def abandon(self) -> None:
        """Return the adapter to what it was before the task."""
        self._release()
        self._adapter.restore(self._before)

    def _open_objective(self) -> Objective:
        if self._objective is None:
            raise NHLoraError("this task has ended, or only updates the head: check lesson.trains")
        return self._objective

    def _finish(self) -> None:
        require(hasattr(self, "dataset"), "this task has already ended")
        try:
            self.mean_losses()
            objective = self._objective
            with self._adapter.measuring():
                if objective is None:
                    self._boundary.close(None, [])
                else:
                    self._boundary.close(objective.rows, objective.go_still())
        except BaseException:
            self.abandon()
            raise
        self._release()

    def _release(self) -> None:
        """Let go of the images and of everything computed from single ones."""
        if hasattr(self, "dataset"):
            self.dataset.source = None  # a hand-written loop's loader may outlive the task
            del self._model.objective, self._boundary, self.dataset
        self._objective = None


def begin_task(
    model: PeftModel,
    task: Task,
    processor: Any,
    *,
    seed: int = 42,
    batch_size: int = 32,
    prefix_cache_gb: float = 2.0,
    transform: Transform | None = None,
) -> Lesson:
    """Sense, plan and grow. Call it in every process, before the model is wrapped or an optimizer made.

    `transform` augments training images, which turns the prefix cache off.
    """
    require_one_size(processor)

    def open_boundary(adapter: Adapter) -> Boundary:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(task_seed(seed, adapter.config.task_index))
            budget = 0 if transform else prefix_cache_gb
            require(adapter.config.classes or not task.unlabeled, "teach the adapter some classes, with labels, first")
            kind = UnlabeledBoundary if task.unlabeled else Boundary
            return kind(adapter, task, Feed(adapter, task.train, processor, batch_size, budget))

    return Lesson(model, open_boundary, transform)


def end_task(lesson: Lesson) -> None:
    """Damp, consolidate and calibrate. If that fails, the adapter is as it was before the task."""
    lesson._finish()
