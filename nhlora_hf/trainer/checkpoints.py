"""A task's checkpoints in a run folder, and saving one on SIGTERM, which schedulers send before they kill."""

import json
import logging
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from nhlora_hf.distributed import as_on_main_host, from_all, on_main_process, rank, sum_over_processes, world_size
from nhlora_hf.errors import TrainingInterruptedError
from nhlora_hf.trainer.step_trainer import StepTrainer

logger = logging.getLogger(__name__)

WHOLE_MARK = "whole"


class CheckpointingTrainer(StepTrainer):
    _checkpoints = Path()

    def _take_remaining_steps(self) -> None:
        """Take the open task from its latest checkpoint to its last step."""
        latest = on_main_process(self._latest_checkpoint)
        latest = latest and as_on_main_host(latest)
        progress = json.loads((latest / "trainer_state.json").read_text()) if latest else None
        if progress and progress["global_step"] >= progress["max_steps"]:
            self._load_from_checkpoint(str(latest))
            return
        if latest and not self._has_same_rate_groups(latest):
            logger.warning("%s was trained with other learning rates, so its task starts again", latest)
            on_main_process(lambda: shutil.rmtree(self._checkpoints))
            latest = None
        Trainer.train(self, latest and str(latest))

    def _has_same_rate_groups(self, checkpoint: Path) -> bool:
        """Version 0.1 gave all of `adapters: nhlora` one rate, and that optimizer's state does not load into ours."""
        stored = on_main_process(
            lambda: len(torch.load(checkpoint / "optimizer.pt", map_location="cpu", weights_only=True)["param_groups"])
        )
        return stored == len(self._open_task.parameter_groups(self.args.learning_rate))

    def _latest_checkpoint(self) -> Path | None:
        whole = [mark.parent for mark in self._checkpoints.glob(f"checkpoint-*/{WHOLE_MARK}")]
        return max(whole, key=lambda folder: int(folder.name.rpartition("-")[2]), default=None)

    def _get_output_dir(self, trial: object) -> str:
        return str(self._checkpoints)

    def _save_checkpoint(self, model: Any, trial: object) -> None:
        folder = self._checkpoints / f"checkpoint-{self.state.global_step}"

        def seal(generators: list[bytes]) -> None:
            for process, content in enumerate(generators):  # those of another host are on its own disk
                (folder / f"rng_state_{process}.pth").write_bytes(content)
            (folder / WHOLE_MARK).touch()
            for older in set(self._checkpoints.iterdir()) - {folder}:
                shutil.rmtree(older)

        if on_main_process((folder / WHOLE_MARK).exists):
            return
        self._save_trainable(folder)
        try:
            super()._save_checkpoint(model, trial)
        except RuntimeError as error:  # how torch.save reports a full disk
            raise OSError(f"cannot write {folder}; is the disk full?") from error
        self.accelerator.wait_for_everyone()
        generators = from_all((folder / f"rng_state_{rank()}.pth").read_bytes()) if world_size() > 1 else []
        on_main_process(lambda: seal(generators))


class Interruption(TrainerCallback):
    def __init__(self) -> None:
        self.signalled = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.signalled = False
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "signalled", True))
        # A closed terminal would end the process without any clean-up. Under `nohup` the signal stays ignored.
        hang_up = getattr(signal, "SIGHUP", None)
        if hang_up and signal.getsignal(hang_up) != signal.SIG_DFL:
            hang_up = None
        if hang_up:
            signal.signal(hang_up, lambda number, _: sys.exit(128 + number))
        try:
            yield
        finally:
            if hang_up:
                signal.signal(hang_up, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, previous)

    def requested(self, args: TrainingArguments) -> bool:
        """True in every process once any has had the signal."""
        if args.world_size == 1:
            return self.signalled
        votes = torch.tensor(float(self.signalled), device=args.device)
        sum_over_processes(votes)
        return bool(votes)

    def stop_if_requested(self, args: TrainingArguments) -> None:
        if self.requested(args):
            raise TrainingInterruptedError("stopped by SIGTERM; run the same command with --resume true to go on")

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self.requested(args):
            control.should_save = control.should_training_stop = True
