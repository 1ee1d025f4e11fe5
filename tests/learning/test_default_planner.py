"""Effort that follows the need: when the default trains, what it leaves alone, and rehearsal."""

import gc
import json
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import TrainerCallback, ViTModel

from nhlora_hf import Classifier, ContinualArguments, ContinualTrainer, NHLoraConfig, NHLoraError, Task
from nhlora_hf.data.examples import Examples
from nhlora_hf.learning.editing import assign_rows
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.nhlora import NHLora
from nhlora_hf.learning.sensing import encode_sample, summarise_task
from nhlora_hf.learning.state import read_state
from nhlora_hf.learning.training_items import CropAndTurn, choose_augmentation, common_share
from tests.support import tiny

RED, MORE_RED, BLUE = tiny.STREAM[0], tiny.STREAM[2], tiny.STREAM[1]
NOISE = 60  # at which the tiny backbone confuses many


def adapted(model=None, **options):
    return tiny.adapted(model, train_tasks="auto", **{"rehearsal_images": 5} | options)


def task(classes, count=12, old=None, **options):
    return tiny.task(classes, count, noise=NOISE, rehearse=old and tiny.dataset(old, 5, noise=NOISE), **options)


def learn(model, folder, *tasks, **arguments):
    return tiny.trainer(model, folder, **arguments).train_stream(tasks)["tasks"]


@torch.no_grad()
def staleness(model, task):
    """How far a task's stored mean tokens are from those of its images now, in the variance within classes."""
    adapter = NHLora(model.eval())
    cache = FeatureCache(adapter, task.train, tiny.processor(), 32, 0)
    rows = assign_rows(adapter, cache)
    fresh = summarise_task(adapter, cache, rows).classes.statistics
    gaps = read_state(adapter).statistics.means[rows] - fresh.means
    return float(gaps[:, :32].square().sum(dim=1).mean() / fresh.variance()[:32].sum())


def test_it_trains_first_and_in_a_new_domain_and_never_at_the_cost_of_old_classes(tmp_path):
    model, tasks = adapted(), [task(RED), task(BLUE), task(MORE_RED)]
    first, second = learn(model, tmp_path / "a", *tasks[:2])
    assert tiny.actions(first) == ["bootstrap"] * 2 and "no class is old" in first["effort"]["reason"]
    assert tiny.actions(second) == ["open_new_slot"] * 2 and "unlike all before" in second["effort"]["reason"]
    before, (third,) = tiny.tensors(model), learn(model, tmp_path / "b", tasks[2])
    assert "would move old classes" in third["head_only"] and not third["decisions"]
    assert all(key.startswith("classifier.") for key in tiny.differing(before, tiny.tensors(model)))
    assert max(staleness(model, own) for own in tasks) < 0.02


def test_easy_images_take_one_pass_and_a_later_domain_leaves_their_features_alone(tmp_path):
    model, easy, seen = adapted(), tiny.task(["red 0", "rose 1"], noise=0, tested=0), []
    hook = NHLora(model).backbone.blocks[-1].mlp.register_forward_hook(lambda _, inputs, out: seen.append(len(out)))
    (first,) = learn(model, tmp_path / "a", easy)
    assert first["head_only"] == "the backbone confuses under 3% of these images" and sum(seen) == 24
    hook.remove()
    pixels, adapter = tiny.pixels(["red 0", "rose 1"]), NHLora(model.eval())
    before = adapter.encode(adapter.frozen_blocks(pixels)).token
    (second,) = learn(model, tmp_path / "b", task(BLUE))
    assert not second["head_only"] and [slots["ranks"] for slots in second["slots"]] == [[0, 2]] * 2
    torch.testing.assert_close(adapter.encode(adapter.frozen_blocks(pixels)).token, before, atol=1e-3, rtol=0)


def test_the_confused_share_is_that_of_leaving_each_image_out(tmp_path):
    model, images = adapted(), task(RED)
    adapter, labels = NHLora(model.eval()), torch.arange(4).repeat_interleave(12)
    pixels = tiny.processor()([images.train.image(index) for index in range(48)], return_tensors="pt")["pixel_values"]
    tokens, wrong = F.normalize(tiny.backbone()(pixels).last_hidden_state[:, 0].detach(), dim=1), 0
    for index in range(48):
        others = torch.arange(48) != index
        means = torch.stack([tokens[others & (labels == label)].mean(dim=0) for label in range(4)])
        wrong += int(F.cosine_similarity(means, tokens[index]).argmax() != labels[index])
    learn(model, tmp_path, images, max_steps=1)
    assert 0 < adapter.log[0]["effort"]["confused"] == pytest.approx(wrong / 48, abs=1e-4)


@pytest.mark.parametrize(
    ("later", "arguments", "reason"),
    [
        (lambda: task(MORE_RED), {"effort": "full"}, "effort is full"),
        (lambda: task(MORE_RED, 25), {}, "far outnumber"),
        (lambda: task(MORE_RED, old=RED), {}, "the old classes have images"),
        (lambda: task(RED, 10), {}, "the old classes have images"),
        (lambda: task(RED, 4), {}, None),
        (lambda: task(MORE_RED, old=RED[:2]), {}, None),
        (lambda: task(MORE_RED, old=RED), {"effort": "head"}, None),
    ],
)
def test_what_lets_a_known_domain_train_again(tmp_path, later, arguments, reason):
    model = adapted()
    learn(model, tmp_path / "a", task(RED), max_steps=1)
    (entry,) = learn(model, tmp_path / "b", later(), max_steps=1, **arguments)
    assert bool(entry["head_only"]) != bool(reason) and (reason or "") in entry["effort"]["reason"]
    assert [len(slots["ranks"]) for slots in entry["slots"]] == [1, 1]


@pytest.mark.parametrize("train_tasks", ["auto", "all"])
def test_rehearsing_every_old_image_renews_the_old_means_exactly_and_keeps_none(base, tmp_path, train_tasks):
    model, first = tiny.adapted(ViTModel.from_pretrained(base), train_tasks=train_tasks), task(RED)
    learn(model, tmp_path / "a", first)
    later = replace(task(MORE_RED, tested=0), rehearse=task(RED).train)
    source, trainer = weakref.ref(later.rehearse.sources), tiny.trainer(model, tmp_path / "b", learning_rate=0.02)
    (entry,) = trainer.train_task(later)["tasks"]
    assert entry["rehearsed"] == entry["images_kept"] == 48 and staleness(model, first) < 1e-8
    assert read_state(NHLora(model)).statistics.counts.tolist() == [12] * 8
    del later
    gc.collect()
    assert source() is None

    unaided = Classifier.load(tmp_path / "a", base_model=base).model
    learn(unaided, tmp_path / "c", task(MORE_RED), effort="full", learning_rate=0.02)
    assert staleness(unaided, first) > 1e-6


def test_with_every_old_image_the_covariance_is_taken_afresh_and_one_query_slot_covers_all_classes(tmp_path):
    model, first = adapted(covariance_views=0), task(RED)
    learn(model, tmp_path / "a", first, max_steps=2)
    later = replace(task(MORE_RED), rehearse=first.train)
    learn(model, tmp_path / "b", later, max_steps=2, learning_rate=0.02)
    adapter, state = NHLora(model.eval()), read_state(NHLora(model))
    cache = FeatureCache(adapter, Examples.joined([first.train, later.train]), tiny.processor(), 32, 0)
    with torch.no_grad():
        features = encode_sample(adapter, cache, torch.arange(96)).features.view(8, 12, -1)
    residuals = (features - features.mean(dim=1, keepdim=True)).flatten(0, 1)
    torch.testing.assert_close(state.statistics.scatter, residuals.T @ residuals, atol=1e-3, rtol=1e-3)
    assert [own.counts.tolist() for own in state.queries] == [[12] * 8] and state.index.in_slot(0).sum() == 96


def test_a_few_new_images_do_not_retrain_on_many_old_ones(tmp_path):
    model, first = adapted(min_new_share=0.5), task(RED)
    learn(model, tmp_path / "a", first, max_steps=1)
    (entry,) = learn(model, tmp_path / "b", replace(task(MORE_RED[:2], 10), rehearse=first.train))
    assert "too few to train on the old ones" in entry["head_only"] and "rehearsed" not in entry


def test_a_broad_task_trains_gently_on_cached_images_without_old_ones(tmp_path):
    model = adapted()
    learn(model, tmp_path / "a", task(tiny.names("red", 8), 16), max_steps=1)
    (entry,) = learn(model, tmp_path / "b", task(tiny.names("red", 8, start=8), 32), max_steps=2)
    assert tiny.actions(entry) == ["freeze_old_strong_retention"] * 2 and "varied enough" in entry["effort"]["reason"]
    assert entry["effort"]["augmentation"] is None


def test_learn_says_what_it_chose_and_rehearses_a_folder(base, cli, tmp_path):
    def photos(name, classes, count):
        for label in classes:
            (tmp_path / name / label).mkdir(parents=True)
            for number, image in enumerate(tiny.images(label, count, noise=NOISE)):
                image.save(tmp_path / name / label / f"{number}.png")
        return tmp_path / name

    first = cli("learn", photos("first", RED, 12), "--base_model", base, "--output_dir", tmp_path / "v1")
    assert "trained 3 blocks for 8 epochs with crops" in first.out and "no class is old" in first.out
    words, old = ["learn", photos("new", MORE_RED, 12), "--adapter", tmp_path / "v1"], photos("old", RED, 5)
    said = cli(*words, "--output_dir", tmp_path / "v2").out
    assert "trained a query slot, and left the adapters as they were: training would move" in said
    assert cli(*words, "--output_dir", tmp_path / "few", "--rehearse", old).status == 0
    plain, few = (tiny.tensors(Classifier.load(tmp_path / name).model) for name in ("v2", "few"))
    assert not tiny.differing(plain, few)  # too few old images to follow their classes, so they do no harm
    every = cli(*words, "--output_dir", tmp_path / "v3", "--rehearse", tmp_path / "first", "--max_steps", 2)
    assert "beside 48 old images" in every.out
    assert Classifier.load(tmp_path / "v3").inspect()["images"] == dict.fromkeys(RED + MORE_RED, 12)
    assert "unknown class to rehearse" in cli(*words, "--dry_run", "--rehearse", tmp_path / "new").err


def test_rehearsed_images_train_under_their_own_classes(tmp_path):
    model, seen = adapted(augment=False), {}
    learn(model, tmp_path / "a", task(RED), max_steps=1)

    class Look(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            dataset, rows = model.open_task.dataset, F.normalize(model.objective.rows, dim=1)
            seen.update(zip(dataset.source.labels, dataset.labels, strict=True))
            stored = F.normalize(read_state_before.statistics.means[:, :32], dim=1)
            torch.testing.assert_close(rows[[seen[name] for name in RED[:3]]], stored[:3])

    read_state_before = read_state(NHLora(model))
    later = task([MORE_RED[0], RED[3]], old=RED[::-1])
    tiny.trainer(model, tmp_path / "b", [Look()], max_steps=1).train_task(later)
    assert sorted(seen.values()) == [0, 1, 2, 3, 4] and {seen[MORE_RED[0]], seen[RED[3]]} == {0, 1}


def test_what_cannot_be_rehearsed_is_refused(tmp_path):
    model = adapted()
    with pytest.raises(NHLoraError, match="nothing to rehearse yet"):
        learn(model, tmp_path / "a", task(RED, old=RED))
    learn(model, tmp_path / "b", task(RED), effort="head")
    with pytest.raises(NHLoraError, match="unknown class to rehearse 'blue 0'"):
        learn(model, tmp_path / "c", task(MORE_RED, old=BLUE))
    with pytest.raises(NHLoraError, match="replace forgets"):
        learn(model, tmp_path / "d", task(RED[:2], old=RED, replace=True))
    with pytest.raises(NHLoraError, match="rehearsal is for NH-LoRA"):
        learn(tiny.method("lora"), tmp_path / "e", task(RED, old=RED))
    assert NHLora(model).classes == RED


def test_a_stream_rehearses_the_first_images_of_every_earlier_class(config, cli, tmp_path):
    outcome = cli("train", config, "--rehearse_per_class", 3, "--effort", "full", "--max_steps", 1)
    assert outcome.status == 0, outcome.err
    tasks = json.loads((tmp_path / "run/results.json").read_bytes())["tasks"]
    assert [entry["images_kept"] for entry in tasks] == [0, 12, 24]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (8, 16, 1e-3)),
        ({"num_train_epochs": 3.0, "per_device_train_batch_size": 32, "learning_rate": 2e-3}, (3, 32, 2e-3)),
    ],
)
def test_a_key_that_the_user_sets_beats_the_schedule_even_at_its_default_value(tmp_path, given, expected):
    seen = []

    class Look(TrainerCallback):
        def on_train_begin(self, args, state, control, optimizer, train_dataloader, **kwargs):
            seen.append(
                (
                    state.num_train_epochs,
                    len(next(iter(train_dataloader))["labels"]),
                    optimizer.param_groups[0]["initial_lr"],
                )
            )

    args = ContinualArguments(str(tmp_path), disable_tqdm=True, use_cpu=True, save_strategy="no", **given)
    trainer = ContinualTrainer(adapted(), args, processing_class=tiny.processor(), callbacks=[Look()])
    (entry,) = trainer.train_task(task(RED))["tasks"]
    assert seen == [expected] and entry["effort"]["epochs"] == expected[0] and trainer.args.num_train_epochs == 3


def test_the_default_adapts_three_quarters_of_the_blocks_and_the_planner_six():
    assert [NHLoraConfig().default_blocks(depth)[0] for depth in (3, 12, 24)] == [0, 3, 6]
    for config in (NHLoraConfig.preset("nhlora_paper"), NHLoraConfig(train_tasks="all")):
        assert config.planner == "paper" and config.default_blocks(12) == [6, 7, 8, 9, 10, 11]


@pytest.mark.parametrize(
    "options",
    [{"policy": "never_open"}, {"router": "learnt"}, {"head": "learnt"}, {"r_min": 2}, {"rank_weight": 0.0}],
    ids=str,
)
def test_an_option_of_the_papers_planner_is_refused_without_it_but_a_stored_adapter_still_opens(options):
    with pytest.raises(NHLoraError, match='train_tasks="all"'):
        NHLoraConfig(**options)
    stored = NHLoraConfig(format_version=2, **options)
    assert stored.planner == ("paper" if {"policy", "router", "head"} & options.keys() else "default")
    with pytest.raises(NHLoraError, match="only the default planner uses easy_novelty"):
        NHLoraConfig(train_tasks="all", easy_novelty=0.5, **options)


def test_the_default_stores_no_weight_that_did_not_train(tmp_path):
    model = adapted()
    learn(model, tmp_path, task(RED), max_steps=2)
    weights = {key: tensor for key, tensor in tiny.tensors(model).items() if "_B" in key and tensor.numel()}
    assert weights and all("slot_B" in key and tensor.any() for key, tensor in weights.items())
    assert not [key for key in NHLora(model).state.tensors if key.startswith(("planner.", "history."))]


def test_a_core_that_the_user_asks_for_trains_in_the_first_task_alone(tmp_path):
    model = adapted(shared_rank=2)
    learn(model, tmp_path / "a", task(RED), max_steps=2)
    before = tiny.tensors(model)
    assert all(tensor.any() for key, tensor in before.items() if "shared_B" in key)
    learn(model, tmp_path / "b", task(BLUE), max_steps=2)
    assert not [key for key in tiny.differing(before, tiny.tensors(model)) if "shared_" in key]


def test_the_default_consolidates_two_slots_that_count_as_one_domain(tmp_path):
    model = adapted(new_domain_distance=0.1, novelty_threshold=1000.0)
    _, entry = learn(model, tmp_path, task(RED), task(BLUE), effort="full", max_steps=1)
    assert tiny.actions(entry) == ["open_new_slot"] * 2
    assert [event["kind"] for event in entry["consolidation"]] == ["merge_slots"] * 2
    assert [slots["ranks"] for slots in entry["slots"]] == [[2], [2]]


def test_the_thresholds_are_options(tmp_path):
    (entry,) = learn(adapted(easy_novelty=1.0), tmp_path, task(RED))
    assert entry["head_only"] and entry["effort"]["action"] == "reuse_shared"


def test_the_common_share_of_hand_worked_changes():
    changes, labels = torch.tensor([[1.0, 1.0], [1.0, -1.0], [2.0, 0.0], [2.0, 0.0]]), torch.tensor([0, 0, 1, 1])
    assert common_share(changes, labels) == pytest.approx((0 + 4) / 2 / 3)
    assert common_share(changes, torch.arange(4)) == 1


@pytest.mark.parametrize("has_a_way_up", [False, True])
@torch.no_grad()
def test_images_turn_only_if_their_classes_have_no_way_up(has_a_way_up):
    pictures = [np.asarray(image) for name in RED[:2] for image in tiny.images(name, 16, noise=5)]
    pictures = [Image.fromarray(np.rot90(image, 0 if has_a_way_up else index)) for index, image in enumerate(pictures)]
    examples = Task.from_dataset({"image": pictures, "label": [RED[0]] * 16 + [RED[1]] * 16}).train
    adapter = NHLora(adapted().eval())
    assert choose_augmentation(adapter, FeatureCache(adapter, examples, tiny.processor(), 8, 0)).turns != has_a_way_up


def test_an_augmented_image_is_a_large_crop_in_each_of_eight_orientations_or_in_its_own():
    torch.manual_seed(0)
    pixels = torch.stack(torch.meshgrid(torch.arange(20.0), torch.arange(20.0), indexing="ij"))  # each says its place
    for turns, orientations in [(False, 1), (True, 8)]:
        views = [CropAndTurn(turns)(pixels) for _ in range(100)]
        assert len({tuple((view[:, [0, 0, -1], [0, -1, 0]] > 10).flatten().tolist()) for view in views}) == orientations
        assert {int(view[0].max() - view[0].min()) + 1 for view in views} == {16, 17, 18, 19, 20}
