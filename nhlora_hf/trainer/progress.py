"""How long a run has to go: `Trainer`'s progress bar once for each task, and an estimate for the whole stream."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from transformers import ProgressCallback, TrainerCallback

from nhlora_hf.data.streams import Task
from nhlora_hf.distributed import rank
from nhlora_hf.learning.boundaries import method_of
from nhlora_hf.learning.interface import last_task

RECENT_TASKS = 3
WORTH_SAYING = 60  # seconds


def duration(seconds: float) -> str:
    hours, minutes = divmod(max(round(seconds / 60), 1), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


@dataclass
class Forecast:
    """The images still to learn, at the pace of the latest tasks."""

    images: list[int] = field(default_factory=list)  # of each task of the stream that is not done
    paces: list[float] = field(default_factory=list)  # seconds an image, of each that is
    started: float = 0.0  # the open task

    def expect(self, stream: Iterable[Task], records: list[dict[str, Any]]) -> None:
        """A stream that is made as it is read has no known end. `records` are of the tasks that the run has done."""
        self.images = [len(task.train) for task in stream] if isinstance(stream, Sequence) else []
        self.paces = self.paces or [record["efficiency"]["training_seconds"] / record["images"] for record in records]

    def pass_over(self) -> None:
        del self.images[:1]

    def begin(self) -> None:
        self.started = time.monotonic()

    def end(self, number: int, images: int) -> None:
        seconds = time.monotonic() - self.started
        self.paces.append(seconds / images)
        self.pass_over()
        left = median(self.paces[-RECENT_TASKS:]) * sum(self.images)
        if left >= WORTH_SAYING and rank() == 0:
            whole = number + len(self.images)
            print(f"task {number} of {whole} took {duration(seconds)}; about {duration(left)} to go", file=sys.stderr)

    def seconds_left(self, steps_seconds: float) -> float:
        """During a task whose remaining steps will take `steps_seconds`. The first task must set the pace itself."""
        paces = self.paces[-RECENT_TASKS:] or [(time.monotonic() - self.started + steps_seconds) / self.images[0]]
        return steps_seconds + median(paces) * sum(self.images[1:])


class TaskProgress(ProgressCallback):
    """Shows the loss in the bar. Its terms go to `report_to`, or to the terminal with `disable_tqdm`."""

    def __init__(self, forecast: Forecast) -> None:
        super().__init__()
        self.forecast = forecast

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_train_begin(args, state, control, **kwargs)
        if (bar := self.training_bar) is not None:
            # The steps before a checkpoint took no time now, and would spoil the bar's rate.
            self.current_step = bar.initial = bar.last_print_n = bar.n = state.global_step
            number, ahead = last_task(method_of(kwargs["model"])) + 1, len(self.forecast.images) - 1
            bar.set_description(f"task {number} of {number + ahead}" if ahead >= 0 else f"task {number}")

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        loss = logs.get("loss", logs.get("train_loss"))
        if loss is None:
            super().on_log(args, state, control, logs, **kwargs)
        elif (bar := self.training_bar) is not None:
            shown: dict[str, Any] = {"loss": loss}
            if len(self.forecast.images) > 1 and bar.n > bar.initial:
                step = bar.format_dict["elapsed"] / (bar.n - bar.initial)
                shown["run_left"] = duration(self.forecast.seconds_left(step * (bar.total - bar.n)))
            bar.set_postfix(shown)


class ProgressReport(TrainerCallback):
    """Calls a function with the name of each stage of a task, the steps that are done, and the steps in all."""

    def __init__(self, report: Callable[[str, int, int], object]) -> None:
        self.report = report

    def passing(self, batches: Sequence[Any], name: str) -> Iterator[Any]:
        """For `showing_passes`."""
        for done, batch in enumerate(batches):
            self.report("reading", done, len(batches))
            yield batch
        self.report("fitting", 0, 0)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.report("training", state.global_step, state.max_steps)
