"""The folder of a `Method`: a config, what prediction needs, and what only further learning needs."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from safetensors.torch import save_file
from torch import Tensor

from nhlora_hf.defaults import STATE_NAME
from nhlora_hf.errors import matches, require
from nhlora_hf.locations import locate_base
from nhlora_hf.storage.folder import MAX_JSON_BYTES, METHOD_CONFIG_NAME, read_json, read_tensors
from nhlora_hf.storage.migrate import with_released_options
from nhlora_hf.tuner.migrate import migrate_state
from nhlora_hf.tuner.state import LOG_KEY, TaskRecord, log_tensor, read_log

METHOD_FORMAT_VERSION = 2
METHOD_WEIGHTS_NAME = "method_model.safetensors"
STATE_PREFIX = "memory.nhlora."  # of the continual state of a method that runs on NH-LoRA's adapters


class MethodConfig(TypedDict):
    format_version: int
    method: str
    method_args: dict[str, Any]
    base_model: str
    base_revision: NotRequired[str | None]
    base_fingerprint: str
    tasks: list[TaskRecord]


@dataclass
class MethodState:
    log: list[Any]
    tensors: dict[str, Tensor]
    replay: dict[str, Tensor] = field(default_factory=dict)


def is_memory(key: str) -> bool:
    return "memory" in key.split(".")


def write_method(folder: Path, settings: dict[str, Any], state: MethodState) -> None:
    """`settings` are the other keys of `MethodConfig`. A log that is too long for the config goes with the weights."""
    config = {"format_version": METHOD_FORMAT_VERSION, **settings, "tasks": state.log}
    tensors = {key: tensor.cpu().contiguous() for key, tensor in state.tensors.items()}
    if len(json.dumps(config, indent=1)) > MAX_JSON_BYTES:
        del config["tasks"]
        tensors[LOG_KEY] = log_tensor(state.log)
    (folder / METHOD_CONFIG_NAME).write_bytes(json.dumps(config, indent=1).encode())
    for name, wanted in [(METHOD_WEIGHTS_NAME, False), (STATE_NAME, True)]:
        save_file({key: tensor for key, tensor in tensors.items() if is_memory(key) == wanted}, folder / name)


def read_method_config(folder: Path) -> dict[str, Any]:
    """A method's config, checked, with its `tasks` wherever they are stored."""
    path = folder / METHOD_CONFIG_NAME
    config = read_json(path)
    newer = isinstance(version := config.get("format_version"), int) and version > METHOD_FORMAT_VERSION
    require(not newer, f"{folder} was written by a newer release; upgrade nhlora-hf")
    if "tasks" not in config:
        config["tasks"] = read_log(folder / METHOD_WEIGHTS_NAME)
    require(matches(config, MethodConfig) and config["tasks"], f"{path} is damaged; copy the folder again")
    config["method_args"] = with_released_options(config)
    return config | {"base_model": locate_base(config["base_model"], config["base_fingerprint"], folder)}


def read_method_state(folder: Path) -> MethodState:
    """The log and the tensors of a saved method."""
    tensors = read_tensors(folder / METHOD_WEIGHTS_NAME) | read_tensors(folder / STATE_NAME)
    tensors.pop(LOG_KEY, None)
    return MethodState(read_method_config(folder)["tasks"], migrate_state(tensors, STATE_PREFIX))
