"""An adapter folder: written whole or not at all, and read without trusting it."""

import json
import shutil
from pathlib import Path
from typing import Any

from peft import PeftModel
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from nhlora_hf.errors import NHLoraError, first_line, require
from nhlora_hf.hub.card import model_card
from nhlora_hf.hub.delivery import deliver as deliver
from nhlora_hf.hub.delivery import require_free as require_free
from nhlora_hf.hub.delivery import require_writable as require_writable
from nhlora_hf.hub.delivery import whole_folder as whole_folder
from nhlora_hf.hub.delivery import work_folder as work_folder
from nhlora_hf.hub.delivery import write_whole as write_whole
from nhlora_hf.locations import locate_base
from nhlora_hf.tuner.adapter import Adapter, Snapshot
from nhlora_hf.tuner.config import MAX_CLASSES, NHLoraConfig
from nhlora_hf.tuner.state import STATE_NAME

PROCESSOR_NAME = "preprocessor_config.json"
METHOD_CONFIG_NAME = "method_config.json"  # marks the folder of another method
CARD_NAME = "README.md"
INFERENCE_FILES = (CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, PROCESSOR_NAME)
FILES = (*INFERENCE_FILES, STATE_NAME, CARD_NAME)
MAX_JSON_BYTES = 2**24
MAX_IMAGE_SIZE = 1024


def task_name(task: int) -> str:
    return f"task-{task:03d}"


def task_folders(run: Path) -> list[Path]:
    numbered = [folder for folder in run.glob("task-*") if folder.name.removeprefix("task-").isdecimal()]
    return sorted(numbered, key=lambda folder: int(folder.name.removeprefix("task-")))


def require_storable(classes: list[str], processor: Any) -> None:
    """Refuse classes or preprocessing that could be saved but not loaded. It is cheap enough to ask before training.

    Args:
        classes: Every class that the adapter will know.
        processor: Its image processor.
    """
    require(len(classes) <= MAX_CLASSES, f"an adapter holds at most {MAX_CLASSES} classes, not {len(classes)}")
    size = len(json.dumps(classes)) + 32 * len(classes) + 2**16  # with each class's id and row, and the options
    require(
        size <= MAX_JSON_BYTES,
        f"these class names need a config of about {size} bytes, and the limit is {MAX_JSON_BYTES}; shorten them",
    )
    require_image_size(json.loads(processor.to_json_string()), "the image processor")


def require_image_size(fields: dict[str, Any], owner: str) -> None:
    """Refuse preprocessing whose images are past the limit.

    Args:
        fields: The contents of a preprocessor_config.json.
        owner: Whose they are, for the message.
    """
    sizes = [fields.get(key) for key in ("size", "crop_size", "pad_size")]
    sides = [side for size in sizes for side in (size.values() if isinstance(size, dict) else [size])]
    require(
        all(side is None or (isinstance(side, int) and 0 < side <= MAX_IMAGE_SIZE) for side in sides),
        f"{owner} declares an image size outside 1 to {MAX_IMAGE_SIZE}",
    )


def save_adapter(model: PeftModel, processor: Any, folder: Path, results: dict[str, Any] | None = None) -> None:
    """Write the active adapter, whatever its name, with its state, preprocessing and card.

    Args:
        model: The adapted model.
        processor: Its image processor.
        folder: A free folder.
        results: The contents of its run's `results.json`, for the card.
    """
    adapter = Adapter(model)
    require(adapter.config.task_index, "the adapter has learnt nothing yet, so there is nothing to save")
    require_storable(adapter.config.classes, processor)
    config = adapter.saved_config()
    config.revision = getattr(adapter.model.config, "_commit_hash", config.revision)  # as `load_backbone` pinned it
    NHLoraConfig.from_fields(config.to_dict(), folder)  # what loading would refuse
    with whole_folder(folder) as partial:
        config.save_pretrained(str(partial))
        size = (partial / CONFIG_NAME).stat().st_size
        require(size <= MAX_JSON_BYTES, f"{CONFIG_NAME} would pass {MAX_JSON_BYTES} bytes; shorten the class names")
        save_file(adapter.saved_tensors(), partial / SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})
        processor.to_json_file(partial / PROCESSOR_NAME)
        (partial / CARD_NAME).write_text(model_card(adapter.config, adapter.state.log, results), encoding="utf-8")
        for name in FILES:
            shutil.copymode(partial / CONFIG_NAME, partial / name)  # safetensors writes for its owner alone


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
    """An adapter's config, checked.

    Args:
        folder: The adapter's folder.
    """
    fields = read_json(folder / CONFIG_NAME)
    require(
        fields.get("peft_type") == "NHLORA", f"{folder} holds a {fields.get('peft_type')!r:.20} adapter, not NH-LoRA"
    )
    config = NHLoraConfig.from_fields(fields, folder)
    if base := config.base_model_name_or_path:
        config.base_model_name_or_path = locate_base(base, config.base_fingerprint, folder)
    return config


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise NHLoraError(f"{path} is missing or damaged ({first_line(error)}); copy or download it again") from error


def read_snapshot(folder: Path) -> Snapshot:
    return Snapshot(read_config(folder), read_tensors(folder / SAFETENSORS_WEIGHTS_NAME))
