"""`nhlora train` and `nhlora demo`: a whole stream."""

import argparse
import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from peft import get_peft_model
from PIL import Image
from sklearn.datasets import load_digits

from nhlora_hf.classifier.base_model import load_backbone, whole_image_processor
from nhlora_hf.classifier.precision import multiply_in_bfloat16
from nhlora_hf.cli.output import say, show_run
from nhlora_hf.cli.settings import ColumnKeys, ModelKeys, RunKeys, Settings, StreamKeys
from nhlora_hf.data.pilot import CropAndFlip, centre_crop_processor
from nhlora_hf.data.same_classes import data_incremental, rotated
from nhlora_hf.data.sources import load_splits
from nhlora_hf.data.streams import Data, Task, by_task_column, class_incremental
from nhlora_hf.locations import public_name
from nhlora_hf.methods.registry import get_method
from nhlora_hf.training.arguments import ContinualArguments
from nhlora_hf.training.trainer import ContinualTrainer
from nhlora_hf.tuner.config import PRESETS

GROUPS: tuple[Any, ...] = (ModelKeys, RunKeys, ColumnKeys, StreamKeys)
DEMO = {
    "dataset": "digits",
    "num_tasks": 5,
    "class_order_seed": None,
    "validation_fraction": 0.3,
    "max_train_per_class": 60,
    "max_eval_per_class": 40,
    "image_size": 56,
}


def train(options: argparse.Namespace, flags: list[str]) -> int:
    name = "-".join(Path(path).stem for path in options.config)
    show_run(run_stream(Settings.read(options.config, flags, {"output_dir": f"runs/{name}"})))
    return 0


def demo(options: argparse.Namespace, flags: list[str]) -> int:
    say("Split Digits: ten handwritten digits, learnt two at a time without keeping an image")
    with tempfile.TemporaryDirectory() as scratch:
        settings = Settings.read([], flags, DEMO | {"output_dir": scratch})
        show_run(run_stream(settings, _digits() if settings.values["dataset"] == DEMO["dataset"] else None))
    return 0


def _digits() -> datasets.Dataset:
    digits = load_digits()
    images = [Image.fromarray((image * 255 / 16).astype(np.uint8)) for image in digits.images]
    return datasets.Dataset.from_dict({"image": images, "label": digits.target})


def check(settings: Settings) -> None:
    """All that can be refused without loading anything."""
    settings.require_only(*GROUPS, ContinualArguments)
    model, *_ = (group(**settings.given(group)) for group in GROUPS)
    if model.method in PRESETS:
        model.config()
    else:
        get_method(model.method).Options(**model.options())
    settings.given(ContinualArguments)


def run_stream(settings: Settings, data: Data | None = None) -> dict[str, Any]:
    check(settings)
    args = ContinualArguments(**settings.training())
    model, run, _, keys = (group(**settings.given(group)) for group in GROUPS)
    stream = read_stream(settings, data)
    backbone = load_backbone(model.base_model, announce_head=True)
    if run.bf16_base:
        multiply_in_bfloat16(backbone)
    processor = whole_image_processor(backbone, model.image_size)
    size = processor.size["height"]
    if run.preprocessing == "pilot":
        processor = centre_crop_processor(size)
    if model.method in PRESETS:
        learner = get_peft_model(backbone, model.config())
    else:
        learner = get_method(model.method)(backbone, **model.options())
    recorded = {"dataset": public_name(keys.dataset), "method": model.method, "bf16_base": run.bf16_base}
    return ContinualTrainer(
        learner.eval(),
        args,
        processing_class=processor,
        train_transform=run.augmentation and CropAndFlip(processor, size),
        run_config=dataclasses.asdict(keys) | recorded,
    ).train_stream(stream)


def read_stream(settings: Settings, data: Data | None = None) -> list[Task]:
    columns, keys = ColumnKeys(**settings.given(ColumnKeys)), StreamKeys(**settings.given(StreamKeys))
    data = load_splits(keys.dataset, columns.skip_unreadable) if data is None else data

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
    if keys.same_classes == "rotations":
        return rotated(stream[0], num_tasks, keys.class_order_seed)
    return data_incremental(stream[0], num_tasks) if keys.same_classes else stream
