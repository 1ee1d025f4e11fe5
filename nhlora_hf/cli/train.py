"""`nhlora train`: a whole stream."""

import argparse
import dataclasses
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from peft import get_peft_model

from nhlora_hf.backbones.loading import load_backbone, whole_image_processor
from nhlora_hf.backbones.precision import multiply_in_bfloat16
from nhlora_hf.bench.method_task import NO_REHEARSAL
from nhlora_hf.bench.registry import get_method
from nhlora_hf.classifier.label_checks import announce, findings, leave_out, require_clear_names, without_conflicts
from nhlora_hf.classifier.round_settings import begun_with, round_processor
from nhlora_hf.cli.output import say, show_run
from nhlora_hf.cli.settings import ColumnKeys, DryRun, ModelKeys, RunKeys, Settings, StreamKeys
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.preprocessing import require_rgb
from nhlora_hf.data.sources import load_splits
from nhlora_hf.data.streams import (
    Data,
    Task,
    by_task_column,
    class_incremental,
    data_incremental,
    rotated,
    with_rehearsal,
)
from nhlora_hf.data.transforms import CropAndFlip, centre_crop_processor
from nhlora_hf.errors import require
from nhlora_hf.locations import public_name
from nhlora_hf.storage.migrate import released_rate
from nhlora_hf.trainer.arguments import ContinualArguments
from nhlora_hf.trainer.run_folder import RunFolder
from nhlora_hf.trainer.trainer import ContinualTrainer
from nhlora_hf.tuner.config import PRESETS

GROUPS: tuple[Any, ...] = (ModelKeys, RunKeys, ColumnKeys, StreamKeys)
MAX_TASKS_SHOWN = 20
LEFT_OUT = "copies_left_out"  # in the record of a run, which resumes with the images that it began with
logger = logging.getLogger(__name__)


def train(options: argparse.Namespace) -> None:
    name = "-".join(Path(path).stem for path in options.config)
    settings = Settings.read(options.config, options.flags, {"output_dir": f"runs/{name}"})
    dry_run = DryRun(**settings.given(DryRun)).dry_run
    settings = Settings({key: value for key, value in settings.values.items() if key != "dry_run"})
    stream, trainer = prepare(settings)
    _announce(stream)
    if dry_run:
        say("dry run: nothing was trained or written")
    else:
        show_run(trainer().train_stream(stream))


def _announce(stream: list[Task]) -> None:
    known: list[str] = []
    for number, task in enumerate(stream, 1):
        if number <= MAX_TASKS_SHOWN:
            announce(findings(task.train, known, task.unlabeled), f"task {number}")
        known += task.classes
    if len(stream) > MAX_TASKS_SHOWN:
        say(f"and {len(stream) - MAX_TASKS_SHOWN} more tasks; {len(set(known))} classes in all")
    if tests := [task.test for task in stream if task.test]:
        source = f" of split {tests[0].split}" if tests[0].split else ""
        say(f"tested on {sum(map(len, tests))} images{source}")


def check(settings: Settings) -> None:
    """All that can be refused without loading anything."""
    settings.require_only(*GROUPS, ContinualArguments)
    model, *_ = (group(**settings.given(group)) for group in GROUPS)
    if model.method in PRESETS:
        model.config()
    else:
        require(not settings.given(StreamKeys).get("rehearse_per_class"), NO_REHEARSAL)
        get_method(model.method).Options(**model.options())
    settings.given(ContinualArguments)


def prepare(settings: Settings, data: Data | None = None) -> tuple[list[Task], Callable[[], ContinualTrainer]]:
    """The stream, and what makes its trainer. Nothing is written until that is called."""
    check(settings)
    args = ContinualArguments(**settings.training())
    if args.resume and "learning_rate" not in settings.values:
        stored = RunFolder(Path(str(args.output_dir))).stored_config()
        args.learning_rate = released_rate(stored) or args.learning_rate
    model, run, columns, keys = (group(**settings.given(group)) for group in GROUPS)
    begun = begun_with(args)
    stream, left_out = _read_stream(settings, data, keep_copies=begun is not None and LEFT_OUT not in begun)
    backbone = load_backbone(model.base_model, announce_head=True)
    require_rgb(backbone)
    if run.bf16_base:
        multiply_in_bfloat16(backbone)
    processor = whole_image_processor(backbone, model.image_size)
    size = processor.size["height"]
    if run.preprocessing != "whole":
        processor = centre_crop_processor(size, processor if run.preprocessing == "centre" else None)
    # Every task of rotations has the same images.
    taught = [task.train for task in (stream[:1] if keys.same_classes == "rotations" else stream)]
    _check_names(taught, columns.force or begun is not None)
    # The field's tables decode every file whole, and ignore colour profiles.
    processor = round_processor(processor, taught, columns.bit_depth, run.preprocessing == "whole", args)
    if model.method in PRESETS:
        learner = get_peft_model(backbone, model.config())
    else:
        learner = get_method(model.method)(backbone, **model.options())
    recorded = {"dataset": public_name(keys.dataset), "method": model.method, "bf16_base": run.bf16_base}
    return stream, partial(
        ContinualTrainer,
        learner.eval(),
        args,
        processing_class=processor,
        train_transform=run.augmentation and CropAndFlip(processor, size),
        run_config=dataclasses.asdict(keys) | recorded | ({LEFT_OUT: left_out} if left_out else {}),
    )


def _check_names(taught: list[Examples], force: bool) -> None:
    classes = list(dict.fromkeys(name for examples in taught for name in examples.classes))
    if len(classes) == 1:
        logger.warning("the data has one class, %r, so no score can be wrong; is the layout as you meant?", classes[0])
    if not force:
        require_clear_names(classes, [], {}, "spell them alike in the data")


def _without_copies(stream: list[Task], tests_on_train: bool) -> list[Task]:
    """Leave out training images that also occur under another label, or among the test images."""
    parts = without_conflicts([task.train for task in stream])
    if not tests_on_train:
        tested = {digest for task in stream if task.test for digest in task.test.digests()}
        parts = leave_out(parts, tested, "these training images are also test images")
    return [dataclasses.replace(task, train=part) for task, part in zip(stream, parts, strict=True)]


def read_stream(settings: Settings) -> list[Task]:
    return _read_stream(settings, None, keep_copies=False)[0]


def _read_stream(settings: Settings, data: Data | None, keep_copies: bool) -> tuple[list[Task], int]:
    """The tasks, and how many training images were left out as copies."""
    columns, keys = ColumnKeys(**settings.given(ColumnKeys)), StreamKeys(**settings.given(StreamKeys))
    data = load_splits(keys.dataset, columns.skip_unreadable, format=columns.format) if data is None else data

    def pick(names: str) -> dict[str, Any]:
        return {name: (vars(columns) | vars(keys))[name] for name in names.split()}

    shared = pick("image_column label_column eval_split validation_fraction max_train_per_class max_eval_per_class")
    by_class = pick("num_classes first_task_classes class_order_seed class_order") | shared
    num_tasks = keys.num_tasks or 0
    if keys.task_column:
        stream = by_task_column(data, **pick("task_column task_order"), **shared)
    else:
        stream = class_incremental(data, 1 if keys.same_classes else num_tasks, **by_class)
    skip = columns.skip_unreadable
    stream = [Task(task.train.readable(skip), task.test and task.test.readable(skip), task.name) for task in stream]
    left_out = 0
    if not keep_copies:
        whole, stream = stream, _without_copies(stream, keys.eval_split == "train")
        left_out = sum(len(before.train) - len(after.train) for before, after in zip(whole, stream, strict=True))
    if keys.same_classes == "rotations":
        stream = rotated(stream[0], num_tasks, keys.class_order_seed)
    elif keys.same_classes:
        stream = data_incremental(stream[0], num_tasks)
    return with_rehearsal(stream, keys.rehearse_per_class) if keys.rehearse_per_class else stream, left_out
