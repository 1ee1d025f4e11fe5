"""transformers' own `Trainer`, made to take one `train()` for one task.

A `Trainer` builds its optimizer, and wraps the model for DDP, before it tells any callback that training begins.
Planning adds parameters, so it must come earlier. `NHLoraCallback(trainer)` therefore mixes this class in.
"""

import copy
import logging
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import default_collate
from transformers.trainer_utils import TrainOutput

from nhlora_hf.data.collated import CollatedExamples, with_renumbered_labels
from nhlora_hf.data.streams import Task
from nhlora_hf.data.training_items import TrainingItems
from nhlora_hf.errors import require
from nhlora_hf.methods.nhlora.method import NHLora
from nhlora_hf.methods.nhlora.objective import training_logits
from nhlora_hf.methods.open_task import begin_task, end_task
from nhlora_hf.trainer.arguments import refuse_unsupported, task_options, use_one_gpu
from nhlora_hf.trainer.step_trainer import StepTrainer

logger = logging.getLogger(__name__)


def take_over(trainer: Any, class_names: list[str] | None) -> None:
    NHLora(trainer.model)  # refuses any other model
    require(trainer.optimizer is None, "each task builds its own optimizer; choose its kind with `optim`")
    require(trainer.compute_loss_func is None, "NH-LoRA has its own loss; leave out compute_loss_func")
    refuse_unsupported(trainer.args)
    use_one_gpu(trainer.args)
    if trainer.args.label_smoothing_factor:
        logger.warning("label_smoothing_factor is ignored: NH-LoRA has its own loss")
    trainer.args.dataloader_persistent_workers = False  # workers would keep a task's images after it has ended
    trainer.accelerator.ddp_handler.find_unused_parameters = False  # it would miss the weights that only the loss reads
    if not isinstance(trainer, OneTaskTrainer):
        trainer.__class__ = type(type(trainer).__name__, (OneTaskTrainer, type(trainer)), {})
    trainer._class_names, trainer.label_names = class_names, ["labels"]
    trainer._train_batch_size = trainer.args.train_batch_size


class OneTaskTrainer(StepTrainer):
    _class_names: list[str] | None
    data_collator: Any

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        examples = CollatedExamples.read(*self._readable(self.train_dataset), self._label_names(self.train_dataset))
        if set(examples.classes) <= set(NHLora(self.model).classes):
            logger.warning("the adapter already knows every class of this task; if they are new, give class_names")
        # Any transform turns the cache off, as it must be while the views vary.
        opened = begin_task(self.model, Task(examples), None, transform=copy.copy, **task_options(self.args))
        try:
            output = TrainOutput(0, 0.0, {})
            if opened.trains:
                with self._stepping(), examples.random_views():
                    output = super().train(*args, **kwargs)
            else:
                logger.warning("only the head learns: %s", opened.head_only)
        except BaseException:
            opened.abandon()
            raise
        end_task(opened)
        self.model.eval()
        return output

    def _readable(self, dataset: Any) -> tuple[Any, Any]:
        """The data set and the collator, without the columns that `Trainer` would drop."""
        if isinstance(dataset, datasets.Dataset):
            return self._remove_unused_columns(dataset), self.data_collator
        return dataset, self._get_collator_with_removed_columns(self.data_collator)

    def _label_names(self, dataset: Any) -> dict[int, str]:
        features = getattr(dataset, "features", None)
        column = features.get("labels", features.get("label")) if isinstance(features, dict) else None
        sources = self._class_names, getattr(column, "names", None), getattr(dataset, "classes", None)
        names = next((names for names in sources if names is not None), None)  # each may be an array
        return NHLora(self.model).model.forward.base_labels[0] if names is None else dict(enumerate(names))

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """Labels are numbered as the logits are, so that `compute_metrics` can compare them."""
        given, collate = (self.data_collator, self.args.remove_unused_columns), default_collate
        if not isinstance(dataset, TrainingItems):
            names, (dataset, own) = self._label_names(dataset), self._readable(dataset)
            collate = partial(with_renumbered_labels, own, names, NHLora(self.model).classes)
        self.data_collator, self.args.remove_unused_columns = collate, False
        try:
            return super()._get_dataloader(dataset, *args, **kwargs)
        finally:
            self.data_collator, self.args.remove_unused_columns = given

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], return_outputs: bool = False, **kwargs: Any) -> Any:
        """The adapter's head is fitted when the task ends. Until then, evaluation reads the one that trains."""
        if "indices" in inputs or self._open_task is None:
            return super().compute_loss(model, inputs, return_outputs, **kwargs)
        logits = training_logits(NHLora(self.model), self._open_task.state, inputs["pixel_values"])
        loss = F.cross_entropy(logits, inputs["labels"])
        return (loss, {"logits": logits}) if return_outputs else loss

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self._open_task is None:
            return super().save_model(output_dir, _internal_call)
        require(_internal_call and output_dir, "an adapter is whole only between tasks; save it after train()")
        self._save_trainable(Path(str(output_dir)))

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        self._load_from_checkpoint(self.state.best_model_checkpoint)
