"""The settings of runs and of other methods that earlier releases stored. `tuner/migrate.py` converts adapters."""

from dataclasses import fields
from typing import Any

from nhlora_hf.tuner.config import NHLoraConfig
from nhlora_hf.tuner.migrate import migrate_options

FORMAT_1_GRID = 2  # its default `prefix_grid`, and the only one of its other methods
# Options that version 0.1 did not record, each with the value that does what it did.
RELEASED_OPTIONS: dict[str, dict[str, Any]] = {
    "cl_lora": {"training_head": "imprinted", "simplified": True},
    "ranpac": {"training_head": "imprinted", "adapter_dropout": 0.0},
    "retrain": {"pooling": "centre", "covariance_views": 0},
}
# The default learning rates of version 0.1, where they have changed since.
RELEASED_RATES = {"cl_lora": 2e-3, "ranpac": 6e-3, "l2p": 2e-2}
# NH-LoRA's options whose defaults have changed, by an option that was added in the same release.
CHANGED_DEFAULTS = {
    "augment": ("train_tasks", "layers_to_transform", "prefix_grid", "shared_rank"),
    "easy_novelty": ("shared_rank",),
}


def with_released_options(config: dict[str, Any]) -> dict[str, Any]:
    """The `method_args` of a saved method or run, with any that it is too old to have."""
    options = config["method_args"]
    if "train_tasks" in options:
        return migrate_options({"prefix_grid": FORMAT_1_GRID, "augment": True} | options, fields(NHLoraConfig))
    return {"prefix_grid": FORMAT_1_GRID} | RELEASED_OPTIONS.get(config.get("method", ""), {}) | options


def released_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """The options whose defaults have changed since a run began, with the values under which it ran."""
    options = with_released_options(config)
    later = options.keys() - config["method_args"].keys()
    changed = [key for added, keys in CHANGED_DEFAULTS.items() if added in later for key in keys]
    return {key: options[key] for key in [*later, *changed]}


def released_rate(config: dict[str, Any]) -> float | None:
    """The learning rate of a run that began under a default which has changed since."""
    rate = RELEASED_RATES.get(config.get("method", ""))
    return rate if rate == config.get("learning_rate") else None
