"""A multi-label adapter is an ordinary adapter."""

import json

import datasets
import numpy as np
import pytest
import transformers
from sklearn.metrics import average_precision_score, f1_score

from nhlora_hf import Classifier, NHLoraConfig, NHLoraError
from nhlora_hf.handler import EndpointHandler
from tests.support import tiny

NAMES = sorted(tiny.SPOTS)
TRAIN, TEST = tiny.scenes(60), tiny.scenes(40, seed=1)
PHOTOS = [image for image, _ in TEST]


def data(scenes, only=NAMES):
    labels = [[name for name in own if name in only] for _, own in scenes]
    return datasets.Dataset.from_dict({"image": [image for image, _ in scenes], "labels": labels})


def learnt(base, folder, *rounds, **options):
    classifier = Classifier.create(base, config=NHLoraConfig(**tiny.DEFAULT_OPTIONS | options))
    for number, own in enumerate(rounds):
        classifier.learn(own, folder / f"v{number + 1}", multi_label=number == 0, **tiny.TRAINING)
    return classifier


def scores(classifier, names=NAMES):
    return np.array([[dict(own.top)[name] for name in names] for own in classifier.predict(PHOTOS, top_k=9)])


def same_order(first, second):
    """Scores are calibrated on what each round held out, so only the regressions must be equal."""
    logits = [np.log(own / (1 - own)) for own in (first, second)]
    return all(np.corrcoef(a, b)[0, 1] > 0.9999 for a, b in zip(logits[0].T, logits[1].T, strict=True))


@pytest.fixture(scope="module")
def folder(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("labels")
    learnt(base, root, data(TRAIN))
    return root / "v1"


@pytest.fixture
def classifier(folder):
    return Classifier.load(folder)


def test_evaluate_agrees_with_scikit_learn(classifier):
    report, answers = classifier.evaluate(data(TEST)), classifier.predict(PHOTOS)
    truth = np.array([[name in own for name in NAMES] for _, own in TEST])
    said = np.array([[name in dict(answer.labels) for name in NAMES] for answer in answers])
    assert report["mean_average_precision"] == pytest.approx(average_precision_score(truth, scores(classifier)))
    assert [report["classes"][name]["f1"] for name in NAMES] == pytest.approx(f1_score(truth, said, average=None))
    assert (truth == said).mean() > 0.95
    assert any(answer.label is None and answer.labels == [] for answer in answers)


def test_labels_arrive_over_rounds_and_an_image_counts_once_for_each(base, classifier, tmp_path):
    rounds = learnt(base, tmp_path, data(TRAIN, ["red"]), data(TRAIN, ["green", "blue"]), data(TRAIN, ["red", "blue"]))
    assert same_order(scores(rounds), scores(classifier))


def test_a_label_that_a_round_does_not_mention_is_left_alone(classifier, tmp_path):
    before = scores(classifier)
    classifier.learn(data(tiny.scenes(30, seed=2), ["red"]), tmp_path / "v2")
    np.testing.assert_allclose(scores(classifier)[:, :2], before[:, :2], atol=1e-5)
    assert np.abs(scores(classifier) - before).max() > 1e-3


def test_a_changed_annotation_is_a_correction(base, classifier, tmp_path):
    wrong = [(image, [] if number < 8 else own) for number, (image, own) in enumerate(TRAIN)]
    assert not same_order(scores(learnt(base, tmp_path / "a", data(wrong))), scores(classifier))
    assert same_order(scores(learnt(base, tmp_path / "b", data(wrong), data(TRAIN[:20]))), scores(classifier))


@pytest.mark.parametrize("by", ["images", "version"])
def test_forgetting_equals_never_having_learnt(classifier, tmp_path, by):
    before, extra = scores(classifier), tiny.scenes(20, seed=3)
    classifier.learn(data(extra), tmp_path / "v2")
    asked = {"data": [image for image, _ in extra]} if by == "images" else {"version": tmp_path / "v2"}
    assert classifier.forget(**asked)["exact"]
    assert same_order(scores(classifier), before)


def test_combining_equals_learning_in_turn(folder, tmp_path):
    north, south = data(tiny.scenes(20, seed=4)), data(tiny.scenes(20, seed=5), ["red"])
    for name, own in [("north", north), ("south", south)]:
        Classifier.load(folder).learn(own, tmp_path / name)
    both = Classifier.combine([tmp_path / "north", tmp_path / "south"], tmp_path / "both", parent=folder)
    in_turn = Classifier.load(tmp_path / "north")
    in_turn.learn(south, tmp_path / "in_turn")
    assert same_order(scores(both), scores(in_turn))


def test_editing(classifier, tmp_path):
    before = scores(classifier)
    with pytest.raises(NHLoraError, match="merge"):
        classifier.edit(merge={"red": "blue"})
    classifier.edit(rename={"red": "crimson"}, retire=["green"])
    classifier.save(tmp_path / "edited")
    np.testing.assert_allclose(
        scores(Classifier.load(tmp_path / "edited"), ["blue", "crimson"]), before[:, ::2], atol=1e-5
    )


def test_the_pipeline_and_the_export_give_the_same_sigmoids(folder, classifier, tmp_path):
    expected, applies = scores(classifier), [set(dict(own.labels)) for own in classifier.predict(PHOTOS)]
    piped = transformers.pipeline("image-classification", str(folder))
    assert piped.model.config.problem_type == "multi_label_classification"
    classifier.export(tmp_path / "export")
    handler = EndpointHandler(tmp_path / "export")
    for answer in (lambda photo: piped(photo, top_k=3), lambda photo: handler({"inputs": photo})):
        for photo, own, labels in list(zip(PHOTOS, expected, applies, strict=True))[:6]:
            found = answer(photo)
            assert {entry["label"]: entry["score"] for entry in found} == pytest.approx(
                dict(zip(NAMES, own, strict=True)), abs=1e-3
            )
            assert {entry["label"] for entry in found if entry["applies"]} == labels


def test_the_gate_fails_a_version_that_has_lost_a_label(classifier, folder, tmp_path):
    assert classifier.evaluate(data(TEST), against=Classifier.load(folder))["passed"]
    flipped = [(image, sorted({*own} ^ {"red"})) for image, own in TRAIN]
    classifier.learn(data(flipped), tmp_path / "bad", trust_labels=True)
    report = classifier.evaluate(data(TEST), against=Classifier.load(folder))
    assert not report["passed"] and set(report["failed"]) == {"red", "not red"}


def test_training_the_adapters_and_learning_on(base, tmp_path):
    classifier = Classifier.create(base, config=NHLoraConfig(**tiny.DEFAULT_OPTIONS))
    entry = classifier.learn(
        data(TRAIN, ["red", "green"]), tmp_path / "v1", multi_label=True, effort="full", **tiny.TRAINING
    )
    assert entry["effort"]["epochs"] and entry["decisions"]
    classifier = Classifier.load(tmp_path / "v1")
    classifier.learn(data(TRAIN, ["blue"]), tmp_path / "v2")
    assert classifier.evaluate(data(TEST))["mean_average_precision"] > 0.95


def test_calibrating_and_comparing(classifier, folder, tmp_path):
    classifier.calibrate(data(tiny.scenes(60, seed=6)), tmp_path / "v2")
    assert same_order(scores(classifier), scores(Classifier.load(folder)))
    assert "changed_answers" in Classifier.load(folder).diff(classifier, PHOTOS)


def test_the_commands(cli, hub, base, tmp_path):
    paths = tiny.save_all(tmp_path / "photos", [image for image, _ in TRAIN])
    stated = [own if number else sorted({*own} ^ {"red"}) for number, (_, own) in enumerate(TRAIN)]
    rows = [f"{path.name},{';'.join(own) or '[]'}" for path, own in zip(paths, stated, strict=True)]
    (tmp_path / "photos/labels.csv").write_text("\n".join(["file,labels", *rows]))
    adapter = tmp_path / "v1"
    assert cli("learn", tmp_path / "photos", "--multi_label", "--base_model", base, "--output_dir", adapter).status == 0
    assert "mAP" in cli("evaluate", adapter, tmp_path / "photos").out
    both = next(number for number, (_, own) in enumerate(TRAIN) if number and {"red", "blue"} <= set(own))
    line = json.loads(cli("predict", adapter, paths[both], "--json", "--only", "red", "green").out)
    assert {entry["label"] for entry in line["labels"]} == set(TRAIN[both][1]) - {"blue"}
    assert cli("review", adapter, tmp_path / "photos", "--output_dir", tmp_path / "review").status == 0
    assert json.loads((tmp_path / "review/review.json").read_text())["errors"][0]["path"] == str(paths[0])
    assert (
        cli("learn", tmp_path / "review/labels.csv", "--adapter", adapter, "--output_dir", tmp_path / "v2").status == 0
    )
    assert cli("inspect", adapter).status == cli("push", adapter, "user/labels").status == 0
    assert Classifier.load("user/labels").multi_label
    for words in (
        ["predict", adapter, paths[0], "--reject"],
        ["learn", tmp_path / "photos", "--adapter", adapter, "--output_dir", tmp_path / "v3", "--unlabeled"],
    ):
        outcome = cli(*words)
        assert outcome.status == 1 and len(outcome.err.splitlines()) == 1
