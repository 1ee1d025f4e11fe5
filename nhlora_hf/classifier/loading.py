"""A saved folder as a model in torch, and that model in the form that a compiled one and an export have too."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import PeftModel, set_peft_model_state_dict
from PIL import Image
from torch import Tensor

from nhlora_hf.backbones.families import backbone_of
from nhlora_hf.backbones.loading import load_backbone
from nhlora_hf.backbones.signature import require_same_base, signature
from nhlora_hf.errors import check_type, require
from nhlora_hf.handler import Scored
from nhlora_hf.learning.boundaries import keep_processor, method_of
from nhlora_hf.learning.interface import is_nhlora
from nhlora_hf.serving.rejection import Rejection
from nhlora_hf.serving.runtimes import Route, RoutedModel
from nhlora_hf.storage.download import Located
from nhlora_hf.storage.folder import METHOD_CONFIG_NAME, fetch_adapter, read_snapshot, saved_processor
from nhlora_hf.storage.method_format import read_method_config
from nhlora_hf.tuner.adapter import Adapter, eval_no_grad

BATCH_SIZE = 32
CPU_BATCH_PIXELS = 4 * 224**2  # for each thread. A larger batch falls out of a CPU's caches
GPU_BATCH_PIXELS = 8 * 224**2  # for each GB of its memory
MAX_GPU_BATCH = 256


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


class Scorer(RoutedModel):
    """Scores with `model` as it is, on its device."""

    def __init__(self, model: Any, processor: Any, precision: str = "float32") -> None:
        self.model, self.processor, self.route = model, processor, Route("torch", precision)
        self.classes, self.config = method_of(model).classes, processor.to_dict()
        self.rejection = Rejection(Adapter(model)) if is_nhlora(model) and self.classes else None
        self.config |= self.rejection.settings() if self.rejection else {}
        self.can_reject, self.has_rates = bool(self.rejection), bool(self.rejection and self.rejection.scores)

    def prepare(self, image: Image.Image) -> np.ndarray:
        return self.processor([image], return_tensors="pt")["pixel_values"][0].numpy()

    def batch_size(self, pixels: np.ndarray) -> int:
        device, budget, most = self.model.device, BATCH_SIZE * pixels[0].size, BATCH_SIZE
        if device.type == "cpu":
            budget = CPU_BATCH_PIXELS * torch.get_num_threads()
        elif device.type == "cuda":
            budget = GPU_BATCH_PIXELS * torch.cuda.get_device_properties(device).total_memory // 2**30
            most = MAX_GPU_BATCH
        return min(max(budget // pixels[0].size, 1), most)

    def score(self, pixels: np.ndarray) -> list[Scored]:
        require(self.classes, "this classifier has learnt no class yet")
        batch = self._on_device(pixels)
        with self._quietly():
            if self.rejection is None:
                outputs = {
                    "logits": self.model(pixel_values=batch).logits,
                    "rejected": torch.zeros(len(batch), dtype=torch.bool),
                }
            else:
                output = self.model(pixel_values=batch, output_features=True)
                outputs = {"logits": output.logits} | self.rejection(output)
        outputs["logits"] = outputs["logits"].float()
        return Scored.each({name: own.cpu().numpy() for name, own in outputs.items()})

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        """[B, width], each of length 1."""
        method = method_of(self.model)
        with self._quietly():
            features = method.probe_features(method.frozen_blocks(self._on_device(pixels))).float().cpu()
        return torch.nn.functional.normalize(features, dim=1).numpy()

    def _on_device(self, pixels: np.ndarray) -> Tensor:
        batch, device = torch.from_numpy(pixels), self.model.device
        return batch.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else batch.to(device)

    def _quietly(self) -> AbstractContextManager[Any]:
        """Other threads share the model, so its mode is left alone unless someone has set it to train."""
        return eval_no_grad(self.model) if self.model.training else torch.no_grad()
