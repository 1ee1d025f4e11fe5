"""Adapters of formats 1 and 2, converted in memory as they are read. Their weights and their files stay as they are."""

from collections.abc import Iterable, Mapping
from dataclasses import Field, fields
from typing import Any

import torch
from torch import Tensor

from nhlora_hf.heads.lda import HEADS

# Options that formats 1 and 2 did not record, each with the value that does what they did.
ADDED_OPTIONS = {
    "pooling": "centre",
    "max_query_slots": 0,
    "max_parts": 1,
    "covariance_views": 0,
    "patch_weight": 0.0,
    "instance_weight": 0.0,
    "rehearsal_images": 5,
}


def migrate_config(config: Any, stored_keys: set[str]) -> None:
    """Complete an `NHLoraConfig` that was read from a file with these keys."""
    if config.format_version == 1:  # it learnt in float32, and goes on so
        config.default_precision = "float32"
    if "pooling" not in stored_keys:
        absent = ADDED_OPTIONS.keys() - stored_keys
        recorded = {name: value for name, value in config.options().items() if name not in absent}
        vars(config).update(migrate_options(recorded, fields(config)))


def migrate_options(stored: Mapping[str, Any], declared: Iterable[Field[Any]]) -> dict[str, Any]:
    """The options that make this release do what the `stored` ones did. `declared` are `NHLoraConfig`'s fields."""
    owned = [item for item in declared if item.metadata.get("planner")]
    options: dict[str, Any] = {item.name: item.default for item in owned} | ADDED_OPTIONS | dict(stored)
    # Each of these selected the paper's planner by itself.
    is_learnt = options["head"] in HEADS and HEADS[options["head"]].trains_rows
    selects_paper = options["policy"] != "plan" or options["router"] != "centroid" or is_learnt
    if options["train_tasks"] == "auto" and selects_paper:
        options["train_tasks"] = "all"
    # The other planner's options had no effect, and would now be refused.
    other = "paper" if options["train_tasks"] == "auto" else "default"
    return options | {item.name: item.default for item in owned if item.metadata["planner"] == other}


def migrate_state(tensors: dict[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
    """Format 1 stored the whole scatter matrix in place of its upper triangle, and lacks two tensors."""
    scatter, quantiles = tensors.get(f"{prefix}moments.scatter"), tensors.get(f"{prefix}confidence.quantiles")
    if scatter is None or scatter.ndim != 2 or quantiles is None:
        return tensors
    added = {
        f"{prefix}moments.discounted": scatter.new_zeros(len(scatter)),
        f"{prefix}confidence.distances": torch.zeros_like(quantiles),
    }
    triangle = scatter[torch.ones_like(scatter, dtype=torch.bool).triu()]
    return added | tensors | {f"{prefix}moments.scatter": triangle}
