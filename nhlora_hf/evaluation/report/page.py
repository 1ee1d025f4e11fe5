"""One HTML page that needs no other file, and the tables beside it."""

import base64
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from nhlora_hf.evaluation.report import plots, tables
from nhlora_hf.evaluation.report.grouping import Protocol
from nhlora_hf.storage.delivery import write_whole
from nhlora_hf.text import printable

PAGE_NAME = "report.html"


def write_report(protocols: list[Protocol], folder: Path) -> Path:
    loader = PackageLoader("nhlora_hf.evaluation.report", ".")
    environment = Environment(loader=loader, undefined=StrictUndefined, autoescape=True, finalize=printable)
    environment.filters["embedded"] = lambda svg: f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    files = {
        PAGE_NAME: environment.get_template("page.html.jinja").render(protocols=protocols, plots=plots, tables=tables),
        "tables.md": tables.markdown(protocols),
        "tables.csv": "\ufeff" + tables.comma_separated(protocols),  # the mark tells spreadsheets that it is UTF-8
        "tables.tex": tables.latex(protocols),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        write_whole(folder / name, text)
    return folder / PAGE_NAME
