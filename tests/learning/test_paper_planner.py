"""Each action and each kind of consolidation, chosen by the real planner from constructed data."""

import pytest
import torch
from peft import PeftModel

from nhlora_hf import Task
from nhlora_hf.heads.drift import Drift
from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny
from tests.support.tiny import names, task

RED = names("red", 8)


def learn(folder, tasks, **options):
    """Returns the model and its last log entry, once it has survived saving, loading and one more task."""
    model = tiny.adapted(**tiny.BY_LAYOUT | {"train_tasks": "all"} | options)
    entry = tiny.trainer(model, folder / "run").train_stream(tasks)["tasks"][-1]
    loaded = PeftModel.from_pretrained(tiny.backbone(), folder / f"run/task-00{len(tasks)}")
    assert torch.equal(tiny.logits(loaded), tiny.logits(model))
    further = tiny.trainer(loaded, folder / "more").train_task(task(names("grey", 2)))
    assert further["final_accuracy"] > 0.7
    return model, entry


def kept(entry):
    return [event["kind"] for event in entry["consolidation"] if event["kept"]]


def ranks(entry):
    return [slots["ranks"] for slots in entry["slots"]]


def update(model):
    """B A of the first slot in the first adapted layer."""
    down, up = Adapter(model).banks[0].slot(0)[0]
    return (up @ down).detach()


def lookalikes():
    return [task(RED, noise=30), task([f"{name}'" for name in RED], noise=20)]


def taught_wrongly_then_rightly(wrong_images):
    right = tiny.dataset(names("blue"), 4).remove_columns("label").add_column("label", sorted(names("red") * 4))
    return [task(names("red"), wrong_images, tested=0), Task.from_dataset(right, replace=True)]


def test_the_first_task_bootstraps_one_slot(tmp_path):
    _, entry = learn(tmp_path, [task(RED)])
    assert (tiny.actions(entry), ranks(entry)) == (["bootstrap"] * 2, [[2], [2]])


def test_new_classes_of_a_known_domain_reuse(tmp_path):
    _, entry = learn(tmp_path, [task(RED), task(names("red", start=8))])
    assert (tiny.actions(entry), ranks(entry)) == (["reuse_shared"] * 2, [[2], [2]])


def test_a_slight_change_of_domain_expands_a_slot(tmp_path):
    _, entry = learn(tmp_path, [task(RED), task(names("rose", 8))])
    assert tiny.actions(entry) == ["expand_rank_existing_slot"] * 2
    assert all(len(slots) == 1 and slots[0] > 2 for slots in ranks(entry))


def test_a_new_domain_opens_a_slot(tmp_path):
    _, entry = learn(tmp_path, [task(RED), task(names("blue"))])
    assert tiny.actions(entry) == ["open_new_slot"] * 2
    assert [len(slots) for slots in ranks(entry)] == [2, 2]


def test_lookalikes_of_old_classes_freeze_the_slots(tmp_path):
    model, entry = learn(tmp_path, lookalikes(), consolidation_tolerance=0.0, shared_rank=1)
    assert tiny.actions(entry) == ["freeze_old_strong_retention"] * 2
    first = PeftModel.from_pretrained(tiny.backbone(), tmp_path / "run/task-001")
    changed = tiny.differing(tiny.tensors(first), tiny.tensors(model))
    assert any("shared_" in key for key in changed) and not any("slot_" in key for key in changed)
    assert [event["kept"] for event in entry["consolidation"]] == [False, False]  # tried, and undone


@pytest.mark.parametrize(("options", "slots"), [({"max_slots": 2}, 2), ({"policy": "never_open"}, 1)], ids=str)
def test_a_full_bank_expands_instead(tmp_path, options, slots):
    _, entry = learn(tmp_path, [task(names(domain)) for domain in ("red", "blue", "green")], **options)
    assert all(decision["novelty"] > 0.5 < decision["conflict"] for decision in entry["decisions"])
    assert tiny.actions(entry) == ["expand_rank_existing_slot"] * 2
    assert [len(block) for block in ranks(entry)] == [slots] * 2


def test_a_stable_slot_that_all_classes_use_merges_into_the_core(tmp_path):
    _, entry = learn(tmp_path, lookalikes())
    assert (kept(entry), ranks(entry)) == (["merge_into_core"] * 2, [[0], [0]])


def same_domain_twice():
    return [task(RED), task(names("red", 8, start=8))]


def test_redundant_slots_merge(tmp_path):
    _, entry = learn(tmp_path, same_domain_twice(), policy="always_open", merge_same_domain=False)
    assert tiny.actions(entry) == ["open_new_slot"] * 2
    assert (kept(entry), ranks(entry)) == (["merge_slots"] * 2, [[2], [2]])


@pytest.mark.parametrize(("merge", "slots"), [(True, 1), (False, 2)])
def test_slots_of_one_domain_merge_however_their_weights_differ(tmp_path, merge, slots):
    strict = {"redundancy_threshold": 1.0, "consolidation_tolerance": 0.0}
    _, entry = learn(tmp_path, same_domain_twice(), policy="always_open", merge_same_domain=merge, **strict)
    assert [len(block) for block in ranks(entry)] == [slots] * 2


def test_old_classes_follow_the_whole_drift_of_a_merged_slot_and_none_of_another_domains(tmp_path, monkeypatch):
    exposures, compensate = [], Drift.compensate
    monkeypatch.setattr(Drift, "compensate", lambda self, share: exposures.append(share) or compensate(self, share))
    tasks = [task(RED), task(names("blue")), task(names("red", 8, start=8))]
    entry = tiny.trainer(tiny.adapted(train_tasks="all", policy="always_open"), tmp_path).train_stream(tasks)["tasks"][
        -1
    ]
    assert [len(block) for block in ranks(entry)] == [2, 2]
    torch.testing.assert_close(exposures[-1][:12], torch.tensor([1.0] * 8 + [0.0] * 4), atol=0.01, rtol=0)


def test_a_redundant_slot_that_no_class_needs_is_pruned(tmp_path):
    _, entry = learn(tmp_path, taught_wrongly_then_rightly(48), merge_stability=1.0)
    assert (kept(entry), ranks(entry)) == (["prune"] * 2, [[2], [2]])


def test_a_slot_that_old_classes_need_is_never_pruned(tmp_path):
    _, entry = learn(tmp_path, [task(names("red"), 48), task(names("blue"), 4)], redundancy_threshold=0.0)
    assert [slots["usage"][0] for slots in entry["slots"]] == [0, 0]
    assert not entry["consolidation"] and not any(slots["dead"] for slots in entry["slots"])


def test_a_dead_slot_is_reported(tmp_path):
    _, entry = learn(tmp_path, taught_wrongly_then_rightly(24), redundancy_threshold=1.0)
    assert [slots["dead"] for slots in entry["slots"]] == [[0], [0]]


def test_an_adapter_with_no_slot_round_trips(tmp_path):
    _, entry = learn(tmp_path, [task(RED)], train_tasks="none")
    assert ranks(entry) == [[], []]


def test_a_tiny_first_task_does_not_fix_the_core_for_good(tmp_path):
    model, entry = learn(tmp_path, [task(names("red", 2), 8), task(names("blue"), 24)])
    assert [(decision["action"], decision["trains_core"]) for decision in entry["decisions"]] == [
        ("open_new_slot", True)
    ] * 2
    assert float(Adapter(model).state.tensors["block.1.core_images"]) == 16 + 96


@pytest.mark.parametrize(("at_least", "share"), [(16, 48 / (96 + 48)), (288, 3 / 4)])
def test_damping_keeps_the_tasks_share_of_the_images(tmp_path, at_least, share):
    slots = {}
    for damping in (True, False):
        model = tiny.adapted(damping=damping, damping_images=at_least)
        tiny.trainer(model, tmp_path / f"{damping}/run").train_stream([task(RED), task(names("red", start=8))])
        slots[damping] = update(model)
    start = update(PeftModel.from_pretrained(tiny.backbone(), tmp_path / "True/run/task-001"))
    left, values, right = torch.linalg.svd(start.lerp(slots[False], share))
    torch.testing.assert_close(slots[True], left[:, :2] * values[:2] @ right[:2], atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize(("noise", "share"), [(5, 2 / 8), (250, 1)])
def test_two_classes_keep_a_quarter_of_their_change_unless_they_were_confused(tmp_path, noise, share):
    banks = {}
    for damping in (True, False):
        model = tiny.adapted(train_tasks="all", damping=damping)
        tiny.trainer(model, tmp_path / str(damping)).train_task(task(["red 0", "blue 0"], 40, noise=noise))
        banks[damping] = update(model)
    assert banks[False].abs().max() > 1e-4
    torch.testing.assert_close(banks[True], banks[False] * share, atol=1e-7, rtol=1e-3)
