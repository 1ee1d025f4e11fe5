"""Labels that would teach the wrong thing are refused or left out before training."""

import json
import shlex
import shutil

import pytest

from nhlora_hf import Classifier, NHLoraError
from nhlora_hf.classifier.label_checks import former_names, near_names
from tests.support import tiny
from tests.support.processes import ROOT


def counts(report):
    return {name: entry["images"] for name, entry in report["classes"].items()}


@pytest.mark.parametrize(
    ("names", "known", "near"),
    [
        (["banana"], ["Banana"], {"banana": "Banana"}),
        (["Banana "], ["Banana"], {"Banana ": "Banana"}),
        (["red_fox", "Red-Fox"], [], {"Red-Fox": "red_fox"}),
        (["Banana", "bananas", "A", "A-", "1", "-1"], ["Banana"], {}),
        (["a"], ["a", "A"], {}),
    ],
)
def test_names_that_are_nearly_the_same(names, known, near):
    assert near_names(names, known) == near


def test_a_nearly_known_name_stops_and_both_ways_out_work(cli, run, tmp_path):
    photos = tiny.write_folder(tmp_path / "photos", ["Red 0", "green 0"], 2)
    words = ["learn", photos, "--adapter", run, "--dry_run"]
    refused = cli(*words)
    assert refused.status == 1 and "--force" in refused.err
    flags = shlex.split(refused.err.partition(", add ")[2].partition(". To")[0])
    assert "  red 0: 2 (known)" in cli(*words, *flags).out
    assert "  red 0: 2 (known)" in cli("learn", *flags, *words[1:]).out
    assert "  Red 0: 2 (new)" in cli(*words, "--force").out
    assert "unknown label to rename 'Rde 0'" in cli(*words, "--rename", "Rde 0", "red 0").err

    assert "'Red 0' is spelt almost like 'red 0'" in cli("evaluate", run, photos).err
    assert counts(json.loads(cli("evaluate", run, photos, *flags, "--json").out)) == {"red 0": 2}


def test_former_names_follow_every_later_edit():
    def edit(rename=(), merge=(), retire=()):
        return {"edit": {"rename": dict(rename), "merge": dict(merge), "retire": list(retire)}}

    log = [{}, edit({"a": "b", "x": "y"}), edit({"c": "d"}, {"b": "c"}), edit(retire=["y"]), edit({"p": "q", "q": "p"})]
    assert former_names(log, ["d", "p", "q", "y"]) == {"a": "d", "b": "d", "c": "d"}


@pytest.mark.parametrize("edit", [{"rename": {"red 0": "scarlet"}}, {"merge": {"red 0": "red 1"}}])
def test_a_former_name_stops_a_round(run, tmp_path, edit):
    classifier, data = Classifier.load(run), tiny.dataset(["red 0"], 3, "more")
    classifier.edit(**edit)
    now = next(iter(edit.values()))["red 0"]
    with pytest.raises(NHLoraError, match=f"'red 0' was renamed or merged into '{now}'.*--rename.*--force"):
        classifier.learn(data, tmp_path, dry_run=True)
    assert counts(classifier.learn(data, tmp_path, dry_run=True, rename={"red 0": now})) == {now: 3}
    assert classifier.learn(data, tmp_path, dry_run=True, force=True)["classes"]["red 0"]["new"]


def test_one_name_is_one_class(base, tmp_path):
    classifier = Classifier.create(base)
    classifier.learn(tiny.dataset(["a", "b", "ab"], 3), tmp_path)
    classifier.edit(retire="ab")
    assert classifier.classes == ["a", "b"]
    with pytest.raises(NHLoraError, match="merge must be a dict"):
        classifier.edit(merge=["ab"])


def test_an_image_under_two_labels_is_left_out_and_named(run, tmp_path, caplog):
    photos = tiny.write_folder(tmp_path / "photos", ["green 0", "green 1"], 2)
    shutil.copy(photos / "green 0/1.png", photos / "green 1/copy.png")
    classifier = Classifier.load(run)
    classifier.learn(photos, tmp_path / "new")
    assert [classifier.inspect()["images"][name] for name in ("green 0", "green 1")] == [1, 2]
    assert f"{photos / 'green 0/1.png'} = {photos / 'green 1/copy.png'}" in caplog.text
    (photos / "green 0/0.png").unlink()
    with pytest.raises(NHLoraError, match="No other image of green 0"):
        Classifier.load(run).learn(photos, tmp_path / "other")


def test_a_stream_does_not_train_on_its_test_images(cli, config, tmp_path):
    shutil.copy(tmp_path / "data/test/red 0/0.png", tmp_path / "data/train/red 0/copy.png")
    status, out, err = cli("train", config, "--dry_run")
    assert status == 0 and "red 0: 12 (new)" in out and "tested on 60 images" in out
    assert "left out 1 images, because these training images are also test images" in err


@pytest.mark.parametrize("hold_back", [True, False])
def test_a_round_that_was_already_learnt_is_recognised(run, tmp_path, hold_back):
    classifier, data = Classifier.load(run), tiny.dataset(["green 0", "green 1"], 5)
    classifier.learn(data, tmp_path / "once", hold_back=hold_back, seed=7)
    classifier.learn(tiny.dataset(["green 0", "green 1"], 5, "other"), tmp_path / "other", dry_run=True)
    for force in (False, True):
        found = classifier.learn(data, tmp_path / "twice", dry_run=True, seed=1, force=force)
        assert (found["images"], found["sorted"]["known"], found["sorted"]["new"]) == (10, 10, 0)


def test_a_round_of_a_stream_or_of_a_released_adapter_is_recognised_too(run, tmp_path, caplog):
    data, released = tiny.dataset(tiny.names("blue")), ROOT / "tests/released/format-1"
    assert Classifier.load(run).learn(data, tmp_path, dry_run=True)["sorted"]["known"] == 48
    classifier = Classifier.load(released / "rounds", base_model=str(released / "base"))
    with pytest.raises(NHLoraError, match="task 2 already learnt these images"):
        classifier.learn(data, tmp_path, dry_run=True)
    caplog.clear()
    for name in ("green 0", "green 1"):
        classifier.learn(tiny.dataset([name]), tmp_path / name, effort="head")
    assert caplog.text.count("has no digests of the images that it has learnt so far") == 1


def test_replace_says_what_is_forgotten_and_shrinks_a_class_only_by_force(run, tmp_path, caplog):
    classifier, few = Classifier.load(run), tiny.dataset(["red 0"], 3, "more")
    with pytest.raises(NHLoraError, match="shrink 'red 0' from 12 images to 3"):
        classifier.learn(few, tmp_path, replace=True)
    classifier.learn(tiny.dataset(["red 0"], 13, "more"), tmp_path, replace=True, dry_run=True)
    assert "'red 0' from 12 images to 13" in caplog.text
    classifier.learn(few, tmp_path, replace=True, force=True)
    assert classifier.inspect()["images"]["red 0"] == 3
