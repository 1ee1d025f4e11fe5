"""transformers' own `Trainer` with its arguments left alone: the schedule, the preprocessing, and what is written."""

import json
from pathlib import Path

import datasets
import pytest
import torch
from transformers import BitImageProcessorPil, Trainer, TrainerCallback, TrainingArguments, ViTModel

from nhlora_hf import Classifier, NHLoraCallback, NHLoraError, begin_task, end_task
from nhlora_hf.learning.training_items import hard_schedule
from nhlora_hf.trainer.stock import replacements
from tests.support import tiny

CLASSES = ["blue 0", "red 0"]
CROPPING = BitImageProcessorPil(size={"shortest_edge": 20}, crop_size=16)
TOKEN = "hf_made_up_marker"


@pytest.fixture
def cropping_base(tmp_path):
    """Its own processor crops, as DINOv2's does."""
    tiny.backbone().save_pretrained(tmp_path / "base")
    CROPPING.save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def photos(count=8, processor=None):
    rows = tiny.dataset(CLASSES, count).cast_column("label", datasets.ClassLabel(names=CLASSES))
    return (
        rows.with_transform(lambda batch: batch | processor(batch["image"], return_tensors="pt").data)
        if processor
        else rows
    )


def stock(base, folder, train, processing_class=None, **arguments):
    model = tiny.adapted(ViTModel.from_pretrained(base))
    args = TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, **arguments)
    trainer = Trainer(model, args, train_dataset=train, processing_class=processing_class)
    trainer.add_callback(NHLoraCallback(trainer))
    return trainer


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"learning_rate": 1e-3, "num_train_epochs": 7, "warmup_steps": 0.1, "gradient_accumulation_steps": 2}),
        ({"learning_rate": 5e-5}, {"num_train_epochs": 7}),
        ({"num_train_epochs": 3.0, "per_device_train_batch_size": 8}, {"learning_rate": 1e-3}),
        ({"max_steps": 5}, {"learning_rate": 1e-3}),
        ({"per_device_train_batch_size": 4, "warmup_steps": 2}, {"learning_rate": 1e-3, "num_train_epochs": 7}),
    ],
)
def test_only_untouched_defaults_are_replaced(tmp_path, given, expected):
    assert replacements(TrainingArguments(tmp_path, use_cpu=True, **given), hard_schedule(7)) == expected


def test_plain_images_and_untouched_arguments_give_learns_rate_and_preprocessing(cropping_base, tmp_path, caplog):
    class Rates(TrainerCallback):
        def on_train_begin(self, args, state, control, optimizer, **kwargs):
            rates.extend(group["initial_lr"] for group in optimizer.param_groups)

    rates, trainer = [], stock(cropping_base, tmp_path / "v1", photos())
    trainer.add_callback(Rates())
    trainer.train()
    trainer.save_model()
    assert 1e-3 in rates and "learning_rate=0.001" in caplog.text and trainer.args.learning_rate == 5e-5
    learnt = Classifier.create(cropping_base)
    learnt.learn(photos(2), tmp_path / "learnt", **tiny.TRAINING)
    loaded = Classifier.load(tmp_path / "v1")
    assert loaded.processor.to_dict() == Classifier.load(tmp_path / "learnt").processor.to_dict()
    scored = trainer.predict(photos(2))
    expected = [CLASSES.index(answer.label) for answer in loaded.predict(photos(2))]
    assert scored.predictions.argmax(1).tolist() == scored.label_ids.tolist() == expected


def test_the_processor_behind_a_transform_is_the_one_that_is_saved(cropping_base, tmp_path, caplog):
    whole = Classifier.create(cropping_base).processor
    unknown = BitImageProcessorPil(size={"shortest_edge": 16}, crop_size=16, do_normalize=False, do_rescale=False)
    for name, processor in {"cropped": CROPPING, "whole": whole, "unknown": unknown}.items():
        trainer = stock(cropping_base, tmp_path / name, photos(2, processor))
        trainer.train()
        trainer.save_model()
    crops = [Classifier.load(tmp_path / name).processor.do_center_crop for name in ("cropped", "whole")]
    assert crops == [True, False]
    assert "pass yours as processing_class" in caplog.text and not list(tmp_path.glob("unknown/preprocessor*"))


def test_a_later_task_keeps_the_preprocessing_and_refuses_another(cropping_base, tmp_path):
    model = tiny.adapted(ViTModel.from_pretrained(cropping_base))
    end_task(begin_task(model, tiny.task(CLASSES, 2)))
    with pytest.raises(NHLoraError, match="crops, resizes or normalises"):
        begin_task(model, tiny.task(["green 0"], 2), CROPPING)
    end_task(begin_task(model, tiny.task(["green 0"], 2)))
    model.save_pretrained(tmp_path / "v2")
    assert not Classifier.load(tmp_path / "v2").processor.do_center_crop


def test_no_file_holds_the_token_and_the_push_is_private_and_tagged(hub, base, tmp_path):
    hub.upload("maker/vit", {path.name: path.read_bytes() for path in Path(base).iterdir()})
    trainer = stock(
        "maker/vit", tmp_path / "signs", photos(), hub_token=TOKEN, push_to_hub=True, hub_model_id="user/signs"
    )
    assert "user/signs" not in hub.repos
    trainer.train()
    trainer.save_model()
    repo, files = hub.repos["user/signs"], [path for path in tmp_path.rglob("*") if path.is_file()]
    assert repo.private and list(repo.tags) == ["task-001"] and "training_args.bin" not in repo.files("main")
    assert json.loads(repo.files("main")["adapter_config.json"])["revision"] == hub.repos["maker/vit"].resolve("main")
    assert any("checkpoint" in str(path) for path in files)
    for content in [*(path.read_bytes() for path in files), *repo.files("main").values()]:
        assert TOKEN.encode() not in content and str(tmp_path).encode() not in content
    assert torch.equal(tiny.logits(Classifier.load("user/signs").model), tiny.logits(trainer.model))
    with pytest.raises(NHLoraError, match="dataset_tags"):
        trainer.push_to_hub(dataset_tags="mine")


@pytest.mark.parametrize("argument", [{"label_smoothing_factor": 0.1}, {"hub_strategy": "checkpoint"}])
def test_an_argument_that_cannot_be_followed_is_refused(base, tmp_path, argument):
    with pytest.raises(NHLoraError, match=next(iter(argument))):
        stock(base, tmp_path, photos(), **argument)
