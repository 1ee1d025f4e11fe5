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
from nhlora_hf.plasticity.memory import Memory
from nhlora_hf.plasticity.recording import Recording
from nhlora_hf.plasticity.sensing import survey
from nhlora_hf.plasticity.teacher import Teacher
from nhlora_hf.tuner.adapter import Adapter


class Boundary:
    def __init__(self, adapter: Adapter, task: Task, feed: Feed) -> None:
        """Add the task's classes, and where the adapters will train, sense, plan and grow."""
        self.adapter, self.task, self.feed = adapter, task, feed
        config, width = adapter.config, adapter.backbone.width
        self.memory = memory = Memory.load(adapter)
        if not config.task_index:
            for bank in adapter.banks:
                bank.redraw()
        known = set(config.classes)
        self.new_classes = [name for name in task.classes if name not in known]
        adapter.add_classes(self.new_classes)
        memory.add_classes(len(self.new_classes))
        self.rows = adapter.rows(task.classes)
        if task.replace:
            memory.forget(self.rows)
        self.others = (memory.moments.counts > 0).index_fill(0, self.rows, False)

        self.head_only = self._why_head_only()
        self.trains = self.head_only is None or (config.head == "learnt" and self._why_untrainable() is None)
        self.teacher: Teacher | None = None
        self.adaptation: Adaptation | None = None
        if not self.trains:
            adapter.head.grow(memory.moments.means[len(adapter.head.weight) :])
            return
        retains = self.head_only is None and bool(memory.moments.counts.any())
        found = survey(adapter, feed, keep_outputs=retains and feed.cache is not None)
        adapter.head.grow(found.class_means[self.rows >= len(adapter.head.weight)])
        stored = adapter.head.weight if config.head == "learnt" else memory.moments.means[:, :width]
        # The head used in training: the task's classes, imprinted (equation 8), and all the others.
        self.own_rows = F.normalize(found.class_means[:, :width], dim=1)
        self.other_rows = F.normalize(stored[self.others], dim=1)
        self.local_loss = config.task_local_loss and len(self.rows) > 1
        if retains:
            self.teacher = Teacher(adapter, found.outputs)
        if self.head_only is None:
            contrasted = self.own_rows if self.local_loss else torch.cat([self.own_rows, self.other_rows])
            self.adaptation = Adaptation(adapter, memory, feed, found, contrasted)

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
            recording = Recording(adapter, self.feed)
        else:
            recording = self._record_with_drift(adaptation, adaptation.settle(masks))
        if adapter.config.head == "learnt":
            untaught = memory.moments.counts[self.rows] == 0
            adapter.head.weight[self.rows[untaught]] = F.normalize(recording.moments.means[untaught], dim=1)
            if head_rows is not None:
                adapter.head.weight[self.rows] = F.normalize(head_rows, dim=1)
        recording.store(memory)
        calibrate(adapter, memory)
        adapter.advance()
        memory.log.append(self._entry(recording))
        memory.commit(adapter)

    def _record_with_drift(self, adaptation: Adaptation, exposure: Tensor) -> Recording:
        width, unexplained = self.adapter.backbone.width, None
        if self.teacher is None:
            recording = Recording(self.adapter, self.feed)
        else:
            drift = Drift(self.memory.moments, width)
            recording = Recording(self.adapter, self.feed, (self.teacher, drift))
            left = drift.compensate(exposure * self.adapter.config.drift_compensation)
            unexplained = left / max(float(recording.moments.scatter.diagonal()[:width].sum()), 1e-6)
        adaptation.learn_from_hindsight(unexplained)
        return recording

    def _entry(self, recording: Recording) -> dict[str, Any]:
        adapter, memory, slots = self.adapter, self.memory, []
        for bank, block, usage in zip(adapter.banks, memory.blocks, recording.usage(), strict=True):
            dead = (block.routing.amax(dim=0) <= adapter.config.prune_usage).nonzero().flatten().tolist()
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
            "decisions": self.adaptation.decisions() if self.adaptation else [],
            "consolidation": self.adaptation.events if self.adaptation else [],
            "slots": slots,
        }


def absorb(adapter: Adapter, feed: Feed, note: dict[str, Any]) -> None:
    """Add more images of the last task's classes to the head, without training. `note` joins its log entry."""
    memory = Memory.load(adapter)
    Recording(adapter, feed).store(memory)
    calibrate(adapter, memory)
    memory.log[-1] = memory.log[-1] | note | {"images": memory.log[-1]["images"] + len(feed)}
    memory.commit(adapter)
