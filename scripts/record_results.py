"""Copy runs' results.json into results/, under each run folder's name, without the planner's signals."""

import argparse
import json
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parents[1] / "results"
DROPPED = ("name", "classes", "consolidation", "accuracies", "fingerprint", "head_only", "probes", "task_il")


def trimmed(task: dict[str, Any]) -> dict[str, Any]:
    """What is left is enough for `nhlora report`."""
    return {key: value for key, value in task.items() if key not in DROPPED} | {
        "decisions": [{key: choice[key] for key in ("block", "action")} for choice in task["decisions"]],
        "slots": [{key: block[key] for key in ("block", "ranks", "usage")} for block in task["slots"]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--summary", type=Path, help="add only each run's final accuracy, to this file")
    options = parser.parse_args()
    for run in options.runs:
        results = json.loads((run / "results.json").read_bytes())
        if results["status"] != "finished":
            parser.error(f"{run} has not finished")
        if options.summary:
            kept = json.loads(options.summary.read_bytes()) if options.summary.exists() else {}
            kept[run.name] = results["final_accuracy"]
            options.summary.write_text(json.dumps(kept, indent=1) + "\n")
            continue
        results["tasks"] = list(map(trimmed, results["tasks"]))
        lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in results.items())
        (RESULTS / f"{run.name}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
