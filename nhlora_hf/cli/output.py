"""Tables for the terminal. Names come from users and strangers, so they are shown and never interpreted."""

import csv
import io
import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from nhlora_hf.distributed import rank
from nhlora_hf.errors import shortlist
from nhlora_hf.results import FORMULAS, SECOND_HEAD, TASK_IL
from nhlora_hf.review.sheet import as_cell
from nhlora_hf.text import printable


def _print(line: str) -> None:
    try:
        print(line, flush=True)
    except BrokenPipeError:  # the reader has had enough, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
        raise SystemExit(141) from None


def say(line: object) -> None:
    if rank() == 0:
        _print(printable(line))


def say_json(value: object) -> None:
    _print(json.dumps(value))


def say_csv(cells: Iterable[object]) -> None:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(as_cell(printable(c)) if isinstance(c, str) else c for c in cells)
    _print(line.getvalue())


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console  # here, so that `predict` starts sooner
    from rich.table import Table
    from rich.text import Text

    grid = Table(title=Text(printable(title)), title_justify="left")
    for column in columns:
        grid.add_column(column, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    if rank() == 0:
        console = Console()
        console.width = console.width if console.is_terminal else 160
        console.print(grid)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:z.1f}"


def how_it_trained(entry: dict[str, Any]) -> str:
    """Of a task that trained: the schedule, and the planner's reason."""
    effort = entry["effort"]
    how = [f"trained {len(entry['decisions'])} blocks"]
    if epochs := effort["epochs"]:
        how.append(f"for {epochs:g} {'epoch' if epochs == 1 else 'epochs'}")
    if effort["augmentation"]:
        how.append(f"with {effort['augmentation']}")
    if "rehearsed" in entry:
        how.append(f"beside {entry['rehearsed']} old images")
    if entry.get("query_slot"):
        how.append("and then a query slot")
    return f"{' '.join(how)}: {effort['reason']}"


def _blocks(indices: list[int]) -> str:
    if len(indices) > 2 and indices == list(range(indices[0], indices[-1] + 1)):
        return f"blocks {indices[0]} to {indices[-1]}"
    return f"{'block' if len(indices) == 1 else 'blocks'} {', '.join(map(str, indices))}"


def what_was_done(entry: dict[str, Any]) -> str:
    """In the paper's terms: each action with its blocks."""
    if entry["head_only"]:
        return f"{'query slot' if entry.get('query_slot') else 'head only'}: {entry['head_only']}"
    blocks = defaultdict(list)
    for decision in entry["decisions"]:
        blocks[decision["action"]].append(decision["block"])
    for event in entry["consolidation"]:
        if event["kept"]:
            blocks[event["kind"]].append(event["block"])
    parts = [f"{action} in {_blocks(indices)}" for action, indices in blocks.items()]
    return "; ".join([*parts, how_it_trained(entry)] if "effort" in entry else parts)


def show_run(results: dict[str, Any]) -> None:
    tasks = results["tasks"]
    rows = [[task["task"], *map(percent, task["accuracies"])] for task in tasks]
    if len(tasks) <= 12:
        table("Accuracy by task, in percent", ["after task", *(str(task["task"]) for task in tasks)], rows)
    if any(task["slots"] for task in tasks):
        table("Training", ["task", "what was done"], [[task["task"], what_was_done(task)] for task in tasks])
    for key in FORMULAS:
        second = f" (calibrated head: {percent(results[SECOND_HEAD][key])})" if SECOND_HEAD in results else ""
        say(f"{key}: {percent(results[key])}{second}")
    if tasks and tasks[-1]["scored_by"] == "knn":
        say("the method has no classifier, so those are the figures of a kNN probe on all images seen")
    if TASK_IL in results:
        say(f"Task-IL, where the task is given: {percent(results[TASK_IL]['final_accuracy'])}")
    keys = ["final_accuracy", "forgetting", "forward_transfer", "backbone_accuracy"]
    if rows := [[name, *(percent(probe[key]) for key in keys)] for name, probe in results.get("probes", {}).items()]:
        table("Probes on the features, in percent", ["probe", *keys], rows)


def show_classes(title: str, report: dict[str, Any]) -> None:
    """Print recall, precision and confusions by class, then the accuracy."""
    rows = []
    for name, entry in report["classes"].items():
        confusions = ", ".join(f"{other} ({count})" for other, count in entry["confused_with"].items())
        rows.append([name, entry["images"], percent(entry["recall"]), percent(entry["precision"]), confusions])
    table(title, ["class", "images", "recall %", "precision %", "confused with"], rows)
    say(f"accuracy: {percent(report['accuracy'])}% of {report['images']} images")


def what_changed(entry: dict[str, Any]) -> str:
    """A round or an edit, in terms of classes."""
    if "calibrated" in entry:
        return f"calibrated on {entry['calibrated']} images"
    if "removed" in entry and not entry["classes"]:
        return "forgot " + shortlist([f"{count} images of {name}" for name, count in entry["removed"].items()])
    if edit := entry.get("edit"):
        changes = [f"renamed {old} to {new}" for old, new in edit["rename"].items()]
        changes += [f"merged {old} into {new}" for old, new in edit["merge"].items()]
        return shortlist(changes + [f"retired {name}" for name in edit["retire"]])
    if parents := entry.get("combined"):
        return "combined " + shortlist([f"{parent['name']} ({parent['fingerprint']})" for parent in parents])
    if entry.get("unlabeled"):
        return "adapted the known classes to images without labels"
    return f"{'replaced' if entry.get('replace') else 'learnt'} {shortlist(entry['classes'])}"


def show_inspection(found: dict[str, Any]) -> None:
    tasks = found["tasks"]
    say(f"base model: {found['base_model']}")
    say(f"fingerprint: {found['fingerprint']}")
    rows = [[number, name, found["images"].get(name, "-")] for name, number in found["classes"].items()]
    table("Classes", ["id", "name", "images"], rows)
    if not tasks:  # offline, with the log on the Hub
        say(f"shared rank: {found['shared_rank']}; slot ranks by block: {found['slot_ranks']}")
        return
    rows = [[t["task"], what_changed(t), t["images"], "" if t.get("edit") else what_was_done(t)] for t in tasks]
    table("Rounds and edits", ["task", "classes", "images", "training"], rows)
    columns = ["block", "ranks", "usage", "dead"]
    title = f"Slots, beside a shared core of rank {found['shared_rank']}; usage is the last task's"
    table(title, columns, [[slots[key] for key in columns] for slots in tasks[-1]["slots"]])
    columns = ["block", "action", "slot", "novelty", "conflict", "rank_budget", "consolidation", "gate"]
    rows = [[task["task"], *(choice[key] for key in columns)] for task in tasks for choice in task["decisions"]]
    table("Planner decisions", ["task", *columns], rows)
