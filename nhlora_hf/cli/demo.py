"""`nhlora demo`: NH-LoRA, the frozen backbone and plain LoRA, on one short stream."""

import argparse
import itertools
import os
import tempfile
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from nhlora_hf.cli.output import percent, say, table, what_was_done
from nhlora_hf.cli.settings import ColumnKeys, DryRun, Settings, StreamKeys
from nhlora_hf.cli.train import check, prepare
from nhlora_hf.data.streams import Task
from nhlora_hf.distributed import world_size
from nhlora_hf.errors import require, require_extra, shortlist
from nhlora_hf.learning.boundaries import method_of
from nhlora_hf.results import SECOND_HEAD
from nhlora_hf.trainer.callback import ContinualCallback
from nhlora_hf.trainer.trainer import ContinualTrainer

DEFAULTS = {"dataset": "demo digits", "task_column": "task", "image_size": 56}
SIZE_KEYS = {"max_train_per_class", "max_eval_per_class"}
FIXED_KEYS = {"method", *(item.name for group in (StreamKeys, ColumnKeys) for item in fields(group))} - SIZE_KEYS
# These reach NH-LoRA's run alone. The other two runs are temporary, and are neither published nor tracked.
OWN_KEYS = {"effort", "push_to_hub", "report_to", "resume", "activation_checkpointing"}
# LoRA keeps its tuned learning rate. With NH-LoRA's batch size, it takes as many steps on the two large tasks.
LORA_DEFAULTS = {"per_device_train_batch_size": 16}
PICTURE = "nhlora-demo"
LEGEND = (
    "Novelty is the share of a task's images that the present features confuse with another class.",
    "Conflict is the share of old classes that training would move while their images are gone.",
)


def demo(options: argparse.Namespace) -> None:
    require_extra("bench", "nhlora demo", "matplotlib", "mlxtend")
    given = Settings.read([], options.flags)
    fixed = sorted(FIXED_KEYS & given.values.keys())
    require(not fixed, f"the demo has its own images and methods; leave out {shortlist(fixed)}, or use `nhlora train`")
    dry_run = DryRun(**given.given(DryRun)).dry_run
    values = DEFAULTS | {key: value for key, value in given.values.items() if key != "dry_run"}
    with tempfile.TemporaryDirectory() as scratch:
        runs = _runs(values, Path(scratch))
        for settings in runs:
            check(settings)
        _compare(*runs, keeps_run="output_dir" in values, dry_run=dry_run)


def _runs(values: dict[str, Any], scratch: Path) -> tuple[Settings, Settings, Settings]:
    """The settings of NH-LoRA, of the frozen backbone and of plain LoRA."""
    shared = {key: value for key, value in values.items() if key not in OWN_KEYS}
    frozen = {"effort": "head", "output_dir": str(scratch / "frozen")}
    lora = {"method": "lora", "method_args": {"head": "both"}, "output_dir": str(scratch / "lora")}
    return (
        Settings({"output_dir": str(scratch / "nhlora")} | values),
        Settings(shared | frozen),
        Settings(LORA_DEFAULTS | shared | lora),
    )


def _compare(nhlora: Settings, frozen: Settings, lora: Settings, keeps_run: bool, dry_run: bool) -> None:
    from nhlora_hf.bench.demo import (
        CREDIT,
        demo_picture,  # these two import the extra's packages
        demo_splits,
        task_order,
    )

    def prepared(settings: Settings) -> tuple[list[Task], Callable[[], ContinualTrainer]]:
        return prepare(settings.updated({"task_order": task_order()}), demo_splits())

    stream, make_trainer = prepared(nhlora)
    require(world_size() == 1, "the demo runs in one process; start it without a launcher")
    say(f"Handwritten digits in {len(stream)} tasks. No method keeps an image, or is told a test image's task.")
    rows = [
        [number, task.name, len(task.classes), len(task.train), len(task.test or ())]
        for number, task in enumerate(stream, 1)
    ]
    table("The stream", ["task", "images", "classes", "to train on", "to test on"], rows)
    say(f"Images: {CREDIT}")
    if dry_run:
        say("dry run: nothing was trained or written")
        return
    require(keeps_run or os.access(".", os.W_OK), "cannot save the picture in this folder; pass --output_dir")

    _heading("1 of 3: NH-LoRA, which plans each task")
    for line in LEGEND:
        say(line)
    trainer = make_trainer()
    trainer.add_callback(_ShowPlans())
    ours = trainer.train_stream(stream)
    _heading("2 of 3: the frozen backbone under the same LDA head, with no training")
    _, make_trainer = prepared(frozen)
    untrained = make_trainer().train_stream(stream)
    _heading("3 of 3: plain LoRA, trained on one task after another")
    _, make_trainer = prepared(lora)
    plain = make_trainer().train_stream(stream)

    scores = {
        "NH-LoRA": ours,
        "frozen backbone, same head": untrained,
        "plain LoRA": plain,
        "plain LoRA, LDA head": plain[SECOND_HEAD],
    }
    _show_scores(scores, len(stream))
    picture = demo_picture(stream, ours["tasks"], {name: score["accuracy_matrix"] for name, score in scores.items()})
    folder = Path(trainer.args.output_dir) if keeps_run else Path.cwd()
    say(f"saved the picture as {_save_picture(picture, folder)}")


class _ShowPlans(ContinualCallback):
    def on_task_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _show_plan(method_of(kwargs["model"]).log[-1])


def _show_plan(entry: dict[str, Any]) -> None:
    plan = entry["effort"]
    _heading(f"task {entry['task']}: {entry['name']}")
    if "action" in plan:  # the paper's planner takes none on a task that it may not train on
        rank = max((decision["rank_budget"] for decision in entry["decisions"]), default=0)
        signals = f"novelty {plan['novelty']:.2f}, conflict {plan['conflict']:.2f}"
        say(f"  {signals} -> action {plan['action']}, rank to train {rank:g}")
    say(f"  {what_was_done(entry)}")


def _heading(text: str) -> None:
    say("")
    say(text)


def _show_scores(scores: dict[str, dict[str, Any]], tasks: int) -> None:
    columns = ["method", *(f"task {number}" for number in range(1, tasks + 1)), "all"]
    rows = [
        [name, *map(percent, score["accuracy_matrix"][-1]), percent(score["final_accuracy"])]
        for name, score in scores.items()
    ]
    say("")
    table("Test accuracy after the last task, in percent", columns, rows)


def _save_picture(content: bytes, folder: Path) -> Path:
    """Write it under the first name that is free."""
    for number in itertools.count(1):
        path = folder / (f"{PICTURE}.png" if number == 1 else f"{PICTURE}-{number}.png")
        try:
            with path.open("xb") as file:
                file.write(content)
        except FileExistsError:
            continue
        break
    return path
