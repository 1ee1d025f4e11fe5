"""Folders that a release wrote open whole, answer as they did, and learn on. Programs written for it still run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModel
from safetensors.torch import load_file

from nhlora_hf import Classifier, NHLoraCallback, begin_task, end_task
from tests.released import write
from tests.support import tiny

FORMATS = sorted(Path(__file__).parent.glob("format-*"))
ADAPTERS = ["rounds", "edited", "unlabeled", "paper", "run"]
KINDS = [*ADAPTERS, "baseline", "representation"]


@pytest.fixture(params=FORMATS, ids=lambda folder: folder.name)
def answers(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "released"))
    return load_file("logits.safetensors")


@torch.no_grad()
def logits(model, answers):
    return model(pixel_values=answers["pixel_values"]).logits


def accuracy(classifier, classes):
    names = [name for name in classes for _ in range(5)]
    predictions = classifier.predict([image for name in classes for image in tiny.images(name, 5, "test")])
    return sum(prediction.label == name for prediction, name in zip(predictions, names, strict=True)) / len(names)


@pytest.mark.parametrize("kind", KINDS)
def test_it_answers_the_same_and_again_once_saved_anew(answers, kind):
    Classifier.load(kind).save("again")
    for folder in (kind, "again"):
        torch.testing.assert_close(logits(Classifier.load(folder).model, answers), answers[kind], atol=2e-4, rtol=1e-4)


def test_peft_loads_it(answers):
    model = AutoPeftModel.from_pretrained("rounds")
    torch.testing.assert_close(logits(model, answers), answers["rounds"], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_it_learns_on(answers, kind):
    classifier, new = Classifier.load(kind), tiny.names("green", 2, start=2)
    classes, old = classifier.classes, ["red 3", "blue 0", "blue 1"]
    before = accuracy(classifier, old)
    if kind in ADAPTERS:
        options = classifier.model.active_peft_config.options()
        classifier.learn(tiny.dataset(new), "next", **write.QUICK)
        assert Classifier.load("next").model.active_peft_config.options() == options
    else:
        tiny.trainer(classifier.model, "next").train_task(tiny.task(new))
    after = Classifier.load("next")
    assert after.classes == [*classes, *new]
    if kind not in ("paper", "baseline"):  # their heads forget, or favour old classes, in every release
        assert accuracy(after, new) >= 0.8 and accuracy(after, old) >= before - 0.2


@pytest.mark.parametrize("kind", write.METHODS)
def test_a_run_that_stopped_after_its_first_task_resumes(answers, cli, kind):
    path = Path(kind, "results.json")
    finished = json.loads(path.read_bytes())
    pending = {key: finished["tasks"][1][key] for key in ("task", "data_fingerprint")}
    path.write_text(json.dumps(finished | {"status": "running", "pending": pending, "tasks": finished["tasks"][:1]}))
    shutil.rmtree(Path(kind, "task-002"))
    write.write_data(Path("data"))
    Path("empty.yaml").touch()

    outcome = cli(*write.train_words(kind, "data", kind), "--resume", "true")
    assert outcome.status == 0, outcome.err
    resumed = json.loads(path.read_bytes())
    assert resumed["status"] == "finished" and resumed["tasks"][0] == finished["tasks"][0]
    assert resumed["final_accuracy"] == pytest.approx(finished["final_accuracy"], abs=0.1)
    assert cli("report", kind, "--output_dir", "report").status == 0


def test_a_callback_may_replace_both_ends_and_read_its_lesson_afterwards(tmp_path):
    seen = []

    class Own(NHLoraCallback):
        def begin(self, model, task, processor, *, seed, batch_size, prefix_cache_gb, transform):
            lesson = begin_task(model, task, processor)
            lesson.before_step({})
            seen.append(lesson.step_state())
            return lesson

        def end(self, lesson):
            end_task(lesson=lesson)
            seen.append("ended")

    model, callback = tiny.adapted(), Own()
    tiny.trainer(model, tmp_path, [callback]).train_task(tiny.stream()[0])
    assert seen == [{}, "ended"] and callback.lesson.trains
    callback.lesson.abandon()
    assert model.active_peft_config.classes == []
