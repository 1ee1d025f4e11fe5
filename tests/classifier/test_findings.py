"""What is said before training."""

import json
import logging

import datasets
import pytest

from nhlora_hf import Classifier
from nhlora_hf.classifier.label_checks import announce
from tests.support import tiny


def test_a_dry_run_lists_the_split_and_the_classes_and_writes_nothing(cli, run, config, tmp_path):
    photos = tiny.write_folder(tmp_path / "photos/train", ["red 0"], 3)
    tiny.write_folder(photos, ["green 0"], 2)
    before = set(tmp_path.rglob("*"))
    status, out, err = cli("learn", photos.parent, "--adapter", run, "--output_dir", tmp_path / "a/b", "--dry_run")
    assert (status, err) == (0, "")
    assert out.startswith(
        "format: folders; nothing left out\n"
        "found 5 images of split train, in 2 classes, 1 new\n  green 0: 2 (new)\n  red 0: 3 (known)\n"
    )
    status, out, _ = cli("train", config, "--dry_run")
    assert status == 0 and "task 2: 48 images" in out and "blue 3: 12 (new)" in out and "tested on 60 images" in out
    found = Classifier.load(run).learn(photos.parent, tmp_path / "c", dry_run=True)
    assert found["classes"] == {"green 0": {"images": 2, "new": True}, "red 0": {"images": 3, "new": False}}
    assert set(tmp_path.rglob("*")) == before


def test_thousands_of_classes_take_a_screenful(caplog):
    classes = {str(number): {"images": number + 1, "new": True} for number in range(5000)}
    with caplog.at_level(logging.INFO, "nhlora_hf"):
        announce({"split": None, "images": 1, "classes": classes})
    assert len(caplog.messages) == 102 and "4900 more classes, of 101 to 5000 images" in caplog.messages[-1]


def test_evaluate_names_the_split_that_it_scored(cli, run, tmp_path):
    for split, count in [("train", 3), ("valid", 2)]:
        tiny.write_folder(tmp_path / split, ["red 0", "red 1"], count)
    report = json.loads(cli("evaluate", run, tmp_path, "--json").out)
    assert report["split"].startswith("valid") and report["images"] == 4
    assert "split: train\n" in cli("evaluate", run, tmp_path, "--split", "train").out


@pytest.mark.parametrize("name", ["valid", "val", "dev", "testing"])
def test_a_data_set_is_not_scored_on_train_when_it_has_another_split(run, name):
    data = datasets.DatasetDict({"train": tiny.dataset(["red 0"], 3), name: tiny.dataset(["red 0"], 2, "test")})
    report = Classifier.load(run).evaluate(data)
    assert (report["split"], report["images"]) == (name, 2)


def test_a_lone_class_gets_a_warning_and_no_accuracy(cli, base, tmp_path):
    photos = tiny.write_folder(tmp_path / "photos", ["red 0"], 20)
    learnt = cli("learn", photos, "--base_model", base, "--output_dir", tmp_path / "v1")
    for status, out, err in (learnt, cli("evaluate", tmp_path / "v1", photos)):
        assert status == 0 and "one class" in err and "100" not in out.replace(str(tmp_path), "")
    assert not Classifier.load(tmp_path / "v1").inspect()["tasks"][0].get("held_back")


@pytest.mark.parametrize(("count", "held"), [(8, 0), (9, 2)])
def test_holding_back_never_leaves_too_few_images_to_train_on(base, tmp_path, count, held):
    entry = Classifier.create(base).learn(tiny.dataset(["red 0", "red 1"], count), tmp_path, max_steps=1)
    assert entry["head_only"] is None and entry.get("held_back", {"images": 0})["images"] == held
