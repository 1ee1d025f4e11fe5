"""A round that was trained is neither lost nor taught twice."""

import os
from pathlib import Path

import pytest
import torch

from nhlora_hf import Classifier, ContinualTrainer, NHLoraError
from nhlora_hf.classifier import learning
from tests.support import tiny
from tests.support.processes import stored_tensors


def forbid_training(monkeypatch):
    monkeypatch.setattr(ContinualTrainer, "_learn", lambda *_: pytest.fail("it trained"))


@pytest.mark.parametrize("place", ["mount point", "current directory"])
def test_an_empty_folder_that_cannot_be_replaced_is_filled(run, tmp_path, monkeypatch, place):
    volume = tmp_path / "volume"
    volume.mkdir()
    monkeypatch.chdir(volume)
    monkeypatch.setattr(os.path, "ismount", lambda path: place == "mount point" and Path(path) == volume)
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
    def full_disk(*_):
        raise OSError("No space left on device")

    classifier, data = Classifier.load(run), tiny.dataset(["green 0", "red 0"], 5)
    before = tiny.logits(classifier.model)
    with monkeypatch.context() as patch, pytest.raises(NHLoraError, match="No space left") as caught:
        patch.setattr(learning, "deliver", full_disk)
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
        "other options": [photos, "--method_args.r", 5],
        "other preprocessing": [photos, "--image_size", 32],
    }
    for difference, words in others.items():
        status, _, err = cli("learn", *words, *flags)
        assert status == 1 and difference in err
    assert not tiny.differing(stored_tensors(output), before) and not list(tmp_path.glob(".*"))
