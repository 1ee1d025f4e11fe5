"""`lora` trained on all tasks at once: the ceiling. It is not continual, and not rehearsal-free."""

from collections.abc import Iterable

from torch import Tensor

from nhlora_hf.baselines.lora import Lora
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.streams import Task
from nhlora_hf.errors import require


class Joint(Lora):
    def arrange(self, stream: Iterable[Task]) -> Iterable[Task]:
        tasks = list(stream)
        tests = [task.test for task in tasks if task.test]
        return [Task(Examples.joined([task.train for task in tasks]), Examples.joined(tests) if tests else None)]

    def grow(self, rows: Tensor) -> None:
        require(not self.log, "joint learns everything at once: give all tasks to one train_stream of a new model")
