"""Events at the two ends of a task."""

from typing import Any

from transformers import TrainerCallback

from nhlora_hf.data.streams import Task
from nhlora_hf.errors import require
from nhlora_hf.learning.boundaries import begin_task, end_task
from nhlora_hf.learning.feature_cache import DiskCache
from nhlora_hf.learning.interface import is_nhlora
from nhlora_hf.trainer.arguments import task_options
from nhlora_hf.trainer.checkpoints import CheckpointingTrainer
from nhlora_hf.trainer.run_folder import RunFolder
from nhlora_hf.trainer.stock import patch_trainer
from nhlora_hf.tuner.forward import NO_OPEN_TASK


class ContinualCallback(TrainerCallback):
    """Subclass it for your own work at the ends of each task of a `ContinualTrainer`."""

    def on_task_begin(self, args: Any, state: Any, control: Any, *, model: Any, task: Task, **kwargs: Any) -> None:
        """After planning and growth, before the optimizer is built.

        Args:
            args: The `ContinualArguments`.
            state: The `TrainerState`.
            control: The `TrainerControl`.
            model: The model that learns.
            task: The task that begins.
            **kwargs: `processing_class` and `train_transform`.
        """

    def on_task_end(self, args: Any, state: Any, control: Any, *, model: Any, task: Task, **kwargs: Any) -> None:
        """After consolidation and calibration, before the task is evaluated and saved.

        Args:
            args: The `ContinualArguments`.
            state: The `TrainerState`.
            control: The `TrainerControl`.
            model: The model that learns.
            task: The task that has ended.
            **kwargs: `processing_class` and `train_transform`.
        """


class NHLoraCallback(ContinualCallback):
    """Plans before a task's steps, and consolidates after them. `ContinualTrainer` adds one by itself.

    With transformers' own `Trainer`, `trainer.add_callback(NHLoraCallback(trainer))` makes each `train()` one task.

    Args:
        trainer: A stock `Trainer`, whose model has an NH-LoRA adapter.
        class_names: The name of each label, by its number. By default they are the data set's, or else the `id2label`
            that the base model was loaded with. A name that the adapter knows is the same class again.

    Attributes:
        lesson: Under `ContinualTrainer`, what `begin_task` returned for the latest task.
    """

    def __init__(self, trainer: Any = None, class_names: list[str] | None = None) -> None:
        require(trainer is not None or class_names is None, "class_names is for a stock Trainer; pass that too")
        if trainer is not None:
            require(not isinstance(trainer, CheckpointingTrainer), "ContinualTrainer adds its own NHLoraCallback")
            patch_trainer(trainer, class_names)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        require(hasattr(kwargs["model"], "open_task"), NO_OPEN_TASK)

    def on_task_begin(self, args: Any, state: Any, control: Any, *, model: Any, task: Task, **kwargs: Any) -> None:
        processor, transform = kwargs["processing_class"], kwargs["train_transform"]
        options = task_options(args)
        if args.prefix_disk_gb:
            folder = RunFolder(args.output_dir).feature_cache(task.train.fingerprint)
            options["disk_cache"] = DiskCache(folder, args.prefix_disk_gb)
        self.lesson = begin_task(model, task, processor, transform=transform, **options)

    def on_task_end(self, args: Any, state: Any, control: Any, *, model: Any, task: Task, **kwargs: Any) -> None:
        end_task(self.lesson)
        if not is_nhlora(model):
            del self.lesson  # its snapshot may hold images that the method has since dropped
