"""Which runs are averaged and compared, what each group is called, and which group leads."""

import hashlib
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from nhlora_hf.bench.report.runs import JOINT_METHODS, Run
from nhlora_hf.errors import require

ORDERS = ("class_order_seed", "class_order", "task_order")
# The only keys in which the runs of one row may differ.
REPEATS = ("seed", "data_seed", *ORDERS)
# Runs that differ in these faced different problems, and get different tables.
PROTOCOL = (
    "dataset task_column eval_split validation_fraction num_tasks num_classes first_task_classes max_train_per_class "
    "max_eval_per_class same_classes base_model base_fingerprint preprocessing data"
)
# How files are decoded seldom matters, so a name shows these only if nothing else tells two rows apart.
MINOR = ("preprocessing.reduce_jpegs", "preprocessing.decoding", "preprocessing.refuse_levels")
# These preprocessing keys leave the problem as it is, so they make another row and not another protocol.
OF_THE_RECIPE = (*MINOR, "preprocessing.augmented")
HEAD = "method_args.head"
VARIANTS = ("effort", "rehearse_per_class")  # always part of a row's name

STANDARD_ERRORS = 1.96  # a two-sided test at the 5% level
MAX_PLOTTED = 6
# A row's name has only what sets it apart from other rows of its method and variant, so these are shown as well.
TRAINING = ("num_train_epochs", "learning_rate", "global_batch_size", "method_args.layers_to_transform", "bf16_base")
SHOWN = (*TRAINING, "seed", "class_order_seed", "versions.nhlora-hf")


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

    @property
    def uses_old_data(self) -> bool:
        """Whether it keeps old images or their features, trains on all at once, or is scored by a probe on all."""
        run = self.runs[0]
        return run.is_joint or "images_kept" in run.settings or self.head.endswith("probe as")

    @property
    def final(self) -> float | None:
        return (self.figure("final_accuracy") or [None])[0]

    @property
    def orders(self) -> set[str]:
        return {json.dumps(_order(run)) for run in self.runs}

    def figure(self, key: str) -> tuple[float, float | None] | None:
        """The mean and the sample deviation. None unless every run has the figure."""
        values: list[Any] = [run.figures().get(key) for run in self.runs]
        return None if None in values else (fmean(values), stdev(values) if len(values) > 1 else None)


@dataclass
class Protocol:
    name: str
    rows: list[Row]

    def ranked(self) -> "Protocol":
        """With the highest final accuracy first."""
        return Protocol(self.name, sorted(self.rows, key=lambda row: math.inf if row.final is None else -row.final))


def group(runs: list[Run]) -> list[Protocol]:
    """The protocols in the order of their first runs, but those that compare nothing come last."""
    groups = [part for members in _split(runs, _protocol) for part in _by_data(members)]
    groups.sort(key=lambda members: len({run.file for run in members}) == 1)
    keys = [_protocol(members[0]) | _sizes(members) for members in groups]
    names = _names(keys, _title)
    repeated = {name for name, count in Counter(names).items() if count > 1}
    return [
        Protocol(f"{name}, data={_data_mark(members[0])}" if name in repeated else name, _rows(members))
        for name, members in zip(names, groups, strict=True)
    ]


def _protocol(run: Run) -> dict[str, Any]:
    names = PROTOCOL.split()
    keys = {key: value for key, value in run.settings.items() if key.partition(".")[0] in names}
    keys = {key: value for key, value in keys.items() if key not in OF_THE_RECIPE}
    # A script may hand the trainer other tasks than its settings describe.
    if not run.is_joint and keys.get("num_tasks", len(run.tasks)) != len(run.tasks):
        keys |= {"num_tasks": len(run.tasks), "configured_tasks": keys["num_tasks"]}
    # A run from Python may record no data set. Then only its fingerprints can tell.
    return keys if "dataset" in keys else keys | {"data": _data_mark(run)}


def _order(run: Run) -> list[Any]:
    return [run.settings.get(key) for key in ORDERS]


def _data_mark(run: Run) -> str:
    return hashlib.sha256(json.dumps(run.data).encode()).hexdigest()[:8]


def _by_data(runs: list[Run]) -> list[list[Run]]:
    """Runs with one order of tasks should have had the same images. If some did not, the names cannot be trusted."""
    alike = _split(runs, lambda run: [_order(run), run.is_joint])
    return [runs] if all(run.data == own[0].data for own in alike for run in own) else _split(runs, _data_mark)


def _sizes(runs: list[Run]) -> dict[str, int]:
    """What the runs did, whatever their settings say."""
    longest = max(runs, key=lambda run: len(run.tasks))
    tasks = {} if longest.is_joint else {"num_tasks": len(longest.tasks)}
    return tasks | {"num_classes": longest.total("new_classes")}


def _title(keys: dict[str, Any]) -> str:
    words = [f"{keys.get('dataset', 'Unnamed data')} on {keys.get('base_model')}", f"{keys['num_classes']} classes"]
    if tasks := keys.get("num_tasks"):
        words.append("1 task" if tasks == 1 else f"{tasks} tasks")
    if "configured_tasks" in keys:
        words[-1] += f" (not the {keys['configured_tasks']} of its settings)"
    if "first_task_classes" in keys:
        words.append(f"{keys['first_task_classes']} classes in the first")
    if "max_train_per_class" in keys:
        words.append(f"training cut to {keys['max_train_per_class']} images per class")
    return ", ".join(words)


def _recipe(run: Run) -> dict[str, Any]:
    shared = {*REPEATS, *_protocol(run)}
    return {key: value for key, value in run.settings.items() if key not in shared}


def _rows(runs: list[Run]) -> list[Row]:
    groups = [part for members in _split(runs, _recipe) for part in _repeats(members)]
    recipes = [_recipe(members[0]) for members in groups]
    short = _names([{key: own[key] for key in own if key not in MINOR} for own in recipes], _row_title)
    full = _names(recipes, _row_title)
    rows = []
    for members, name, full_name in zip(groups, short, full, strict=True):
        if full.count(full_name) > 1:
            rows.append(Row(f"{name}, run {members[0].name}", members))
        else:
            rows.append(Row(full_name if short.count(name) > 1 else name, members))
    return rows


def _row_title(keys: dict[str, Any]) -> str:
    variant = "".join(f" --{key} {keys[key]}" for key in VARIANTS if keys.get(key, "auto") not in ("auto", 0))
    words = [f"{keys['method']}{variant}", f"{keys.get(HEAD)} head"]
    if keys["method"] in JOINT_METHODS:
        words.append("all tasks at once")
    if "images_kept" in keys:
        words.append(f"keeps {keys['images_kept']} images")
    return ", ".join(words)


def _repeats(runs: list[Run]) -> list[list[Run]]:
    """Runs with the same recorded settings, as one row if each has a seed or an order of its own.

    Two that share both and have other results differ in something that was not recorded, so nothing is averaged.
    """
    seeded = _split(runs, lambda run: [run.settings.get(key) for key in REPEATS])
    for own in seeded:
        for first, *copies in _split(own, lambda run: [run.matrix, run.tasks, run.readouts]):
            for copy in copies:
                require(False, f"{first.name} and {copy.name} have the same settings, seed and order; leave one out")
    return [runs] if len(seeded) == len(runs) else [[run] for run in runs]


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


@dataclass(frozen=True)
class Standing:
    """The best rows by final accuracy. Methods that use old data have an easier task, and are ranked apart."""

    leader: Row | None
    runner_up: Row | None
    with_old_data: Row | None

    @property
    def lead(self) -> str:
        """The leader's lead over the runner-up, in words."""
        if not (self.leader and self.runner_up):
            return ""
        gap = (self.leader.final or 0) - (self.runner_up.final or 0)
        if gap < 0.0005:
            return "a tie"
        error = (_variance(self.leader) + _variance(self.runner_up)) ** 0.5
        return f"{100 * gap:.1f} points" + ("" if gap > STANDARD_ERRORS * error else ", not significant")


def _variance(row: Row) -> float:
    """Of its mean final accuracy: from sampling the test images, which all its runs share, and from the seeds."""
    mean, deviation = row.figure("final_accuracy") or (0.0, None)
    return mean * (1 - mean) / max(row.runs[0].total("test_images"), 1) + (deviation or 0) ** 2 / len(row.runs)


def _distinct(rows: list[Row]) -> list[Row]:
    """The scored rows, with each run under its better head alone."""
    found: list[Row] = []
    for row in rows:
        if row.final is not None and not any(row.runs[0].file == other.runs[0].file for other in found):
            found.append(row)
    return found


def standing(protocol: Protocol) -> Standing:
    rows = protocol.ranked().rows
    free = _distinct([row for row in rows if not row.uses_old_data])
    others = _distinct([row for row in rows if row.uses_old_data])
    leader, runner_up = [*free, None, None][:2]
    return Standing(leader, runner_up, next(iter(others), None))


def plotted(protocol: Protocol) -> list[Row]:
    """Few enough rows to tell their lines apart: the best, among which is always the leader."""
    best, leader = _distinct(protocol.ranked().rows)[:MAX_PLOTTED], standing(protocol).leader
    return best if leader is None or leader in best else [*best[:-1], leader]


def has_curves(rows: list[Row]) -> bool:
    """Whether any of them was scored before its last task."""
    return any(not math.isnan(score) for row in rows for score in row.runs[0].curve[:-1])


def differences(protocol: Protocol) -> list[str]:
    """Whatever makes its rows less comparable than their one table suggests."""
    runs, notes = [run for row in protocol.rows for run in row.runs], []
    if any(row.orders != protocol.rows[0].orders for row in protocol.rows):
        notes.append("The rows did not all run on the same class orders.")
    if varied := [key for key in TRAINING if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)]:
        notes.append(f"The rows differ in {', '.join(key.rpartition('.')[2] for key in varied)}.")
    if len({run.settings.get("preprocessing.augmented") for run in runs}) > 1:
        notes.append("Only some rows set augmentation.")
    if len(releases := sorted({str(run.settings.get("versions.nhlora-hf")) for run in runs})) > 1:
        notes.append(f"The rows come from different releases: {', '.join(releases)}.")
    return notes


def recorded_settings(row: Row) -> str:
    """The main settings of the row's first run."""
    settings = row.runs[0].settings
    return ", ".join(f"{key.rpartition('.')[2]}={settings[key]}" for key in SHOWN if key in settings)
