"""Learning from good images only, and naming defects later."""

import json

import datasets
import numpy as np
import pytest
import transformers
from PIL import Image
from sklearn.metrics import roc_auc_score

from nhlora_hf import Classifier, NHLoraConfig, NHLoraError
from nhlora_hf.handler import EndpointHandler
from tests.support import processes, tiny

GOOD, RED, BLUE = tiny.parts(100, 1), tiny.parts(10, 2, "red"), tiny.parts(10, 3, "blue", at=(12, 0))


def data(**classes):
    labels = [name for name, own in classes.items() for _ in own]
    return datasets.Dataset.from_dict({"image": [image for own in classes.values() for image in own], "label": labels})


def anomalies(classifier, images):
    return np.array([answer.anomaly for answer in classifier.predict(images)])


def heat(folder):
    return {
        key: own
        for key, own in processes.stored_tensors(folder).items()
        if key.endswith(("means", "whitening")) and "normal" in key
    }


@pytest.fixture(scope="module")
def folder(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("normal")
    classifier = Classifier.create(base, config=NHLoraConfig(**tiny.DEFAULT_OPTIONS))
    classifier.learn(data(good=tiny.parts(60)), root / "v1", normal="good")
    classifier.learn(data(red=tiny.parts(12, 4, "red")), root / "v2")
    return root


def test_good_images_alone_find_defects_at_the_chosen_false_alarm_rate(folder):
    classifier = Classifier.load(folder / "v1")
    figures = classifier.evaluate(data(good=GOOD, red=RED, blue=BLUE))["anomaly"]
    assert figures["auroc"] == pytest.approx(
        roc_auc_score([0] * 100 + [1] * 20, anomalies(classifier, GOOD + RED + BLUE))
    )
    assert figures["auroc"] > 0.99 and figures["defects_caught"] == 1 and figures["false_alarms"] <= 0.12
    assert 0.15 < np.mean([answer.label is None for answer in classifier.predict(GOOD, reject_rate=0.3)]) < 0.45


def test_the_answer_is_good_a_known_defect_or_an_unknown_one(folder):
    classifier = Classifier.load(folder / "v2")
    for images, expected in [(GOOD, "good"), (RED, "red"), (BLUE, None)]:
        assert np.mean([answer.label == expected for answer in classifier.predict(images)]) >= 0.8
    np.testing.assert_allclose(
        anomalies(classifier, BLUE + GOOD), anomalies(Classifier.load(folder / "v1"), BLUE + GOOD), atol=1e-6
    )


def test_the_heat_map_marks_the_defect(folder, cli, tmp_path):
    (path,) = tiny.save_all(tmp_path / "photos", BLUE[:1])
    line = json.loads(cli("predict", folder / "v1", path, "--json", "--heat_maps", tmp_path / "heat").out)
    assert line["label"] is None and line["anomaly"] > 0.95
    picture = Image.open(line["heat_map"]).convert("RGB")
    change = np.abs(
        np.asarray(picture.resize((4, 4), Image.Resampling.BOX), float)
        - np.asarray(BLUE[0].resize((4, 4), Image.Resampling.BOX))
    )
    assert np.unravel_index(change.sum(axis=2).argmax(), (4, 4)) == (3, 0)


def test_the_stored_size_does_not_grow_with_the_images(folder, tmp_path):
    Classifier.load(folder / "v1").learn(data(good=GOOD), tmp_path / "more")
    shapes = [
        {key: own.shape for key, own in processes.learnt_tensors(path).items() if "normal" in key}
        for path in (folder / "v1", tmp_path / "more")
    ]
    assert shapes[0] and shapes[0] == shapes[1]


@pytest.mark.parametrize("by", ["images", "version"])
def test_forgetting_defects_that_were_learnt_as_good(folder, tmp_path, by):
    classifier = Classifier.load(folder / "v1")
    classifier.learn(data(good=BLUE), tmp_path / "bad", trust_labels=True)
    classifier.forget(
        **{"data": BLUE} if by == "images" else {"version": tmp_path / "bad"}, output_dir=tmp_path / "back"
    )
    assert heat(folder / "v1")
    for key, expected in heat(folder / "v1").items():
        assert not np.allclose(heat(tmp_path / "bad")[key], expected, atol=1e-2)
        np.testing.assert_allclose(heat(tmp_path / "back")[key], expected, atol=1e-2, rtol=1e-2)


def test_combining_equals_learning_in_turn(folder, tmp_path):
    Classifier.load(folder / "v1").learn(data(good=GOOD[:20]), tmp_path / "north")
    Classifier.combine([tmp_path / "north", folder / "v2"], tmp_path / "both", parent=folder / "v1")
    for key, expected in heat(tmp_path / "north").items():
        np.testing.assert_allclose(heat(tmp_path / "both")[key], expected, atol=1e-2, rtol=1e-2)
    assert Classifier.load(tmp_path / "both").predict(RED[0])[0].label == "red"


def test_editing(folder):
    classifier = Classifier.load(folder / "v2")
    for change in ({"retire": ["good"]}, {"merge": {"red": "good"}}):
        with pytest.raises(NHLoraError, match="good"):
            classifier.edit(**change)
    classifier.edit(rename={"good": "fine"}, retire=["red"])
    assert classifier.normal_class == "fine" and {answer.label for answer in classifier.predict(RED)} == {None}


def test_the_pipeline_and_the_export_agree_with_torch(folder, tmp_path):
    classifier, images = Classifier.load(folder / "v2"), [*GOOD[:3], RED[0], BLUE[0]]
    classifier.export(tmp_path / "export")
    piped, handler = (
        transformers.pipeline("image-classification", str(folder / "v2")),
        EndpointHandler(tmp_path / "export"),
    )
    for image, expected in zip(images, classifier.predict(images), strict=True):
        for first in (piped(image)[0], handler({"inputs": image})[0]):
            assert first["anomaly"] == pytest.approx(expected.anomaly, abs=1e-3)
            assert first["label"] == (expected.label or "unknown defect")


def test_the_gate_fails_a_version_that_misses_defects(folder, tmp_path):
    classifier, tested = Classifier.load(folder / "v1"), data(good=GOOD[:30], blue=BLUE)
    assert Classifier.load(folder / "v2").evaluate(tested, against=classifier)["passed"]
    classifier.learn(data(good=tiny.parts(200, 9, "blue", at=(12, 0))), tmp_path / "bad", trust_labels=True)
    assert "blue" in classifier.evaluate(tested, against=Classifier.load(folder / "v1"))["failed"]


def test_calibrating_moves_the_threshold_to_the_new_good_images(folder):
    classifier = Classifier.load(folder / "v1")
    darker = [image.point(lambda value: value - 12) for image in tiny.parts(140, 7)]
    assert np.mean(anomalies(classifier, darker[80:]) > 0.95) > 0.5
    classifier.calibrate(data(good=darker[:80]))
    assert np.mean(anomalies(classifier, darker[80:]) > 0.95) < 0.15


def test_the_commands(cli, hub, base, tmp_path):
    tiny.save_all(tmp_path / "few/good", GOOD[:3])
    outcome = cli("learn", tmp_path / "few", "--normal", "good", "--base_model", base, "--output_dir", tmp_path / "v0")
    assert outcome.status == 1 and "8" in outcome.err
    tiny.save_all(tmp_path / "photos/good", GOOD[:20])
    adapter = tmp_path / "v1"
    assert (
        cli("learn", tmp_path / "photos", "--normal", "good", "--base_model", base, "--output_dir", adapter).status == 0
    )
    tiny.save_all(tmp_path / "test/good", GOOD[20:30]), tiny.save_all(tmp_path / "test/blue", BLUE)
    assert "AUROC" in cli("evaluate", adapter, tmp_path / "test").out
    assert "unknown defect" in cli("predict", adapter, tmp_path / "test/blue").out
    assert cli("review", adapter, tmp_path / "test", "--unlabeled", "--output_dir", tmp_path / "review").status == 0
    assert cli("review", adapter, tmp_path / "photos", "--output_dir", tmp_path / "review-2").status == 0
    assert cli("inspect", adapter).status == cli("push", adapter, "user/parts").status == 0
    assert Classifier.load("user/parts").normal_class == "good"
