"""Straight-through gates on a slot's new ranks, which give the rank penalty a gradient."""

import torch
from torch import Tensor, nn

from nhlora_hf.methods.nhlora.growth import Growth

OPEN_LOGIT = 0.25


class RankGates(nn.Module):
    def __init__(self, growths: list[Growth]) -> None:
        super().__init__()
        self.growths = growths
        self.logits = nn.Parameter(torch.full((sum(growth.decision.new_ranks for growth in growths),), OPEN_LOGIT))
        self._held: list[tuple[Tensor, Tensor, Tensor]] = []

    def masks(self) -> list[Tensor]:
        """For each block, the training slot's mask: exactly 0 or 1, with a sigmoid's gradient."""
        soft = self.logits.sigmoid()
        gates = ((self.logits > 0) + (soft - soft.detach())).split([g.decision.new_ranks for g in self.growths])
        return [torch.cat([new.new_ones(g.old_ranks), new]) for g, new in zip(self.growths, gates, strict=True)]

    def guard(self, optimizer: torch.optim.Optimizer) -> None:
        """A masked rank has no gradient, but momentum and weight decay would still move it."""
        optimizer.register_step_pre_hook(lambda *_: self._hold())
        optimizer.register_step_post_hook(lambda *_: self._put_back())

    @torch.no_grad()
    def _hold(self) -> None:
        self._held = []
        for growth, mask in zip(self.growths, self.masks(), strict=True):
            if growth.decision.slot is not None and growth.decision.new_ranks:
                for a, b in growth.bank.slot(growth.decision.slot):
                    self._held += [(a, a.clone(), mask[:, None] > 0), (b, b.clone(), mask > 0)]

    @torch.no_grad()
    def _put_back(self) -> None:
        for factor, before, active in self._held:
            factor.copy_(torch.where(active, factor, before))
