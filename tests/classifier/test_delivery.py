"""A round that was trained is neither lost nor taught twice."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from nhlora_hf import Classifier, ContinualTrainer, NHLoraError
from nhlora_hf.classifier import learning
from tests.support import tiny
from tests.support.processes import stored_tensors


def full_disk(*_):
    raise OSError("No space left on device")


def forbid_training(monkeypatch):
    monkeypatch.setattr(ContinualTrainer, "_learn", lambda *_: pytest.fail("it trained"))


@pytest.mark.parametrize("place", ["mount point", "current directory", "unwritable parent"])
def test_an_empty_folder_that_cannot_be_replaced_is_filled(run, tmp_path, monkeypatch, place):
    volume = tmp_path / "volume"
    volume.mkdir()
    monkeypatch.chdir(volume)
    monkeypatch.setattr(os.path, "ismount", lambda path: place == "mount point" and Path(path) == volume)
    mkdir = os.mkdir

    def guarded_mkdir(path, *args, **kwargs):  # permission bits would not stop root
        if place != "current directory" and Path(path).parent == tmp_path and not Path(path).exists():
            raise PermissionError(13, "Permission denied")
        mkdir(path, *args, **kwargs)

    monkeypatch.setattr(os, "mkdir", guarded_mkdir)
    Classifier.load(run).learn(tiny.dataset(["green 0"], 3), ".")
    assert "green 0" in Classifier.load(".").classes and volume.samefile(".")
    assert not list(tmp_path.rglob(".*"))


def test_a_folder_that_cannot_be_written_is_refused_before_training(run, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    forbid_training(monkeypatch)
    with pytest.raises(NHLoraError, match="cannot write"):
        Classifier.load(run).learn(tiny.dataset(["green 0"], 3), tmp_path / "file/v1")


@pytest.mark.parametrize("resume", [False, True])
def test_after_a_failed_delivery_the_round_is_kept_and_trying_again_teaches_it_once(run, tmp_path, monkeypatch, resume):
    classifier, data = Classifier.load(run), tiny.dataset(["green 0", "red 0"], 5)
    before = tiny.logits(classifier.model)
    with monkeypatch.context() as patch, pytest.raises(NHLoraError, match="No space left") as caught:
        patch.setattr(learning, "atomic_move", full_disk)
        classifier.learn(data, tmp_path / "v1")
    assert torch.equal(tiny.logits(classifier.model), before)
    trained = Classifier.load(str(caught.value).partition("is in ")[2].partition(": copy")[0])
    if resume:
        forbid_training(monkeypatch)
    assert classifier.learn(data, tmp_path / "v1", resume=resume)["task"] == 4
    for model in (classifier.model, Classifier.load(tmp_path / "v1").model):
        assert torch.equal(tiny.logits(model), tiny.logits(trained.model))
    assert list(tmp_path.iterdir()) == [tmp_path / "v1"]


def test_a_finished_round_can_be_resumed_but_no_other_takes_its_folder(cli, base, run, tmp_path, monkeypatch):
    photos, output = tiny.write_folder(tmp_path / "photos", ["green 0", "green 1"], 5), tmp_path / "v1"
    flags = ["--base_model", base, "--output_dir", output, "--resume", "true"]
    assert cli("learn", photos, *flags).status == 0
    before = stored_tensors(output)
    forbid_training(monkeypatch)
    status, _, err = cli("learn", photos, *flags)
    assert status == 0 and "already holds this round" in err
    classifier = Classifier.create(base)
    for _ in range(2):
        assert classifier.learn(photos, output, resume=True)["task"] == 1
    assert torch.equal(tiny.logits(classifier.model), tiny.logits(Classifier.load(output).model))

    others = {
        "other data": [tiny.write_folder(tmp_path / "others", ["green 0", "green 1"], 5, "other")],
        "another adapter": [photos, "--adapter", run],
        "without replace": [photos, "--replace"],
        "other options": [photos, "--method_args.r", 5],
        "other preprocessing": [photos, "--image_size", 32],
    }
    for difference, words in others.items():
        status, _, err = cli("learn", *words, *flags)
        assert status == 1 and difference in err
    assert not tiny.differing(stored_tensors(output), before) and not list(tmp_path.glob(".*"))


def test_a_first_round_that_was_not_delivered_leaves_no_class_and_no_bit_depth(base, tmp_path, monkeypatch):
    classifier, data = Classifier.create(base), tiny.dataset(["green 0", "red 0"], 3)
    with monkeypatch.context() as patch, pytest.raises(NHLoraError, match="not delivered"):
        patch.setattr(learning, "atomic_move", full_disk)
        classifier.learn(data, tmp_path / "v1", bit_depth=12)
    assert classifier.classes == [] and not hasattr(classifier.processor, "bit_depth")
    entry = classifier.learn(data, tmp_path / "v1")
    assert (entry["task"], entry["images"], entry["new_classes"]) == (1, 6, 2)


@pytest.mark.parametrize("kind", [{"unlabeled": True}, {"replace": True}, {}], ids=str)
def test_each_kind_of_finished_round_is_recognised_under_any_seed(run, tmp_path, monkeypatch, kind):
    data = tiny.dataset(["red 0", "red 1"], 12, "later")
    entry = Classifier.load(run).learn(data, tmp_path, max_steps=1, seed=5, **kind)
    forbid_training(monkeypatch)
    assert Classifier.load(run).learn(data, tmp_path, resume=True, seed=6, **kind) == entry | {
        "suspects": [],
        "at_risk": [],
    }


def test_a_finished_round_that_is_damaged_leaves_the_classifier_as_it_was(run, tmp_path):
    data, classifier = tiny.dataset(["green 0"], 3), Classifier.load(run)
    before = tiny.logits(classifier.model)
    Classifier.load(run).learn(data, tmp_path)
    shutil.copy(run / "task-001/adapter_model.safetensors", tmp_path)
    with pytest.raises(NHLoraError):
        classifier.learn(data, tmp_path, resume=True)
    assert torch.equal(tiny.logits(classifier.model), before)
