"""Many images and many tasks, on a tiny random backbone and synthetic classes."""

from pathlib import Path
from statistics import median

import datasets
import numpy as np
import torch
from peft import get_peft_model
from PIL import Image
from transformers import ViTConfig, ViTImageProcessorPil, ViTModel

from nhlora_hf import Classifier, NHLoraConfig, Task
from nhlora_hf.storage.download import task_folders
from speed.setting import Setting
from speed.timing import Row, StepTimes, in_new_process, peak_gigabytes, seconds

SIDE = 32
SIZES = (500, 5000)
TASKS = 100
WINDOWS = ((11, 20), (46, 55), (91, 100))


def _classifier() -> Classifier:
    torch.manual_seed(0)
    shape = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 4, "num_attention_heads": 3}
    backbone = ViTModel(ViTConfig(image_size=SIDE, patch_size=4, **shape), add_pooling_layer=False)
    model = get_peft_model(backbone, NHLoraConfig())
    return Classifier(model, ViTImageProcessorPil(size={"height": SIDE, "width": SIDE}))


def _task(number: int, images: int) -> Task:
    """Ten classes: each a pattern under noise, and all in the task's own tint."""
    chance = np.random.default_rng(number)
    patterns = chance.normal(chance.uniform(60, 200, 3), 30, (10, 4, 4, 3)).repeat(SIDE // 4, 1).repeat(SIDE // 4, 2)
    pixels = (chance.normal(patterns[index % 10], 20).clip(0, 255).astype(np.uint8) for index in range(images))
    labels = [f"class {number:03d}{index % 10}" for index in range(images)]
    return Task.from_dataset(datasets.Dataset.from_dict({"image": list(map(Image.fromarray, pixels)), "label": labels}))


def _one_task(setting: Setting, images: int, budget: float) -> Row:
    trainer = setting.our_trainer(_classifier(), 32, num_train_epochs=1, effort="full", prefix_cache_gb=budget)
    trainer.train_task(_task(0, 100))
    task = _task(1, images)
    return {"seconds": round(seconds(lambda: trainer.train_task(task)), 2), "peak_gb": round(peak_gigabytes(), 3)}


def many_images(setting: Setting) -> dict[str, Row]:
    """A second task of one epoch, each size in a process of its own."""
    return {
        f"images_{name}": {str(images): in_new_process(_one_task, setting, images, budget) for images in SIZES}
        for name, budget in [("cached", 2.0), ("uncached", 0.0)]
    }


def many_tasks(setting: Setting) -> dict[str, Row]:
    """Every task is made to train, so that each has steps to time."""
    classifier, times, tasks = _classifier(), StepTimes(), []
    trainer = setting.our_trainer(classifier, 20, num_train_epochs=1, effort="full", save_strategy="no")
    trainer.add_callback(times)
    for number in range(TASKS):
        times.seconds.clear()
        figures = trainer.train_task(_task(number, 60))["tasks"][-1]["efficiency"]
        folder = task_folders(Path(trainer.args.output_dir))[-1]
        tasks.append(
            {
                "step_seconds": median(times.seconds),
                "boundary_seconds": figures["training_seconds"] - sum(times.seconds),
                "active_rank": figures["active_rank"],
                "bytes": sum(path.stat().st_size for path in folder.iterdir()),
            }
        )
    windows = {
        f"{start} to {end}": {key: round(median(task[key] for task in tasks[start - 1 : end]), 4) for key in tasks[0]}
        for start, end in WINDOWS
    }
    return {"tasks": windows}
