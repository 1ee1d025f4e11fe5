"""The files of an NH-LoRA adapter: PEFT's two, the continual state, and a model card."""

from pathlib import Path
from typing import Any

from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file

from nhlora_hf.errors import require
from nhlora_hf.locations import locate_base
from nhlora_hf.storage.card import model_card
from nhlora_hf.storage.folder import CARD_NAME, MAX_JSON_BYTES, read_json, read_tensors
from nhlora_hf.tuner.adapter import Adapter, Snapshot
from nhlora_hf.tuner.config import NHLoraConfig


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
