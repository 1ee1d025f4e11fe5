"""What NH-LoRA holds while a task is open."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from nhlora_hf.methods.interface import TaskState
from nhlora_hf.methods.nhlora.growth import Growth
from nhlora_hf.methods.nhlora.need import Need
from nhlora_hf.methods.nhlora.plan import Plan
from nhlora_hf.methods.nhlora.recording import TaskSummary
from nhlora_hf.methods.nhlora.rehearsal import Rehearsal
from nhlora_hf.methods.nhlora.state import LearningState
from nhlora_hf.tuner.adapter import Adapter


@dataclass(frozen=True)
class Teacher:
    """The adapter as it was before the task; or, if the images never vary, its outputs [images, 1 + layers, d]."""

    source: Adapter | Tensor

    @torch.no_grad()
    def __call__(self, indices: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The final token, and those of the retention layers."""
        if isinstance(self.source, Tensor):
            outputs = self.source[indices]
            return outputs[:, 0], outputs[:, 1:]
        encoding = self.source.encode(hidden)
        return encoding.token, encoding.retained


@dataclass(kw_only=True)
class NHLoraTask(TaskState):
    state: LearningState
    summary: TaskSummary  # from before any training
    teacher: Teacher | None = None  # where there are old classes to hold
    plan: Plan | None = None  # where the planner lets the adapters train
    need: Need | None = None  # instead of a plan, where the adapter trains by need
    rehearsal: Rehearsal | None = None  # where old images train too
    growths: list[Growth] = field(default_factory=list)  # the plan or the need as carried out, block by block
