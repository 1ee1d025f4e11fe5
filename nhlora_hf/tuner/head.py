"""The growing cosine head (section 5.7), with the calibration folded into its tensors."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.tuner.config import NHLoraConfig
from nhlora_hf.tuner.layer import NHLoraLayer, Part

TRAINING_SCALE = 16.0
NORM_RANK = 128


class CosineHead(Part):
    centre: Tensor
    gain: Tensor
    basis: Tensor
    weight: Tensor
    scale: Tensor
    thresholds: Tensor

    def __init__(self, width: int, config: NHLoraConfig) -> None:
        super().__init__()
        features = width * (1 + config.head_grid**2)
        rank = min(NORM_RANK, features) if config.head == "calibrated" else 0
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("gain", torch.ones(features))
        self.register_buffer("basis", torch.zeros(rank, features))
        self.register_buffer("weight", torch.zeros(len(config.classes), features))
        self.register_buffer("scale", torch.tensor(TRAINING_SCALE))
        self.register_buffer("thresholds", torch.zeros(len(config.classes)))

    def standardise(self, features: Tensor) -> Tensor:
        return (features - self.centre) * self.gain

    def whiten(self, standardised: Tensor) -> Tensor:
        """A low-rank stand-in for the whitening. Only its norm is used, which cannot change a label."""
        basis = self.basis.float()
        return standardised - (standardised @ basis.T) @ basis

    def cosines(self, features: Tensor) -> Tensor:
        """[B, features] -> [B, classes]."""
        with torch.autocast(features.device.type, enabled=False):
            standardised = self.standardise(features.float())
            norm = self.whiten(standardised).norm(dim=1, keepdim=True).clamp_min(1e-6)
            return standardised @ self.weight.float().T / norm

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * self.cosines(features)

    def rejects(self, logits: Tensor) -> Tensor:
        """[B, classes] -> [B]: whether even the likeliest class falls short of its threshold."""
        best, rows = logits.max(dim=1)
        return best < self.scale * self.thresholds[rows]

    def grow(self, class_means: Tensor) -> None:
        """Imprint a row for each new class, leaving the old classes' logits as they are."""
        rows = self.whiten(F.normalize(self.whiten(self.standardise(class_means)), dim=1))
        self.weight = torch.cat([self.weight, rows])
        self.thresholds = torch.cat([self.thresholds, rows.new_full((len(rows),), -1.0)])


class Head(NHLoraLayer):
    """Sits at `model.classifier`. A head that the base brought answers only while adapters are off."""

    def __init__(self, base_layer: nn.Module | None, anchor: nn.Module) -> None:
        super().__init__(base_layer)
        self._anchor = (anchor,)  # in a tuple, so that it is no child of ours

    def device_of_base(self) -> torch.device:
        return next(self._anchor[0].parameters()).device

    def forward(self, features: Tensor) -> Any:
        return (self.base_layer if self.part is None else self.part)(features)
