"""The tables and the plot that compare methods, from the runs in results/."""

import json
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from nhlora_hf.evaluation.report.grouping import Row, group
from nhlora_hf.evaluation.report.plots import accuracy_over_tasks
from nhlora_hf.evaluation.report.runs import read_runs
from nhlora_hf.evaluation.report.tables import ACCURACY, FIGURES, Table, cell, figures_table

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "results"
METHODS = ("simplecil", "ranpac", "l2p", "coda_prompt", "cl_lora", "lora", "nhlora_paper", "nhlora", "joint")
PAPERS_ABLATIONS = (
    "no_planner no_shared_core no_dynamic_rank no_new_slots no_consolidation no_router novelty_only conflict_only"
)
DEPARTURES = (
    "global_loss learnt_head learnt_router empty_new_slots no_damping no_drift_compensation unprotected_core "
    "no_prefix_features reuse_trains_core_only"
)
TWO_VIEWS = ("ssl_finetune", "der", "si", "pnn", "lump", "cassle", "co2l")
STRUCTURES = {
    "nhlora": "the planner",
    "no_new_slots": "never open",
    "always_open": "always open",
    "unmerged": "always open, no consolidation",
    "three_slots": "the planner, 3 slots a block",
}
FIELDS = ("pcb_defects", "plant_seedlings", "skin_lesions", "plankton", "grocery", "neu_steel")
FINAL = "final_accuracy"


def read(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_bytes())


def percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:z.1f}"


@cache
def rows(name: str) -> list[Row]:
    """One for each head, over NAME.json and any NAME-seed*.json."""
    files = [*RESULTS.glob(f"{name}.json"), *sorted(RESULTS.glob(f"{name}-seed*.json"))]
    if not files:
        return []
    (protocol,) = group(read_runs(files))
    if len({row.head for row in protocol.rows}) < len(protocol.rows):
        raise ValueError(f"the runs of {name} differ in more than their seed")
    return protocol.rows


def _finals(name: str) -> list[str]:
    """Under the method's own head, and under ours."""
    finals = {row.head == "calibrated": cell(row, FINAL) for row in rows(name)}
    return [finals.get(ours, "") for ours in (False, True)]


def _seeds(names: list[str]) -> str:
    counts = [str(len(rows(name)[0].runs)) for name in names if rows(name)]
    return " / ".join(counts if len(set(counts)) > 1 else counts[:1])


def comparison(*protocols: str) -> Table:
    header = [f"`{protocol}`, {head} head" for protocol in protocols for head in ("own", "our")]
    table = [["Final accuracy, %", *header, "Seeds"]]
    for method in [*METHODS[:-2], "first", *METHODS[-2:]]:
        names = [f"{protocol}-{method}" for protocol in protocols]
        if any(map(rows, names)):
            title = "`nhlora`, adapters train on task 1 only" if method == "first" else f"`{method}`"
            table.append([title, *(final for name in names for final in _finals(name)), _seeds(names)])
    return table


def _own_heads(protocol: str) -> list[Row]:
    return [Row(f"`{method}`", row.runs) for method in METHODS for row in rows(f"{protocol}-{method}")[:1]]


def over_tasks(protocol: str) -> Table:
    continual = [row for row in _own_heads(protocol) if row.method != "joint"]
    return figures_table(continual, list(ACCURACY)[1:5])


def costs(protocol: str) -> Table:
    return figures_table(_own_heads(protocol), ["parameters_added", "parameters_stored", "active_rank"])


def ablations(protocol: str) -> Table:
    keys = [FINAL, "parameters_stored", "active_rank", "slots_opened"]
    table = [["Config", *(FIGURES[key][0] for key in keys), "Seeds"]]
    for ablation in ["nhlora", *PAPERS_ABLATIONS.split(), *DEPARTURES.split()]:
        name = f"{protocol}-{ablation}"
        figures = [cell(rows(name)[0], key) for key in keys]
        table.append([f"`{ablation}`", *figures, _seeds([name])])
    return table


def _size(task: dict[str, Any]) -> list[str]:
    """The slots, and the adapters' parameters in thousands."""
    sizes = task["efficiency"]
    adapters = sizes["parameters_stored"] - sizes["head_parameters"]
    return [str(sum(len(block["ranks"]) for block in task["slots"])), f"{adapters / 1000:.0f}"]


def structures(*protocols: str) -> Table:
    table = [["Protocol", "Growth", "final, %", "slots", "adapter parameters, thousands"]]
    for protocol, (variant, title) in product(protocols, STRUCTURES.items()):
        for row in rows(f"{protocol}-{variant}"):
            first = Row(title, row.runs[:1])
            table.append([f"`{protocol}`", title, cell(first, FINAL), *_size(first.runs[0].tasks[-1])])
    return table


def lengths(*names: str) -> Table:
    table = [["Tasks", "final, %", "adapter parameters after each fifth of the stream, thousands"]]
    for (row,) in map(rows, names):
        tasks = row.runs[0].tasks
        sizes = [_size(task)[1] for task in tasks[len(tasks) // 5 - 1 :: len(tasks) // 5]]
        table.append([str(len(tasks)), cell(row, FINAL), ", ".join(sizes)])
    return table


def probed(protocol: str, *methods: str) -> Table:
    figures = {"final": FINAL, "forgetting": "forgetting", "forward transfer": "forward_transfer"}
    probes = {"kNN": "knn", "linear": "linear"}
    keys = {f"{name}, {title}": f"{probe}.{key}" for name, probe in probes.items() for title, key in figures.items()}
    found = {method: rows(f"{protocol}-{method}") for method in methods}
    first = next(iter(found.values()))[0]
    bare = [cell(first, key.replace(FINAL, "backbone_accuracy")) if FINAL in key else "" for key in keys.values()]
    table = [["In %", "images kept", *keys, "our head, final"]]
    table.append(["untouched backbone", "", *bare, _finals(f"{protocol}-simplecil")[1]])
    for method, heads in found.items():
        own, ours = (Row(method, row.runs[:1]) for row in (heads[0], heads[-1]))
        kept = "all" if method == "joint" else str(own.runs[0].settings.get("images_kept", ""))
        table.append([f"`{method}`", kept, *(cell(own, key) for key in keys.values()), cell(ours, FINAL)])
    return table


def write_plot() -> None:
    named = [Row(row.method, row.runs) for row in _own_heads("cifar50")]
    (ROOT / "docs/cifar50.svg").write_text(accuracy_over_tasks(named), encoding="utf-8")
