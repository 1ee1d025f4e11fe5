"""transformers' own `Trainer`, used as PEFT's image-classification tutorial uses it."""

import gc
import random
import weakref

import datasets
import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import Trainer, TrainerCallback, TrainingArguments, ViTForImageClassification, ViTModel, set_seed

from nhlora_hf import Classifier, NHLoraCallback, NHLoraError
from nhlora_hf.data.collated import CollatedExamples
from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny

FIRST, SECOND = ["red 0", "blue 0"], ["green 0", "grey 0"]
EACH_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch"}


def data(classes, count=12, split="train", names=None, jitter=0.0):
    rows = tiny.dataset(classes, count, split, 5).cast_column("label", datasets.ClassLabel(names=names or classes))

    def transform(batch):
        pixels = tiny.processor()(batch["image"], return_tensors="pt")["pixel_values"]
        return batch | {"pixel_values": pixels + jitter * torch.randn_like(pixels) if jitter else pixels}

    return rows.with_transform(transform)


def collate(items):
    pixels = torch.stack([item["pixel_values"] for item in items])
    return {"pixel_values": pixels, "labels": torch.tensor([item["label"] for item in items])}


def accuracy(prediction):
    return {"accuracy": float((prediction.predictions.argmax(1) == prediction.label_ids).mean())}


def stock(model, folder, train, test=None, callback=True, class_names=None, callbacks=None, **arguments):
    arguments = tiny.TRAINING | {"learning_rate": 2e-3, "remove_unused_columns": False} | arguments
    trainer = Trainer(
        model,
        TrainingArguments(str(folder), **arguments),
        collate,
        train,
        test,
        tiny.processor(),
        compute_metrics=accuracy,
        callbacks=callbacks,
    )
    if callback:
        trainer.add_callback(NHLoraCallback(trainer, class_names))
    return trainer


@pytest.mark.parametrize("kind", [ViTModel, ViTForImageClassification])
def test_two_trainers_are_two_tasks_whatever_the_labels_numbers(base, tmp_path, kind):
    model = tiny.adapted(kind.from_pretrained(base))
    first = stock(model, tmp_path / "first", data(FIRST, jitter=0.05))
    first.train()
    first.save_model()
    model = PeftModel.from_pretrained(kind.from_pretrained(base), tmp_path / "first")
    second = stock(model, tmp_path / "second", data(SECOND, jitter=0.05), gradient_accumulation_steps=2)
    assert second.train().global_step == 2
    second.save_model()
    everything = data(FIRST + SECOND, 5, "test", names=sorted(FIRST + SECOND))
    assert second.evaluate(everything)["eval_accuracy"] == 1
    assert first.evaluate(everything)["eval_accuracy"] == 0.5  # classes that are not learnt count as wrong
    loaded = Classifier.load(tmp_path / "second")
    assert loaded.classes == FIRST + SECOND
    assert loaded.evaluate(tiny.dataset(FIRST + SECOND, 5, "test", 5))["accuracy"] == 1


def test_it_learns_what_continual_trainer_learns(tmp_path):
    """With one batch an epoch, the order of the images cannot matter, unless it seeds their augmentation."""
    ours, theirs = tiny.adapted(augment=False), tiny.adapted(augment=False)
    same = {"per_device_train_batch_size": 48, "optim": "sgd"}
    same |= {
        "learning_rate": 0.01,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "per_device_eval_batch_size": 8,
    }
    for number, classes in enumerate(tiny.STREAM):
        tiny.trainer(ours, tmp_path / f"ours{number}", **same).train_task(tiny.task(classes, noise=5))
        stock(theirs, tmp_path / f"theirs{number}", data(classes), **same).train()
    assert list(map(tiny.actions, Adapter(theirs).state.log)) == list(map(tiny.actions, Adapter(ours).state.log))
    torch.testing.assert_close(tiny.logits(theirs), tiny.logits(ours), atol=0.02, rtol=0.01)


@pytest.mark.parametrize("callbacks", [None, [NHLoraCallback()]])
def test_without_the_added_lines_the_error_shows_them(tmp_path, callbacks):
    trainer = stock(tiny.adapted(), tmp_path, data(FIRST), callback=False, callbacks=callbacks)
    with pytest.raises(
        NHLoraError, match=r"import NHLoraCallback\n +trainer.add_callback\(NHLoraCallback\(trainer\)\)"
    ):
        trainer.train()


class AtTheEnd(TrainerCallback):
    def on_train_end(self, args, state, control, model, **kwargs):
        self.weights = {name: w.detach().clone() for name, w in model.named_parameters() if w.requires_grad}


def test_the_best_epoch_is_the_one_that_is_consolidated(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    alike = tiny.names("red", 2)  # so that the loss has room to fall
    seen, test = AtTheEnd(), data(alike, 5, "test")
    trainer = stock(tiny.adapted(), tmp_path, data(alike), test, callbacks=[seen], **EACH_EPOCH, **best)
    trainer.train()
    scores = [entry for entry in trainer.state.log_history if "eval_loss" in entry]
    assert scores[0]["eval_loss"] > scores[1]["eval_loss"] and scores[1]["eval_accuracy"] == 1
    early, late = (load_file(tmp_path / f"checkpoint-{step}/trainable.safetensors") for step in (2, 4))
    assert not tiny.differing(seen.weights, early) and tiny.differing(seen.weights, late)


class Crash(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 3:
            raise KeyboardInterrupt


def test_a_crash_undoes_the_task_and_a_checkpoint_resumes_it(run, tmp_path):
    whole, stopped = (Classifier.load(run).model for _ in range(2))
    before, train = tiny.logits(stopped), data(SECOND)
    stock(whole, tmp_path / "whole", train, save_strategy="epoch").train()
    with pytest.raises(KeyboardInterrupt):
        stock(stopped, tmp_path / "stopped", train, callbacks=[Crash()], save_strategy="epoch").train()
    assert torch.equal(tiny.logits(stopped), before)
    stock(stopped, tmp_path / "stopped", train, save_strategy="epoch").train(resume_from_checkpoint=True)
    assert not tiny.differing(tiny.tensors(stopped), tiny.tensors(whole))


def test_plain_items_take_their_names_from_the_model_or_the_callback(tmp_path, caplog):
    def items(classes):
        return [{key: row[key] for key in ("pixel_values", "label")} for row in data(classes)]

    model = tiny.adapted(tiny.backbone(id2label=dict(enumerate(FIRST))))
    stock(model, tmp_path, items(FIRST), remove_unused_columns=True).train()
    stock(model, tmp_path, items(SECOND), class_names=SECOND).train()
    assert Adapter(model).config.classes == FIRST + SECOND
    with pytest.raises(NHLoraError, match=r"same numbers for red 0.*class_names"):
        stock(model, tmp_path, items(SECOND)[:4]).train()
    with pytest.raises(NHLoraError, match="none for the label 1"):
        stock(model, tmp_path, items(SECOND), class_names=SECOND[:1]).train()
    stock(model, tmp_path, items(SECOND)[:4], class_names=SECOND).train()
    assert "only the head learns: fewer than 16" in caplog.text


def test_names_and_labels_may_be_arrays(tmp_path):
    class Items(list):
        features, classes = torch.zeros(2), np.array(FIRST)

    model = tiny.adapted()
    for classes, given in [(FIRST, None), (SECOND, np.array(SECOND))]:
        items = Items({"pixel_values": row["pixel_values"], "label": [row["label"]]} for row in data(classes, 4))
        trainer = stock(model, tmp_path, items, class_names=given)
        trainer.train()
    assert Adapter(model).config.classes == FIRST + SECOND
    assert trainer.evaluate(items)["eval_accuracy"] == 1


@pytest.mark.parametrize("library", [random, np.random, torch])
def test_an_image_is_measured_on_one_view_whichever_generator_augments_it(library):
    def draw():
        return float(torch.rand(()) if library is torch else library.random())

    def augment(items):
        return {"pixel_values": torch.full((1, 3, 2, 2), draw()), "labels": torch.tensor(items)}

    set_seed(7)
    undisturbed = draw()
    set_seed(7)
    examples = CollatedExamples.read([0, 1], augment, {})
    assert torch.equal(examples.image(0), examples.image(0)) and not torch.equal(examples.image(0), examples.image(1))
    assert draw() == undisturbed
    with examples.random_views():
        assert not torch.equal(examples.image(0), examples.image(0))


def test_the_model_keeps_nothing_of_the_data(tmp_path):
    model, train = tiny.adapted(), data(FIRST)
    stock(model, tmp_path, train).train()
    gone = weakref.ref(train)
    del train
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (lambda: [{"pixel_values": tiny.pixels()[0], "label": [0.5, 0.5]}], "one label, a whole number"),
        (lambda: [{"pixel_values": tiny.pixels()[0], "label": -1}], "has the label -1"),
        (lambda: tiny.dataset(FIRST).to_iterable_dataset(), "must have a length"),
    ],
)
def test_data_that_is_no_task_is_refused(tmp_path, train, message):
    with pytest.raises(NHLoraError, match=message):
        stock(tiny.adapted(), tmp_path, train(), max_steps=1).train()
