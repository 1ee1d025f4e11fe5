"""The model card. Names come from users and strangers, so each is escaped to stay text."""

import re
from bisect import bisect
from itertools import accumulate
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from nhlora_hf.locations import is_hub_id, public_name
from nhlora_hf.text import as_text
from nhlora_hf.tuner.config import NHLoraConfig

# `push` puts the repository and tag in its place.
LOCATION = '"path/to/this/folder"'
TEMPLATE_NAME = "card.md.jinja"
TASK_NAME = "Class-incremental image classification"  # tells our results in `model-index` from the user's
MAX_CLASS_CHARACTERS = 50_000
MAX_TASK_ROWS = 200

# It keeps the compiled template.
ENVIRONMENT = Environment(
    loader=PackageLoader("nhlora_hf.storage", "."),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
ENVIRONMENT.filters["text"] = as_text


def model_card(config: NHLoraConfig, log: list[dict[str, Any]], results: dict[str, Any] | None) -> str:
    """The card of an adapter. Its size is bounded, however many classes and tasks there are.

    Args:
        config: The adapter's config.
        log: Its record of each task.
        results: The contents of its run's `results.json`, if it has a run.
    """
    base, results = public_name(config.base_model_name_or_path or ""), results or {}
    metrics = {key: value for key, value in results.items() if isinstance(value, float)}
    run = results.get("config", {})
    dataset = public_name(str(run.get("dataset") or ""))
    kinds = ["multi-label-classification"] * config.multi_label + ["anomaly-detection"] * bool(config.normal_class)
    metadata = {
        "library_name": "peft",
        "pipeline_tag": "image-classification",
        "base_model": is_hub_id(base) and base,
        "tags": ["nhlora", "continual-learning", *kinds],
        "datasets": is_hub_id(dataset) and [dataset],
        "model-index": dataset and metrics and _model_index(dataset, run.get("eval_split"), metrics),
    }
    text = ENVIRONMENT.get_template(TEMPLATE_NAME).render(
        config=config,
        classes=class_list(config.classes),
        log=log[-MAX_TASK_ROWS:],
        base=base,
        base_on_hub=is_hub_id(base),
        location=LOCATION,
        metrics=metrics,
        dataset=dataset,
        split=run.get("eval_split"),
        test_images=sum(task["test_images"] for task in results.get("tasks", [])),
    )
    return front_matter({key: value for key, value in metadata.items() if value}) + text


def class_list(classes: list[str]) -> str:
    """The card's line of class names.

    Args:
        classes: All the names. Those that do not fit are counted.
    """
    shown = bisect(list(accumulate(len(name) + 2 for name in classes)), MAX_CLASS_CHARACTERS)
    rest = [f"and {len(classes) - shown} more in `adapter_config.json`"] * (shown < len(classes))
    return "; ".join([*map(as_text, classes[:shown]), *rest])


def front_matter(metadata: dict[str, Any]) -> str:
    """The YAML block that starts a card."""
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---\n"


def _model_index(dataset: str, split: str | None, metrics: dict[str, float]) -> list[dict[str, Any]]:
    kind = dataset if is_hub_id(dataset) else re.sub(r"[^\w.-]", "-", dataset, flags=re.ASCII)
    result = {
        "task": {"type": "image-classification", "name": TASK_NAME},
        "dataset": {"type": kind, "name": dataset} | ({"split": str(split)} if split else {}),
        "metrics": [
            {
                "type": "accuracy" if key == "final_accuracy" else key,
                "name": key.replace("_", " "),
                "value": float(value),
            }
            for key, value in metrics.items()
        ],
    }
    return [{"name": "NH-LoRA", "results": [result]}]
