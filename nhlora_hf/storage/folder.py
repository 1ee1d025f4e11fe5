"""A model's folder: written whole or not at all, and read without trusting it."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

import transformers
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from nhlora_hf.data.preprocessing import PROCESSOR_NAME, require_image_size, require_one_size
from nhlora_hf.defaults import INFERENCE_FILES, STATE_NAME
from nhlora_hf.errors import as_user_error, require
from nhlora_hf.locations import locate_base
from nhlora_hf.storage.card import model_card
from nhlora_hf.storage.delivery import atomic_directory
from nhlora_hf.storage.download import Located, locate_adapter
from nhlora_hf.tuner.adapter import Adapter, Snapshot
from nhlora_hf.tuner.config import MAX_CLASSES, NHLoraConfig
from nhlora_hf.tuner.state import StateSource

logger = logging.getLogger(__name__)

METHOD_CONFIG_NAME = "method_config.json"  # marks the folder of another method
CARD_NAME = "README.md"
FILES = (*INFERENCE_FILES, STATE_NAME, CARD_NAME)
FETCH_AGAIN = "copy or download the adapter again"
MAX_JSON_BYTES = 2**24


def task_name(task: int) -> str:
    return f"task-{task:03d}"


def fetch_adapter(location: str | Path | Located) -> tuple[Path, StateSource]:
    """An adapter's folder on this machine, and the way to its continual state. It warns of a version that may be old.

    Args:
        location: A folder, `user/repo` or `user/repo@revision`, or what `locate_adapter` made of one.
    """
    folder, repo, stale = location if isinstance(location, Located) else locate_adapter(location)
    state = (
        StateSource.stored(repo, None, {"revision": folder.name}) if repo else StateSource.stored(str(folder), None, {})
    )
    state.stale = stale
    if stale:
        logger.warning("%s", stale)
    return folder, state


def require_current(state: StateSource) -> None:
    """Refuse to build on a cached version of an adapter when the Hub may have a newer one.

    Args:
        state: The `state_source` of the adapter's config.
    """
    require(
        not state.stale,
        f"{state.stale}. A version made from it could lack newer tasks. To use it anyway, add its tag or commit to the "
        "name, as in user/repo@task-003, or set HF_HUB_OFFLINE=1",
    )


def require_storable(classes: list[str], processor: Any) -> None:
    """Refuse classes or preprocessing that could be saved but not loaded. It is cheap enough to ask before training."""
    require(len(classes) <= MAX_CLASSES, f"an adapter holds at most {MAX_CLASSES} classes, not {len(classes)}")
    size = len(json.dumps(classes)) + 32 * len(classes) + 2**16  # with each class's id and row, and the options
    require(
        size <= MAX_JSON_BYTES,
        f"these class names need a config of about {size} bytes, and the limit is {MAX_JSON_BYTES}; shorten them",
    )
    require_image_size(json.loads(processor.to_json_string()), "the image processor")


def save_model(method: Any, processor: Any, folder: Path, results: dict[str, Any] | None = None) -> None:
    """Write any method's folder, whole or not at all.

    Args:
        method: A `ContinualMethod`, which writes its own files.
        processor: Its image processor.
        folder: A free folder.
        results: The contents of its run's `results.json`, for the card.
    """
    require(method.log, "the model has learnt nothing yet, so there is nothing to save")
    require_storable(method.classes, processor)
    with atomic_directory(folder) as partial:
        processor.to_json_file(partial / PROCESSOR_NAME)
        method.write_files(partial, results)
        for path in partial.glob("*.safetensors"):
            shutil.copymode(partial / PROCESSOR_NAME, path)  # safetensors writes for its owner alone


def read_json(path: Path) -> dict[str, Any]:
    require(path.is_file(), f"{path.parent} has no {path.name}; give the folder of a whole NH-LoRA adapter")
    require(path.stat().st_size <= MAX_JSON_BYTES, f"{path} is over the limit of {MAX_JSON_BYTES} bytes")
    with as_user_error(f"{path} is damaged", ValueError, RecursionError, advice=FETCH_AGAIN):
        content = json.loads(path.read_bytes())
    require(isinstance(content, dict), f"{path} is damaged; {FETCH_AGAIN}")
    return content


def read_tensors(path: Path) -> dict[str, Tensor]:
    advice = "copy or download it again"
    with as_user_error(f"{path} is missing or damaged", SafetensorError, FileNotFoundError, advice=advice):
        return load_file(path)


def saved_processor(folder: Path) -> Any:
    """The preprocessing that an adapter was trained with."""
    path = folder / PROCESSOR_NAME
    fields = read_json(path)
    require_image_size(fields, str(path))
    kind = str(fields.get("image_processor_type")).removesuffix("Fast").removesuffix("Pil")
    require(
        kind.endswith("ImageProcessor") and hasattr(transformers, f"{kind}Pil"),
        f"{path} names {kind!r:.40}, which is not one of transformers' image processors",
    )
    with as_user_error(f"{path} is damaged", Exception, advice=FETCH_AGAIN):
        processor = getattr(transformers, f"{kind}Pil").from_dict(fields)
        require_one_size(processor)
    return processor


def write_adapter(adapter: Adapter, folder: Path, results: dict[str, Any] | None) -> None:
    config = adapter.saved_config()
    config.revision = getattr(adapter.model.config, "_commit_hash", config.revision)  # as `load_backbone` pinned it
    NHLoraConfig.from_fields(config.to_dict(), folder)  # what loading would refuse
    config.save_pretrained(str(folder))
    size = (folder / CONFIG_NAME).stat().st_size
    require(size <= MAX_JSON_BYTES, f"{CONFIG_NAME} would pass {MAX_JSON_BYTES} bytes; shorten the class names")
    save_file(adapter.saved_tensors(), folder / SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})
    (folder / CARD_NAME).write_text(model_card(adapter.config, adapter.state.log, results), encoding="utf-8")


def read_config(folder: Path) -> NHLoraConfig:
    """An adapter's config, checked."""
    fields = read_json(folder / CONFIG_NAME)
    require(
        fields.get("peft_type") == "NHLORA", f"{folder} holds a {fields.get('peft_type')!r:.20} adapter, not NH-LoRA"
    )
    config = NHLoraConfig.from_fields(fields, folder)
    if base := config.base_model_name_or_path:
        config.base_model_name_or_path = locate_base(base, config.base_fingerprint, folder)
    return config


def read_snapshot(folder: Path) -> Snapshot:
    return Snapshot(read_config(folder), read_tensors(folder / SAFETENSORS_WEIGHTS_NAME))
