"""Tasks, and the two ways to cut a data set into a stream of them."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from nhlora_hf.data.columns import class_name
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.hold_out import hold_out
from nhlora_hf.data.sources import Splits
from nhlora_hf.data.splits import LoadOptions, first_labelled, matching_splits
from nhlora_hf.errors import require, require_known, shortlist

SPLIT_SEED = 1993
EVALUATED = ["test", "validation", "train"]
Data: TypeAlias = Any  # a path, a Hub id, a data set, or images and labels in memory: see docs/data.md
logger = logging.getLogger(__name__)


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
