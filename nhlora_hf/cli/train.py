"""`nhlora train` and `nhlora demo`: a whole stream."""

import argparse
import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from nhlora_hf.classifier.classifier import Classifier
from nhlora_hf.cli.output import say, show_run
from nhlora_hf.cli.settings import ColumnKeys, ModelKeys, Settings, StreamKeys
from nhlora_hf.data.sources import load_splits
from nhlora_hf.data.streams import Data, Task, by_task_column, class_incremental
from nhlora_hf.locations import public_name
from nhlora_hf.training.arguments import ContinualArguments
from nhlora_hf.training.trainer import ContinualTrainer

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
    _run(Settings.read(options.config, flags, {"output_dir": f"runs/{Path(options.config).stem}"}))
    return 0


def demo(options: argparse.Namespace, flags: list[str]) -> int:
    say("Split Digits: ten handwritten digits, learnt two at a time without keeping an image")
    with tempfile.TemporaryDirectory() as scratch:
        settings = Settings.read(None, flags, DEMO | {"output_dir": scratch})
        _run(settings, _digits() if settings.values["dataset"] == DEMO["dataset"] else None)
    return 0


def _digits() -> datasets.Dataset:
    digits = load_digits()
    images = [Image.fromarray((image * 255 / 16).astype(np.uint8)) for image in digits.images]
    return datasets.Dataset.from_dict({"image": images, "label": digits.target})


def _run(settings: Settings, data: Data | None = None) -> None:
    settings.require_only(ModelKeys, ColumnKeys, StreamKeys, ContinualArguments)
    model, columns = ModelKeys(**settings.given(ModelKeys)), ColumnKeys(**settings.given(ColumnKeys))
    keys = StreamKeys(**settings.given(StreamKeys))
    config, args = model.config(), ContinualArguments(**settings.training())
    stream = _stream(load_splits(keys.dataset, columns.skip_unreadable) if data is None else data, columns, keys)
    classifier = Classifier.create(model.base_model, image_size=model.image_size, config=config)
    recorded = dataclasses.asdict(keys) | {"dataset": public_name(keys.dataset), "method": model.method}
    trainer = ContinualTrainer(classifier.model, args, processing_class=classifier.processor, run_config=recorded)
    show_run(trainer.train_stream(stream))


def _stream(data: Data, columns: ColumnKeys, keys: StreamKeys) -> list[Task]:
    def pick(names: str) -> dict[str, Any]:
        return {name: (vars(columns) | vars(keys))[name] for name in names.split()}

    shared = pick("image_column label_column eval_split validation_fraction max_train_per_class max_eval_per_class")
    if keys.task_column:
        stream = by_task_column(data, **pick("task_column task_order"), **shared)
    else:
        own = pick("num_tasks num_classes first_task_classes class_order_seed class_order")
        stream = class_incremental(data, **own, **shared)
    skip = columns.skip_unreadable
    return [Task(task.train.readable(skip), task.test and task.test.readable(skip), task.name) for task in stream]
