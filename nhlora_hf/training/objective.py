"""`Objective`: what trains beside the adapter during one task, and the losses that train it all."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.distributed import gather
from nhlora_hf.plasticity.boundary import Boundary
from nhlora_hf.plasticity.plan import FREEZE
from nhlora_hf.training import losses
from nhlora_hf.training.structure import Structure
from nhlora_hf.tuner.head import TRAINING_SCALE

TERMS = ("classification", "kd", "feature", "orthogonality", "rank", "growth", "balance")


class Objective(Structure):
    def __init__(self, boundary: Boundary) -> None:
        super().__init__(boundary)
        # Without labels the rows are the stored means, and it is the images that must move.
        self.rows = nn.Parameter(boundary.own_rows.clone(), requires_grad=not boundary.task.unlabeled)
        predicts = self.config.retention == "predictor" and boundary.teacher is not None
        self.predictor = _correction(self.rows.shape[1]).to(self.rows.device) if predicts else None

        frozen = sum(growth.decision.action == FREEZE for growth in self.growths) / max(len(self.growths), 1)
        retention = 1 + (self.config.strong_retention - 1) * frozen
        self.weights = {"classification": 1.0} | {name: getattr(self.config, f"{name}_weight") for name in TERMS[1:]}
        self.weights["kd"] *= retention
        self.weights["feature"] *= retention

    def terms(self, model: Any, prefix: Tensor, labels: Tensor, indices: Tensor) -> dict[str, Tensor]:
        """Each loss, unweighted. `labels` count within the task. `model` may be wrapped for DDP."""
        boundary = self.boundary
        terms = dict.fromkeys(TERMS, self.rows.new_zeros(())) | self.go_live()
        taught = boundary.teacher(indices, prefix) if boundary.teacher else None
        encoding = model(prefix=prefix)
        with torch.autocast(prefix.device.type, enabled=False):
            own = TRAINING_SCALE * encoding["token"] @ F.normalize(self.rows, dim=1).T
            others = TRAINING_SCALE * encoding["token"] @ boundary.other_rows.T
            logits = own if boundary.local_loss else torch.cat([own, others], dim=1)
            terms["classification"] = losses.classification(logits, labels, TRAINING_SCALE * self.config.margin)
            if taught is not None:
                targets = TRAINING_SCALE * taught[0] @ boundary.other_rows.T
                terms["kd"] = losses.distillation(others, targets, self.config.kd_temperature)
                terms["feature"] = self._retention(encoding["retained"], taught[1])
            for growth, inputs in zip(self.growths, encoding["pooled"].unbind(dim=1), strict=False):
                if len(growth.bank.ranks) > 1 and growth.bank.routes.learnt:
                    terms["balance"] = terms["balance"] + losses.balance(growth.bank.routes.weights(inputs))
        return terms

    def _retention(self, student: Tensor, teacher: Tensor) -> Tensor:
        """[B, retention layers, d]."""
        if self.config.retention == "relations":
            layers = zip(gather(student).unbind(dim=1), gather(teacher).unbind(dim=1), strict=True)
            return torch.stack([losses.relation_distillation(*pair) for pair in layers]).sum()
        if self.predictor is not None:
            student = F.normalize(student + self.predictor(student), dim=2)
        return losses.feature_retention(student, teacher)


def _correction(width: int) -> nn.Module:
    """CaSSLe's predictor, less the identity. It starts at zero, since each task gets a new one."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        first, last = nn.Linear(width, width), nn.Linear(width, width, bias=False)
    nn.init.zeros_(last.weight)
    return nn.Sequential(first, nn.ReLU(), last)
