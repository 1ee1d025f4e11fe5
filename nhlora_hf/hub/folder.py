"""An adapter folder: written whole or not at all, and read without trusting it."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft import PeftModel
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from nhlora_hf.errors import NHLoraError, first_line, require
from nhlora_hf.hub.card import model_card
from nhlora_hf.tuner.adapter import Adapter, Snapshot
from nhlora_hf.tuner.config import NHLoraConfig
from nhlora_hf.tuner.state import STATE_NAME

PROCESSOR_NAME = "preprocessor_config.json"
METHOD_CONFIG_NAME = "method_config.json"  # marks the folder of another method
CARD_NAME = "README.md"
INFERENCE_FILES = (CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, PROCESSOR_NAME)
FILES = (*INFERENCE_FILES, STATE_NAME, CARD_NAME)
MAX_JSON_BYTES = 2**24


def task_name(task: int) -> str:
    return f"task-{task:03d}"


def task_folders(run: Path) -> list[Path]:
    numbered = [folder for folder in run.glob("task-*") if folder.name.removeprefix("task-").isdecimal()]
    return sorted(numbered, key=lambda folder: int(folder.name.removeprefix("task-")))


def require_free(folder: Path) -> None:
    free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    require(free, f"{folder} already exists, and an adapter is never overwritten; choose another output_dir")


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    _flush(partial)
    partial.replace(path)


@contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """Gives a hidden folder to fill, which takes `folder`'s name once all of it is on disk."""
    folder = folder.resolve()
    require_free(folder)
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
        for path in partial.iterdir():
            _flush(path)
        partial.replace(folder)
    except SafetensorError as error:
        raise OSError(f"cannot write {folder} ({first_line(error)})") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def save_adapter(model: PeftModel, processor: Any, folder: Path, results: dict[str, Any] | None = None) -> None:
    """The active adapter, whatever its name, with its state, preprocessing and card."""
    adapter = Adapter(model)
    require(adapter.config.task_index, "the adapter has learnt nothing yet, so there is nothing to save")
    with whole_folder(folder) as partial:
        adapter.saved_config().save_pretrained(str(partial))
        save_file(adapter.saved_tensors(), partial / SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})
        processor.to_json_file(partial / PROCESSOR_NAME)
        (partial / CARD_NAME).write_text(model_card(adapter.config, adapter.state.log, results), encoding="utf-8")
        for name in FILES:
            shutil.copymode(partial / CONFIG_NAME, partial / name)  # safetensors writes for its owner alone


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def read_json(path: Path) -> dict[str, Any]:
    require(path.is_file(), f"{path.parent} has no {path.name}; give the folder of a whole NH-LoRA adapter")
    require(path.stat().st_size <= MAX_JSON_BYTES, f"{path} is over the limit of {MAX_JSON_BYTES} bytes")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise NHLoraError(f"{path} is damaged ({first_line(error)}); copy or download the adapter again") from error
    require(isinstance(content, dict), f"{path} is damaged; copy or download the adapter again")
    return content


def read_config(folder: Path) -> NHLoraConfig:
    fields = read_json(folder / CONFIG_NAME)
    require(
        fields.get("peft_type") == "NHLORA", f"{folder} holds a {fields.get('peft_type')!r:.20} adapter, not NH-LoRA"
    )
    return NHLoraConfig.from_fields(fields, folder)


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise NHLoraError(f"{path} is missing or damaged ({first_line(error)}); copy or download it again") from error


def read_snapshot(folder: Path) -> Snapshot:
    return Snapshot(read_config(folder), read_tensors(folder / SAFETENSORS_WEIGHTS_NAME))
