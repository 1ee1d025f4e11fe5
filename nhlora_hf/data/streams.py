"""Tasks, and the ways to cut examples into a stream of them, or into training and validation images."""

import dataclasses
import io
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nhlora_hf.copies import Copies
from nhlora_hf.data.columns import class_name
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.sources import Splits
from nhlora_hf.data.splits import LoadOptions, first_labelled, matching_splits
from nhlora_hf.errors import NHLoraError, require, require_known, shortlist

logger = logging.getLogger(__name__)

THUMBNAIL = 8  # pixels a side

SPLIT_SEED = 1993
EVALUATED = ["test", "validation", "train"]
Data: TypeAlias = Any  # a path, a Hub id, a data set, or images and labels in memory: see docs/data.md

MAX_TASKS = 1000


def hold_out(examples: Examples, fraction: float, seed: int) -> tuple[Examples, Examples]:
    """A seeded, stratified split into (kept, held), with all copies of an image on one side."""
    return split_off(examples, held_groups(examples, fraction, seed))


def held_groups(examples: Examples, fraction: float, seed: int, limit: int | None = None) -> list[list[list[int]]]:
    """For each class, groups of an image and its copies, which hold up to `fraction` of the class between them.

    Copies include resized, re-encoded, brightened, mirrored and quarter-turned versions.

    Args:
        examples: The images to choose from.
        fraction: Below 1, so that every class keeps an image.
        seed: It decides which images are chosen.
        limit: The most groups of one class.
    """
    generator = np.random.default_rng(seed)
    chosen = []
    for name in examples.classes:
        members = examples.by_class[name]
        order = generator.permutation(len(members)).tolist()
        room = int(fraction * len(members))
        groups: list[list[int]] = []
        chosen.append(groups)
        if not room:
            continue
        copies = Copies(_views(torch.stack([_thumbnail(examples, index) for index in members])))
        for place in order:
            group = copies.take(place)
            if 0 < len(group) <= room:
                groups.append([members[own] for own in group])
                room -= len(group)
            if not room or len(groups) == limit:
                break
    return chosen


def split_off(examples: Examples, groups: list[list[list[int]]]) -> tuple[Examples, Examples]:
    """(kept, held), where `groups` are those to hold, as `held_groups` gives them."""
    held = {index for own in groups for group in own for index in group}
    return examples.select(index for index in range(len(examples)) if index not in held), examples.select(sorted(held))


def _thumbnail(examples: Examples, index: int) -> Tensor:
    """[THUMBNAIL, THUMBNAIL] grey levels."""
    try:
        image = examples.image(index, 8 * THUMBNAIL)
    except NHLoraError:  # whoever uses the image names it or leaves it out; until then it is a copy of nothing
        return torch.rand(THUMBNAIL, THUMBNAIL, generator=torch.Generator().manual_seed(index))
    return torch.tensor(np.asarray(image.convert("F").resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR)))


def _views(thumbnails: Tensor) -> Tensor:
    """[images, 8, pixels]: every mirror image and quarter turn, without differences of brightness and contrast."""
    centred = thumbnails - thumbnails.mean(dim=(1, 2), keepdim=True)
    contrast = centred.std(dim=(1, 2), keepdim=True)
    # An image of one flat grey has no pattern, so its level is all that tells it from another.
    levels = torch.where(contrast > 1e-3, centred / contrast.clamp_min(1e-3), thumbnails)
    views = [side.rot90(turns, (1, 2)) for side in (levels, levels.flip(2)) for turns in range(4)]
    return torch.stack(views, dim=1).flatten(2)


@dataclass(frozen=True)
class Task:
    """One round of learning. Make one with `from_dataset`, or a stream of them with `class_incremental`.

    Args:
        train: The images to learn.
        test: The images to evaluate on.
        name: What reports call the task.
        replace: Its classes forget what earlier tasks taught them.
        unlabeled: Read no label of `train`. NH-LoRA adapts the classes that it knows to its images.
        rehearse: Images of classes that earlier tasks taught. NH-LoRA trains on them too, and renews those classes'
            statistics from them. It stores none, and counts none a second time.
    """

    train: Examples
    test: Examples | None = None
    name: str | None = None
    replace: bool = False
    unlabeled: bool = False
    rehearse: Examples | None = None

    def __post_init__(self) -> None:
        require(len(self.train), f"{self.name or 'the task'} has no training images")
        require(not (self.replace and self.unlabeled), "replace needs labels, to know which classes to forget")
        require(not (self.rehearse and self.unlabeled), "rehearse needs a task with labels; leave out one of the two")

    @classmethod
    def from_dataset(
        cls,
        train: Data,
        test: Data | None = None,
        *,
        image_column: str | None = None,
        label_column: str | None = None,
        name: str | None = None,
        replace: bool = False,
        unlabeled: bool = False,
        rehearse: Data | None = None,
        format: str | None = None,
    ) -> Self:
        """A task from data of any kind. A data set's rows keep their order.

        Args:
            train: What to learn. Of data with splits, `train` is read.
            test: What to evaluate on. Of data with splits, `test` is read, else `validation`, else `train`.
            image_column: Needed only if several columns hold images.
            label_column: Needed only if several columns may be the labels.
            name: What reports call the task.
            replace: Its classes forget what earlier tasks taught them.
            unlabeled: Read no label of `train`.
            rehearse: Old images that you still have, of any of the known classes. Of data with splits, `train` is read.
            format: The reader of `train` and `test`. Needed only if data on disk is ambiguous.
        """
        taught = Splits(train, LoadOptions(image_column, label_column, unlabeled=unlabeled, format=format)).first(
            ["train"]
        )
        scoring = LoadOptions(image_column, label_column, scored_as=taught.classes, format=format)
        tested = None if test is None else Splits(test, scoring).first(EVALUATED)
        old = None if rehearse is None else Splits(rehearse, LoadOptions(image_column, label_column)).first(["train"])
        return cls(taught, tested, name, replace, unlabeled, old)

    @property
    def classes(self) -> list[str]:
        """The classes that it teaches."""
        return [] if self.unlabeled else self.train.label_names


def with_rehearsal(stream: list[Task], per_class: int) -> list[Task]:
    """Each task also gets the first images of every class that the tasks before it taught."""
    tasks, kept = [], list[Examples]()
    for task in stream:
        old = Examples.joined(kept) if kept else None
        tasks.append(dataclasses.replace(task, rehearse=old))
        fresh = [name for name in task.classes if old is None or name not in old.classes]
        kept += [task.train.of_classes(fresh, per_class)] if fresh else []
    return tasks


def class_incremental(
    dataset: Data,
    num_tasks: int,
    *,
    image_column: str | None = None,
    label_column: str | None = None,
    eval_split: str | None = None,
    validation_fraction: float | None = None,
    num_classes: int | None = None,
    first_task_classes: int | None = None,
    class_order_seed: int | None = 1993,
    class_order: list[str] | None = None,
    max_train_per_class: int | None = None,
    max_eval_per_class: int | None = None,
    format: str | None = None,
) -> list[Task]:
    """Tasks of disjoint classes.

    Args:
        dataset: Data of any kind, with or without splits. A data set's rows keep their order.
        num_tasks: How many tasks share the classes.
        image_column: Needed only if several columns hold images.
        label_column: Needed only if several columns may be the labels.
        eval_split: The split to evaluate on. By default `test`, else `validation`, under any of their names.
        validation_fraction: Evaluate on this share of the training images instead.
        num_classes: Use only this many, from the start of the order.
        first_task_classes: The size of a larger first task.
        class_order_seed: The order is PILOT's for a seed, and the data's own for None.
        class_order: The order itself, by name.
        max_train_per_class: Keep only each class's first training images.
        max_eval_per_class: Keep only each class's first test images.
        format: The name of the reader. Needed only if data on disk is ambiguous.
    """
    require(not isinstance(class_order, str), "class_order is a list of names, not one string")
    parts = _parts(
        Splits(dataset, LoadOptions(image_column, label_column, format=format)), eval_split, validation_fraction
    )
    train, test = _train_and_test(parts, validation_fraction)
    order = train.classes
    if class_order is not None:
        order = [class_name(name) for name in class_order]
        require_known(order, train.classes, "class")
        require(len(set(order)) == len(order), "class_order names a class twice")
    elif class_order_seed is not None:
        order = [order[i] for i in np.random.RandomState(class_order_seed).permutation(len(order))]
    require(
        num_classes is None or 1 <= num_classes <= len(order),
        f"num_classes is {num_classes}, but the data has {len(order)} classes",
    )
    return [
        Task(train.of_classes(group, max_train_per_class), test and test.of_classes(group, max_eval_per_class))
        for group in _groups(order[:num_classes], num_tasks, first_task_classes)
    ]


def by_task_column(
    dataset: Data,
    task_column: str,
    *,
    image_column: str | None = None,
    label_column: str | None = None,
    eval_split: str | None = None,
    validation_fraction: float | None = None,
    task_order: list[str] | None = None,
    max_train_per_class: int | None = None,
    max_eval_per_class: int | None = None,
    format: str | None = None,
) -> list[Task]:
    """One task for each value of a column, in the column's order. Tasks may share classes.

    Args:
        dataset: A data set or a label sheet, with or without splits.
        task_column: The column that says which task an image belongs to.
        image_column: Needed only if several columns hold images.
        label_column: Needed only if several columns may be the labels.
        eval_split: The split to evaluate on. By default `test`, else `validation`, under any of their names.
        validation_fraction: Evaluate on this share of the training images instead.
        task_order: The column's values, in the order to learn them in.
        max_train_per_class: Keep only each class's first training images.
        max_eval_per_class: Keep only each class's first test images.
        format: The name of the reader. Needed only if data on disk is ambiguous.
    """
    require(not isinstance(task_order, str), "task_order is a list of names, not one string")
    splits = Splits(dataset, LoadOptions(image_column, label_column, task_column=task_column, format=format))
    examples = _parts(splits, eval_split, validation_fraction)
    columns = [part.column(task_column) for part in examples]
    require_known(task_order or [], columns[0][1], "task")
    tasks: list[Task] = []
    for name in task_order or columns[0][1]:
        own = [
            part.select(row for row, value in enumerate(values) if value == name)
            for part, (values, _) in zip(examples, columns, strict=True)
        ]
        train, test = _train_and_test(own, validation_fraction)
        taught = dict.fromkeys([*train.classes, *(earlier for task in tasks for earlier in task.classes)])
        tested = test and test.of_classes(list(taught), max_eval_per_class)
        tasks.append(Task(train.of_classes(train.classes, max_train_per_class), tested, name))
    return tasks


def _parts(splits: Splits, eval_split: str | None, validation_fraction: float | None) -> list[Examples]:
    """The split to train on, then the one to evaluate on if there is one."""
    if validation_fraction is not None:
        require(0 < validation_fraction < 1, f"validation_fraction must lie between 0 and 1, not {validation_fraction}")
        require(eval_split is None, "set eval_split or validation_fraction, not both")
        return [splits.first(list(splits) if len(splits) == 1 else ["train"])]
    if eval_split is not None:
        require_known(matching_splits([eval_split], splits) or [eval_split], splits, "split")
    train = splits.first(["train"])
    if eval_split is not None:
        return [train, splits.first([eval_split])]
    test = first_labelled(matching_splits(["test", "validation"], splits), splits.examples)
    return [train] if test is None else [train, test]


def _train_and_test(parts: list[Examples], validation_fraction: float | None) -> tuple[Examples, Examples | None]:
    if validation_fraction is not None:
        return hold_out(parts[0], validation_fraction, SPLIT_SEED)
    if len(parts) == 1:
        return parts[0], None
    if untaught := sorted(set(parts[1].classes) - set(parts[0].classes)):
        logger.warning("not evaluated, as they have no training images: %s", shortlist(untaught))
    return parts[0], parts[1]


def _groups(classes: list[str], num_tasks: int, first_task_classes: int | None) -> list[list[str]]:
    require(
        1 <= num_tasks <= len(classes),
        f"cannot split {len(classes)} classes into {num_tasks} tasks; set num_tasks between 1 and {len(classes)}",
    )
    if first_task_classes is None:
        return [[classes[i] for i in group] for group in np.array_split(np.arange(len(classes)), num_tasks)]
    rest = classes[first_task_classes:]
    require(
        first_task_classes >= 1 and 1 <= num_tasks - 1 <= len(rest),
        f"first_task_classes={first_task_classes} leaves {len(rest)} classes for {num_tasks - 1} more tasks; "
        "change it or num_tasks",
    )
    return [classes[:first_task_classes], *_groups(rest, num_tasks - 1, None)]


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
