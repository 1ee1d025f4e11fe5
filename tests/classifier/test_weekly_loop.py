"""The warnings of `learn`, novelty and reject rates, the release gate, and tables and features for other programs."""

import csv
import io
import json
from statistics import fmean

import numpy as np
import pytest

from nhlora_hf import Classifier, NHLoraError
from nhlora_hf.classifier import round_checks
from nhlora_hf.tuner.adapter import Adapter
from tests.review.test_command import labelled_photos
from tests.support import tiny
from tests.support.processes import ROOT

RELEASED = ROOT / "tests/released/format-1"


def probes(classes, count):
    return [image for name in classes for image in tiny.images(name, count, "probe")]


@pytest.mark.parametrize("effort", ["head", "auto"])
def test_learn_names_a_wrong_label_but_does_not_store_its_name(cli, base, tmp_path, monkeypatch, effort):
    if effort == "head":
        monkeypatch.setattr(round_checks, "read_features", lambda *_: pytest.fail("a second pass over the images"))
    photos, options = labelled_photos(tmp_path / "photos"), ["--effort", effort, "--method_args.prefix_grid", 2]
    status, out, err = cli("learn", photos, "--base_model", base, "--output_dir", tmp_path / "v1", *options)
    assert status == 0 and "wrong.png is labelled 'red 0', and looks like 'blue 1'" in err and "of 24 labels" in err
    assert "were not tested" not in out
    assert not any(b"wrong.png" in path.read_bytes() for path in (tmp_path / "v1").iterdir())


def test_drop_suspects_learns_as_if_those_files_were_gone(run, tmp_path):
    photos, first, second = labelled_photos(tmp_path / "photos"), Classifier.load(run), Classifier.load(run)
    dropped = [
        entry["path"] for entry in first.learn(photos, tmp_path / "a", drop_suspects=True, effort="head")["suspects"]
    ]
    assert dropped[0] == str(photos / "red 0/wrong.png")
    again = Classifier.load(run).learn(photos, tmp_path / "a", drop_suspects=True, effort="head", resume=True)
    assert again["images"] == 24 - len(dropped)  # one of the 25 files repeats another
    for path in dropped:
        (photos / path).unlink()
    second.learn(photos, tmp_path / "b", effort="head")
    assert not tiny.differing(tiny.tensors(first.model), tiny.tensors(second.model))
    with pytest.raises(NHLoraError, match="needs labels"):
        first.learn(photos, tmp_path / "c", drop_suspects=True, unlabeled=True)


def test_learn_names_the_old_class_that_the_gate_then_fails(cli, run, tmp_path):
    photos = tiny.write_folder(tmp_path / "photos", ["red 0'", "green 0"])
    learnt = cli("learn", photos, "--adapter", run, "--output_dir", tmp_path / "v2", "--effort", "head")
    assert "the old class 'red 0' will probably lose images to \"red 0'\"" in learnt.err and "'blue" not in learnt.err

    checks = tiny.write_folder(tmp_path / "checks", ["red 0", "green 0"], 40, "probe")
    words = ["evaluate", tmp_path / "v2", checks, "--against", run, "--tolerance", 1]
    report = json.loads(cli(*words, "--json").out)
    (worse,) = report["worse"]
    assert worse["lost"] - worse["gained"] == round(40 * worse["drop"]) and not worse["within_chance"]
    assert (report["old_images"], report["accuracy_on_old_classes"]) == (40, worse["new"])
    assert len(report["errors"]) == round(80 * (1 - report["accuracy"]))
    status, out, _ = cli(*words, "--min_recall", 0.5)
    assert status == 3 and "new classes with a recall below 50.0%: red 0' (no image to test)\n" in out
    assert f"{report['errors'][0]['path']}: red 0, taken for " in out and "% before, " in out


def test_min_recall_alone_gates_every_class(cli, run, tmp_path):
    photos = labelled_photos(tmp_path, 4)
    words = ["evaluate", run, photos, "--min_recall"]
    untested = [name for name in Classifier.load(run).classes if not (photos / name).exists()]
    assert untested and json.loads(cli(*words, 0.4, "--json").out)["below_min_recall"] == untested
    tiny.write_folder(photos, untested, 10, "probe")
    failed = cli(*words, 0.9)
    assert failed.status == 3 and "below 90.0%: " in failed.out and "red 0 (" in failed.out.splitlines()[-2]
    assert cli(*words, 0.4).status == 0 and "between 0 and 1" in cli(*words, 90).err


def test_a_reject_rate_is_met_without_learning_again_and_evaluate_scores_it(base, tmp_path):
    classifier, known = Classifier.create(base), tiny.names("grey", 8)
    for start in (0, 4):
        classifier.learn(tiny.dataset(known[start : start + 4], 60), tmp_path / str(start), effort="head")
    (tmp_path / "4/continual_state.safetensors").unlink()
    images, loaded = probes(known, 50), Classifier.load(tmp_path / "4")
    answers = loaded.predict(images, reject_rate=0.25)
    assert answers[:32] == classifier.predict(images[:32], reject_rate=0.25)
    assert [answer.label is None for answer in answers] == [answer.novelty > 0.75 for answer in answers]
    for rate in (0.1, 0.25):
        assert fmean(answer.novelty > 1 - rate for answer in answers) == pytest.approx(rate, rel=0.6)

    data = tiny.dataset([*known[:4], "green 0"], 10, "probe")
    found = loaded.evaluate(data, reject_rate=0.25)["rejection"]
    assert (found["known_images"], found["unknown_images"]) == (40, 10)
    novelties = np.array([answer.novelty for answer in loaded.predict(data)])
    assert found["auroc"] == pytest.approx((novelties[40:, None] > novelties[:40]).mean(), abs=0.01)
    assert found["known_rejected"] == pytest.approx((novelties[:40] > 0.75).mean())
    assert loaded.evaluate(data, reject_rate=found["matching_rate"])["rejection"]["known_rejected"] == 0.25
    with pytest.raises(NHLoraError, match="a fraction"):
        loaded.predict(images, reject_rate=5)


def test_a_released_adapter_rejects_as_it_did_and_gets_a_novelty():
    classifier, images = (
        Classifier.load(RELEASED / "edited", base_model=str(RELEASED / "base")),
        probes(["red 3", "grey 0"], 10),
    )
    logits = classifier.model(pixel_values=classifier.processor(images, return_tensors="pt")["pixel_values"]).logits
    answers = classifier.predict(images, reject=True)
    assert [answer.label is None for answer in answers] == Adapter(classifier.model).head.rejects(logits).tolist()
    assert fmean(a.novelty for a in answers[:10]) < fmean(a.novelty for a in answers[10:])
    assert None not in [answer.label for answer in classifier.predict(images, reject_rate=0)]


def test_one_image_a_class_gives_no_novelty_and_no_rate(base, tmp_path):
    classifier, images = Classifier.create(base), probes(["red 0"], 1)
    classifier.learn(tiny.dataset(["red 0", "blue 0"], 1), tmp_path)
    assert Classifier.load(tmp_path).predict(images, reject=True)[0].novelty is None
    with pytest.raises(NHLoraError, match="two images"):
        classifier.predict(images, reject_rate=0.1)


def test_csv_holds_what_json_does_and_no_formula(cli, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny.write_folder(tmp_path, ["red 0"], 33, "probe"))
    tiny.images("green 0", 1)[0].save('=a,"b".png')
    words = ["predict", run, '=a,"b".png', "red 0", "--top_k", 2, "--reject"]
    rows = list(csv.DictReader(io.StringIO(cli(*words, "--csv").out)))
    lines = list(map(json.loads, cli(*words, "--json").out.splitlines()))
    assert (rows[0]["path"], rows[0]["label"]) == ('\ufeff=a,"b".png', "")
    assert [(float(row["novelty"]), row["class_2"]) for row in rows] == [
        (e["novelty"], e["top"][1]["label"]) for e in lines
    ]
    assert "; novelty " in cli(*words).out and "one of" in cli(*words, "--csv", "--json").err


def test_embed_gives_the_models_final_token(run):
    classifier, images = Classifier.load(run), probes(["red 0", "blue 1"], 2)
    pixels = classifier.processor(images, return_tensors="pt")["pixel_values"]
    token = Adapter(classifier.model).backbone.stock_forward(pixels).last_hidden_state[:, 0].detach().numpy()
    np.testing.assert_allclose(
        classifier.embed(images), token / np.linalg.norm(token, axis=1, keepdims=True), atol=1e-5
    )
    assert classifier.embed([]).shape == (0, 32)


def test_inspect_counts_images_and_tells_each_edit(cli, run, tmp_path):
    edits = ["--merge", "red 0", "red 1", "--retire", "blue 0", "--rename", "red 2", "fox"]
    assert cli("edit", run, "--output_dir", tmp_path, *edits).status == 0
    images, out = json.loads(cli("inspect", tmp_path, "--json").out)["images"], cli("inspect", tmp_path).out
    assert (images["red 1"], images["fox"], len(images)) == (24, 12, 10)
    assert "renamed red 2 to fox, merged red 0 into red 1, retired blue 0" in out and "learnt blue 0, blue 1" in out
