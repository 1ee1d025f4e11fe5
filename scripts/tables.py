"""Rewrite the tables and the plot of the README and the docs from the files in results/."""

import re
from statistics import fmean
from typing import Any

import combining_tables
import comparisons
import field_tables
import job_tables
import published_tables
import review_tables
from comparisons import ROOT, percent, read

PAGES = [ROOT / "README.md", ROOT / "docs/results.md", ROOT / "docs/performance.md", ROOT / "results/README.md"]
Table = list[list[str]]

SPEED = {
    "inference_default_1": ("inference, default adapter, batch 1", "bare"),
    "inference_default_32": ("inference, default adapter, batch 32", "bare"),
    "inference_full_1": ("inference, full banks, batch 1", "bare"),
    "inference_full_32": ("inference, full banks, batch 32", "bare"),
    "step_first": ("a step on task 1", "LoRA"),
    "step_later": ("a step on a later task", "LoRA"),
    "stream": ("a task of `cifar50`, five epochs", "LoRA"),
    "boundary": ("task boundaries, 5,000 images", "a LoRA epoch"),
    "memory": ("peak memory in training", "LoRA"),
    "onnx_1": ("ONNX Runtime, batch 1", "torch"),
    "onnx_32": ("ONNX Runtime, batch 32", "torch"),
}
SERVING = {
    "predict": ("`predict`, which takes OpenVINO in bfloat16", "the pipeline"),
    "predict_float32": ("`--precision float32`, which takes OpenVINO", "the pipeline"),
    "predict_onnxruntime": ("`--backend onnxruntime`", "the pipeline"),
    "predict_torch_bfloat16": ("`--backend torch --precision bfloat16`", "the pipeline"),
    "predict_torch": ("`--backend torch`", "the pipeline"),
    "predict_large": ("`predict`, 12 megapixels", "the pipeline"),
    "against_peer": ("the time of `predict`", "the bare backbone in OpenVINO"),
    "serve": ("`serve`, eight clients", "`predict`"),
    "one_photo": ("one photo, with a warm cache", "importing PEFT"),
    "learn": ("`learn`, three epochs on 300 images", "version 0.1.0"),
    "easy_round": ("`learn` on `neu_steel`", "the pipeline on its files"),
}


def unlabeled() -> Table:
    rows = [
        [domain, *(percent(share) for shares in scored.values() for share in shares)]
        for domain, scored in read("unlabeled").items()
    ]
    return [["Accuracy, %", "before", "after", "on photos, before", "after"], *rows]


def old_classes() -> Table:
    figures, table = read("old_classes"), [["In %", "before", "after"]]
    domains, parts = figures["unlabeled"], list(figures["merged"].values())
    rows = {
        "accuracy on the old domain, around the round without labels": domains["old"],
        "accuracy on the new domain": domains["new"],
        "mean recall of the five small classes, around their merge": list(map(fmean, zip(*parts[::2], strict=True))),
        "mean recall of the five large ones": list(map(fmean, zip(*parts[1::2], strict=True))),
    }
    return table + [[name, *map(percent, shares)] for name, shares in rows.items()]


def _timings() -> dict[str, Any]:
    return read("speed")["CPU, 2 threads"]


def speed() -> Table:
    table = [["Work", "Against", "Ratio", "Range", "Pairs", "Ours", "Reference"]]
    for key, (work, against) in SPEED.items():
        row = _timings()[key]
        ratios = [f"{row['ratio']:.2f}", f"{row['low']:.2f} to {row['high']:.2f}", str(row["pairs"])]
        table.append([work, against, *ratios, *(f"{row[side]:.3g} {row['unit']}" for side in ("ours", "reference"))])
    return table


def serving() -> Table:
    rows, table = read("serving"), [["Work", "Against", "Ratio", "Range", "Ours", "Reference"]]
    for key, words in SERVING.items():
        row = rows[key]
        sides = [f"{row[side]:.3g} {row['unit']}" for side in ("ours", "reference")]
        spread = f"{row['low']:.2f} to {row['high']:.2f}" if row["pairs"] > 1 else "one pair"
        table.append([*words, f"{row['ratio']:.2f}", spread, *sides])
    return table


def agreement(*names: str) -> Table:
    fields = [read("serving")[f"agreement_{name}"] for name in names]
    images, same = (sum(own[key] for own in fields) for key in ("images", "same"))
    accuracies = [percent(sum(own["right"][side] for own in fields) / images) for side in (0, 1)]
    header = ["Test images", "Labels equal to float32's", "Accuracy in float32, %", "under `auto`, %"]
    return [header, [f"{images:,}", f"{same:,} ({percent(same / images)}%)", *accuracies]]


def streams() -> Table:
    keys = {"learn_seconds": ".0f", "learn_gb": ".2f", "predict_seconds": ".0f", "predict_gb": ".2f"}
    rows = [
        [f"{int(images):,}", *(format(own[key], form) for key, form in keys.items())]
        for images, own in read("serving")["streams"].items()
    ]
    return [["Streamed images", "`learn`, CPU seconds", "peak GB", "`predict`, CPU seconds", "peak GB"], *rows]


def reloads() -> Table:
    row = read("serving")["reloads"]
    cells = [f"{row[key]:,}" for key in ("requests", "versions", "errors", "changed_labels")]
    header = ["Requests", "Versions", "Errors", "Labels unlike `predict`'s", "Largest difference of a score"]
    return [header, [*cells, f"{row['largest_change']:.0e}"]]


def many_classes() -> Table:
    row = read("serving")["many_classes"]
    return [["Classes in one round", "Peak memory, GB"], [f"{row['classes']:,}", f"{row['peak_gb']:.2f}"]]


def loader() -> Table:
    row = _timings()["loader"]
    return [["Images per second, one worker", "Range"], [str(row["rate"]), f"{row['low']} to {row['high']}"]]


def many_images() -> Table:
    rows = [
        [cache, images, f"{row['seconds']:.1f}", f"{row['peak_gb']:.2f}"]
        for cache, key in [("on", "images_cached"), ("off", "images_uncached")]
        for images, row in _timings()[key].items()
    ]
    return [["Feature cache", "Images", "Seconds", "Peak memory, GB"], *rows]


def many_tasks() -> Table:
    rows = [
        [tasks, *(f"{1000 * row[f'{key}_seconds']:.0f}" for key in ("step", "boundary")), f"{row['bytes'] / 1000:,.0f}"]
        for tasks, row in _timings()["tasks"].items()
    ]
    return [["Tasks", "Step, ms", "Task boundaries, ms", "Adapter folder, kB"], *rows]


TABLES: dict[str, Any] = {
    table.__name__: table
    for table in [
        *(loader, many_images, many_tasks, old_classes, speed, unlabeled),
        *(agreement, many_classes, reloads, serving, streams),
        *job_tables.TABLES,
        published_tables.published,
        *field_tables.TABLES,
        *review_tables.TABLES,
        *combining_tables.TABLES,
        *comparisons.TABLES,
    ]
}


def filled(text: str) -> str:
    """Each `<!-- table NAME ARGUMENT... -->` is followed by its table."""

    def fill(match: re.Match[str]) -> str:
        name, *arguments = match[1].split()
        header, *rows = TABLES[name](*arguments)
        lines = [f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows]]
        return f"<!-- table {match[1]} -->\n{''.join(lines)}"

    return re.sub(r"<!-- table (.*) -->\n(\|.*\n)*", fill, text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
    comparisons.write_plot()
