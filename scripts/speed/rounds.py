"""Rounds on random backbones, each in a process of its own. Run it in scripts/.

python -m speed.rounds stream IMAGES prints the CPU seconds and peak gigabytes of learning and predicting a stream.
python -m speed.rounds many_classes CLASSES prints the peak gigabytes of learning that many classes.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from PIL import Image
from transformers import ViTConfig, ViTImageProcessorPil, ViTModel

from nhlora_hf import Classifier, NHLoraConfig
from speed.timing import peak_gigabytes

SIDE = 16


def random_classifier(scratch: Path, width: int, patch: int, config: NHLoraConfig) -> Classifier:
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


def stream(scratch: Path, images: int) -> dict[str, float]:
    """Ten classes, whose images are made as they are read."""

    def rows() -> Iterator[dict[str, Any]]:
        chance = np.random.default_rng(0)
        means = chance.normal(128, 40, (10, SIDE, SIDE, 3))
        for number in range(images):
            pixels = (means[number % 10] + chance.normal(0, 20, means[0].shape)).clip(0, 255)
            yield {"image": Image.fromarray(pixels.astype(np.uint8)), "label": str(number % 10)}

    classifier, data = random_classifier(scratch, 32, 8, NHLoraConfig()), datasets.IterableDataset.from_generator(rows)
    started = time.process_time()
    classifier.learn(data, scratch / "adapter", use_cpu=True, disable_tqdm=True)
    found = {"learn_seconds": time.process_time() - started, "learn_gb": peak_gigabytes()}
    started = time.process_time()
    assert len(classifier.predict(data)) == images
    return found | {"predict_seconds": time.process_time() - started, "predict_gb": peak_gigabytes()}


def many_classes(scratch: Path, classes: int) -> float:
    classifier = random_classifier(scratch, 32, 8, NHLoraConfig())
    classifier.learn(_images(range(classes), 2), scratch / "all", use_cpu=True, max_steps=2, disable_tqdm=True)
    return peak_gigabytes()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        work = {"stream": stream, "many_classes": many_classes}[sys.argv[1]]
        print(json.dumps(work(Path(folder), int(sys.argv[2]))))
