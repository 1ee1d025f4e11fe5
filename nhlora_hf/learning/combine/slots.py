"""The combination's slots. Those of different domains stand side by side, and those of one domain are averaged.

The router cannot tell slots of one domain apart, so an image would get a random mixture of them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import chain, combinations, product
from statistics import median
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from nhlora_hf.learning import lowrank
from nhlora_hf.learning.combine.classes import connected
from nhlora_hf.learning.combine.lineage import Lineage
from nhlora_hf.learning.combine.sources import Source
from nhlora_hf.learning.input_statistics import InputStatistics, floored, input_distance
from nhlora_hf.tuner.bank import BankValues, LowRank
from nhlora_hf.tuner.config import NHLoraConfig

Member = TypeVar("Member")


class Slot(NamedTuple):
    source: Source
    number: int

    def inputs(self, block: int) -> InputStatistics:
        return self.source.state.blocks[block].slots[self.number]


@dataclass
class CombinedBlock:
    values: BankValues
    variance: Tensor  # of the router
    inputs: list[InputStatistics]
    core_images: float
    places: dict[Source, Tensor]  # [its slots, the combination's]: where each went
    pulls: dict[Source, Tensor]  # [its slots, sources]: the shares of other weights that each was averaged with


def combine_blocks(sources: list[Source], lineage: Lineage, config: NHLoraConfig) -> list[CombinedBlock]:
    @cache
    def measured(first: Slot, second: Slot, block: int) -> float:
        return input_distance(first.inputs(block), second.inputs(block))

    def apartness(first: Slot, second: Slot, block: int) -> float:
        """Above 1 for two domains, as the default planner judges. Later inputs also differ as the weights do."""
        distance, both = measured(first, second, block), (first, second)
        if all(len({len(own.slots) for own in slot.source.state.blocks}) == 1 for slot in both):
            distances = [measured(first, second, other) for other in range(len(first.source.banks))]
            distance = min(distances[0], median(distances))
        is_broad = all(slot.inputs(block).classes >= config.broad_classes for slot in both)
        return distance / (config.conflict_threshold if is_broad else config.new_domain_distance)

    blocks = []
    for block in range(len(sources[0].banks)):
        groups = _by_domain(_inherited(sources, lineage, block), block, apartness, config.max_slots)
        blocks.append(_combine_block(sources, groups, block, config))
    return blocks


def _inherited(sources: list[Source], lineage: Lineage, block: int) -> list[list[Slot]]:
    """All slots, grouped with those that they grew from."""
    slots = {source: [Slot(source, n) for n in range(len(source.banks[block].slots))] for source in sources}
    links = [[slot] for own in slots.values() for slot in own]
    for heir, ancestor in product(sources, sources):
        if heir is not ancestor and lineage.descends(heir.fingerprint, ancestor.fingerprint):
            renumbered = lineage.moved_slots(heir.fingerprint, ancestor.fingerprint)
            for old in slots[ancestor]:
                keeps_number = not renumbered and old.number < len(slots[heir])
                links.append([old, slots[heir][old.number] if keeps_number else _nearest(slots[heir], old, block)])
    group_of, groups = connected(links), defaultdict(list)
    for slot in sorted(chain(*slots.values()), key=lambda slot: slot.number):
        groups[group_of[slot]].append(slot)
    return list(groups.values())


def _nearest(slots: list[Slot], old: Slot, block: int) -> Slot:
    wanted = old.inputs(block)
    unit = floored(wanted.variance)
    return min(slots, key=lambda slot: float(((slot.inputs(block).mean - wanted.mean).square() / unit).sum()))


def _by_domain(
    groups: list[list[Slot]], block: int, apartness: Callable[[Slot, Slot, int], float], limit: int
) -> list[list[Slot]]:
    """Join the nearest two, while they are of one domain and no side keeps them apart, or while there are too many."""
    while True:
        sides, pairs = [[slot for slot in group if slot.source.is_side] for group in groups], []
        for first, second in combinations(range(len(groups)), 2):
            slots = list(product(sides[first], sides[second]))
            if len(groups) > limit or all(one.source is not other.source for one, other in slots):
                pairs.append((median(apartness(*pair, block) for pair in slots), first, second))
        if not pairs or (min(pairs)[0] > 1 and len(groups) <= limit):
            return groups
        _, first, second = min(pairs)
        groups[first] += groups.pop(second)


def _combine_block(sources: list[Source], groups: list[list[Slot]], block: int, config: NHLoraConfig) -> CombinedBlock:
    sides, lead = [source for source in sources if source.is_side], sources[0].banks[block]
    # Cores that differ cannot both reach every image. A core adds to each of its own slots, so it moves into them.
    folds = not all(same_tensors(_core(side.banks[block]), _core(lead)) for side in sides)
    core = [(a, b * (not folds)) for a, b in lead.core]
    ways = {source: source.state.blocks[block].routing.shape[1] for source in sources}
    places = {source: lead.gate.new_zeros(count, len(groups)) for source, count in ways.items()}
    pulls = {source: lead.gate.new_zeros(count, len(sources)) for source, count in ways.items()}
    if not groups:
        return CombinedBlock(lead, sources[0].variances[block], [], 0.0, places, pulls)

    def weights(slot: Slot) -> list[Tensor]:
        bank = slot.source.banks[block]
        return [*_core(bank), *(factor for pair in bank.slots[slot.number] for factor in pair)]

    updates = []
    for place, group in enumerate(groups):
        changed = _newest(group, weights, lambda slot: slot.source.count)
        images = sum(slot.inputs(block).images for slot in changed)
        shares = {slot: slot.inputs(block).images / images for slot in changed}
        updates.append(_average(shares, block, folds, config.r_max))
        slotless = [Slot(source, 0) for source in sources if place == 0 and not source.banks[block].slots]
        for slot in group + slotless:
            places[slot.source][slot.number, place] = 1
            for other, share in shares.items():
                if slot in slotless or not same_tensors(weights(slot), weights(other)):
                    pulls[slot.source][slot.number, sources.index(other.source)] += share

    inputs = [_pooled_inputs(group, block) for group in groups]
    keys, variance = [own.mean for own in inputs], floored(torch.stack([own.variance for own in inputs]).mean(dim=0))
    # A task that does not train moves no key, though it joins a slot's statistics. Nor does combining such tasks.
    keeper, *others = _newest(sources, lambda s: [s.variances[block], *s.banks[block].keys], lambda s: s.count)
    if not others and bool((places[keeper].sum(dim=0) == 1).all()):
        keys = [keeper.banks[block].keys[number] for number in places[keeper].argmax(dim=0).tolist()]
        variance = keeper.variances[block]
    core_images = 0.0 if folds else sources[0].state.blocks[block].core_images
    return CombinedBlock(BankValues(core, updates, keys, lead.gate), variance, inputs, core_images, places, pulls)


def _newest(
    members: Sequence[Member], tensors: Callable[[Member], list[Tensor]], count: Callable[[Member], int]
) -> list[Member]:
    """One side for each distinct value, but for the values that were only inherited while another side moved on."""
    alike: list[list[Member]] = []
    for member in members:
        if own := next((group for group in alike if same_tensors(tensors(group[0]), tensors(member))), None):
            own.append(member)
        else:
            alike.append([member])
    standing = [group for group in alike if sum(map(count, group)) > 0] or alike
    return [side for group in standing for side in [member for member in group if count(member) > 0][:1]]


def same_tensors(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


def _core(bank: BankValues) -> list[Tensor]:
    """Nothing, for one that never trained: its A is then whatever was drawn."""
    return [factor for a, b in bank.core if b.any() for factor in (a, b * bank.gate)]


def _average(shares: dict[Slot, float], block: int, with_cores: bool, most_ranks: int) -> LowRank:
    parts: list[LowRank] = []
    for slot, share in shares.items():
        bank = slot.source.banks[block]
        parts.append([(a, b * share) for a, b in bank.slots[slot.number]])
        if with_cores and _core(bank):
            parts.append([(a, b * share * bank.gate) for a, b in bank.core])
    whole = reduce(lowrank.add, parts)
    return whole if len(whole[0][0]) <= most_ranks else lowrank.truncate(whole, most_ranks)


def _pooled_inputs(group: Iterable[Slot], block: int) -> InputStatistics:
    counted = [(slot.source.count, slot.inputs(block)) for slot in group]
    sides = [own for count, own in counted if count > 0]
    images = sum(count * own.images for count, own in counted)
    if images < max(own.images for own in sides):  # consolidation has regrouped the images since
        return reduce(InputStatistics.merged, sides)

    def pooled(values: Callable[[InputStatistics], Tensor]) -> Tensor:
        return torch.stack([values(own) * (count * own.images / images) for count, own in counted]).sum(dim=0)

    mean = pooled(lambda own: own.mean)
    apart = pooled(lambda own: (own.mean - mean).square())
    least = torch.stack([own.variance * (own.images / images) for own in sides]).amax(dim=0)
    variance = (pooled(lambda own: own.variance) + apart).maximum(least)
    class_variance = (pooled(lambda own: own.class_variance) + apart).clamp_min(0).minimum(variance)
    classes = max(sum(count * own.classes for count, own in counted), 1.0)
    return InputStatistics(images, classes, mean, variance, class_variance)
