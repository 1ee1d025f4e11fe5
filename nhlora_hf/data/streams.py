"""Tasks, and the two ways to cut a data set into a stream of them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self, TypeAlias

import datasets
import numpy as np

from nhlora_hf.data.examples import Examples, class_name, column_values
from nhlora_hf.errors import require, require_known, shortlist

SPLIT_SEED = 1993
Data: TypeAlias = Mapping[str, datasets.Dataset] | datasets.Dataset
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    """One round of learning. With `replace`, its classes forget what earlier tasks taught them.

    With `unlabeled`, the labels of `train` are never read, and NH-LoRA adapts the classes that it knows to its images.
    """

    train: Examples
    test: Examples | None = None
    name: str | None = None
    replace: bool = False
    unlabeled: bool = False

    def __post_init__(self) -> None:
        require(len(self.train), f"{self.name or 'the task'} has no training images")
        require(not (self.replace and self.unlabeled), "replace needs labels, to know which classes to forget")

    @classmethod
    def from_dataset(
        cls,
        train: datasets.Dataset,
        test: datasets.Dataset | None = None,
        *,
        image_column: str | None = None,
        label_column: str | None = None,
        name: str | None = None,
        replace: bool = False,
        unlabeled: bool = False,
    ) -> Self:
        tested = None if test is None else Examples.of(test, image_column, label_column)
        taught = (
            Examples.unlabeled(train, image_column) if unlabeled else Examples.of(train, image_column, label_column)
        )
        return cls(taught, tested, name, replace, unlabeled)

    @property
    def classes(self) -> list[str]:
        return [] if self.unlabeled else self.train.classes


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
) -> list[Task]:
    """Tasks of disjoint classes. The order is PILOT's for a seed, and the data set's own for None."""
    parts = _parts(dataset, eval_split, validation_fraction)
    train, test = _train_and_test(
        [Examples.of(part, image_column, label_column) for part in parts], validation_fraction
    )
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
) -> list[Task]:
    """One task for each value of a column, in the column's order. Tasks may share classes."""
    parts = _parts(dataset, eval_split, validation_fraction)
    columns = [column_values(part, task_column) for part in parts]
    examples = [Examples.of(part, image_column, label_column, ignore=[task_column]) for part in parts]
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


def _parts(dataset: Data, eval_split: str | None, validation_fraction: float | None) -> list[datasets.Dataset]:
    """The split to train on, then the one to evaluate on if there is one."""
    splits = dataset if isinstance(dataset, Mapping) else {"train": dataset}
    if validation_fraction is not None:
        require(0 < validation_fraction < 1, f"validation_fraction must lie between 0 and 1, not {validation_fraction}")
        require(eval_split is None, "set eval_split or validation_fraction, not both")
        if len(splits) == 1:
            return list(splits.values())
    elif eval_split is None:
        eval_split = next((name for name in ("test", "validation", "valid") if name in splits), None)
    names = ["train"] if eval_split is None else ["train", eval_split]
    require_known(names, splits, "split")
    return [splits[name] for name in names]


def _train_and_test(parts: list[Examples], validation_fraction: float | None) -> tuple[Examples, Examples | None]:
    if validation_fraction is not None:
        return parts[0].hold_out(validation_fraction, SPLIT_SEED)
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
