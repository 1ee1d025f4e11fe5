"""Several means for a class with several looks."""

import pytest

from nhlora_hf import Classifier, NHLoraConfig
from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny

LOOKS = ["red 0", "blue 0", "green 0"]
PLAIN = ["red 1", "blue 1", "green 1", "grey 1"]


def photos(classes, count=12, split="train"):
    return {
        name: [image for look in looks for image in tiny.images(look, count, split, 10)]
        for name, looks in classes.items()
    }


def rows_of(classifier, name):
    return Adapter(classifier.model).config.row_names.count(name)


def learn(classifier, classes, folder, count=12):
    return classifier.learn(photos(classes, count), folder, effort="head", trust_labels=True)


@pytest.fixture
def plain(base, tmp_path):
    classifier = Classifier.create(base)
    learn(classifier, {name: [name] for name in PLAIN}, tmp_path / "v1")
    return classifier


def test_a_catch_all_class_gets_a_mean_for_each_look_and_is_recognised(base, tmp_path):
    classes, recall = {"other": LOOKS} | {name: [name] for name in PLAIN}, {}
    for most in (1, 8):
        classifier = Classifier.create(base, config=NHLoraConfig(max_parts=most))
        learn(classifier, classes, tmp_path / str(most))
        recall[most] = classifier.evaluate(photos(classes, 10, "test"))["classes"]["other"]["recall"]
    assert rows_of(classifier, "other") >= 3 and [rows_of(classifier, name) for name in PLAIN] == [1] * 4
    assert classifier.inspect()["images"]["other"] == 36 and recall[8] >= max(0.9, recall[1])


def test_new_packaging_is_a_new_part_and_more_of_the_same_is_not(plain, tmp_path):
    entry = learn(plain, {"red 1": ["red 1'"], "grey 1": ["grey 5"]}, tmp_path / "v2")
    assert entry["parts"] == ["grey 1"] and plain.inspect()["images"]["grey 1"] == 24
    assert {answer.label for answer in plain.predict(photos({"": ["grey 1", "grey 5"]}, 4, "test")[""])} == {"grey 1"}


def test_parts_survive_edits_and_combining_and_go_with_their_images(plain, tmp_path):
    learn(plain, {"other": LOOKS}, tmp_path / "left")
    plain.edit(rename={"other": "rest"})
    plain.save(tmp_path / "renamed")
    learn(Classifier.load(tmp_path / "v1"), {"new": ["grey 7"]}, tmp_path / "right")
    both = Classifier.combine([tmp_path / "renamed", tmp_path / "right"], tmp_path / "both")
    assert rows_of(both, "rest") == 3
    both.forget(photos({"": LOOKS[:1]})[""])
    assert rows_of(both, "rest") == 2 and both.inspect()["images"]["rest"] == 24
