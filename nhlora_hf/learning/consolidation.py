"""Merging and pruning slots after a task has trained (equations 42 to 45)."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from nhlora_hf.learning import lowrank
from nhlora_hf.learning.growth import place_keys
from nhlora_hf.learning.input_statistics import input_distance
from nhlora_hf.learning.objective import NHLoraTask
from nhlora_hf.learning.sensing import encode_sample
from nhlora_hf.learning.state import BlockState
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.bank import Bank, BankValues
from nhlora_hf.tuner.config import NHLoraConfig

PROBE_IMAGES = 32


def merge_and_prune(
    adapter: Adapter, current: NHLoraTask, usage: list[Tensor], exposures: list[Tensor]
) -> list[dict[str, Any]]:
    """Returns the events for the log. A class that routes to a merged slot has its `exposures` raised in place."""
    config = adapter.config
    known = current.state.statistics.counts > 0
    guessed = current.task.unlabeled and bool(config.classes)  # such a slot must not reach the known images
    blocks, events = [], []
    for growth, used, exposure in zip(current.growths, usage, exposures, strict=True):
        if not growth.decision.trains:
            continue
        flagged = growth.decision.signals["consolidation"] >= 0.5
        slot = growth.decision.slot
        blocks.append(Consolidation(config, growth.bank, growth.block, known, used.tolist(), growth.stability, flagged))
        if config.merge_same_domain and not guessed and slot is not None and (event := blocks[-1].fold_back(slot)):
            events.append(event)
            exposure.clamp_(min=growth.block.routing[:, event["into"]])
    # The other changes need every class's routing, which is not stored for images without labels.
    if current.task.unlabeled or current.state.served_unlabeled or not any(block.has_candidates() for block in blocks):
        return events

    def tokens() -> Tensor:
        probes = current.cache.balanced_sample(min(PROBE_IMAGES, config.warmup_images))
        return encode_sample(adapter, current.cache, probes).features[:, : adapter.backbone.width]

    reference = tokens()
    for block in blocks:
        events += block.run(lambda: float((tokens() - reference).square().sum(dim=1).mean()))
    return events


@dataclass(frozen=True)
class Change:
    kind: str  # merge_into_core, merge_slots or prune
    slot: int
    into: int | None = None

    @property
    def slots(self) -> tuple[int, int | None]:
        return self.slot, self.into

    def event(self, block: int, shift: float | None, kept: bool) -> dict[str, Any]:
        return {"block": block, "kind": self.kind, "slot": self.slot, "into": self.into, "shift": shift, "kept": kept}


def _renumbered(change: Change, removed: int) -> Change:
    into = None if change.into is None else change.into - (change.into > removed)
    return Change(change.kind, change.slot - (change.slot > removed), into)


@dataclass
class Consolidation:
    config: NHLoraConfig
    bank: Bank
    block: BlockState
    known: Tensor  # [classes]: which have stored routing
    usage: list[float]
    stability: list[float]
    flagged: bool  # equation 32

    def fold_back(self, slot: int) -> dict[str, Any] | None:
        """Merge the slot that has just trained with the nearest, if their images are of one domain.

        Routing cannot tell such slots apart. No tolerance applies: the task's images show the drift, as after reuse.
        """
        inputs = self.block.slots
        distances = {other: input_distance(inputs[slot], own) for other, own in enumerate(inputs) if other != slot}
        twin = min(distances, key=distances.__getitem__, default=None)
        if twin is None or distances[twin] >= self.config.novelty_threshold:
            return None
        change = Change("merge_slots", max(slot, twin), min(slot, twin))
        self._apply(change)
        return change.event(self.bank.index, None, kept=True)

    def run(self, feature_shift: Callable[[], float]) -> list[dict[str, Any]]:
        """Try each change that the rules allow, and undo those that move the features past the tolerance."""
        events: list[dict[str, Any]] = []
        refused: set[Change] = set()
        while change := next((change for change in self._allowed() if change not in refused), None):
            values, routes = self.bank.read(), copy.deepcopy(self.bank.routes.state_dict())
            before = list(self.block.slots), self.block.routing.clone(), list(self.usage), list(self.stability)
            self._apply(change)
            shift = feature_shift()
            kept = shift <= self.config.consolidation_tolerance
            if not kept:
                self.bank.write(values)
                self.bank.routes.load_state_dict(routes)
                self.block.slots, self.block.routing, self.usage, self.stability = before
                refused.add(change)
            elif change.into is not None:
                refused = {_renumbered(other, change.slot) for other in refused if change.slot not in other.slots}
            events.append(change.event(self.bank.index, round(shift, 5), kept))
        return events

    def has_candidates(self) -> bool:
        return next(self._allowed(), None) is not None

    def _allowed(self) -> Iterator[Change]:
        config, slots = self.config, range(len(self.bank.ranks))
        # The task's own images cannot show harm to other classes, so their stored routing has a veto.
        lifetime = torch.cat([self.block.routing[self.known], self.block.routing.new_tensor([self.usage])])
        redundant = [
            pair
            for pair in combinations(slots, 2)
            if lowrank.cosine(*map(self.bank.slot, pair)) >= config.redundancy_threshold
        ]
        for pair in redundant:
            for slot, twin in (pair, pair[::-1]):
                if lifetime[:, slot].max() <= config.prune_usage:
                    yield Change("prune", slot, twin)
        for first, second in redundant:
            if input_distance(self.block.slots[first], self.block.slots[second]) < config.novelty_threshold:
                yield Change("merge_slots", second, first)
        for slot in slots if config.core_rank else []:
            shared = min(self.usage[slot], float(lifetime[:, slot].mean())) >= config.merge_usage
            if self.flagged and shared and self.stability[slot] >= config.merge_stability and self.bank.ranks[slot]:
                yield Change("merge_into_core", slot)

    def _apply(self, change: Change) -> None:
        values, slot = self.bank.read(), change.slot
        if change.into is None:
            merged = lowrank.add(values.core, values.slots[slot], (1.0, 1 / float(values.gate)))
            values.core = lowrank.truncate(merged, self.config.core_rank)
            # The key stays, or the slot's images would fall to slots that were never theirs.
            values.slots[slot] = lowrank.take(values.slots[slot], slice(0))
        else:
            if change.kind == "merge_slots":
                self._blend(values, slot, change.into)
            self.block.routing[:, change.into] += self.block.routing[:, slot]
            self.usage[change.into] += self.usage[slot]
            self.block.routing = torch.cat([self.block.routing[:, :slot], self.block.routing[:, slot + 1 :]], dim=1)
            del values.slots[slot], values.keys[slot], self.block.slots[slot], self.usage[slot], self.stability[slot]
        self.bank.write(values)
        place_keys(self.bank, self.block.slots)

    def _blend(self, values: BankValues, slot: int, into: int) -> None:
        inputs, ranks = self.block.slots, self.bank.ranks
        share = inputs[slot].images / (inputs[slot].images + inputs[into].images)
        blend = lowrank.add(values.slots[into], values.slots[slot], (1 - share, share))
        values.slots[into] = lowrank.truncate(blend, max(ranks[slot], ranks[into]))
        values.keys[into] = values.keys[into].lerp(values.keys[slot], share)
        inputs[into] = inputs[into].merged(inputs[slot])
        self.stability[into] = min(self.stability[into], self.stability[slot])
