"""The `Trainer` overrides that take an open task's steps: its optimizer, its loss, and the tensors that it trains."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor
from transformers import Trainer, TrainerCallback

from nhlora_hf.devices import keeping_memory
from nhlora_hf.distributed import on_main_process
from nhlora_hf.errors import require

TRAINABLE_NAME = "trainable.safetensors"


class EpochCounter(TrainerCallback):
    """Tells the open task's data set the epoch, which seeds its augmentation."""

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        kwargs["model"].open_task.dataset.epoch = int(state.epoch or 0)


class StepTrainer(Trainer):
    """A checkpoint holds only what trains. Resuming plans the task again, which gives the same structure."""

    model_wrapped: Any
    optimizer: Any
    train_dataset: Any
    eval_dataset: Any

    @property
    def _open_task(self) -> Any:
        return getattr(self.model, "open_task", None)

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        given, self.train_dataset = self.train_dataset, self._open_task.dataset
        self.model_accepts_loss_kwargs = False  # or Trainer would take our mean loss for a sum
        self.add_callback(EpochCounter)
        try:
            with keeping_memory():
                yield
        finally:
            self.remove_callback(EpochCounter)
            # The next task has other parameters, and nothing may keep this one's images.
            self.accelerator.unwrap_model(self.model_wrapped, keep_fp32_wrapper=False)
            self.accelerator.free_memory()
            self.model_wrapped, self.is_in_train, self.train_dataset = self.model, False, given
            handler, self.optimizer, self.lr_scheduler = self.callback_handler, None, None
            handler.optimizer = handler.lr_scheduler = handler.train_dataloader = None

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        require(self._open_task, "each task builds its own optimizer; choose its kind with `optim`")
        kind, options = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(self.args, self.model)
        self.optimizer = self._open_task.optimizer(self.args.learning_rate, self.args.weight_decay, kind, **options)
        return self.optimizer

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], return_outputs: bool = False, **kwargs: Any) -> Any:
        if "indices" not in inputs or self._open_task is None:
            return super().compute_loss(model, inputs, return_outputs, **kwargs)
        with self.accelerator.autocast():
            return self._open_task.loss(model, inputs)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._open_task and ("loss" in logs or "train_loss" in logs):
            logs |= self._open_task.mean_losses()
        super().log(logs, start_time)

    def _trainable(self) -> dict[str, Tensor]:
        weights = {name: weight.detach() for name, weight in self.model.named_parameters() if weight.requires_grad}
        return weights | self._open_task.step_state

    def _save_trainable(self, folder: Path) -> None:
        self._open_task.mean_losses(reset=False)
        finite = all(weight.isfinite().all() for weight in self._trainable().values())
        require(finite, "the weights are not finite, so the task was not saved; lower learning_rate")

        def write() -> None:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            (folder / TRAINABLE_NAME).write_bytes(save(self._trainable()))

        on_main_process(write)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint)
        stored, live = load_file(folder / TRAINABLE_NAME), self._trainable()
        require(
            {name: t.shape for name, t in stored.items()} == {name: t.shape for name, t in live.items()},
            f"the task was planned differently this time; remove {folder} to start the task again",
        )
        for name, weight in live.items():
            weight.copy_(stored[name])

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Checkpoints are never uploaded."""
