"""Finished runs, read from their `results.json` without trusting it."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NotRequired, TypedDict

from nhlora_hf.errors import matches, require, shortlist
from nhlora_hf.results import RESULTS_NAME, RESULTS_VERSION, SECOND_HEAD, TASK_IL, pooled_accuracies, summarise
from nhlora_hf.storage.folder import MAX_JSON_BYTES, read_json

JOINT_METHODS = ("joint", "retrain")
logger = logging.getLogger(__name__)


class _Sizes(TypedDict):
    parameters_added: int
    parameters_stored: int
    active_rank: int


class _Efficiency(_Sizes):
    slots_opened: int
    slots_merged: int
    slots_pruned: int
    training_seconds: float
    inference_time_ratio: float | None


class _Decision(TypedDict):
    block: int
    action: str


class _Slots(TypedDict):
    block: int
    usage: NotRequired[list[float]]


class _SecondHead(TypedDict):
    efficiency: _Sizes


class _Task(TypedDict):
    classes: NotRequired[list[str]]
    images: int
    new_classes: int
    data_fingerprint: str
    test_images: int
    test_fingerprint: str | None
    efficiency: _Efficiency
    decisions: list[_Decision]
    slots: list[_Slots]
    calibrated_head: NotRequired[_SecondHead]
    scored_by: NotRequired[str]
    images_kept: NotRequired[int]


class _Scores(TypedDict):
    accuracy_matrix: list[list[float | None]]


class _TaskIL(TypedDict):
    final_accuracy: float | None
    forgetting: float | None


class _Probe(_TaskIL):
    forward_transfer: float | None
    backbone_accuracy: float | None


class _Results(_Scores):
    tasks: list[_Task]
    config: dict[str, Any]
    versions: dict[str, str]
    calibrated_head: NotRequired[_Scores]
    task_il: NotRequired[_TaskIL]
    probes: NotRequired[dict[str, _Probe]]


@dataclass
class Run:
    """One run under one head."""

    name: str
    file: Path
    settings: dict[str, Any]  # flat: `method_args.r`, `versions.torch`
    matrix: list[list[float | None]]
    tasks: list[dict[str, Any]]
    readouts: dict[str, dict[str, Any]]  # Task-IL and the probes, by name

    @property
    def data(self) -> list[tuple[str, str | None]]:
        return [(task["data_fingerprint"], task["test_fingerprint"]) for task in self.tasks]

    @property
    def curve(self) -> list[float]:
        return pooled_accuracies(self.matrix, [task["test_images"] for task in self.tasks])

    @property
    def is_joint(self) -> bool:
        """Whether it learnt all tasks of its stream as one."""
        return self.settings["method"] in JOINT_METHODS and len(self.tasks) == 1

    def total(self, key: str) -> int:
        """The sum over the tasks of `images`, `test_images` or `new_classes`."""
        return sum(task[key] for task in self.tasks)

    def figures(self) -> dict[str, float | None]:
        def each(key: str) -> list[Any]:
            return [task["efficiency"][key] for task in self.tasks]

        return {
            **summarise(self.matrix, [task["test_images"] for task in self.tasks]),
            **{key: fmean(each(key)) for key in ("parameters_added", "training_seconds")},
            **{key: each(key)[-1] for key in ("parameters_stored", "active_rank", "inference_time_ratio")},
            **{key: math.fsum(each(key)) for key in ("slots_opened", "slots_merged", "slots_pruned")},
            **{f"{name}.{key}": own.get(key) for name, own in self.readouts.items() for key in _Probe.__annotations__},
        }


def read_runs(paths: Iterable[Path]) -> list[Run]:
    """Each path is a run folder, a results file, or a folder of either. A run with both heads gives two."""
    files = {file.resolve(): file for path in paths for file in _files(path)}
    runs = [run for file in files.values() for run in _read(file)]
    require(runs, "no run has finished, so there is nothing to report")
    return runs


def _files(path: Path) -> list[Path]:
    require(path.exists(), f"no run at {path}")
    if path.is_file():
        return [path]
    if (path / RESULTS_NAME).is_file():
        return [path / RESULTS_NAME]
    loose = [file for file in sorted(path.glob("[!.]*.json")) if file.is_file()]
    others = [file for file in loose if not _is_a_run(file)]
    found = [*(file for file in loose if file not in others), *_in_run_folders(path, {path.resolve()})]
    require(found, f"{path} holds no run's results; give a run's folder, a results file, or a folder of either")
    if others:
        logger.info("left out the JSON files that hold no run: %s", shortlist([file.name for file in others]))
    return found


def _is_a_run(file: Path) -> bool:
    """By its keys, without parsing it, so that a run which was cut short is refused as damaged and not passed over."""
    with file.open("rb") as opened:
        start = opened.read(MAX_JSON_BYTES)
    return b'"final_accuracy"' in start and b'"status"' in start


def _in_run_folders(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """At any depth, but not within a run's own folder. `seen` ends a loop of links."""
    for inner in sorted(folder.glob("[!.]*/")):
        if (inner / RESULTS_NAME).is_file():
            yield inner / RESULTS_NAME
        elif inner.resolve() not in seen:
            seen.add(inner.resolve())
            yield from _in_run_folders(inner, seen)


def _read(file: Path) -> Iterator[Run]:
    results = read_json(file)
    name = file.resolve().parent.name if file.name == RESULTS_NAME else file.stem
    damaged = f"{file} is damaged, or holds no run's results"
    require(matches(results.get("version"), int) and "status" in results, damaged)
    require(results["version"] <= RESULTS_VERSION, f"{file} was written by a newer release; upgrade nhlora-hf")
    if results["status"] != "finished":
        logger.warning("left out %s, which has not finished", name)
        return
    require(matches(results, _Results) and results["tasks"], damaged)
    tasks, start = results["tasks"], results.get("start_fingerprint")
    settings = _flat({"method": "nhlora", "start": start} | results["config"] | {"versions": results["versions"]})
    settings.pop("base_revision", None)  # the fingerprint tells bases apart, and two commits may have the same weights
    readouts = {key: results[key] for key in [TASK_IL] if key in results} | results.get("probes", {})

    def run(scores: dict[str, Any], own: list[dict[str, Any]], head: str | None) -> Run:
        require([len(row) for row in scores["accuracy_matrix"]] == list(range(1, len(tasks) + 1)), damaged)
        if head != "calibrated" and tasks[-1].get("scored_by", "head") != "head":
            head = f"{tasks[-1]['scored_by']} probe as"
        marks = {"method_args.head": head, "images_kept": tasks[-1].get("images_kept")}
        marked = settings | {key: mark for key, mark in marks.items() if mark}
        return Run(name, file, marked, scores["accuracy_matrix"], own, readouts if scores is results else {})

    if SECOND_HEAD not in results:
        yield run(results, tasks, None)
        return
    require(all(SECOND_HEAD in task for task in tasks), damaged)
    yield run(results, tasks, "own")
    untimed = {"inference_time_ratio": None}  # only the head that predicts was timed
    second = [task | {"efficiency": task["efficiency"] | task[SECOND_HEAD]["efficiency"] | untimed} for task in tasks]
    yield run(results[SECOND_HEAD], second, "calibrated")


def _flat(values: dict[str, Any]) -> dict[str, Any]:
    """Without the keys that are not set."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": item for inner, item in _flat(value).items()}
        elif value is not None:
            flat[key] = value
    return flat
