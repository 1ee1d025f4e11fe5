"""One block's decision, and carrying it out: growing before training, then dropping ranks and damping after it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.learning import lowrank
from nhlora_hf.learning.input_statistics import InputStatistics, floored
from nhlora_hf.learning.state import BlockState
from nhlora_hf.tuner.bank import Bank, BankValues, LowRank
from nhlora_hf.tuner.config import NHLoraConfig

# The paper's actions.
BOOTSTRAP = "bootstrap"
REUSE = "reuse_shared"
EXPAND = "expand_rank_existing_slot"
OPEN = "open_new_slot"
FREEZE = "freeze_old_strong_retention"

ENOUGH_CLASSES = 8
ENOUGH_ERRORS = 0.1


@dataclass
class Decision:
    """What a plan says for one block."""

    action: str
    slot: int | None  # the one that takes the task's images. The number after the last slot's opens a new one
    source: int | None  # the slot that a new one copies
    new_ranks: int
    trains_slot: bool
    trains_core: bool
    signals: dict[str, float]  # novelty, conflict, rank_budget, consolidation and gate, and any others for the log

    @property
    def trains(self) -> bool:
        return self.trains_slot or self.trains_core

    def record(self, block: int) -> dict[str, Any]:
        """For the log."""
        choice = {"block": block, "action": self.action, "slot": self.slot}
        choice |= {"new_ranks": self.new_ranks, "trains_core": self.trains_core}
        return choice | {name: round(figure, 4) for name, figure in self.signals.items()}


def trust(classes: int, error_rate: float) -> float:
    """How much of its change a task may keep.

    Training on a few classes erases what tells other classes apart. That is worth it only if they were being confused.
    """
    return min(max(classes / ENOUGH_CLASSES, error_rate / ENOUGH_ERRORS), 1.0)


def place_keys(bank: Bank, slots: list[InputStatistics]) -> None:
    """Centroid routing reads the slots' statistics; learnt keys stay as they are."""
    if not bank.routes.learnt:
        for key, slot in zip(bank.routes.keys, slots, strict=True):
            key.copy_(slot.mean)
        bank.routes.variance = floored(torch.stack([slot.variance for slot in slots]).mean(dim=0))


def grow(bank: Bank, block: BlockState, decision: Decision, task: InputStatistics) -> "Growth":
    """Add the slot and the ranks that `decision` asks for, and unfreeze what is to train."""
    slot, values = decision.slot, bank.read()
    opened = slot == len(bank.ranks)
    if decision.trains_core:
        gate = values.gate.new_tensor(decision.signals["gate"])
        values.core = [(a, b * values.gate / gate) for a, b in values.core]  # so that the output does not jump
        values.gate = gate
    if opened:
        values.slots.append(bank.fresh(0) if decision.source is None else values.slots[decision.source])
        values.keys.append(F.normalize(bank.routes.query @ task.mean, dim=0) if bank.routes.learnt else task.mean)
    if slot is not None:
        values.slots[slot] = lowrank.add(values.slots[slot], bank.fresh(decision.new_ranks))
    bank.write(values)
    if opened:
        place_keys(bank, [*block.slots, task])
    bank.set_trainable(decision.trains_core, slot if decision.trains_slot else None, router=decision.trains)
    old_ranks = 0 if slot is None else bank.ranks[slot] - decision.new_ranks
    core_share = task.images / (task.images + block.core_images)
    return Growth(bank, block, decision, opened, values, old_ranks, core_share, [1.0] * len(bank.ranks))


@dataclass
class Growth:
    bank: Bank
    block: BlockState
    decision: Decision
    opened: bool  # whether its slot is new
    start: BankValues  # before training
    old_ranks: int  # that the slot had or copied
    core_share: float  # the task's, of all images that the core has trained on
    stability: list[float]  # equation 41, for each slot
    learnt_rank: float | None = None
    core_part: float = 0.0  # the core's share of the change that was kept

    @property
    def rank(self) -> int:
        """Of the slot, as grown."""
        return self.old_ranks + self.decision.new_ranks

    def damp(self, gate: Tensor, mask: Tensor, images: int, config: NHLoraConfig, trusted: float | None) -> None:
        """Drop the ranks that `mask` turns off, keep a share of the task's change, and freeze the block.

        A slot that has served n images keeps the share `trusted * images / (images + n)` of its change. The change in
        new ranks is scaled by `trusted` alone. With None, all of the change is kept.
        """
        values, start, slot = self.bank.read(), self.start, self.decision.slot
        damping = config.damping and trusted is not None
        trusted = 1.0 if trusted is None else trusted
        core_change = slot_change = 0.0
        if self.decision.trains_core:
            share = self.core_share * trusted if damping else 1.0
            values.gate = start.gate.lerp(gate, share)
            before, after = _scaled(start.core, start.gate / values.gate), _scaled(values.core, gate / values.gate)
            values.core = _between(before, after, gate.new_full((config.core_rank,), share))
            core_change = float(values.gate) * lowrank.norm(lowrank.add(values.core, before, (1.0, -1.0)))
            self.block.core_images += images
        if slot is not None:
            kept = mask > 0.5
            self._measure(slot, lowrank.take(values.slots[slot], kept))
            served = 0 if self.opened or not damping else self.block.slots[slot].images
            counted = max(images, config.damping_images)  # a small task has already taken few steps
            shares = torch.full_like(mask, counted / (counted + served))
            shares[self.old_ranks :] = 1
            if damping:
                shares *= trusted
            before, after = (lowrank.take(own.slots[slot], kept) for own in (start, values))
            values.slots[slot] = _between(before, after, shares[kept])
            slot_change = lowrank.norm(lowrank.add(values.slots[slot], before, (1.0, -1.0)))
        self.core_part = core_change / max(core_change + slot_change, 1e-12)
        self.bank.write(values)
        self.bank.set_trainable(core=False)

    def _measure(self, slot: int, trained: LowRank) -> None:
        """Equation 41, and the effective rank of what was learnt."""
        start = self.start.slots[slot]
        change = lowrank.add(trained, start, (1.0, -1.0))
        self.stability[slot] = math.exp(-lowrank.norm(change) / (lowrank.norm(start) + 1e-8))
        self.learnt_rank = sum(lowrank.effective_rank(lowrank.svd(a, b)[1]) for a, b in change) / len(change)

    def add_inputs(self, task: InputStatistics, move_keys: bool) -> None:
        """Add the task to its slot's input statistics, from which the router's keys are made."""
        block, slot = self.block, self.decision.slot
        if self.opened:
            block.slots.append(task)
        elif slot is not None:
            block.slots[slot] = block.slots[slot].merged(task)
        if slot is not None and move_keys:
            place_keys(self.bank, block.slots)

    def estimate_old_routing(self, usage: Tensor) -> None:
        """Old images cannot be routed again. Assume that they go to a new slot as often as new ones go to theirs."""
        block = self.block
        if self.opened:
            strays = block.routing * usage[:-1].clamp_max(0.5)
            rest = block.routing - strays
            block.routing = torch.cat([rest, 1 - rest.sum(dim=1, keepdim=True)], dim=1).clamp_min(0)

    def exposure(self) -> Tensor:
        """[classes]: how much of the change reaches each: all of the core's, and of the slot's what routes there."""
        slot = self.decision.slot
        if slot is None:
            return self.block.routing.new_ones(len(self.block.routing))
        return self.core_part + (1 - self.core_part) * self.block.routing[:, slot]


def _scaled(update: LowRank, factors: Tensor) -> LowRank:
    return [(a, b * factors) for a, b in update]


def _between(start: LowRank, end: LowRank, shares: Tensor) -> LowRank:
    """The weighted mean of the two products B A, cut back to their rank. `shares` are those of `end`'s ranks."""
    if bool((shares == 1).all()):
        return end
    return lowrank.truncate(lowrank.add(_scaled(start, 1 - shares), _scaled(end, shares)), len(shares))
