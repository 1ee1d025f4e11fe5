"""Rounds on random backbones, each in a process of its own. It uses only what release 0.1.0 has too.

rounds.py small_round IMAGES prints the seconds of two rounds of 20 images, after a first of IMAGES.
rounds.py many_classes CLASSES prints the peak gigabytes of learning that many classes.
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import datasets
import numpy as np
import torch
from PIL import Image
from transformers import ViTConfig, ViTImageProcessorPil, ViTModel

from nhlora_hf import Classifier, NHLoraConfig

SIDE = 16


def _classifier(scratch: Path, width: int, patch: int, config: NHLoraConfig) -> Classifier:
    torch.manual_seed(0)
    shape = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 4, "num_attention_heads": 2}
    ViTModel(ViTConfig(image_size=SIDE, patch_size=patch, **shape)).save_pretrained(scratch / "base")
    ViTImageProcessorPil(size={"height": SIDE, "width": SIDE}).save_pretrained(scratch / "base")
    return Classifier.create(str(scratch / "base"), config=config)


def _images(classes: range, each: int) -> datasets.Dataset:
    chance = np.random.default_rng(classes.start)
    pixels = chance.normal(128, 40, (len(classes), 1, SIDE, SIDE, 3)).astype(np.float32)
    images = [image for mean in pixels for image in mean + chance.normal(0, 20, (each, SIDE, SIDE, 3))]
    pictures = [Image.fromarray(image.clip(0, 255).astype(np.uint8)) for image in images]
    return datasets.Dataset.from_dict({"image": pictures, "label": [str(n) for n in classes for _ in range(each)]})


def small_round(scratch: Path, images: int) -> list[float]:
    """The backbone is 768 wide, but has so few tokens that its forward passes take no time."""
    classifier, seconds = _classifier(scratch, 768, 8, NHLoraConfig(train_tasks="none")), []
    classifier.learn(_images(range(10), images // 10), scratch / "first", use_cpu=True, hold_back=False)
    for start in (10, 12):
        data, started = _images(range(start, start + 2), 10), time.perf_counter()
        classifier.learn(data, scratch / str(start), use_cpu=True)
        seconds.append(time.perf_counter() - started)
    return seconds


def many_classes(scratch: Path, classes: int) -> float:
    classifier = _classifier(scratch, 32, 8, NHLoraConfig())
    classifier.learn(_images(range(classes), 2), scratch / "all", use_cpu=True, max_steps=2, disable_tqdm=True)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        work = {"small_round": small_round, "many_classes": many_classes}[sys.argv[1]]
        print(json.dumps(work(Path(folder), int(sys.argv[2]))))
