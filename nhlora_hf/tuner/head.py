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
        self.register_buffer("weight", torch.zeros(len(config.row_names), features))
        self.register_buffer("scale", torch.tensor(TRAINING_SCALE))
        self.register_buffer("thresholds", torch.zeros(len(config.row_names)))
        self.group_rows(config.row_classes)

    def group_rows(self, row_classes: list[int]) -> None:
        """`members` [classes, most rows] lists each class's rows, padded with -1. None if no class was merged."""
        groups: list[list[int]] = [[] for _ in set(row_classes)]
        for row, owner in enumerate(row_classes):
            groups[owner].append(row)
        most = max(map(len, groups), default=0)
        padded = [rows + [-1] * (most - len(rows)) for rows in groups]
        self.members = torch.tensor(padded, device="cpu") if groups else None

    def standardise(self, features: Tensor) -> Tensor:
        return (features - self.centre) * self.gain

    def whiten(self, standardised: Tensor) -> Tensor:
        """A low-rank stand-in for the whitening. Only its norm is used, which cannot change a label."""
        basis = self.basis.float()
        return standardised - (standardised @ basis.T) @ basis

    def cosines(self, features: Tensor) -> Tensor:
        """[B, features] -> [B, rows]."""
        with torch.autocast(features.device.type, enabled=False):
            standardised = self.standardise(features.float())
            norm = self.whiten(standardised).norm(dim=1, keepdim=True).clamp_min(1e-6)
            return standardised @ self.weight.float().T / norm

    def forward(self, features: Tensor) -> Tensor:
        """[B, features] -> [B, classes]. A merged class's probability is the sum of its parts'."""
        logits = self.scale * self.cosines(features)
        if self.members is None:
            return logits
        return F.pad(logits, (0, 1), value=-torch.inf)[:, self.members.to(logits.device)].logsumexp(dim=2)

    def rejects(self, logits: Tensor) -> Tensor:
        """[B, classes] -> [B]: whether even the likeliest class falls short of its threshold."""
        (best, classes), thresholds = logits.max(dim=1), self.thresholds
        if self.members is not None:
            thresholds = F.pad(thresholds, (0, 1), value=torch.inf)[self.members.to(logits.device)].amin(dim=1)
        return best < self.scale * thresholds[classes]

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
