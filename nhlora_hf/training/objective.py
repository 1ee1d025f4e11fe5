"""`Objective`: what trains beside the adapter during one task, and the losses that train it all."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.plasticity.boundary import Boundary
from nhlora_hf.plasticity.growth import Growth
from nhlora_hf.plasticity.history import SIGNALS
from nhlora_hf.plasticity.plan import BOOTSTRAP, FREEZE
from nhlora_hf.training import losses
from nhlora_hf.training.rank_gates import RankGates
from nhlora_hf.tuner.head import TRAINING_SCALE

TERMS = ("classification", "kd", "feature", "orthogonality", "rank", "growth", "balance")


class Objective(nn.Module):
    def __init__(self, boundary: Boundary) -> None:
        super().__init__()
        self.boundary, self.config = boundary, boundary.adapter.config
        self.growths = boundary.adaptation.growths if boundary.adaptation else []
        self.rows = nn.Parameter(boundary.own_rows.clone())
        self.gates = RankGates(self.growths).to(self.rows.device)
        self.gates.requires_grad_(len(self.gates.logits) > 0 and self.config.dynamic_rank)
        self.planner = boundary.memory.planner if self.growths else nn.Identity()

        frozen = sum(growth.decision.action == FREEZE for growth in self.growths) / max(len(self.growths), 1)
        retention = 1 + (self.config.strong_retention - 1) * frozen
        self.weights = {"classification": 1.0} | {name: getattr(self.config, f"{name}_weight") for name in TERMS[1:]}
        self.weights["kd"] *= retention
        self.weights["feature"] *= retention

    def terms(self, model: Any, prefix: Tensor, labels: Tensor, indices: Tensor) -> dict[str, Tensor]:
        """Each loss, unweighted. `labels` count within the task. `model` may be wrapped for DDP."""
        boundary = self.boundary
        terms = dict.fromkeys(TERMS, self.rows.new_zeros(()))
        signals, masks = self._go_live()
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
                terms["feature"] = losses.feature_retention(encoding["retained"], taught[1])
            if signals is not None:
                terms |= self._structure_terms(signals, masks, encoding["pooled"])
        return terms

    def _go_live(self) -> tuple[Tensor | None, list[Tensor]]:
        """Put the planner's gates and the rank masks into the forward pass."""
        if self.boundary.adaptation is None:
            return None, []
        with torch.autocast(self.rows.device.type, enabled=False):
            signals, masks = self.boundary.adaptation.signals(), self.gates.masks()
        for growth, gate, mask in zip(self.growths, signals[:, SIGNALS.index("gate")], masks, strict=True):
            decision, routes = growth.decision, growth.bank.routes
            routes.live_gate = gate if decision.trains_core else None
            routes.live_masks = {} if decision.slot is None else {decision.slot: mask}
        return signals, masks

    def go_still(self) -> None:
        for growth in self.growths:
            growth.bank.routes.live_gate, growth.bank.routes.live_masks = None, {}

    def _structure_terms(self, signals: Tensor, masks: list[Tensor], pooled: Tensor) -> dict[str, Tensor]:
        novelty, conflict = (signals[:, SIGNALS.index(name)] for name in ("novelty", "conflict"))
        # Times zero and not left out, so that DDP sees a gradient for every weight of the planner.
        planned = self.growths[0].decision.action != BOOTSTRAP
        overlap = balance = signals.new_zeros(())
        for growth, mask, inputs in zip(self.growths, masks, pooled.unbind(dim=1), strict=True):
            if len(growth.bank.ranks) > 1:
                overlap = overlap + sum(self._overlaps(growth, mask.detach()))
                if growth.bank.routes.learnt:
                    balance = balance + losses.balance(growth.bank.routes.weights(inputs))
        growth_term = losses.growth(novelty, conflict) * planned
        return {"orthogonality": overlap, "rank": losses.rank(masks), "growth": growth_term, "balance": balance}

    def _overlaps(self, growth: Growth, mask: Tensor) -> list[Tensor]:
        slot = growth.decision.slot
        if slot is None:
            return []
        overlaps = []
        for layer, (start, _) in zip(growth.bank.layers, growth.start.slots[slot], strict=True):
            down = layer.slot_A[slot]
            if self.config.copy_nearest_slot:  # a copy overlaps its source on purpose: count only what is added
                down = torch.cat([(down - start)[: growth.old_ranks], down[growth.old_ranks :]])
            others = torch.cat([other for index, other in enumerate(layer.slot_A) if index != slot])
            overlaps.append(losses.orthogonality(down * mask[:, None], others))
        return overlaps
