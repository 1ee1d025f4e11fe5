"""A saved folder, as a model on its backbone and an image processor."""

from pathlib import Path
from typing import Any

from peft import PeftModel, set_peft_model_state_dict

from nhlora_hf.backbones.loading import load_backbone
from nhlora_hf.backbones.registry import backbone_of
from nhlora_hf.backbones.signature import require_same_base, signature
from nhlora_hf.errors import require
from nhlora_hf.fields import check_type
from nhlora_hf.learning.processors import keep_processor
from nhlora_hf.storage.adapter_format import read_snapshot
from nhlora_hf.storage.download import Located
from nhlora_hf.storage.folder import METHOD_CONFIG_NAME, fetch_adapter, saved_processor
from nhlora_hf.storage.method_format import read_method_config


def load_model(adapter: str | Path | Located, base_model: str | None, **hub: Any) -> tuple[Any, Any]:
    """`hub` are options for fetching an adapter's base model, such as `token`."""
    folder, state = fetch_adapter(adapter)
    if (folder / METHOD_CONFIG_NAME).exists():
        method, processor = _load_method(folder, base_model), saved_processor(folder)
        keep_processor(method, processor)
        return method, processor
    adapter = adapter.location if isinstance(adapter, Located) else adapter
    snapshot, processor = read_snapshot(folder), saved_processor(folder)
    config = snapshot.config
    require(config.task_index and config.classes, f"{adapter} has learnt no class")
    require(base_model or config.base_model_name_or_path, f"{adapter} does not name its base model; give base_model")
    backbone = load_backbone(str(base_model or config.base_model_name_or_path), config.revision, **hub)
    config.state_source = state
    model = PeftModel(backbone, config)
    model.active_peft_config.base_model_name_or_path = backbone.name_or_path
    set_peft_model_state_dict(model, snapshot.tensors)
    return model, processor


def _load_method(folder: Path, base_model: str | None) -> Any:
    from nhlora_hf.bench.registry import get_method  # it imports every baseline

    config = read_method_config(folder)
    kind, base = get_method(config["method"]), str(base_model or config["base_model"])
    require(base, f"{folder} does not name its base model; give base_model")
    backbone = load_backbone(base, config.get("base_revision"))
    stored, found = config.get("base_signature", {}), signature(backbone_of(backbone))
    check_type("base_signature", stored, dict[str, str])
    method = kind(backbone, **config["method_args"])
    require(
        method.base_fingerprint == config["base_fingerprint"],
        f"wrong base model: {folder} was trained on {config['base_model']} with fingerprint "
        f"{config['base_fingerprint']}, but {base} has {method.base_fingerprint}; load the base it was trained on",
    )
    require_same_base(stored, found, config["base_model"], base)
    method.read_files(folder)
    return method
