"""Events at the two ends of a task."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from nhlora_hf.data.streams import Task
from nhlora_hf.training.arguments import ContinualArguments
from nhlora_hf.training.lesson import begin_task, end_task


class ContinualCallback(TrainerCallback):
    """Subclass it for your own boundary work. `kwargs` holds `processing_class` and `train_transform`."""

    def on_task_begin(
        self,
        args: ContinualArguments,
        state: TrainerState,
        control: TrainerControl,
        *,
        model: Any,
        task: Task,
        **kwargs: Any,
    ) -> None:
        """After planning and growth, before the optimizer is built."""

    def on_task_end(
        self,
        args: ContinualArguments,
        state: TrainerState,
        control: TrainerControl,
        *,
        model: Any,
        task: Task,
        **kwargs: Any,
    ) -> None:
        """After consolidation and calibration, before the task is evaluated and saved."""


class LessonCallback(ContinualCallback):
    """A method's own boundary steps. The trainer adds it, ahead of all others."""

    lesson: Any
    begin: Callable[..., Any]
    end: Callable[[Any], None]

    def on_task_begin(
        self,
        args: ContinualArguments,
        state: TrainerState,
        control: TrainerControl,
        *,
        model: Any,
        task: Task,
        **kwargs: Any,
    ) -> None:
        self.lesson = self.begin(
            model,
            task,
            kwargs["processing_class"],
            seed=args.seed,
            # Sensing takes gradients, so it must fit wherever a training step does.
            batch_size=min(args.per_device_train_batch_size, args.per_device_eval_batch_size),
            prefix_cache_gb=args.prefix_cache_gb,
            transform=kwargs["train_transform"],
        )

    def on_task_end(
        self,
        args: ContinualArguments,
        state: TrainerState,
        control: TrainerControl,
        *,
        model: Any,
        task: Task,
        **kwargs: Any,
    ) -> None:
        self.end(self.lesson)


class NHLoraCallback(LessonCallback):
    """Fires sensing and planning, then consolidation."""

    begin, end = staticmethod(begin_task), staticmethod(end_task)
