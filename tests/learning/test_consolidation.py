import torch

from nhlora_hf.learning.consolidation import Change, Consolidation
from nhlora_hf.learning.input_statistics import InputStatistics
from nhlora_hf.learning.state import BlockState
from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny


@torch.no_grad()
def test_a_refusal_follows_its_slot_when_a_merge_renumbers_the_slots(monkeypatch):
    adapter = Adapter(tiny.adapted())
    bank, input_statistics = adapter.banks[0], [InputStatistics(10 + slot, 2, *torch.ones(3, 32)) for slot in range(4)]
    values = bank.read()
    values.slots, values.keys = [bank.fresh(2)] * 4, [torch.ones(32)] * 4
    bank.write(values)
    block = BlockState(input_statistics, torch.full((1, 4), 0.25))
    unit = Consolidation(adapter.config, bank, block, torch.tensor([True]), [0.25] * 4, [1.0] * 4, True)

    def allowed():
        """Slots are known by their images: 12 may join the core, then 11 may be pruned, then 13 may join the core."""
        slot = {spread.images: index for index, spread in enumerate(block.slots)}
        yield Change("merge_into_core", slot[12])
        if 11 in slot:
            yield Change("prune", slot[11], slot[10])
        if bank.ranks[slot[13]]:
            yield Change("merge_into_core", slot[13])

    monkeypatch.setattr(unit, "_allowed", allowed)
    events = unit.run(iter([1.0, 0.0, 0.0]).__next__)
    assert [(event["slot"], event["kept"]) for event in events] == [(2, False), (1, True), (2, True)]
    assert bank.ranks == [2, 2, 0]
