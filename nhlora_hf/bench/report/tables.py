"""The report's tables as Markdown, CSV, LaTeX and one HTML page. Names stay text in each."""

import base64
import csv
import hashlib
import io
import re
from pathlib import Path
from statistics import fmean

from jinja2 import Environment, PackageLoader, StrictUndefined

from nhlora_hf.bench.report import grouping, plots
from nhlora_hf.bench.report.grouping import Protocol, Row, standing
from nhlora_hf.storage.delivery import atomic_write
from nhlora_hf.text import as_text, printable

Table = list[list[str]]
# Each figure's heading, and what it is multiplied by and rounded to.
ACCURACY = {
    "final_accuracy": ("final, %", 100, 1),
    "average_incremental_accuracy": ("average incremental, %", 100, 1),
    "forgetting": ("forgetting, %", 100, 1),
    "backward_transfer": ("backward transfer, %", 100, 1),
    "last_task_accuracy": ("last task, %", 100, 1),
    "mean_task_accuracy": ("mean over tasks, %", 100, 1),
}
EFFICIENCY = {
    "parameters_added": ("parameters a task, thousands", 1e-3, 0),
    "parameters_stored": ("stored, thousands", 1e-3, 0),
    "active_rank": ("active rank", 1, 0),
    "slots_opened": ("slots opened", 1, 0),
    "slots_merged": ("merged", 1, 0),
    "slots_pruned": ("pruned", 1, 0),
    "training_seconds": ("training a task, s", 1, 1),
    "inference_time_ratio": ("inference over bare backbone", 1, 2),
}
FIGURES = ACCURACY | EFFICIENCY
READOUT = {"final_accuracy": "final, %", "forgetting": "forgetting, %", "forward_transfer": "forward transfer, %"}
READOUTS = {
    "task_il": "Task-IL, where the task is given",
    "knn": "kNN probe",
    "linear": "linear probe",
    "knn_task_il": "kNN probe, Task-IL",
    "linear_task_il": "linear probe, Task-IL",
}
LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line break, these two would be read as its options
    "*": "{*}",
    "±": r"$\pm$",
}

PAGE_NAME = "report.html"


def cell(row: Row, key: str) -> str:
    _, scale, digits = FIGURES.get(key, ACCURACY["final_accuracy"])
    return " ± ".join(f"{scale * value:z.{digits}f}" for value in row.figure(key) or () if value is not None)


def figures_table(rows: list[Row], keys: list[str]) -> Table:
    body = [[row.name, str(len(row.runs)), *(cell(row, key) for key in keys)] for row in rows]
    return [["Method", "runs", *(FIGURES[key][0] for key in keys)], *body]


def accuracy_table(rows: list[Row]) -> Table:
    return figures_table(rows, list(ACCURACY))


def summary_table(protocols: list[Protocol]) -> Table:
    def named(row: Row | None) -> list[str]:
        return [row.name, cell(row, "final_accuracy")] if row else ["", ""]

    table = [["Protocol", "best without old data", "final, %", "its lead", "best with old data", "final, %"]]
    for protocol in protocols:
        own = standing(protocol)
        table.append([protocol.name, *named(own.leader), own.lead, *named(own.with_old_data)])
    return table


def mean_matrix(row: Row) -> list[list[float | None]]:
    """The accuracy matrix, averaged over the row's runs. A cell that one of them lacks is None."""
    lines = zip(*(run.matrix for run in row.runs), strict=False)
    return [[None if None in scores else fmean(scores) for scores in zip(*own, strict=True)] for own in lines]


def readout_table(rows: list[Row], name: str) -> Table:
    """The rows that were measured so, below the untouched backbone if it was too."""
    rows = [row for row in rows if row.figure(f"{name}.final_accuracy")]
    body = [[row.name, str(len(row.runs)), *(cell(row, f"{name}.{key}") for key in READOUT)] for row in rows]
    bare = [["untouched backbone", "", cell(row, f"{name}.backbone_accuracy"), "", ""] for row in rows[:1]]
    return [["Method", "runs", *READOUT.values()], *(row for row in bare if row[2]), *body]


def titled_tables(protocol: Protocol) -> dict[str, Table]:
    readouts = {title: table for name, title in READOUTS.items() if (table := readout_table(protocol.rows, name))[1:]}
    efficiency = figures_table(protocol.rows, list(EFFICIENCY))
    return {"accuracy": accuracy_table(protocol.rows), **readouts, "efficiency": efficiency}


def markdown(protocols: list[Protocol]) -> str:
    lines = []
    for protocol in protocols:
        for kind, (header, *rows) in titled_tables(protocol).items():
            body = [header, ["---"] * len(header), *([as_text(name), *figures] for name, *figures in rows)]
            lines += [f"## {as_text(protocol.name)}: {kind}", "", *(f"| {' | '.join(row)} |" for row in body), ""]
    return "\n".join(lines)


def latex(protocols: list[Protocol]) -> str:
    def text(value: str) -> str:
        return "".join(LATEX.get(char, char) for char in printable(value))

    lines = []
    for protocol in protocols:
        for kind, table in titled_tables(protocol).items():
            header, *rows = (" & ".join(map(text, row)) + r" \\" for row in table)
            lines += [r"\begin{table}", rf"\caption{{{text(protocol.name)}: {kind}}}", r"\resizebox{\linewidth}{!}{%"]
            lines += [rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}", r"\toprule", header, r"\midrule", *rows]
            lines += [r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""]
    return "\n".join(["% Needs the packages booktabs and graphicx.", *lines])


def comma_separated(protocols: list[Protocol]) -> str:
    """Unrounded, with accuracies as fractions."""

    def text(value: str) -> str:
        # The apostrophe keeps a spreadsheet from running the cell as a formula.
        return re.sub(r"^(?=\s*[=+\-@])", "'", printable(value))

    measured = {name for protocol in protocols for row in protocol.rows for name in row.runs[0].readouts}
    readouts = [f"{name}.{key}" for name in READOUTS if name in measured for key in (*READOUT, "backbone_accuracy")]
    keys, file = [*FIGURES, *readouts], io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["protocol", "method", "runs", *(key + end for key in keys for end in ("", "_std")), "run_names"])
    for protocol in protocols:
        for row in protocol.rows:
            figures = [value for key in keys for value in row.figure(key) or (None, None)]
            names = "; ".join(text(run.name) for run in row.runs)
            writer.writerow([text(protocol.name), text(row.name), len(row.runs), *figures, names])
    return file.getvalue()


def write_report(protocols: list[Protocol], folder: Path) -> Path:
    loader = PackageLoader("nhlora_hf.bench.report", ".")
    environment = Environment(
        loader=loader, undefined=StrictUndefined, autoescape=True, finalize=printable, trim_blocks=True
    )
    environment.filters["embedded"] = lambda svg: f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    script = environment.get_template("page.js").render()  # as the page includes it
    page = environment.get_template("page.html.jinja").render(
        protocols=[protocol.ranked() for protocol in protocols],
        plots=plots,
        grouping=grouping,
        cell=cell,
        titled_tables=titled_tables,
        mean_matrix=mean_matrix,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    files = {
        PAGE_NAME: page,
        "tables.md": markdown(protocols),
        "tables.csv": "\ufeff" + comma_separated(protocols),  # the mark tells spreadsheets that it is UTF-8
        "tables.tex": latex(protocols),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        atomic_write(folder / name, text)
    return folder / PAGE_NAME
