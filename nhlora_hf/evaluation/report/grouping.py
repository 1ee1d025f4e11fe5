"""Which runs are averaged, which are compared, and what each group is called."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from nhlora_hf.errors import require
from nhlora_hf.evaluation.report.runs import Run

ORDERS = ("class_order_seed", "class_order", "task_order")
# The only keys in which the runs of one row may differ.
REPEATS = ("seed", "data_seed", *ORDERS)
# Runs that differ in these faced different problems, and get different tables.
PROTOCOL = (
    "dataset task_column eval_split validation_fraction num_tasks num_classes first_task_classes max_train_per_class "
    "max_eval_per_class same_classes base_model base_fingerprint preprocessing data"
)
HEAD = "method_args.head"


@dataclass
class Row:
    name: str
    runs: list[Run]

    @property
    def method(self) -> str:
        return str(self.runs[0].settings["method"])

    @property
    def head(self) -> str:
        return str(self.runs[0].settings.get(HEAD, ""))

    def figure(self, key: str) -> tuple[float, float | None] | None:
        """The mean and the sample deviation. None unless every run has the figure."""
        values: list[Any] = [run.figures().get(key) for run in self.runs]
        return None if None in values else (fmean(values), stdev(values) if len(values) > 1 else None)


@dataclass
class Protocol:
    name: str
    rows: list[Row]


def group(runs: list[Run]) -> list[Protocol]:
    groups = _split(runs, _protocol)
    names = _names([_protocol(members[0]) for members in groups], _title)
    return [Protocol(name, _rows(members)) for name, members in zip(names, groups, strict=True)]


def _title(keys: dict[str, Any]) -> str:
    sizes = [f"{keys[f'num_{unit}']} {unit}" for unit in ("classes", "tasks") if f"num_{unit}" in keys]
    return ", ".join([f"{keys.get('dataset', 'Unnamed data')} on {keys.get('base_model')}", *sizes])


def _protocol(run: Run) -> dict[str, Any]:
    keys = {key: value for key, value in run.settings.items() if key.partition(".")[0] in PROTOCOL.split()}
    # A run from Python may record no data set. Then only its fingerprints can tell.
    return keys if "dataset" in keys else keys | {"data": "/".join(str(part)[:4] for pair in run.data for part in pair)}


def _recipe(run: Run) -> dict[str, Any]:
    return {key: value for key, value in run.settings.items() if key not in (*REPEATS, *_protocol(run))}


def _rows(runs: list[Run]) -> list[Row]:
    groups = _split(runs, _recipe)
    for members in groups:
        _require_repeats(members)
    names = _names([_recipe(members[0]) for members in groups], _row_title)
    return [Row(name, members) for name, members in zip(names, groups, strict=True)]


def _row_title(keys: dict[str, Any]) -> str:
    replay = f", keeps {keys['images_kept']} images" if "images_kept" in keys else ""
    return f"{keys['method']}, {keys.get(HEAD)} head{replay}"


def _require_repeats(runs: list[Run]) -> None:
    for first, *others in _split(runs, lambda run: [run.settings.get(key) for key in ORDERS]):
        for run in others:
            require(run.data == first.data, f"cannot average {first.name} and {run.name}: their data differ")
    for first, *others in _split(runs, lambda run: [run.settings.get(key) for key in REPEATS]):
        for run in others:
            require(False, f"{first.name} and {run.name} have the same settings, seed and order; leave one out")


def _split(runs: Iterable[Run], key: Callable[[Run], Any]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[json.dumps(key(run), sort_keys=True)].append(run)
    return list(groups.values())


def _names(settings: list[dict[str, Any]], stem: Callable[[dict[str, Any]], str]) -> list[str]:
    """Each one's stem, then the settings in which it departs from most others with that stem."""
    names = []
    for own in settings:
        alike, departures = [other for other in settings if stem(other) == stem(own)], []
        for key in dict.fromkeys(key for other in alike for key in other):
            counts = Counter(str(other.get(key)) for other in alike)
            if any(count >= counts[str(own.get(key))] for value, count in counts.items() if value != str(own.get(key))):
                departures.append(f"{key.removeprefix('method_args.')}={own.get(key)}")
        names.append(", ".join([stem(own), *departures]))
    return names
