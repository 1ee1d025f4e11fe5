"""The folder of a `Method`: a config, what prediction needs, and what only further learning needs."""

import dataclasses
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from safetensors.torch import save_file
from torch import Tensor

from nhlora_hf.errors import require, shortlist
from nhlora_hf.fields import matches
from nhlora_hf.hub.folder import (
    MAX_JSON_BYTES,
    METHOD_CONFIG_NAME,
    PROCESSOR_NAME,
    read_json,
    read_tensors,
    require_image_size,
    whole_folder,
)
from nhlora_hf.locations import locate_base, remember_base
from nhlora_hf.methods.method import Method
from nhlora_hf.methods.registry import name_of
from nhlora_hf.tuner.log import TaskRecord
from nhlora_hf.tuner.state import LOG_KEY, STATE_NAME, log_tensor, read_log

FORMAT_VERSION = 1
METHOD_WEIGHTS_NAME = "method_model.safetensors"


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


def save_method(method: Method, processor: Any, folder: Path) -> None:
    """Write a method's folder. A log that is too long for the config goes with the weights.

    Args:
        method: The model.
        processor: Its image processor.
        folder: A free folder.
    """
    require_image_size(json.loads(processor.to_json_string()), "the image processor")
    require(method.log, "the model has learnt nothing yet, so there is nothing to save")
    config = {
        "format_version": FORMAT_VERSION,
        "method": name_of(method),
        "method_args": dataclasses.asdict(method.options),
        "base_model": remember_base(method.base.name_or_path, method.base_fingerprint),
        "base_revision": getattr(method.base.config, "_commit_hash", None),
        "base_fingerprint": method.base_fingerprint,
        "tasks": method.log,
    }
    tensors = {key: tensor.cpu().contiguous() for key, tensor in method.tensors().items()}
    if len(json.dumps(config, indent=1)) > MAX_JSON_BYTES:
        del config["tasks"]
        tensors[LOG_KEY] = log_tensor(method.log)
    with whole_folder(folder) as partial:
        (partial / METHOD_CONFIG_NAME).write_bytes(json.dumps(config, indent=1).encode())
        processor.to_json_file(partial / PROCESSOR_NAME)
        for name, wanted in [(METHOD_WEIGHTS_NAME, False), (STATE_NAME, True)]:
            save_file({key: tensor for key, tensor in tensors.items() if is_memory(key) == wanted}, partial / name)
            shutil.copymode(partial / METHOD_CONFIG_NAME, partial / name)


def read_method_config(folder: Path) -> dict[str, Any]:
    """A method's config, checked, with its `tasks` wherever they are stored.

    Args:
        folder: The method's folder.
    """
    path = folder / METHOD_CONFIG_NAME
    config = read_json(path)
    newer = isinstance(version := config.get("format_version"), int) and version > FORMAT_VERSION
    require(not newer, f"{folder} was written by a newer release; upgrade nhlora-hf")
    if "tasks" not in config:
        config["tasks"] = read_log(folder / METHOD_WEIGHTS_NAME)
    require(matches(config, MethodConfig) and config["tasks"], f"{path} is damaged; copy the folder again")
    return config | {"base_model": locate_base(config["base_model"], config["base_fingerprint"], folder)}


def load_state(folder: Path) -> MethodState:
    """The log and the tensors of a saved method.

    Args:
        folder: The method's folder.
    """
    tensors = read_tensors(folder / METHOD_WEIGHTS_NAME) | read_tensors(folder / STATE_NAME)
    tensors.pop(LOG_KEY, None)
    return MethodState(read_method_config(folder)["tasks"], tensors)


@torch.no_grad()
def restore(method: Method, state: MethodState) -> None:
    with torch.random.fork_rng(devices=[]):
        method.reset()
        for entry in state.log:
            method.admit(entry["classes"])
            method.log = [*method.log, entry]
        method.take_shape(state.log, state.tensors)
    method.replay = dict(state.replay)
    live, stored = method.tensors(), state.tensors

    def fits(key: str) -> bool:
        shaped = key in live and key in stored and live[key].shape == stored[key].shape
        return shaped and bool(stored[key].isfinite().all())

    wrong = sorted(key for key in {*live, *stored} if not fits(key))
    require(not wrong, f"the saved model is damaged at {shortlist(wrong, 3)}; copy the folder again")
    for key, tensor in live.items():
        tensor.copy_(stored[key])
