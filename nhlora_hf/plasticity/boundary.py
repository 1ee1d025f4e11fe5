"""The two ends of a task. The adapter's stored state changes only when the task closes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.data.feed import Feed
from nhlora_hf.data.streams import Task
from nhlora_hf.plasticity.adaptation import Adaptation
from nhlora_hf.plasticity.calibration import calibrate
from nhlora_hf.plasticity.drift import Drift
from nhlora_hf.plasticity.editing import assign_rows, drop_parts
from nhlora_hf.plasticity.memory import Memory
from nhlora_hf.plasticity.recording import Recording
from nhlora_hf.plasticity.sensing import Survey, survey
from nhlora_hf.plasticity.teacher import Teacher
from nhlora_hf.tuner.adapter import Adapter


class Boundary:
    def __init__(self, adapter: Adapter, task: Task, feed: Feed) -> None:
        """Add the task's classes, and where the adapters will train, sense, plan and grow."""
        self.adapter, self.task, self.feed = adapter, task, feed
        config = adapter.config
        self.memory = memory = Memory.load(adapter)
        if not config.task_index:
            for bank in adapter.banks:
                bank.redraw()
        self._take_in()
        self.head_only = self._why_head_only()
        self.trains = self.head_only is None or (config.head == "learnt" and self._why_untrainable() is None)
        self.teacher: Teacher | None = None
        self.adaptation: Adaptation | None = None
        if not self.trains:
            adapter.head.grow(memory.moments.means[len(adapter.head.weight) :])
            return
        retains = self.head_only is None and bool(memory.moments.counts.any())
        found = survey(adapter, feed, keep_outputs=retains and feed.cache is not None)
        self._training_head(found)
        if retains:
            self.teacher = Teacher(adapter, found.outputs)
        if self.head_only is None:
            contrasted = self.own_rows if self.local_loss else torch.cat([self.own_rows, self.other_rows])
            self.adaptation = Adaptation(adapter, memory, feed, found, self.rows, contrasted, task.unlabeled)

    def _take_in(self) -> None:
        adapter, memory, known = self.adapter, self.memory, set(self.adapter.config.classes)
        self.new_classes = [name for name in self.task.classes if name not in known]
        if self.task.replace:
            drop_parts(adapter, memory, self.task.classes)
        adapter.add_classes(self.new_classes)
        memory.add_classes(len(self.new_classes))
        self.rows = assign_rows(adapter, self.feed)
        if self.task.replace:
            memory.forget(self.rows)
        self.others = (memory.moments.counts > 0).index_fill(0, self.rows, False)

    def _training_head(self, found: Survey) -> None:
        """The task's classes, imprinted (equation 8), and all the others."""
        adapter = self.adapter
        adapter.head.grow(found.class_means[self.rows >= len(adapter.head.weight)])
        self.own_rows = F.normalize(found.class_means[:, : adapter.backbone.width], dim=1)
        self.other_rows = self._stored_rows()[self.others]
        self.local_loss = adapter.config.task_local_loss and len(self.rows) > 1

    def _stored_rows(self) -> Tensor:
        adapter, means = self.adapter, self.memory.moments.means
        learnt = adapter.config.head == "learnt"
        return F.normalize(adapter.head.weight if learnt else means[:, : adapter.backbone.width], dim=1)

    def _why_untrainable(self) -> str | None:
        if len(self.feed) < self.adapter.config.min_train_images:
            return f"fewer than {self.adapter.config.min_train_images} images"
        return None if len(self.rows) > 1 or self.others.any() else "one class, and none to contrast it with"

    def _why_head_only(self) -> str | None:
        allowed = self.adapter.config.train_tasks
        if allowed == "none" or (allowed == "first" and self.memory.blocks[0].slots):
            return f"train_tasks is {allowed}"
        return self._why_untrainable()

    def close(self, head_rows: Tensor | None, masks: list[Tensor]) -> None:
        """`head_rows` and the rank `masks` are what training left of them."""
        adapter, memory, adaptation = self.adapter, self.memory, self.adaptation
        if adaptation is None:
            recording = Recording(adapter, self.feed, self.rows)
        else:
            recording = self._record_with_drift(adaptation, adaptation.settle(masks))
        self._store(recording, head_rows)
        adapter.advance()
        memory.log.append(self._entry(recording))
        memory.commit(adapter)

    def _store(self, recording: Recording, head_rows: Tensor | None) -> None:
        adapter, memory = self.adapter, self.memory
        if adapter.config.head == "learnt":
            untaught = memory.moments.counts[self.rows] == 0
            adapter.head.weight[self.rows[untaught]] = F.normalize(recording.moments.means[untaught], dim=1)
            if head_rows is not None:
                adapter.head.weight[self.rows] = F.normalize(head_rows, dim=1)
        recording.store(memory)
        calibrate(adapter, memory)

    def _record_with_drift(self, adaptation: Adaptation, exposure: Tensor) -> Recording:
        width, unexplained = self.adapter.backbone.width, None
        if self.teacher is None:
            recording = Recording(self.adapter, self.feed, self.rows)
        else:
            drift = Drift(self.memory.moments, width)
            recording = Recording(self.adapter, self.feed, self.rows, (self.teacher, drift))
            left = drift.compensate(exposure * self.adapter.config.drift_compensation)
            unexplained = left / max(float(recording.moments.scatter.diagonal()[:width].sum()), 1e-6)
        adaptation.learn_from_hindsight(unexplained)
        return recording

    def _entry(self, recording: Recording) -> dict[str, Any]:
        adapter, memory, slots = self.adapter, self.memory, []
        for bank, block, usage in zip(adapter.banks, memory.blocks, recording.usage(), strict=True):
            unused = (block.routing <= adapter.config.prune_usage).all(dim=0)
            dead = [] if self.task.unlabeled or memory.served_unlabeled else unused.nonzero().flatten().tolist()
            shares = [round(share, 4) for share in usage.tolist()]
            slots.append({"block": bank.index, "ranks": list(bank.ranks), "usage": shares, "dead": dead})
        return {
            "task": adapter.config.task_index,
            "name": self.task.name,
            "classes": self.task.classes,
            "new_classes": len(self.new_classes),
            "images": len(self.feed),
            "data_fingerprint": self.task.train.fingerprint,
            "head_only": self.head_only,
            "unlabeled": self.task.unlabeled,
            "replace": self.task.replace,
            "decisions": self.adaptation.decisions() if self.adaptation else [],
            "consolidation": self.adaptation.events if self.adaptation else [],
            "slots": slots,
        }


def absorb(adapter: Adapter, feed: Feed, note: dict[str, Any]) -> None:
    """Add more images of the last task's classes to the head, without training. `note` joins its log entry."""
    memory = Memory.load(adapter)
    Recording(adapter, feed, assign_rows(adapter, feed)).store(memory)
    calibrate(adapter, memory)
    memory.log[-1] = memory.log[-1] | note | {"images": memory.log[-1]["images"] + len(feed)}
    memory.commit(adapter)
