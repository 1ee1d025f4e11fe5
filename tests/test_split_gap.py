import json

import pytest
import torch
from split_gap import routed_to, split_gap, trained_slots

from nhlora_hf import Classifier, NHLoraError
from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny


def test_fresh_statistics_repair_a_spoilt_head(run):
    classifier = Classifier.load(run)
    found = split_gap(classifier, tiny.stream())
    assert found["as_run"] == pytest.approx(json.loads((run / "results.json").read_text())["final_accuracy"])
    head = Adapter(classifier.model).head
    head.weight = head.weight.roll(1, dims=0)
    spoilt = split_gap(classifier, tiny.stream())
    assert spoilt["as_run"] < 0.2 and spoilt["fresh_statistics"] == found["fresh_statistics"] > 0.8
    with pytest.raises(NHLoraError, match="other images"):
        split_gap(classifier, tiny.stream()[::-1])


def test_the_routing_oracle_equals_a_bank_of_that_slot_alone(run):
    model = Classifier.load(run).model
    adapter, free = Adapter(model), tiny.logits(model)
    with routed_to(adapter, {1: 1, 2: 1}):
        forced = tiny.logits(model)
    assert torch.equal(tiny.logits(model), free) and not torch.allclose(forced, free, atol=1e-3)
    for bank in adapter.banks:
        values = bank.read()
        del values.slots[0], values.keys[0]
        bank.write(values)
    torch.testing.assert_close(forced, tiny.logits(model), atol=1e-4, rtol=1e-4)


def test_a_task_follows_its_slot_through_merges():
    def entry(slot, *events):
        merges = [dict(zip(("slot", "into", "kept"), event, strict=True), block=4) for event in events]
        return {"decisions": [{"block": 4, "slot": slot}], "consolidation": merges}

    log = [entry(0), entry(1, (1, 0, False)), entry(None, (0, None, True)), entry(2), entry(3, (1, 3, True))]
    assert trained_slots(log) == [{4: 0}, {4: 2}, {}, {4: 1}, {4: 2}]
