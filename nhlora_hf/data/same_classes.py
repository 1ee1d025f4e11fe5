"""Streams in which every task has all the classes: shares of the images, or rotations of them."""

import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from nhlora_hf.data.examples import Examples
from nhlora_hf.data.streams import Task
from nhlora_hf.errors import require

MAX_TASKS = 1000


def data_incremental(whole: Task, num_tasks: int) -> list[Task]:
    """Tasks that all have every class: each class's images are dealt out to them in turn, test images too.

    Args:
        whole: All the images, as one task.
        num_tasks: At most the number of images in the smallest class.
    """
    fewest = min(Counter(whole.train.labels).values())
    require(1 <= num_tasks <= fewest, f"num_tasks must lie between 1 and {fewest}, the images of the smallest class")

    def share(examples: Examples, task: int) -> Examples:
        return examples.select(sorted(range(len(examples)), key=examples.labels.__getitem__)[task::num_tasks])

    return [Task(share(whole.train, task), whole.test and share(whole.test, task)) for task in range(num_tasks)]


def rotated(whole: Task, num_tasks: int, seed: int | None = 1993) -> list[Task]:
    """Domain-IL: every task has all the images, turned by its own angle of up to 180 degrees.

    Args:
        whole: All the images, as one task.
        num_tasks: How many angles.
        seed: It draws the angles. With None, they rise evenly from 0.
    """
    require(1 <= num_tasks <= MAX_TASKS, f"num_tasks must lie between 1 and {MAX_TASKS}")
    turns = np.arange(num_tasks) / num_tasks if seed is None else np.random.default_rng(seed).random(num_tasks)

    def turned(examples: Examples, degrees: float) -> Examples:
        return replace(examples, sources=_Turned(examples, degrees), rows=list(range(len(examples))), known_digests={})

    return [
        Task(turned(whole.train, degrees), whole.test and turned(whole.test, degrees), f"{degrees:.1f} degrees")
        for degrees in 180 * turns
    ]


class _Turned(Sequence[Any]):
    """Each image as a file's bytes, which is what fingerprints read."""

    def __init__(self, examples: Examples, degrees: float) -> None:
        self.examples, self.degrees = examples, degrees

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: Any) -> bytes:
        file = io.BytesIO()
        self.examples.image(index).rotate(self.degrees, Image.Resampling.BILINEAR).save(file, "PPM")
        return file.getvalue()
