"""The model card. Names come from users and strangers, so each is escaped to stay text."""

import json
import re
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from nhlora_hf.evaluation.metrics import METRICS
from nhlora_hf.locations import public_name
from nhlora_hf.text import as_text
from nhlora_hf.tuner.config import NHLoraConfig

# `push` puts the repository and tag in its place.
LOCATION = '"path/to/this/folder"'

# It keeps the compiled template.
ENVIRONMENT = Environment(
    loader=PackageLoader("nhlora_hf.hub", "."), undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
)
ENVIRONMENT.filters |= {"text": as_text, "quoted": json.dumps}


def model_card(config: NHLoraConfig, log: list[dict[str, Any]], results: dict[str, Any] | None) -> str:
    base, results = config.base_model_name_or_path or "", results or {}
    return ENVIRONMENT.get_template("card.md.jinja").render(
        config=config,
        log=log,
        base=public_name(base),
        base_on_hub=bool(re.fullmatch(r"[\w.-]+/[\w.-]+", public_name(base))),
        location=LOCATION,
        metrics={m.key: results[m.key] for m in METRICS if results.get(m.key) is not None},
        run=results.get("config", {}),
        test_images=sum(task["test_images"] for task in results.get("tasks", [])),
    )
