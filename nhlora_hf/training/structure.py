"""`Structure`: the planner and the rank gates as they train during one task, with their losses."""

import torch
from torch import Tensor, nn

from nhlora_hf.plasticity.boundary import Boundary
from nhlora_hf.plasticity.growth import Growth
from nhlora_hf.plasticity.history import SIGNALS
from nhlora_hf.plasticity.plan import BOOTSTRAP
from nhlora_hf.training import losses
from nhlora_hf.training.rank_gates import RankGates


class Structure(nn.Module):
    def __init__(self, boundary: Boundary) -> None:
        super().__init__()
        self.boundary, self.config = boundary, boundary.adapter.config
        self.growths = boundary.adaptation.growths if boundary.adaptation else []
        self.gates = RankGates(self.growths).to(boundary.adapter.device)
        self.gates.requires_grad_(len(self.gates.logits) > 0 and self.config.dynamic_rank)
        self.planner = boundary.memory.planner if self.growths else nn.Identity()

    def go_live(self) -> dict[str, Tensor]:
        """Put the planner's gates and the rank masks into the forward pass. Returns their losses, unweighted."""
        if self.boundary.adaptation is None:
            return {}
        with torch.autocast(self.gates.logits.device.type, enabled=False):
            signals, masks = self.boundary.adaptation.signals(), self.gates.masks()
            overlap = signals.new_zeros(())
            for growth, gate, mask in zip(self.growths, signals[:, SIGNALS.index("gate")], masks, strict=True):
                decision, routes = growth.decision, growth.bank.routes
                routes.live_gate = gate if decision.trains_core else None
                routes.live_masks = {} if decision.slot is None else {decision.slot: mask}
                if len(growth.bank.ranks) > 1:
                    overlap = overlap + sum(self._overlaps(growth, mask.detach()))
        novelty, conflict = (signals[:, SIGNALS.index(name)] for name in ("novelty", "conflict"))
        # Times zero and not left out, so that DDP sees a gradient for every weight of the planner.
        planned = self.growths[0].decision.action != BOOTSTRAP
        growth_term = losses.growth(novelty, conflict) * planned
        return {"orthogonality": overlap, "rank": losses.rank(masks), "growth": growth_term}

    def go_still(self) -> list[Tensor]:
        """Returns the rank masks that training left."""
        for growth in self.growths:
            growth.bank.routes.live_gate, growth.bank.routes.live_masks = None, {}
        return self.gates.masks() if self.growths else []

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
