"""One round of `learn`: a run of a single task, in a hidden folder beside the adapter that it becomes."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

from peft import PeftModel

from nhlora_hf.classifier.held_back import FRACTION, MAX_PER_CLASS, HeldBackCheck
from nhlora_hf.data.streams import Task
from nhlora_hf.distributed import on_main_process
from nhlora_hf.errors import require
from nhlora_hf.hub.folder import require_free, task_name
from nhlora_hf.training.arguments import ContinualArguments
from nhlora_hf.training.run_folder import LOCK_NAME, RunFolder
from nhlora_hf.training.trainer import ContinualTrainer


def learn(
    model: PeftModel,
    processor: Any,
    task: Task,
    output_dir: Path,
    hold_back: bool,
    training: dict[str, Any],
) -> None:
    output_dir = output_dir.resolve()
    work = output_dir.with_name(f".{output_dir.name}.learning")
    args = ContinualArguments(str(work), **training)
    require(args.hub_model_id or not args.push_to_hub, "push_to_hub needs hub_model_id, the repository to push to")
    kept, held = task.train.hold_out(FRACTION * hold_back, args.seed, MAX_PER_CLASS)
    if not args.resume:
        with RunFolder(work).locked():
            on_main_process(lambda: _empty(work))
    trainer = ContinualTrainer(
        model,
        args,
        processing_class=processor,
        callbacks=[HeldBackCheck(held)] if held else [],
        run_config={"data_fingerprint": task.train.fingerprint, "replace": task.replace, "hold_back": hold_back},
    )
    results = trainer.train_task(dataclasses.replace(task, train=kept))

    def deliver() -> None:
        require_free(output_dir)
        (work / task_name(results["tasks"][-1]["task"])).replace(output_dir)
        shutil.rmtree(work)

    on_main_process(deliver)


def _empty(work: Path) -> None:
    """Drop what a round that crashed has left."""
    for entry in work.iterdir():
        if entry.is_dir():
            shutil.rmtree(entry)
        elif entry.name != LOCK_NAME:
            entry.unlink()
