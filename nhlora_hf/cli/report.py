"""`nhlora report`."""

import argparse

from nhlora_hf.bench.report.grouping import group
from nhlora_hf.bench.report.runs import read_runs
from nhlora_hf.bench.report.tables import accuracy_table, summary_table
from nhlora_hf.cli.output import say, table
from nhlora_hf.errors import require_extra


def report(options: argparse.Namespace) -> None:
    require_extra("bench", "nhlora report", "matplotlib")
    from nhlora_hf.bench.report.tables import write_report

    protocols = group(read_runs(options.runs))
    page = write_report(protocols, options.output_dir)
    for protocol in protocols:
        header, *rows = accuracy_table(protocol.ranked().rows)
        table(protocol.name, header, rows)
    header, *rows = summary_table(protocols)  # last, so that it is what stays on the screen
    table("Summary: final accuracy in percent", header, rows)
    say(f"wrote {page}, with the tables beside it")
