import gc
import json
import random
import weakref

import numpy as np
import pytest
import torch
from PIL import ImageOps
from safetensors.torch import load_file
from transformers import Trainer, TrainerCallback, TrainingArguments

from nhlora_hf import Classifier, ContinualCallback, ContinualTrainer, NHLoraError, Task
from nhlora_hf.storage.folder import FILES
from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny


def test_a_run_folder_holds_results_and_whole_adapters_only(run):
    assert sorted(p.name for p in run.glob("[!.]*")) == ["results.json", "task-001", "task-002", "task-003"]
    assert sorted(p.name for p in (run / "task-002").iterdir()) == sorted(FILES)
    assert {name.rpartition(".")[2] for name in FILES} == {"json", "safetensors", "md"}


def test_results_say_what_was_run_and_name_no_local_path(run):
    text = (run / "results.json").read_text()
    results = json.loads(text)
    assert (results["version"], results["status"]) == (1, "finished")
    assert [len(row) for row in results["accuracy_matrix"]] == [1, 2, 3]
    assert results["final_accuracy"] > 0.9
    assert [task["classes"] for task in results["tasks"]] == tiny.STREAM
    config = results["config"]
    assert (config["base_model"], config["seed"], config["global_batch_size"]) == ("tiny-vit", 42, 16)
    assert config["preprocessing"]["size"] == {"height": 16, "width": 16}
    assert results["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert str(run.parent.parent) not in text + (run / "task-003/README.md").read_text()


def test_efficiency_figures_match_the_files(run):
    figures = [task["efficiency"] for task in json.loads((run / "results.json").read_text())["tasks"]]
    stored = [load_file(run / f"task-00{task}/adapter_model.safetensors") for task in (1, 2, 3)]
    sizes = [sum(tensor.numel() for tensor in tensors.values()) for tensors in stored]
    assert [entry["parameters_stored"] for entry in figures] == sizes
    assert [entry["parameters_added"] for entry in figures] == [sizes[0], sizes[1] - sizes[0], sizes[2] - sizes[1]]
    assert [entry["slots_opened"] for entry in figures] == [2, 2, 0]
    assert figures[2]["active_rank"] == sum(len(t) for key, t in stored[2].items() if "q_proj" in key and "_A" in key)


def test_routing_is_logged_and_differs_between_domains(run):
    tasks = json.loads((run / "results.json").read_text())["tasks"]
    for blue, red in zip(tasks[1]["slots"], tasks[2]["slots"], strict=True):
        assert blue["usage"][1] > 0.9 and red["usage"][0] > 0.9 and not red["dead"]


def test_nothing_stored_but_the_index_grows_with_the_number_of_images(tmp_path):
    shapes = []
    for count in (12, 37):
        model = tiny.adapted()
        tiny.trainer(model, tmp_path / str(count)).train_task(tiny.task(tiny.names("red"), count))
        stored = Adapter(model).state.tensors | tiny.tensors(model)
        assert sum(t.nbytes for key, t in stored.items() if key.startswith("index.")) <= 32 * 4 * count
        shapes.append({key: t.shape for key, t in stored.items() if not key.startswith("index.")})
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize("cache", [0, 1])
def test_training_images_do_not_outlive_their_task(tmp_path, cache):
    trainer, task = tiny.trainer(tiny.adapted(), tmp_path, prefix_cache_gb=cache), tiny.task(tiny.names("red"), 13)
    source = weakref.ref(task.train.sources)
    trainer.train_task(task)
    del task
    gc.collect()
    assert source() is None
    by_image = {id(t) for t in gc.get_objects() if type(t) is torch.Tensor and t.shape[:1] == (4 * 13,)}
    assert by_image == {id(t) for key, t in Adapter(trainer.model).state.tensors.items() if key.startswith("index.")}


def test_the_prefix_runs_once_an_image_and_the_cache_changes_no_result(tmp_path):
    logits, seen = {}, {}
    for budget in (0, 1):
        model, sizes = tiny.adapted(augment=False), []
        model.layers[0].register_forward_hook(lambda module, args, out, sizes=sizes: sizes.append(len(out)))
        tasks = [tiny.task(classes, tested=0) for classes in tiny.STREAM[:2]]
        tiny.trainer(model, tmp_path / str(budget), prefix_cache_gb=budget).train_stream(tasks)
        seen[budget], logits[budget] = sum(sizes), tiny.logits(model)
    assert seen[1] == 2 * (48 + 1) and seen[0] > 4 * seen[1]  # one more image a task sizes the cache
    torch.testing.assert_close(logits[0], logits[1], atol=1e-2, rtol=0)


def test_augmentation_and_loader_workers(tmp_path):
    results = []
    for name, transform, workers in [("plain", None, 0), ("a", ImageOps.mirror, 0), ("b", ImageOps.mirror, 2)]:
        model = tiny.adapted()
        trainer = tiny.trainer(model, tmp_path / name, train_transform=transform, dataloader_num_workers=workers)
        trainer.train_stream(tiny.stream()[:2])
        results.append(tiny.logits(Classifier(model, tiny.processor()).model))
    assert torch.equal(results[1], results[2]) and not torch.allclose(results[0], results[1], atol=1e-3)


def first_gradient(folder, **arguments):
    found = []

    class Grab(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            found.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))

    tiny.trainer(tiny.adapted(), folder, [Grab()], **arguments).train_task(tiny.stream()[0])
    return found[0]


@pytest.mark.parametrize(
    "arguments",
    [{"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}, {"activation_checkpointing": True}],
)
def test_accumulation_and_checkpointing_give_the_same_gradient(tmp_path, arguments):
    torch.testing.assert_close(first_gradient(tmp_path / "a", **arguments), first_gradient(tmp_path / "b"))


CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    "arguments",
    [
        {"bf16": True},
        *(pytest.param({"use_cpu": False} | more, marks=CUDA) for more in ({}, {"bf16": True}, {"fp16": True})),
    ],
)
def test_devices_and_mixed_precision(base, tmp_path, arguments):
    model = tiny.adapted(tiny.ViTModel.from_pretrained(base), **tiny.BY_LAYOUT)
    results = tiny.trainer(model, tmp_path, **arguments).train_stream(tiny.stream())
    assert results["final_accuracy"] > 0.9
    assert {tensor.dtype for tensor in tiny.tensors(model).values()} == {torch.float32}
    assert torch.equal(tiny.logits(model.cpu()), tiny.logits(Classifier.load(tmp_path).model))


def test_default_training_arguments_evaluate_with_loss_and_metrics(tmp_path):
    def accuracy(prediction):
        return {"accuracy": (prediction.predictions.argmax(1) == prediction.label_ids).mean()}

    args = TrainingArguments(str(tmp_path))
    trainer = ContinualTrainer(tiny.adapted(), args, processing_class=tiny.processor(), compute_metrics=accuracy)
    results, metrics = trainer.train_stream(tiny.stream()[:2]), trainer.evaluate()
    assert metrics["eval_accuracy"] == pytest.approx(results["final_accuracy"]) and metrics["eval_loss"] > 0


def test_evaluating_during_a_task_changes_no_result(run, tmp_path):
    trainer = tiny.trainer(tiny.adapted(**tiny.BY_LAYOUT), tmp_path, eval_strategy="epoch")
    trainer.train_stream(tiny.stream())
    assert any("eval_loss" in entry for entry in trainer.state.log_history)
    assert torch.equal(tiny.logits(trainer.model), tiny.logits(Classifier.load(run).model))


def test_training_before_a_task_has_begun_raises(tmp_path):
    with pytest.raises(NHLoraError, match="no task has begun"):
        tiny.trainer(tiny.adapted(), tmp_path).train()
    rows = [{"pixel_values": image, "labels": 0} for image in tiny.pixels()]
    args = TrainingArguments(str(tmp_path), remove_unused_columns=False, dataloader_pin_memory=False)
    with pytest.raises(NHLoraError, match="learns inside a task"):
        Trainer(tiny.adapted(), args, train_dataset=rows).train()


def test_callbacks_see_both_ends_of_each_task(tmp_path):
    events = []

    class Note(ContinualCallback):
        def on_task_begin(self, args, state, control, *, model, task, **kwargs):
            events.append((task.classes[0], model.active_peft_config.task_index))

        on_task_end = on_task_begin

    tiny.trainer(tiny.adapted(), tmp_path, [Note()]).train_stream(tiny.stream()[:2])
    assert events == [("red 0", 0), ("red 0", 1), ("blue 0", 1), ("blue 0", 2)]


@pytest.mark.parametrize("method", ["nhlora", "nhlora_paper"])
def test_tasks_of_any_size_with_no_declared_total(tmp_path, method):
    groups = [tiny.names("red", 2), ["blue 0"], tiny.names("green", 7), ["grey 0"], ["red 0", "red 9"]]
    model = tiny.adapted(method=method)
    results = tiny.trainer(model, tmp_path).train_stream(tiny.task(group, 20) for group in groups)
    assert len(model.config.id2label) == 12
    assert min(results["accuracy_matrix"][-1][1], results["accuracy_matrix"][-1][3]) >= 0.8  # the one-class tasks
    assert results["tasks"][1]["head_only"] is None


@pytest.mark.parametrize("method", ["nhlora", "nhlora_paper"])
@pytest.mark.parametrize("sizes", [[(1, 1), (1, 1), (3, 1)], [(1, 20), (2, 2)], [(20, 1), (20, 1)], [(2, 1), (4, 12)]])
def test_tiny_tasks_give_finite_results(tmp_path, method, sizes):
    model = tiny.adapted(method=method, **tiny.BY_LAYOUT)
    tasks = [tiny.task(tiny.names("red", n, 20 * i), count, noise=5) for i, (n, count) in enumerate(sizes)]
    results = tiny.trainer(model, tmp_path).train_stream(tasks)
    assert tiny.logits(model).isfinite().all()
    assert results["final_accuracy"] > (0.9 if method == "nhlora" else 1 / len(model.config.id2label))


def test_a_non_finite_loss_stops_the_run_before_anything_is_saved(tmp_path):
    class Poison(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if model.active_peft_config.task_index:
                model.objective.rows.data.fill_(torch.nan)

    model = tiny.adapted()
    trainer = tiny.trainer(model, tmp_path, [Poison()])
    trainer.train_task(tiny.stream()[0])
    before = tiny.logits(model)
    with pytest.raises(NHLoraError, match="not finite"):
        trainer.train_task(tiny.stream()[1])
    assert sorted(p.name for p in tmp_path.glob("[!.]*")) == ["results.json", "task-001"]
    assert json.loads((tmp_path / "results.json").read_text())["status"] == "failed"
    assert torch.equal(tiny.logits(model), before)


def test_an_interval_leaves_out_rows_but_never_the_last(tmp_path):
    matrix = tiny.trainer(tiny.adapted(), tmp_path, eval_every_tasks=2).train_stream(tiny.stream())["accuracy_matrix"]
    assert matrix[0] == [None] and None not in matrix[1] + matrix[2]


@pytest.mark.parametrize("rows", [[0, 1], [0, 0, 1], [0, 0, 1, 1, 3, 3, 4], [0, 0, 3, 3], [0, 1, 3, 4]], ids=str)
def test_few_or_repeated_images_give_finite_results(tmp_path, rows):
    model = tiny.adapted()
    task = Task.from_dataset(tiny.dataset(tiny.names("red", 2), 3).select(rows))
    tiny.trainer(model, tmp_path).train_task(task)
    assert tiny.logits(model).isfinite().all()


def test_an_images_augmentation_depends_on_its_task_and_epoch_and_not_on_the_batches(tmp_path):
    def draws(folder, **arguments):
        seen = []

        def transform(image):
            seen.append((image.tobytes(), random.random(), np.random.rand(), float(torch.rand(()))))
            return image

        tasks = [tiny.task(tiny.names(domain, 2), tested=0) for domain in ("red", "blue")]
        tiny.trainer(tiny.adapted(), tmp_path / folder, train_transform=transform, **arguments).train_stream(tasks)
        return seen

    whole, in_fives = draws("a"), draws("b", per_device_train_batch_size=5)
    assert sorted(whole) == sorted(in_fives)
    assert all(len({own[generator] for own in whole}) == 2 * 2 * 24 for generator in (1, 2, 3))
