"""Through the real trainer: what must move does, and what must not stays bit-identical."""

import pytest
import torch
from transformers import TrainerCallback

from nhlora_hf import ContinualCallback
from nhlora_hf.learning.objective import TERMS
from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny


class Watch(ContinualCallback):
    """Every parameter at the start and at the end of the last task's steps, before `end_task` touches it."""

    def on_train_begin(self, args, state, control, model, optimizer, **kwargs):
        self.start = {name: p.detach().clone() for name, p in model.named_parameters()}
        self.trainable = {name for name, p in model.named_parameters() if p.requires_grad}
        name_of = {id(p): name for name, p in model.named_parameters()}
        self.rates = [
            (name_of[id(p)], group["initial_lr"]) for group in optimizer.param_groups for p in group["params"]
        ]

    def on_train_end(self, args, state, control, model, **kwargs):
        self.end = {name: p.detach().clone() for name, p in model.named_parameters()}


def train(folder, method="nhlora", tasks=2, **options):
    """Under the paper's planner, which has every term of the loss. The method `default` has the default planner."""
    planner = {} if method == "default" else {"method": method, "train_tasks": "all", "r_min": 4}
    model, watch = tiny.adapted(**planner | tiny.BY_LAYOUT | options), Watch()
    trainer = tiny.trainer(model, folder, [watch], weight_decay=0.1)
    trainer.train_stream(tiny.stream()[:tasks])
    return trainer, watch


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    return {method: train(tmp_path_factory.mktemp(method), method) for method in ("default", "nhlora", "nhlora_paper")}


@pytest.mark.parametrize(
    ("method", "term"),
    [("nhlora_paper", term) for term in TERMS[1:]] + [("nhlora", term) for term in TERMS[1:] if term != "balance"],
)
def test_each_loss_weight_changes_the_trained_tensors(references, tmp_path, method, term):
    # Without a gradient of their own, the growth penalty and the balance loss would leave everything equal.
    _, changed = train(tmp_path, method, **{f"{term}_weight": 5.0})
    assert tiny.differing(changed.end, references[method][1].end)


@pytest.mark.parametrize("retention", ["relations", "predictor"])
def test_another_retention_changes_training_and_stores_nothing_more(references, tmp_path, retention):
    (trainer, watch), (plain, plain_watch) = train(tmp_path, retention=retention), references["nhlora"]
    assert any("slot_B" in name for name in tiny.differing(watch.end, plain_watch.end))
    assert any("predictor" in name for name in tiny.differing(watch.start, watch.end)) == (retention == "predictor")
    assert tiny.tensors(trainer.model).keys() == tiny.tensors(plain.model).keys()


@pytest.mark.parametrize("method", ["default", "nhlora"])
def test_two_runs_of_one_config_are_equal(references, tmp_path, method):
    trainer, watch = train(tmp_path, method)
    assert not tiny.differing(watch.end, references[method][1].end)
    assert not tiny.differing(tiny.tensors(trainer.model), tiny.tensors(references[method][0].model))


def test_every_loss_is_logged_by_name(references):
    logged = references["nhlora_paper"][0].state.log_history[-1]
    assert all(logged[f"loss_{term}"] > 0 for term in TERMS)


@pytest.mark.parametrize("method", ["default", "nhlora", "nhlora_paper"])
def test_the_backbone_and_frozen_slots_stay_bit_identical(references, method):
    trainer, watch = references[method]
    moved = tiny.differing(watch.start, watch.end)
    assert any("slot_B.1" in name for name in moved)
    assert not [name for name in moved if name.endswith(("slot_A.0", "slot_B.0"))]
    assert all("nhlora_" in name or name.startswith("objective.") for name in moved)
    assert not tiny.differing(
        trainer.model.get_base_model().embeddings.state_dict(), tiny.backbone().embeddings.state_dict()
    )


def test_the_default_protects_the_core_when_a_slot_opens(references):
    watch = references["nhlora"][1]
    assert not [name for name in tiny.differing(watch.start, watch.end) if "shared_" in name]


def test_each_trainable_tensor_is_in_one_group_and_the_core_is_slower(references):
    watch = references["nhlora_paper"][1]
    assert sorted(name for name, _ in watch.rates) == sorted(watch.trainable)
    assert {rate for name, rate in watch.rates if "slot_" in name} == {2e-3}
    assert {rate for name, rate in watch.rates if "shared_" in name} == {4e-4}


def test_the_planner_learns_in_the_steps_and_from_hindsight(references):
    trainer, watch = references["nhlora"]
    state = Adapter(trainer.model).state.tensors
    for name in ("planner.heads.0.2.weight", "planner.encoder.1.0.weight", "planner.value.weight"):
        assert not torch.equal(watch.start[f"objective.{name}"], watch.end[f"objective.{name}"])
        assert not torch.equal(watch.end[f"objective.{name}"], state[name])


def test_a_masked_rank_stays_bit_identical_and_is_dropped(tmp_path):
    seen = []

    class Mask(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 2:  # by now the rank has momentum
                model.objective.gates.logits.data[0] = -5
            layer = Adapter(model).banks[0].layers[0]
            seen.append(torch.cat([layer.slot_A[0], layer.slot_B[0].T], dim=1).detach().clone())

    model = tiny.adapted(train_tasks="all")
    tiny.trainer(model, tmp_path, [Mask()], weight_decay=0.1).train_task(tiny.stream()[0])
    assert torch.equal(seen[1][0], seen[-1][0]) and not torch.equal(seen[1][1], seen[-1][1])
    assert Adapter(model).config.slot_ranks == {"1": [1], "2": [2]}


SWITCHES = {
    "task_local_loss": False,
    "head": "learnt",
    "router": "learnt",
    "copy_nearest_slot": False,
    "damping": False,
    "drift_compensation": False,
    "protect_shared_core": False,
    "prefix_features": False,
    "reuse_trains_slot": False,
    "retention_layers": [1, 2],
    "train_tasks": "first",
    "policy": "never_open",
}


@pytest.fixture(scope="module")
def unswitched_logits(tmp_path_factory):
    return tiny.logits(train(tmp_path_factory.mktemp("default"), tasks=3)[0].model)


@pytest.mark.parametrize("switch", SWITCHES)
def test_each_switch_changes_the_result(unswitched_logits, tmp_path, switch):
    trainer, _ = train(tmp_path, tasks=3, **{switch: SWITCHES[switch]})
    assert not torch.allclose(tiny.logits(trainer.model), unswitched_logits, atol=1e-5, rtol=0)
