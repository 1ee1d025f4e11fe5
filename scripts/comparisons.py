"""The tables and the plot that compare methods, from the runs in results/."""

from functools import cache
from pathlib import Path

from nhlora_hf.report.grouping import Row, group
from nhlora_hf.report.plots import accuracy_over_tasks
from nhlora_hf.report.runs import read_runs
from nhlora_hf.report.tables import ACCURACY, FIGURES, Table, cell, figures_table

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
FINAL, NOT_RUN = "final_accuracy", "not run"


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
    return [finals.get(ours, "") for ours in (False, True)] if finals else [NOT_RUN] * 2


def _seeds(names: list[str]) -> str:
    counts = [str(len(rows(name)[0].runs)) for name in names if rows(name)]
    return " / ".join(counts if len(set(counts)) > 1 else counts[:1])


def comparison(*protocols: str) -> Table:
    header = [f"`{protocol}`, {head} head" for protocol in protocols for head in ("own", "our")]
    table = [["Final accuracy, %", *header, "Seeds"]]
    for method in METHODS:
        names = [f"{protocol}-{method}" for protocol in protocols]
        if rows(names[0]):
            table.append([f"`{method}`", *(final for name in names for final in _finals(name)), _seeds(names)])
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
        figures = [cell(rows(name)[0], key) for key in keys] if rows(name) else [NOT_RUN, "", "", ""]
        table.append([f"`{ablation}`", *figures, _seeds([name])])
    return table


def variants(*protocols: str) -> Table:
    table = [["Final accuracy, %", *(f"`{protocol}`" for protocol in protocols), "Seeds"]]
    for variant, title in [("first", "adapters train on task 1 only"), ("no_prefix_features", "departure 8 off")]:
        names = [f"{protocol}-{variant}" for protocol in protocols]
        table.append([title, *(cell(rows(name)[0], FINAL) for name in names), _seeds(names)])
    return table


def searched(method: str) -> dict[float, list[Row]]:
    found = [rows(path.stem) for path in RESULTS.glob(f"search-{method}-*.json")]
    return dict(sorted((heads[0].runs[0].settings["learning_rate"], heads) for heads in found))


def best_rate(method: str) -> float:
    """The highest accuracy under either head; in a tie, under the other."""
    finals = {rate: sorted(row.runs[0].curve[-1] for row in heads)[::-1] for rate, heads in searched(method).items()}
    return max(finals, key=lambda rate: [round(final, 6) for final in finals[rate]])


def search() -> Table:
    def result(method: str, rate: float, heads: list[Row]) -> str:
        text = f"{rate:g}: {' / '.join(cell(row, FINAL) for row in heads)}"
        return f"**{text}**" if rate == best_rate(method) else text

    body = [[f"`{name}`", *(result(name, *item) for item in searched(name).items())] for name in METHODS[1:]]
    return [["Rate: own head / our head, %", "Low", "Middle", "High"], *body]


def write_plot() -> None:
    named = [Row(row.method, row.runs) for row in _own_heads("cifar50")]
    (ROOT / "docs/cifar50.svg").write_text(accuracy_over_tasks(named), encoding="utf-8")
