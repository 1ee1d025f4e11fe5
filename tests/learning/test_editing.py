"""A merged class keeps a row of the head for each part."""

import numpy as np
import onnxruntime
import pytest

from nhlora_hf import Classifier
from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny

QUICK = {"hold_back": False, "num_train_epochs": 1, "disable_tqdm": True}


def probes(name):
    return tiny.images(name, 10, "probe")


def answers(classifier, name):
    return {prediction.label for prediction in classifier.predict(probes(name))}


def counts(classifier):
    return Adapter(classifier.model).state.tensors["moments.counts"].tolist()


def under_one_name(name, **parts):
    images = [image for part, count in parts.items() for image in tiny.images(part.replace("_", " "), count, "more")]
    return tiny.datasets.Dataset.from_dict({"image": images, "label": [name] * len(images)})


@pytest.fixture
def merged(run, tmp_path):
    classifier = Classifier.load(run / "task-002")
    classifier.edit(merge={"red 1": "blue 2", "red 3": "blue 2"}, rename={"blue 2": "mixed"})
    classifier.save(tmp_path / "merged")
    return Classifier.load(tmp_path / "merged")


def test_a_merged_class_scores_the_sum_of_its_parts(run, merged):
    images = probes("red 1") + probes("blue 0")
    apart = Classifier.load(run / "task-002").predict(images, top_k=8)
    for before, after in zip(apart, merged.predict(images, top_k=8), strict=True):
        expected = dict(before.top)
        expected["mixed"] = sum(expected.pop(name) for name in ("red 1", "red 3", "blue 2"))
        assert dict(after.top) == pytest.approx(expected, abs=1e-5)


def test_ten_images_merged_into_a_hundred_unlike_ones_are_still_recognised(base, tmp_path):
    classifier = Classifier.create(base, config=tiny.NHLoraConfig(**tiny.OPTIONS))
    data = tiny.datasets.concatenate_datasets([tiny.dataset(tiny.names("red"), 10), tiny.dataset(["blue 0"], 100)])
    classifier.learn(data, tmp_path / "v1", **QUICK)
    classifier.edit(merge={"red 1": "blue 0"})
    assert answers(classifier, "red 1") == answers(classifier, "blue 0") == {"blue 0"}


def test_later_images_join_their_nearest_part_and_new_classes_follow(merged, tmp_path):
    merged.learn(under_one_name("mixed", red_3=7, blue_2=9), tmp_path / "more", **QUICK)
    merged.learn(tiny.dataset(["green 0", "green 1"]), tmp_path / "new", **QUICK)
    assert counts(merged) == [12, 12, 12, 19, 12, 12, 21, 12, 12, 12]
    loaded = Classifier.load(tmp_path / "new")
    assert [answers(loaded, name) for name in ("red 1", "red 3", "blue 2", "green 1")] == [{"mixed"}] * 3 + [
        {"green 1"}
    ]


def test_replacing_or_retiring_a_merged_class_takes_all_its_parts(merged, tmp_path):
    retired = Classifier.load(tmp_path / "merged")
    retired.edit(retire=["mixed"])
    assert counts(retired) == [12] * 5
    merged.learn(under_one_name("mixed", green_0=5), tmp_path / "replaced", replace=True, force=True, **QUICK)
    assert sorted(counts(merged)) == [5, *[12] * 5]
    assert answers(merged, "green 0") == {"mixed"} and answers(merged, "blue 3") == {"blue 3"}


def test_a_merged_class_exports(merged, tmp_path):
    merged.export(tmp_path / "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    logits, rejected = session.run(["logits", "rejected"], {"pixel_values": tiny.pixels().numpy()})
    np.testing.assert_allclose(logits, tiny.logits(merged.model), atol=1e-3)
    assert rejected.tolist() == [scored.rejected for scored in merged._scorer().score(tiny.pixels().numpy())]
