"""The `Trainer` overrides that serve the steps within one task: optimizer, loss, logs and checkpoints."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor
from transformers import Trainer, set_seed

from nhlora_hf.distributed import on_main_process
from nhlora_hf.errors import NHLoraError, require
from nhlora_hf.training.base_lesson import BaseLesson

logger = logging.getLogger(__name__)

TRAINABLE_NAME = "trainable.safetensors"
WHOLE_MARK = "whole"


class StepTrainer(Trainer):
    """A checkpoint holds only what trains. Resuming plans the task again, which gives the same structure."""

    _lesson: BaseLesson | None = None
    _checkpoints = Path()
    model_wrapped: Any
    optimizer: Any
    train_dataset: Any
    eval_dataset: Any

    def train(self, *args: Any, **kwargs: Any) -> Any:
        raise NHLoraError("no task has begun: call train_task(task) or train_stream(stream), not train()")

    def _train_steps(self, lesson: BaseLesson, checkpoints: Path, seed: int) -> None:
        self._lesson, self._checkpoints, self.train_dataset = lesson, checkpoints, lesson.dataset
        try:
            set_seed(seed)
            latest = on_main_process(self._latest_checkpoint)
            progress = json.loads((latest / "trainer_state.json").read_text()) if latest else None
            if progress and progress["global_step"] >= progress["max_steps"]:
                self._load_from_checkpoint(str(latest))
            elif latest and not self._has_same_rate_groups(latest):
                logger.warning("%s was trained with other learning rates, so its task starts again", latest)
                on_main_process(lambda: shutil.rmtree(checkpoints))
                super().train()
            else:
                super().train(resume_from_checkpoint=latest and str(latest))
        finally:
            # The next task has other parameters, and nothing may keep this one's images.
            self.accelerator.unwrap_model(self.model_wrapped, keep_fp32_wrapper=False)
            self.accelerator.free_memory()
            self.model_wrapped, self.is_in_train = self.model, False
            self._lesson = self.train_dataset = self.optimizer = self.lr_scheduler = None
            handler = self.callback_handler
            handler.optimizer = handler.lr_scheduler = handler.train_dataloader = None

    def _has_same_rate_groups(self, checkpoint: Path) -> bool:
        """Version 0.1 gave all of `adapters: nhlora` one rate, and that optimizer's state does not load into ours."""
        live, self.optimizer = self.create_optimizer().param_groups, None
        stored = on_main_process(
            lambda: len(torch.load(checkpoint / "optimizer.pt", map_location="cpu", weights_only=True)["param_groups"])
        )
        return stored == len(live)

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        if self._lesson is None:
            raise NHLoraError("each task builds its own optimizer; choose its kind with `optim`")
        kind, options = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(self.args, self.model)
        self.optimizer = self._lesson.optimizer(self.args.learning_rate, self.args.weight_decay, kind, **options)
        return self.optimizer

    def training_step(self, model: Any, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Tensor:
        assert self._lesson is not None
        model.train()
        self._lesson.before_step(inputs)
        return super().training_step(model, inputs, *args, **kwargs)

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], return_outputs: bool = False, **kwargs: Any) -> Any:
        if self._lesson is None or "indices" not in inputs:
            return super().compute_loss(model, inputs, return_outputs, **kwargs)
        with self.accelerator.autocast():
            return self._lesson.loss(model, inputs)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._lesson is not None and ("loss" in logs or "train_loss" in logs):
            logs |= self._lesson.mean_losses()
        super().log(logs, start_time)

    def _get_output_dir(self, trial: object) -> str:
        return str(self._checkpoints)

    def _trainable(self) -> dict[str, Tensor]:
        assert self._lesson is not None
        weights = {name: weight.detach() for name, weight in self.model.named_parameters() if weight.requires_grad}
        return weights | self._lesson.step_state()

    def _save_checkpoint(self, model: Any, trial: object) -> None:
        assert self._lesson is not None
        self._lesson.mean_losses(reset=False)
        finite = all(weight.isfinite().all() for weight in self._trainable().values())
        require(finite, "the weights are not finite, so the task was not saved; lower learning_rate")
        folder = self._checkpoints / f"checkpoint-{self.state.global_step}"

        def start() -> None:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            (folder / TRAINABLE_NAME).write_bytes(save(self._trainable()))

        def seal() -> None:
            (folder / WHOLE_MARK).touch()
            for older in set(self._checkpoints.iterdir()) - {folder}:
                shutil.rmtree(older)

        if on_main_process((folder / WHOLE_MARK).exists):
            return
        on_main_process(start)
        try:
            super()._save_checkpoint(model, trial)
        except RuntimeError as error:  # how torch.save reports a full disk
            raise OSError(f"cannot write {folder}; is the disk full?") from error
        self.accelerator.wait_for_everyone()
        on_main_process(seal)

    def _latest_checkpoint(self) -> Path | None:
        whole = [mark.parent for mark in self._checkpoints.glob(f"checkpoint-*/{WHOLE_MARK}")]
        return max(whole, key=lambda folder: int(folder.name.rpartition("-")[2]), default=None)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        stored, live = load_file(Path(resume_from_checkpoint, TRAINABLE_NAME)), self._trainable()
        require(
            {name: t.shape for name, t in stored.items()} == {name: t.shape for name, t in live.items()},
            f"the task was planned differently this time; remove {self._checkpoints} to start the task again",
        )
        for name, weight in live.items():
            weight.copy_(stored[name])

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Checkpoints are never uploaded."""
