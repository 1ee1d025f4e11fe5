"""Predicting, evaluating, inspecting and editing."""

import json
from statistics import fmean

import numpy as np
import pytest
import torch

from nhlora_hf import Classifier, NHLoraError
from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny


def state(classifier, key):
    return Adapter(classifier.model).state.tensors[key]


def test_predict_prints_one_object_an_image_with_probabilities(cli, run, tmp_path):
    tiny.write_folder(tmp_path, ["blue 1", "red 5"], 2, "probe")
    out = cli("predict", run, tmp_path / "blue 1", tmp_path / "red 5/0.png", "--json", "--top_k", 99).out
    lines = [json.loads(line) for line in out.splitlines()]
    assert [(line["path"], line["label"]) for line in lines] == [
        (str(tmp_path / name / file), name)
        for name, file in [("blue 1", "0.png"), ("blue 1", "1.png"), ("red 5", "0.png")]
    ]
    assert sum(entry["score"] for entry in lines[0]["top"]) == pytest.approx(1)
    assert lines[0]["top"][0] == {"label": "blue 1", "score": lines[0]["score"]}


def test_predict_names_an_unreadable_file_and_can_skip_it(cli, run, tmp_path):
    (tiny.write_folder(tmp_path, ["blue 1"], 2) / "bad.jpg").write_text("no")
    refused, skipped = cli("predict", run, tmp_path), cli("predict", run, tmp_path, "--skip_unreadable")
    assert (refused.status, refused.out, skipped.status, skipped.out.count("\n")) == (1, "", 0, 2)
    assert "bad.jpg" in refused.err and "bad.jpg" in skipped.err


def test_reject_gives_no_label_to_an_unknown_class(cli, run, tmp_path):
    tiny.write_folder(tmp_path, ["green 0"], 1)
    assert json.loads(cli("predict", run, tmp_path, "--json", "--reject").out)["label"] is None
    assert json.loads(cli("predict", run, tmp_path, "--json").out)["label"] is not None


def test_scores_and_rejection_are_calibrated_after_each_round(base, tmp_path):
    classifier, known = Classifier.create(base), []
    for start in (0, 6):
        known += tiny.names("grey", 6, start)
        classifier.learn(tiny.dataset(known[start:], 120, noise=70), tmp_path / str(start))
        probes = tiny.dataset(known, 60, "probe", noise=70)
        predictions = classifier.predict(list(probes["image"]), reject=True)
        accuracy = fmean(p.top[0][0] == name for p, name in zip(predictions, probes["label"], strict=True))
        assert 0.3 < accuracy < 0.95  # or there would be nothing to calibrate
        assert fmean(p.score for p in predictions) == pytest.approx(accuracy, abs=0.05)
        # Where classes overlap this much, distances shrink as more are learnt, and fewer than 6% are rejected.
        assert 0.005 < fmean(p.label is None for p in predictions) < 0.09


def test_evaluate_scores_known_classes_and_names_the_others(cli, run, tmp_path):
    tiny.write_folder(tmp_path, ["red 0", "blue 1", "green 0", "blue 2"], 4, "probe")
    (tmp_path / "blue 2/0.png").rename(tmp_path / "blue 1/mislabelled.png")
    report = json.loads(cli("evaluate", run, tmp_path, "--json").out)
    assert (report["accuracy"], report["unknown_classes"]) == (11 / 12, ["green 0"])
    assert report["classes"]["blue 1"] == {"images": 5, "recall": 0.8, "precision": 1, "confused_with": {"blue 2": 1}}


def test_against_lists_what_got_worse_and_fails_past_the_tolerance(cli, run, tmp_path):
    Classifier.load(run).learn(tiny.dataset(["red 0'"]), tmp_path / "new")
    words = ["evaluate", tmp_path / "new", tiny.write_folder(tmp_path / "photos", ["red 0", "blue 1"], 10, "probe")]
    others = [name for name in Classifier.load(run).classes if name not in ("red 0", "blue 1")]
    tiny.write_folder(tmp_path / "photos", others, 1, "probe")
    failed = cli(*words, "--against", run, "--tolerance", 0.05)
    assert failed.status == 3 and "fell by more than 5.0 points: red 0\n" in failed.out
    passed = cli(*words, "--against", run, "--tolerance", 1, "--json")
    assert passed.status == 0 and [entry["class"] for entry in json.loads(passed.out)["worse"]] == ["red 0"]


def test_inspect_shows_classes_slots_and_each_decision(cli, run):
    out = cli("inspect", run).out
    assert all(word in out for word in ("blue 3", "[2, 2]", "open_new_slot", "novelty", "conflict"))
    assert list(json.loads(cli("inspect", run, "--json").out)["classes"].values()) == list(range(12))


def test_renaming_changes_no_logit(cli, run, tmp_path):
    swap = ["--rename", "red 0", "red 1", "--rename", "red 1", "red 0", "--rename", "red 2", "빨강/2"]
    assert cli("edit", run, "--output_dir", tmp_path, *swap).status == 0
    edited = Classifier.load(tmp_path)
    assert edited.classes[:3] == ["red 1", "red 0", "빨강/2"]
    assert torch.equal(tiny.logits(edited.model), tiny.logits(Classifier.load(run).model))


def test_a_retired_class_is_never_answered_and_its_id_is_not_reused(cli, run, tmp_path):
    assert cli("edit", run, "--output_dir", tmp_path / "less", "--retire", "red 0", "red 7").status == 0
    classifier = Classifier.load(tmp_path / "less")
    retired, kept = classifier.predict([tiny.images(name, 1, "probe")[0] for name in ("red 0", "red 1")], top_k=12)
    assert len(retired.top) == 10 and "red 0" not in dict(retired.top) and kept.label == "red 1"
    classifier.learn(tiny.dataset(["red 7"], split="more"), tmp_path / "more")
    assert list(classifier.inspect()["classes"].values()) == [*range(1, 11), 12]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({}, "nothing to edit"),
        ({"retire": ["red0"]}, "did you mean 'red 0'"),
        ({"rename": {"red 0": "red 1"}}, "merge them"),
        ({"merge": {"red 0": "red 1"}, "retire": ["red 1"]}, "cannot also stay"),
        ({"retire": [name for classes in tiny.STREAM for name in classes]}, "must remain"),
    ],
)
def test_a_bad_edit_changes_nothing(run, edit, message):
    classifier = Classifier.load(run)
    with pytest.raises(NHLoraError, match=message):
        classifier.edit(**edit)
    assert classifier.inspect() == Classifier.load(run).inspect()


def test_predict_takes_one_image_one_path_or_a_folder(run, tmp_path):
    classifier, photos = Classifier.load(run), tiny.write_folder(tmp_path / "photos", ["red 0", "blue 1"], 2)
    files = sorted(photos.rglob("*.png"))
    expected = classifier.predict(files)
    image = tiny.images("blue 1", 2)[0]
    for one in (files[0], str(files[0]), files[0].read_bytes(), image, np.asarray(image)):
        (answer,) = classifier.predict(one)
        assert (answer.label, answer.score) == (expected[0].label, pytest.approx(expected[0].score, abs=1e-5))
    for whole in (photos, [photos / "blue 1", *files[2:]]):
        answers = classifier.predict(whole)
        assert answers == expected and [answer.path for answer in answers] == list(map(str, files))
    assert classifier.predict(image)[0].path is None
    (tmp_path / "empty").mkdir()
    with pytest.raises(NHLoraError, match="no images in"):
        classifier.predict(tmp_path / "empty")
    with pytest.raises(NHLoraError, match="image_column is for a data set"):
        classifier.predict(files, image_column="image")
