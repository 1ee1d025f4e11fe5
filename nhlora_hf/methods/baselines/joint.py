"""`lora` trained on all tasks at once. It is not continual, and not rehearsal-free."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from nhlora_hf.data.examples import Examples
from nhlora_hf.data.streams import Task
from nhlora_hf.errors import require
from nhlora_hf.fields import check_range
from nhlora_hf.heads.base import TRAINING_SCALE
from nhlora_hf.methods.base import DEFAULTS, Inputs
from nhlora_hf.methods.baselines.lora import Lora
from nhlora_hf.methods.losses import classification


def as_one_task(stream: Iterable[Task]) -> Task:
    tasks = list(stream)
    tests = [task.test for task in tasks if task.test]
    return Task(Examples.joined([task.train for task in tasks]), Examples.joined(tests) if tests else None)


class Joint(Lora):
    @dataclass
    class Options(Lora.Options):
        margin: float = DEFAULTS.margin

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "margin", 0, 1)

    def losses(self, inputs: Inputs, labels: Tensor) -> dict[str, Tensor]:
        logits = self.task_logits(self.token(inputs))
        return {"classification": classification(logits, labels, TRAINING_SCALE * self.options.margin)}

    def arrange(self, stream: Iterable[Task]) -> Iterable[Task]:
        return [as_one_task(stream)]

    def grow(self, rows: Tensor) -> None:
        require(not self.log, "joint learns everything at once: give all tasks to one train_stream of a new model")
