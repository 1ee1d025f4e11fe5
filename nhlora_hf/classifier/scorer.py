"""A classifier in torch, in the form that a compiled model and an export have too."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nhlora_hf.errors import require
from nhlora_hf.handler import Scored
from nhlora_hf.learning.interface import is_nhlora
from nhlora_hf.learning.open_task import method_of
from nhlora_hf.serving.rejection import Rejection
from nhlora_hf.serving.runtimes import Route, RoutedModel
from nhlora_hf.tuner.adapter import Adapter, eval_no_grad

BATCH_SIZE = 32
CPU_BATCH_PIXELS = 4 * 224**2  # for each thread. A larger batch falls out of a CPU's caches
GPU_BATCH_PIXELS = 8 * 224**2  # for each GB of its memory
MAX_GPU_BATCH = 256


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
