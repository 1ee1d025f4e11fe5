"""One open task of a `Method`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.data.feed import Batch, Feed, require_one_size
from nhlora_hf.data.streams import Task
from nhlora_hf.distributed import sum_over_processes, world_size
from nhlora_hf.errors import require
from nhlora_hf.methods.heads import Evidence, TaskHead
from nhlora_hf.methods.method import Method
from nhlora_hf.plasticity.drift import Drift
from nhlora_hf.plasticity.held_out import HeldOut
from nhlora_hf.plasticity.moments import Moments
from nhlora_hf.training.base_lesson import BaseLesson, TrainingItems, Transform, task_seed
from nhlora_hf.tuner.adapter import measuring
from nhlora_hf.tuner.fingerprint import fingerprint


class MethodLesson(BaseLesson):
    def __init__(
        self,
        method: Method,
        task: Task,
        processor: Any,
        *,
        seed: int,
        batch_size: int,
        prefix_cache_gb: float,
        transform: Transform | None,
    ) -> None:
        super().__init__()
        require(not task.replace, "only NH-LoRA can replace what it knows of a class")
        require(not task.unlabeled, "only NH-LoRA can learn a task that is marked unlabeled")
        require_one_size(processor)
        self.method, self.task, self._held = method, task, len(method.classes)
        with measuring(method), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(task_seed(seed, len(method.log)))
            if not method.log:
                method.reset()  # so that the run's seed, and not what came before it, decides its result
            self.feed = Feed(method, task.train, processor, batch_size, 0 if transform else prefix_cache_gb)
            follows_drift = method.drifts and method.calibrated is not None and method.log
            self.before = self._tokens() if follows_drift else None
            self.rows = method.admit(task.classes)
            self.dataset = TrainingItems(self.feed, transform)
            weights = self._open()
        self.trains = bool(weights)
        for weight in weights:
            weight.requires_grad_()

    def _open(self) -> list[nn.Parameter]:
        """Set the method's `objective`. Returns what trains beside it."""
        weights = list(self.method.trainable())
        self.method.objective = self._task_head() if weights else None
        return weights

    def _close(self) -> dict[str, Any]:
        """After training, before the heads learn. Returns fields for the task's log entry."""
        return {}

    def _tokens(self, see: Callable[[Batch, Tensor], None] | None = None) -> Tensor:
        tokens = torch.zeros(len(self.feed), self.method.width, device=self.method.device)
        for batch in self.feed.batches():
            tokens[batch.positions] = self.method.token(self.method.unpack(batch.prefix)).float()
            if see is not None:
                see(batch, F.normalize(tokens[batch.positions], dim=1))
        sum_over_processes(tokens)
        return tokens

    def _task_head(self) -> TaskHead:
        method = self.method
        weight = torch.zeros(len(self.rows), method.width, device=method.device)
        if method.cosine:
            tokens = F.normalize(self._tokens() if self.before is None else self.before, dim=1)
            head = TaskHead(F.normalize(weight.index_add(0, self.feed.labels.to(method.device), tokens), dim=1), None)
        else:
            head = TaskHead(weight, weight.new_zeros(len(weight)))
        if method.head is not None:
            method.head.prepare(head, self.rows, self.rows < self._held)
        return head

    def optimizer(
        self, learning_rate: float, weight_decay: float, kind: Callable[..., torch.optim.Optimizer], **options: Any
    ) -> torch.optim.Optimizer:
        self._weights = [weight for weight in self.method.parameters() if weight.requires_grad]
        self._optimizer = kind(
            [{"params": self._weights, "lr": learning_rate, "weight_decay": weight_decay}], **options
        )
        return self._optimizer

    def _prefix(self, batch: dict[str, Tensor]) -> Tensor:
        if "prefix" not in batch:
            batch["prefix"] = self.method.prefix(batch["pixel_values"])
        return batch["prefix"].to(self.method.device)

    def before_step(self, batch: dict[str, Tensor]) -> None:
        if gradients := self.method.separate_step(self.method.unpack(self._prefix(batch))):
            sum_over_processes(*gradients.values())
            accumulated = [weight.grad for weight in self._weights]
            for weight in self._weights:
                weight.grad = gradients[weight] / world_size() if weight in gradients else None
            self._optimizer.step()
            for weight, gradient in zip(self._weights, accumulated, strict=True):
                weight.grad = gradient

    def loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        terms = model(prefix=self._prefix(batch), labels=batch["labels"].to(self.method.device))
        self._tally(terms)
        return torch.stack(list(terms.values())).sum()

    def finish(self) -> None:
        method, task = self.method, self.task
        self.mean_losses()
        with measuring(method):
            details = self._close()
            if method.calibrated is not None:
                tokens = self._calibrate()
            else:
                tokens = self._tokens() if method.head is not None and method.head.reads_tokens else torch.zeros(0)
            if method.head is not None:
                method.head.learn(Evidence(self.rows, self.feed.labels.to(method.device), tokens, method.objective))
        entry = {
            "task": len(method.log) + 1,
            "name": task.name,
            "classes": task.classes,
            "new_classes": len(method.classes) - self._held,
            "images": len(self.feed),
            "data_fingerprint": task.train.fingerprint,
            "head_only": None if self.trains else "the method trains nothing on this task",
            "decisions": [],
            "consolidation": [],
            "slots": [],
        }
        self.abandon()
        own = fingerprint(len(method.log) + 1, method.classes, method.tensors())
        method.log = [*method.log, entry | details | {"fingerprint": own}]

    def _calibrate(self) -> Tensor:
        """One pass: the task's statistics, and how far the stored ones must move. Returns the tokens."""
        head, before = self.method.calibrated, self.before
        assert head is not None
        moments = Moments.empty(len(self.rows), head.moments.means.shape[1], self.method.device)
        sample = HeldOut(self.feed, self.rows, moments.means.shape[1])
        drift = None if before is None else Drift(head.moments, head.width)

        def see(batch: Batch, token: Tensor) -> None:
            moments.add(batch.features(token), batch.labels)
            sample.add(batch.positions, batch.features(token))
            if drift is not None and before is not None:
                drift.add(batch.features(F.normalize(before[batch.positions], dim=1)), token)

        tokens = self._tokens(see)
        moments.reduce()
        sample.reduce()
        if drift is not None:
            drift.compensate(torch.ones_like(head.moments.counts))
        head.learn(moments, self.rows, sample)
        return tokens

    def abandon(self) -> None:
        """Let go of the images and of everything computed from single ones. The trainer restores the tensors."""
        self.dataset.source = None
        del self.method.objective
        self.method.requires_grad_(False).zero_grad()
        vars(self).clear()
