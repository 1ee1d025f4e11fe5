"""What is particular to each method. The contract that all share is in tests/bench/test_contract.py."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import ViTModel

from nhlora_hf import Classifier, NHLoraError, begin_task, end_task
from nhlora_hf.bench.representation.base import ViewMethod
from nhlora_hf.bench.representation.rehearsal import Reservoir, blend
from nhlora_hf.bench.representation.views import Views
from tests.support import tiny
from tests.support.processes import stored_tensors


def learn(name, folder, tasks=2, model=None, **options):
    model = tiny.method(name, model, **options)
    trainer = tiny.trainer(model, folder, num_train_epochs=1, learning_rate=0.01)
    return model, trainer.train_stream(tiny.stream()[:tasks]), trainer.state.log_history[-1]


def open_task(model, task):
    opened = begin_task(model, task, tiny.processor(), seed=0)
    return opened, torch.utils.data.default_collate([opened.dataset[index] for index in range(len(opened.dataset))])


@pytest.mark.parametrize("base", ["simclr", "barlow", "byol", "vicreg"])
def test_cassle_distils_from_the_second_task_on_and_trains_its_predictor(base, tmp_path):
    *_, logged = learn("cassle", tmp_path, base_loss=base)
    first, second = (load_file(tmp_path / f"task-00{task}/continual_state.safetensors") for task in (1, 2))
    assert logged["loss_distillation"] > 0 and f"loss_{base}" in logged
    assert {"memory.distiller.0.weight", "memory.projector.0.weight"} <= set(tiny.differing(first, second))
    assert all(".lora_" in key for key in load_file(tmp_path / "task-002/method_model.safetensors"))


@pytest.mark.parametrize(
    ("name", "switch"),
    [
        ("co2l", {"asymmetric": False}),
        ("co2l", {"distillation_weight": 0.0}),
        ("co2l", {"buffer_size": 0}),
        ("lump", {"base_loss": "barlow"}),
        ("der", {"alpha": 0.0}),
        ("si", {"strength": 0.0}),
    ],
)
def test_a_switch_changes_the_adapters(name, switch, tmp_path):
    plain, switched = learn(name, tmp_path / "a")[0], learn(name, tmp_path / "b", **switch)[0]
    assert any(".lora_" in key for key in tiny.differing(plain.tensors(), switched.tensors()))


def test_without_a_buffer_co2l_is_symmetric_and_keeps_no_image(tmp_path):
    (first, results, _), (second, *_) = (
        learn("co2l", tmp_path / str(flag), buffer_size=0, asymmetric=flag) for flag in (True, False)
    )
    assert not tiny.differing(first.tensors(), second.tensors())
    assert results["tasks"][-1]["images_kept"] == 0 and not (tmp_path / "True/replay").exists()


def test_co2ls_buffer_is_balanced_over_tasks_and_classes(tmp_path):
    model, *_ = learn("co2l", tmp_path, tasks=3, buffer_size=24)
    assert model.replay["rows"].bincount().tolist() == [2] * 12


@pytest.mark.parametrize("name", ["co2l", "lump", "der"])
def test_a_buffer_is_announced_and_stays_out_of_the_adapters(name, tmp_path, caplog):
    model, results, _ = learn(name, tmp_path)
    assert "not rehearsal-free: it keeps up to 10 images" in caplog.text
    assert [task["images_kept"] for task in results["tasks"]] == [10, 10]
    assert model.replay["images"].shape == (10, 16, 16, 3)
    holders = {key.split("/")[0] for key, tensor in stored_tensors(tmp_path).items() if tensor.ndim > 2}
    assert holders == {"replay"}
    shutil.rmtree(tmp_path / "replay")
    with pytest.raises(NHLoraError, match=r"its buffer.* is gone"):
        tiny.trainer(tiny.method(name), tmp_path, num_train_epochs=1, learning_rate=0.01, resume=True).train_stream([])


def test_both_views_blend_with_one_share_and_one_partner():
    views, partners = torch.tensor([[8, 16], [0, 4], [7, 9]]), torch.tensor([[0, 4], [40, 80]])
    assert blend(views, partners, 0.75).tolist() == [[6, 13], [10, 23], [7, 9]]


def test_lump_takes_both_of_a_partners_views_from_one_entry(monkeypatch):
    model, seen = tiny.method("lump"), []
    opened, batch = open_task(model, tiny.task(tiny.names("red", 2), 3))
    shades = (10 * torch.arange(10, dtype=torch.uint8)).view(10, 1, 1, 1).expand(10, 16, 16, 3)
    opened.buffer.offer(images=shades, second_views=shades)
    monkeypatch.setattr(
        "nhlora_hf.bench.representation.rehearsal.blend", lambda *given: seen.append(given) or blend(*given)
    )
    model.view_losses(opened, model, batch)
    ((_, partners, share),) = seen
    assert torch.equal(partners[:, 0], partners[:, 1]) and len(partners.unique()) == 6 and 0 < share < 1


def test_lump_with_a_share_of_one_is_its_base_loss(monkeypatch):
    model = tiny.method("lump")
    opened, batch = open_task(model, tiny.task(tiny.names("red", 2), 3))
    model.view_losses(opened, model, batch)  # fills the buffer
    plain = ViewMethod.view_losses(model, opened, model, batch)
    assert model.view_losses(opened, model, batch)["simsiam"] != plain["simsiam"]
    monkeypatch.setattr(
        "nhlora_hf.bench.representation.rehearsal.blend", lambda views, partners, _: blend(views, partners, 1.0)
    )
    assert_close(model.view_losses(opened, model, batch), plain)


def test_a_reservoir_keeps_early_and_late_images_alike():
    kept = torch.zeros(40)
    for seed in range(400):
        reservoir = Reservoir({}, 10, seed, number=torch.tensor(0))
        for numbers in torch.arange(40).split(7):
            reservoir.offer(number=numbers)
        kept[reservoir.store["number"]] += 1
    assert kept.sum() == 4000 and (kept - 100).abs().max() < 35  # four deviations
    assert sorted(reservoir.draw(99).tolist()) == list(range(10))


def test_sis_importance_is_the_path_integral_over_the_squared_move():
    model = tiny.method("si", projector_warmup=0)
    opened, batch = open_task(model, tiny.task(tiny.names("red", 2), 3))
    optimizer, steps = opened.optimizer(0.5, 0.0, torch.optim.SGD), []
    for _ in range(3):
        optimizer.zero_grad()
        opened.loss(model, batch).backward()
        steps.append(torch.cat([weight.grad.flatten() for weight in model.trainable()]))
        optimizer.step()
    end_task(opened)
    expected = sum(0.5 * step**2 for step in steps) / ((0.5 * sum(steps)) ** 2 + 1e-3)
    assert_close(model.memory.importance, expected, rtol=1e-3, atol=1e-5)


def test_pnn_never_changes_an_earlier_columns_features(tmp_path):
    first, second = (learn("pnn", tmp_path / str(tasks), tasks)[0] for tasks in (1, 2))
    old, both = (model.features(model.unpack(model.prefix(tiny.pixels()))) for model in (first, second))
    assert torch.equal(both[:, :32], old) and not torch.allclose(both[:, 32:], old, atol=1e-3)


def test_on_nhloras_adapters_a_new_domain_opens_a_slot_without_labels(tmp_path):
    _, results, _ = learn("cassle+nhlora", tmp_path, tasks=3)
    assert [tiny.actions(task)[0] for task in results["tasks"]] == ["bootstrap", "open_new_slot", "reuse_shared"]


@pytest.mark.parametrize("name", ["cassle+nhlora", "lump"])
def test_self_supervised_training_never_reads_a_label(name, tmp_path):
    data, models = tiny.dataset(tiny.names("red")), [tiny.method(name) for _ in range(2)]
    for number, (model, labels) in enumerate(zip(models, [["a"] * 48, list("abcd") * 12], strict=True)):
        task = tiny.Task.from_dataset(data.remove_columns("label").add_column("label", labels))
        tiny.trainer(model, tmp_path / str(number)).train_task(task)
    assert not tiny.differing(*(model.tensors() for model in models))


def test_a_method_without_a_classifier_names_its_probe_and_refuses_to_predict(base, tmp_path, cli):
    learn("ssl_finetune", tmp_path / "run", 1, ViTModel.from_pretrained(base, add_pooling_layer=False))
    assert json.loads((tmp_path / "run/results.json").read_text())["tasks"][0]["scored_by"] == "knn"
    with pytest.raises(NHLoraError, match="no classifier"):
        Classifier.load(tmp_path / "run").predict(tiny.images("red 0", 1))
    assert cli("report", tmp_path / "run", "--output_dir", tmp_path / "report").status == 0
    assert "knn probe" in (tmp_path / "report/tables.md").read_text()


def test_views_differ_and_the_whole_image_is_what_the_processor_gives():
    torch.manual_seed(0)
    image, views = tiny.images("red 0", 1)[0], Views(tiny.processor(), 0.2, True)
    first, second, whole = views(image)
    assert not torch.equal(first, second) and np.array_equal(whole, image)
    assert_close(views.pixels(whole), tiny.processor()([image], return_tensors="pt")["pixel_values"][0])
